//! What the top of a Markdown file says about an agent or a skill. Other tools' keys there are ignored.

use std::collections::HashSet;

use serde::Deserialize;
use serde_json::Value;

use crate::document::from_yaml;

const OUR_KEYS: [&str; 3] = ["name", "description", "allow_scope"];
const LONGEST_OPENING: usize = 300;

#[derive(Debug, Default, Deserialize)]
#[serde(default, expecting = "lines such as `name: …`")]
pub struct FrontMatter {
    pub name: Option<String>,
    /// Without one there, the first paragraph of the text.
    pub description: Option<String>,
    #[serde(deserialize_with = "present")]
    pub allow_scope: Option<Value>,
}

/// Keeps an empty `allow_scope:` apart from none.
fn present<'de, D: serde::Deserializer<'de>>(field: D) -> Result<Option<Value>, D::Error> {
    Value::deserialize(field).map(Some)
}

/// The key of a line, at any depth, if it is `allow_scope` or a slip of the pen for it.
fn scope_key(line: &str) -> Option<&str> {
    let key = line.split_once(':')?.0;
    let letters: String = key.to_lowercase().chars().filter(char::is_ascii_alphabetic).collect();
    (strsim::osa_distance(&letters, "allowscope") <= 2 && !key.contains('#')).then_some(key)
}

impl FrontMatter {
    /// An error names its line.
    pub fn read(text: &str) -> Result<Self, String> {
        let lines: Vec<_> = text.lines().flat_map(|line| line.split('\r')).collect();
        let is_fence = |line: &&str| line.trim_end() == "---";
        let opening = lines.iter().position(|line| !line.trim().is_empty()).filter(|first| is_fence(&lines[*first]));
        let (mut fields, body) =
            match opening.map(|opening| (opening + 1, lines[opening + 1..].iter().position(is_fence))) {
                Some((start, Some(length))) => {
                    (Self::parse(&lines[start..start + length], start)?, &lines[start + length + 1..])
                }
                Some((start, None)) => {
                    return Err(format!("the front matter that starts at line {start} has no closing ---"));
                }
                None => (Self::default(), &lines[..]),
            };
        let is_stray = |line: &&str| !line.starts_with([' ', '\t']) && scope_key(line).is_some();
        if let (None, Some(stray)) = (&fields.allow_scope, body.iter().position(is_stray)) {
            let line = lines.len() - body.len() + stray + 1;
            return Err(format!("allow_scope at line {line} counts only between --- lines at the very top"));
        }
        let filled = |text: Option<String>| text.map(|text| text.trim().to_owned()).filter(|text| !text.is_empty());
        (fields.name, fields.description) =
            (filled(fields.name), filled(fields.description).or_else(|| filled(Some(first_paragraph(body)))));
        Ok(fields)
    }

    /// `start` lines come before these.
    fn parse(lines: &[&str], start: usize) -> Result<Self, String> {
        let misplaced = lines
            .iter()
            .enumerate()
            .find_map(|(index, line)| Some((index, scope_key(line).filter(|key| *key != "allow_scope")?)));
        if let Some((index, key)) = misplaced {
            return Err(format!("{:?} at line {} must be allow_scope, not indented", key.trim(), start + index + 1));
        }
        if let Some(index) = lines.iter().position(|line| line.starts_with("callers:")) {
            return Err(format!("callers at line {} must be indented, below allow_scope", start + index + 1));
        }
        let mut foreign_keys = HashSet::new();
        let entries = lines.chunk_by(|_, next| next.is_empty() || next.starts_with([' ', '\t', '-'])).map(|entry| {
            let key = entry[0].split_once(':').map(|(key, _)| key).filter(|key| !OUR_KEYS.contains(key));
            let is_repeat = key.is_some_and(|key| !foreign_keys.insert(key));
            if is_repeat { "\n".repeat(entry.len()) } else { with_quotes_if_needed(entry) }
        });
        let yaml: String = std::iter::once("\n".repeat(start)).chain(entries).collect();
        Ok(from_yaml::<Option<Self>>(&yaml)?.unwrap_or_default())
    }
}

/// People write prose after a key, such as `description: Use when: …`, which is not YAML until it is quoted.
fn with_quotes_if_needed(entry: &[&str]) -> String {
    let written = entry.join("\n") + "\n";
    let Some((key, value)) =
        written.split_once(": ").filter(|(key, _)| *key != "allow_scope" && !key.contains(['\n', '#']))
    else {
        return written;
    };
    let value = value.split_whitespace().collect::<Vec<_>>().join(" ");
    let is_unclosed = [('[', ']'), ('{', '}'), ('"', '"'), ('\'', '\'')]
        .iter()
        .any(|(open, close)| value.strip_prefix(*open).is_some_and(|rest| !rest.contains(*close)));
    let is_yaml = match OUR_KEYS.contains(&key) {
        // YAML would end "Fixes bug #12" at the `#`.
        true => {
            from_yaml::<FrontMatter>(&written).is_ok()
                && (value.starts_with(['"', '\'', '|', '>']) || !has_hash_word(&value))
        }
        false => from_yaml::<serde::de::IgnoredAny>(&written).is_ok(),
    };
    match is_unclosed || is_yaml {
        true => written,
        false => format!("{key}: {}{}", Value::from(value), "\n".repeat(entry.len())),
    }
}

fn has_hash_word(text: &str) -> bool {
    text.split(' ').any(|word| word.len() > 1 && word.starts_with('#'))
}

fn first_paragraph(body: &[&str]) -> String {
    let is_prose = |line: &&str| {
        !line.is_empty() && !line.starts_with('#') && !line.starts_with("---") && !line.starts_with("<!--")
    };
    let lines = body.iter().map(|line| line.trim()).skip_while(|line| !is_prose(line)).take_while(is_prose);
    lines.flat_map(|line| line.chars().chain([' '])).take(LONGEST_OPENING).collect()
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #[test]
        fn whatever_stands_around_an_allow_list_it_is_kept_or_the_file_is_refused(
            before in prop::collection::vec(r#"[ a-c:\[\]"'|>#&*-]{0,9}"#, 0..3),
            after in prop::collection::vec(r#"[ a-c:\[\]"'|>#&*]{0,9}"#, 0..3),
        ) {
            prop_assume!(!before.iter().any(|line| line.trim_end() == "---"));
            let text = format!("---\n{}\nallow_scope: {{callers: [ann]}}\n{}\n---\n", before.join("\n"), after.join("\n"));
            if let Ok(read) = FrontMatter::read(&text) {
                prop_assert_eq!(read.allow_scope, Some(serde_json::json!({"callers": ["ann"]})));
            }
        }
    }
}
