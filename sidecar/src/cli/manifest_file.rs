//! Manifests on disk.

use std::path::Path;

use anyhow::anyhow;
use reach_schemas::{MAX_MANIFEST, Manifest};

use super::document::{Document, from_yaml};

pub fn load(path: &Path) -> anyhow::Result<Manifest> {
    let Document { text, is_json } = Document::read(path, "a manifest", MAX_MANIFEST)?;
    let manifest =
        if is_json { Manifest::from_json(text.as_bytes()) } else { from_yaml(&text).and_then(Manifest::from_value) };
    manifest.map_err(|cause| anyhow!("{} is not a valid manifest: {cause}", path.display()))
}
