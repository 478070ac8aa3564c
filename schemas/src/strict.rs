//! Parsing that refuses what it does not understand, and says what was probably meant.

use std::{collections::HashSet, fmt};

use serde::{Deserialize, Deserializer, de};

/// A user's text for an error message: escaped, and cut short.
pub fn quoted(text: &str) -> String {
    match text.char_indices().nth(140) {
        Some((cut, _)) => format!("{:?}…", &text[..cut]),
        None => format!("{text:?}"),
    }
}

/// The candidate spelt most like `word`.
pub fn nearest<'a>(word: &str, candidates: impl IntoIterator<Item = &'a str>) -> Option<&'a str> {
    let word: String = word.chars().take(128).collect();
    let likeness = |candidate: &str| strsim::jaro_winkler(&word, candidate);
    candidates.into_iter().max_by(|a, b| likeness(a).total_cmp(&likeness(b)))
}

/// Deserializes `T`. An error names the field, and for an unknown one the nearest known name.
pub fn parse<'de, T: Deserialize<'de>>(source: impl Deserializer<'de>) -> Result<T, String> {
    parse_knowing(source, &[])
}

/// As [`parse`], with more names that are valid at the top level.
pub(crate) fn parse_knowing<'de, T: Deserialize<'de>>(
    source: impl Deserializer<'de>,
    top_level: &[&str],
) -> Result<T, String> {
    serde_path_to_error::deserialize(source).map_err(|error| {
        let depth = error.path().iter().count();
        let (path, cause) = (error.path().to_string(), error.inner().to_string());
        let said = || in_plain_words(&shortened(&cause));
        let also = if depth <= 1 { top_level } else { &[] };
        match suggestion(&cause, also) {
            Some(known) => format!("unknown field {}: did you mean \"{known}\"?", quoted(&path)),
            None if depth == 0 || path == "?" => said(),
            None => format!("{}: {}", quoted(&path), said()),
        }
    })
}

/// Parsers name only the Rust type of a number.
pub fn in_plain_words(cause: &str) -> String {
    ["u8", "u16", "u32", "u64", "usize", "i32", "i64"].iter().fold(cause.to_owned(), |said, kind| {
        said.replace(&format!("invalid {kind}"), "expected a whole number in range, without quotes,")
            .replace(&format!("expected {kind}"), "expected a whole number in range, without quotes")
            .replace(&format!("expected a nonzero {kind}"), "expected a whole number from 1 on, without quotes")
    })
}

/// Parses a JSON document, paying for the field's name only when there is an error to explain.
pub fn from_json<'de, T: Deserialize<'de>>(json: &'de [u8]) -> Result<T, String> {
    let json = json.strip_prefix("\u{feff}".as_bytes()).unwrap_or(json);
    serde_json::from_slice(json).map_err(|error| {
        let explained = error.is_data().then(|| parse::<T>(&mut serde_json::Deserializer::from_slice(json)));
        explained.and_then(Result::err).unwrap_or_else(|| format!("malformed JSON: {error}"))
    })
}

/// serde tells of an unknown field only in text: "unknown field `x`, expected one of `a`, `b`".
fn suggestion<'a>(cause: &'a str, also: &[&'a str]) -> Option<&'a str> {
    let (unknown, expected) = cause.strip_prefix("unknown field `")?.rsplit_once("`, expected")?;
    nearest(unknown, expected.split('`').skip(1).step_by(2).chain(also.iter().copied()))
}

/// serde repeats a wrong value in full, and the value may be megabytes long.
fn shortened(cause: &str) -> String {
    if cause.len() <= 600 {
        return cause.to_owned();
    }
    let mut start = cause.char_indices().map(|(at, _)| at);
    let head = start.find(|at| *at >= 200).unwrap_or(0);
    let tail = start.find(|at| *at >= cause.len() - 200).unwrap_or(head);
    format!("{}…{}", &cause[..head], &cause[tail..])
}

/// Accepts any document in which no object repeats a key. A second `allow_scope` would otherwise
/// replace the first in silence.
pub struct UniqueKeys;

impl<'de> Deserialize<'de> for UniqueKeys {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_any(Self)
    }
}

macro_rules! accept {
    ($($method:ident($($value:ty)?)),*) => {$(
        fn $method<E>(self $(, _: $value)?) -> Result<Self, E> {
            Ok(self)
        }
    )*};
}

impl<'de> de::Visitor<'de> for UniqueKeys {
    type Value = Self;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("any JSON")
    }

    accept!(visit_unit(), visit_bool(bool), visit_i64(i64), visit_u64(u64), visit_f64(f64), visit_str(&str));

    fn visit_seq<A: de::SeqAccess<'de>>(self, mut items: A) -> Result<Self, A::Error> {
        while items.next_element::<Self>()?.is_some() {}
        Ok(self)
    }

    fn visit_map<A: de::MapAccess<'de>>(self, mut entries: A) -> Result<Self, A::Error> {
        let mut seen = HashSet::new();
        while let Some((key, Self)) = entries.next_entry::<String, Self>()? {
            if let Some(repeated) = seen.replace(key) {
                return Err(de::Error::custom(format!("{} appears twice", quoted(&repeated))));
            }
        }
        Ok(self)
    }
}
