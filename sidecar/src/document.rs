//! JSON and YAML files that people write.

use std::{fs, path::Path};

use anyhow::{Context, bail, ensure};
use reach_schemas::strict::in_plain_words;
use serde::de::DeserializeOwned;

use crate::host::files;

pub struct Document {
    pub text: String,
    /// By its name. Any other file is read as YAML, which JSON also is.
    pub is_json: bool,
}

impl Document {
    /// `noun` says what it should hold, as in "a manifest".
    pub fn read(path: &Path, noun: &str, limit: usize) -> anyhow::Result<Self> {
        let name = path.display();
        let file = fs::metadata(path).with_context(|| format!("cannot read {name}"))?;
        ensure!(!file.is_dir(), "{name} is a folder: give {noun} as a JSON or YAML file");
        ensure!(file.len() <= limit as u64, "{name} is larger than the limit of {limit} bytes for {noun}");
        let text = files::read_text(path)?;
        // To YAML they are part of a key, and what was meant to be nested would silently not be.
        if let Some(index) = text.lines().position(|line| line.starts_with('\u{a0}')) {
            bail!("{name} is indented with no-break spaces at line {}: type ordinary ones", index + 1);
        }
        Ok(Self { text, is_json: path.extension().is_some_and(|ending| ending.eq_ignore_ascii_case("json")) })
    }
}

/// `no` and `on` are text, so that things can be called that. A `---` at the end starts no second document.
pub fn from_yaml<T: DeserializeOwned>(text: &str) -> Result<T, String> {
    let options = serde_saphyr::options! { strict_booleans: true, with_snippet: false };
    let text = text.trim_end().strip_suffix("\n---").map_or(text, |rest| &text[..=rest.len()]);
    serde_saphyr::from_str_with_options(text, options).map_err(|error| {
        let said = error.render_with_formatter(&serde_saphyr::UserMessageFormatter);
        let said =
            in_plain_words(&said.replace("sequence start", "a list").replace("mapping start", "keys with values"));
        match text.lines().position(|line| line.contains(":\u{a0}")) {
            Some(index) => format!("{said} (line {} has a no-break space after a colon)", index + 1),
            None => said,
        }
    })
}
