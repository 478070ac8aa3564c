//! Matching what a searcher typed against names and descriptions.

use reach_schemas::Match;

use crate::registry::letters;

const MOST_TERMS: usize = 32;
const FILLER: [&str; 22] = [
    "a", "an", "and", "any", "can", "for", "from", "i", "in", "into", "is", "it", "me", "my", "need", "of", "on", "or",
    "that", "the", "to", "with",
];

/// What is asked of a capability's name.
pub struct NameQuery {
    typed: String,
    lower: String,
    letters: u64,
    /// One for every four letters, three at most.
    slips: usize,
}

impl NameQuery {
    pub fn new(typed: &str) -> Self {
        let (typed, lower) = (typed.trim().to_owned(), typed.trim().to_ascii_lowercase());
        let slips = (lower.len() / 4).clamp(usize::from(lower.len() >= 3), 3);
        Self { letters: letters(&lower), typed, lower, slips }
    }

    /// The exact name, or a part of it in any case. `name_letters` rules most names out at once.
    pub fn whole_or_part(&self, name: &str, name_letters: u64) -> Option<Match> {
        if self.typed.is_empty() || self.typed == name {
            return Some(Match::Exact);
        }
        let is_part =
            || name.as_bytes().windows(self.lower.len()).any(|part| part.eq_ignore_ascii_case(self.lower.as_bytes()));
        (self.letters & !name_letters == 0 && is_part()).then_some(Match::Partial)
    }

    /// How many slips it is from the name or from one of its words, if that is few enough.
    pub fn slips_from(
        &self,
        name: &str,
        name_letters: u64,
        known_words: &mut foldhash::HashMap<String, usize>,
    ) -> Option<usize> {
        if (self.letters & !name_letters).count_ones() as usize > self.slips {
            return None;
        }
        let plain = |byte: u8| if byte.is_ascii_alphanumeric() { byte.to_ascii_lowercase() } else { b'_' };
        let distance =
            |text: &str| rapidfuzz::distance::osa::distance(self.lower.bytes().map(plain), text.bytes().map(plain));
        let fits = |text: &&str| text.len().abs_diff(self.lower.len()) <= self.slips;
        let by_word = name.split(['_', '-', '.']).filter(fits).map(|word| match known_words.get(word) {
            Some(known) => *known,
            None => *known_words.entry(word.into()).or_insert(distance(word)),
        });
        by_word.chain(Some(name).filter(fits).map(distance)).min().filter(|slips| *slips <= self.slips)
    }
}

/// The pieces of a query to look for in lower-case text: stems of words, and pairs of Chinese characters.
pub fn terms(query: &str) -> Vec<String> {
    let is_unspaced =
        |c: char| matches!(c, '\u{3040}'..='\u{30ff}' | '\u{3400}'..='\u{9fff}' | '\u{f900}'..='\u{faff}');
    let characters: Vec<char> = query.to_lowercase().chars().take(1000).collect();
    let runs = characters
        .split(|c| !c.is_alphanumeric())
        .flat_map(|word| word.chunk_by(|a, b| is_unspaced(*a) == is_unspaced(*b)));
    let mut terms = Vec::new();
    for run in runs {
        match is_unspaced(run[0]) {
            true => terms.extend(run.windows(run.len().min(2)).map(String::from_iter)),
            false => {
                terms.extend(Some(String::from_iter(run)).filter(|word| !FILLER.contains(&word.as_str())).map(stem))
            }
        }
    }
    terms.sort();
    terms.dedup();
    terms.truncate(MOST_TERMS);
    terms
}

/// Enough that "summaries", "summary" and "summarizing" find each other.
fn stem(word: String) -> String {
    let endings = [
        "ization", "izing", "ising", "izes", "ises", "ize", "ise", "ion", "ing", "ies", "es", "ed", "er", "s", "e", "y",
    ];
    endings
        .iter()
        .find_map(|ending| word.strip_suffix(ending).filter(|stem| stem.len() >= 4))
        .map_or(word.clone(), String::from)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn names_match_exactly_in_part_or_nearly() {
        let name = "summarize_dataset";
        let matched = |typed| {
            let query = NameQuery::new(typed);
            query
                .whole_or_part(name, letters(name))
                .or(query.slips_from(name, letters(name), &mut Default::default()).map(|_| Match::Near))
        };
        assert_eq!(matched("summarize_dataset"), Some(Match::Exact));
        for part in ["summarize", "DATASET", "Summarize_Dataset"] {
            assert_eq!(matched(part), Some(Match::Partial), "{part}");
        }
        for slip in ["sumarize_dataset", "summarise", "summarize dataset", "datsaet"] {
            assert_eq!(matched(slip), Some(Match::Near), "{slip}");
        }
        for other in ["translate", "visualize_data", "xy"] {
            assert_eq!(matched(other), None, "{other}");
        }
    }

    #[test]
    fn queries_become_stems_and_pairs() {
        assert_eq!(terms("I need the Summaries of tables"), ["summar", "tabl"]);
        assert_eq!(terms("CSV数据集, 图"), ["csv", "图", "据集", "数据"]);
    }
}
