//! Discovery: the live providers that fit a query, best first.

use reach_schemas::{Capability, CapabilityName, DiscoverQuery, Discovered, Match, Provider};

use super::{
    Ranking,
    stats::score,
    terms::{NameQuery, terms},
};
use crate::{
    access::{Sender, scope},
    registry::{Directory, Instance, letters},
};

const DEFAULT_LIMIT: usize = 50;

struct Hit<'d> {
    instance: &'d Instance,
    capability: &'d Capability,
    matched: Match,
    /// Slips in the name, then terms of `q` that are missing.
    misfit: (usize, usize),
    is_allowed: bool,
}

/// What narrows a search beyond the name.
struct Filter<'q> {
    /// Each with its letters, which rule most texts out at once.
    terms: Vec<(u64, String)>,
    has_text: bool,
    tags: Vec<&'q str>,
    fields: Vec<&'q str>,
}

impl<'q> Filter<'q> {
    fn new(query: &'q DiscoverQuery) -> Self {
        let list = |text: &'q Option<String>| {
            text.iter().flat_map(|text| text.split(',')).map(str::trim).filter(|item| !item.is_empty()).collect()
        };
        let text = query.q.as_deref().unwrap_or_default().trim();
        let terms = terms(text).into_iter().map(|term| (letters(&term), term)).collect();
        Self { terms, has_text: !text.is_empty(), tags: list(&query.tag), fields: list(&query.fields) }
    }

    /// How many terms it lacks, or `None` if it does not fit at all.
    fn missing_terms(&self, instance: &Instance, index: usize) -> Option<usize> {
        if !self.has_text && self.tags.is_empty() && self.fields.is_empty() {
            return Some(0);
        }
        let (manifest, blurb) = (instance.manifest(), &instance.blurbs()[index]);
        let found = self
            .terms
            .iter()
            .filter(|(letters, term)| letters & !blurb.letters == 0 && blurb.text.contains(term))
            .count();
        let tags = || manifest.agent.tags.iter().chain(&manifest.capabilities[index].tags);
        let fits = (found > 0 || !self.has_text)
            && self.tags.iter().all(|wanted| tags().any(|tag| tag.eq_ignore_ascii_case(wanted)))
            && self.fields.iter().all(|wanted| blurb.fields.iter().any(|field| field == wanted));
        fits.then_some(self.terms.len() - found)
    }
}

impl Ranking {
    pub fn discover(&self, query: &DiscoverQuery, sender: &Sender) -> Discovered {
        let (directory, filter) = (self.registry.directory(), Filter::new(query));
        let wanted = NameQuery::new(query.capability.as_deref().unwrap_or_default());
        let mut hits =
            self.hits(&directory, &filter, sender, |name, letters| Some((wanted.whole_or_part(name, letters)?, 0)));
        if hits.is_empty() && query.capability.is_some() {
            let words = &mut Default::default();
            hits = self.hits(&directory, &filter, sender, |name, letters| {
                Some((Match::Near, wanted.slips_from(name, letters, words)?))
            });
        }
        // One common word out of many is no match beside a capability that has them all.
        let most_found = hits.iter().map(|hit| filter.terms.len() - hit.misfit.1).max().unwrap_or(0);
        hits.retain(|hit| 2 * (filter.terms.len() - hit.misfit.1) >= most_found);
        let hidden = hits.iter().filter(|hit| !hit.is_allowed).count();

        let scoreboard = self.scoreboard(&directory);
        let stats = |hit: &Hit<'_>| scoreboard.stats(hit.instance.agent(), Some(&hit.capability.name));
        let mut ranked: Vec<_> =
            hits.iter().filter(|hit| hit.is_allowed).map(|hit| (score(&stats(hit)), hit)).collect();
        let order = |(a_score, a): &(f64, &Hit<'_>), (b_score, b): &(f64, &Hit<'_>)| {
            let by_name = || (&a.capability.name, a.instance.agent()).cmp(&(&b.capability.name, b.instance.agent()));
            (a.matched, a.misfit).cmp(&(b.matched, b.misfit)).then(b_score.total_cmp(a_score)).then_with(by_name)
        };
        let limit = query.limit.unwrap_or(DEFAULT_LIMIT);
        if limit < ranked.len() {
            ranked.select_nth_unstable_by(limit, order);
            ranked.truncate(limit);
        }
        ranked.sort_by(order);
        let provider = |(score, hit): (f64, &Hit<'_>)| Provider {
            agent_id: hit.instance.agent().clone(),
            capability: hit.capability.name.clone(),
            input_schema: hit.capability.input_schema.clone(),
            description: hit.capability.description.clone(),
            matched: if filter.has_text && query.capability.is_none() { Match::Text } else { hit.matched },
            score,
            stats: stats(hit),
        };
        Discovered { agents: ranked.into_iter().map(provider).collect(), hidden }
    }

    /// One for each agent and capability: an instance that `sender` may call, if there is one.
    fn hits<'d>(
        &self,
        directory: &'d Directory,
        filter: &Filter<'_>,
        sender: &Sender,
        mut by_name: impl FnMut(&str, u64) -> Option<(Match, usize)>,
    ) -> Vec<Hit<'d>> {
        let (mut hits, now) = (Vec::new(), self.registry.now());
        for (name, offer) in directory.offers() {
            let Some((matched, slips)) = by_name(name.as_str(), offer.letters) else { continue };
            let hit = |instance: &'d Instance, name: &CapabilityName| {
                let manifest = instance.manifest();
                let index = manifest.capabilities.iter().position(|capability| capability.name == *name)?;
                let (capability, misfit) =
                    (&manifest.capabilities[index], (slips, filter.missing_terms(instance, index)?));
                Some(Hit {
                    instance,
                    capability,
                    matched,
                    misfit,
                    is_allowed: scope::permits(manifest, Some(capability), sender),
                })
            };
            let is_reserved = self.registry.is_reserved(directory, name);
            let may_serve = |instance: &Instance| {
                instance.lease.is_verified() || !(is_reserved || self.registry.is_ousted(instance))
            };
            for instances in offer.providers.values() {
                let live = instances.iter().filter(|instance| instance.is_live(now) && may_serve(instance));
                hits.extend(live.filter_map(|instance| hit(instance, name)).max_by_key(|hit| hit.is_allowed));
            }
        }
        hits
    }
}
