//! Hiding secrets in a stream of bytes, wherever its chunks end.

use memchr::memmem;

const MASK: &[u8] = b"***";

pub struct Mask {
    secrets: Vec<Vec<u8>>,
    /// The end of what has come so far, if a secret could start like that.
    held_back: Vec<u8>,
}

impl Mask {
    pub fn new<'a>(secrets: impl Iterator<Item = &'a str>) -> Self {
        // A terminal's line ends would otherwise hide a key of several lines from us.
        let lines = |secret: &'a str| secret.lines().filter(move |line| line.len() >= 16 && secret.contains('\n'));
        let texts = secrets.flat_map(|secret| lines(secret).chain([secret.trim()])).filter(|text| !text.is_empty());
        Self { secrets: texts.map(Vec::from).collect(), held_back: Vec::new() }
    }

    /// What can be shown now. With `is_last`, that is everything.
    pub fn apply(&mut self, chunk: &[u8], is_last: bool) -> Vec<u8> {
        let text = [&std::mem::take(&mut self.held_back), chunk].concat();
        let unfinished = |secret: &Vec<u8>| {
            (text.len().saturating_sub(secret.len() - 1)..text.len()).find(|start| secret.starts_with(&text[*start..]))
        };
        let certain = self.secrets.iter().filter(|_| !is_last).filter_map(unfinished).min().unwrap_or(text.len());
        let places = |secret: &Vec<u8>| {
            memmem::find_iter(&text, secret).map(|start| (start, start + secret.len())).collect::<Vec<_>>()
        };
        let mut found: Vec<_> = self.secrets.iter().flat_map(places).filter(|(start, _)| *start < certain).collect();
        found.sort();
        let (mut shown, mut done) = (Vec::with_capacity(text.len()), 0);
        for (start, end) in found {
            if start >= done {
                shown.extend([&text[done..start], MASK].concat());
            }
            done = done.max(end);
        }
        shown.extend(&text[done..certain.max(done)]);
        self.held_back = text[certain.max(done)..].into();
        shown
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #[test]
        fn no_secret_shows_wherever_the_chunks_end(secrets in prop::collection::vec("[abc]{2,5}", 1..3), chunks in prop::collection::vec("[abcd]{0,6}", 0..12)) {
            let mut mask = Mask::new(secrets.iter().map(String::as_str));
            let mut shown: Vec<u8> = chunks.iter().flat_map(|chunk| mask.apply(chunk.as_bytes(), false)).collect();
            shown.extend(mask.apply(&[], true));
            let (shown, whole) = (String::from_utf8(shown).unwrap(), chunks.concat());
            prop_assert!(!secrets.iter().any(|secret| shown.contains(secret)));
            prop_assert_eq!(shown.matches('d').count(), whole.matches('d').count());
            prop_assert!(shown == whole || secrets.iter().any(|secret| whole.contains(secret)));
        }
    }
}
