//! Manifests on disk.

use std::{fs, path::Path};

use anyhow::{Context, anyhow, ensure};
use reach_schemas::{MAX_MANIFEST, Manifest};

use crate::host::files;

/// Reads JSON from a `.json` file, and YAML, which JSON also is, from any other.
pub fn load(path: &Path) -> anyhow::Result<Manifest> {
    let (name, file) = (path.display(), fs::metadata(path));
    let file = file.with_context(|| format!("cannot read the manifest {name}"))?;
    ensure!(!file.is_dir(), "{name} is a folder: give a JSON or YAML manifest file");
    ensure!(
        file.len() <= MAX_MANIFEST as u64,
        "{name} is larger than the limit of {MAX_MANIFEST} bytes for a manifest"
    );
    let text = files::read_text(path)?;
    let manifest = if path.extension().is_some_and(|ending| ending.eq_ignore_ascii_case("json")) {
        Manifest::from_json(text.as_bytes())
    } else {
        // So that an agent or a tag can be called `no` or `on`.
        let options = serde_saphyr::options! { strict_booleans: true };
        serde_saphyr::from_str_with_options(&text, options)
            .map_err(|error| error.to_string())
            .and_then(Manifest::from_value)
    };
    manifest.map_err(|cause| anyhow!("{name} is not a valid manifest: {cause}"))
}
