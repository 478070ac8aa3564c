//! Finding capabilities by name.

use reach_schemas::{AgentState, CapabilityName, DiscoverQuery, Discovered, Match, Provider};

use super::{Directory, Registry};
use crate::access::{Sender, scope};

const DEFAULT_LIMIT: usize = 50;

impl Registry {
    pub fn discover(&self, query: &DiscoverQuery, sender: &Sender) -> Discovered {
        let (directory, wanted) = (self.directory(), query.capability.as_deref().unwrap_or_default().trim());
        let mut found = self.providers(&directory, sender, |name| by_name(wanted, name));
        if found.agents.is_empty() && found.hidden == 0 {
            found = self.providers(&directory, sender, |name| by_spelling(wanted, name));
        }
        found.agents.sort_by(|a, b| {
            let by_name = || (&a.capability, &a.agent_id).cmp(&(&b.capability, &b.agent_id));
            a.matched.cmp(&b.matched).then(b.score.total_cmp(&a.score)).then_with(by_name)
        });
        found.agents.truncate(query.limit.unwrap_or(DEFAULT_LIMIT));
        found
    }

    fn providers(
        &self,
        directory: &Directory,
        sender: &Sender,
        matcher: impl Fn(&str) -> Option<(Match, f64)>,
    ) -> Discovered {
        let (mut found, now) = (Discovered { agents: Vec::new(), hidden: 0 }, self.now());
        let matching = |name: &'_ CapabilityName| matcher(name.as_str());
        for (name, (matched, score)) in directory.capabilities().filter_map(|name| Some((name, matching(name)?))) {
            for instances in directory.providers(name, 0) {
                let live = instances.iter().filter(|instance| instance.state(now) == AgentState::Live);
                let mut offers = live
                    .filter_map(|live| Some((live.manifest(), live.manifest().capability(name.as_str())?)))
                    .peekable();
                let is_live = offers.peek().is_some();
                match offers.find(|(manifest, capability)| scope::permits(manifest, Some(capability), sender)) {
                    Some((manifest, capability)) => found.agents.push(Provider {
                        agent_id: manifest.agent.id.clone(),
                        capability: name.clone(),
                        description: capability.description.clone(),
                        matched,
                        score,
                        stats: self.tallies.of(&manifest.agent.id, Some(name)),
                    }),
                    None => found.hidden += usize::from(is_live),
                }
            }
        }
        found
    }
}

/// The exact name, or a part of it in any case. The score is the share of the name that matched.
fn by_name(wanted: &str, name: &str) -> Option<(Match, f64)> {
    if wanted == name || wanted.is_empty() {
        return Some((Match::Exact, 1.0));
    }
    let is_part = name.as_bytes().windows(wanted.len()).any(|part| part.eq_ignore_ascii_case(wanted.as_bytes()));
    is_part.then(|| (Match::Partial, wanted.len() as f64 / name.len() as f64))
}

/// A few slips away from the name or from one of its words: one for every four letters, three at most.
fn by_spelling(wanted: &str, name: &str) -> Option<(Match, f64)> {
    let allowed = (wanted.len() / 4).clamp(usize::from(wanted.len() >= 3), 3);
    let plain = |text: &str| text.to_ascii_lowercase().replace(['-', '.', ' '], "_");
    let spellings =
        name.split(['_', '-', '.']).chain([name]).filter(|spelling| spelling.len().abs_diff(wanted.len()) <= allowed);
    let slips = spellings.map(|spelling| strsim::osa_distance(&plain(wanted), &plain(spelling))).min()?;
    (slips <= allowed).then(|| (Match::Near, 1.0 - slips as f64 / wanted.len() as f64))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn names_match_exactly_in_part_or_nearly() {
        let matched =
            |wanted| by_name(wanted, "summarize_dataset").or(by_spelling(wanted, "summarize_dataset")).map(|hit| hit.0);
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
}
