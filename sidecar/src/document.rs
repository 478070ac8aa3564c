//! JSON and YAML files that people write.

use std::{fs, path::Path};

use anyhow::{Context, ensure};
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
        Ok(Self {
            text: files::read_text(path)?,
            is_json: path.extension().is_some_and(|ending| ending.eq_ignore_ascii_case("json")),
        })
    }
}

/// `no` and `on` are text, so that things can be called that.
pub fn from_yaml<T: DeserializeOwned>(text: &str) -> Result<T, String> {
    let options = serde_saphyr::options! { strict_booleans: true, with_snippet: false };
    serde_saphyr::from_str_with_options(text, options).map_err(|error| {
        // The library names only the Rust type.
        let whole_numbers = ["u8", "u16", "u32", "u64", "i32", "i64"].map(|kind| format!("invalid {kind}"));
        whole_numbers.iter().fold(error.to_string(), |said, kind| {
            said.replace(kind, "expected a whole number in range, without quotes,")
        })
    })
}
