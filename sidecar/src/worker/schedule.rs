//! Which waiting job starts next, and on which cards. Nothing here waits or reads a clock.
//!
//! A job that lacks cards lets later ones pass for as long as it would have to wait without them too. Once only
//! later jobs stand in its way, the free cards are kept for it. So gaps are filled, and nothing starves.

use std::cmp::Reverse;

use reach_schemas::Gpu;

use crate::jobs::{Demand, Offer, Rank, misfit};

/// Who has a card.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Use {
    Free,
    Job(Rank),
    /// Another worker's job; or perhaps nobody, as the card has not been looked at lately.
    Unsure,
    Outsider,
}

#[derive(Debug)]
pub struct Placement {
    pub rank: Rank,
    /// Indices into the offer's sites, and into that site's cards.
    pub site: usize,
    pub cards: Vec<usize>,
}

/// `uses` has an entry for each card of each site. `waiting` need only hold the first job of each demand.
pub fn pick(offer: &Offer, uses: &[Vec<Use>], mut waiting: Vec<(Rank, &Demand)>) -> Option<Placement> {
    if offer.worker.running >= offer.worker.slots {
        return None;
    }
    waiting.sort_by_key(|(rank, _)| *rank);
    let mut kept: Vec<Vec<bool>> = uses.iter().map(|cards| vec![false; cards.len()]).collect();
    for (rank, demand) in waiting {
        let sites = offer.worker.sites.iter().enumerate().filter(|(_, site)| misfit(offer, site, demand).is_none());
        let mut to_keep = Vec::new();
        for (site, cards) in sites.map(|(index, site)| (index, &site.gpus)) {
            let use_of = |card: &usize| match uses[site][*card] {
                Use::Free if !has_room(&cards[*card], demand) => Use::Outsider,
                found => found,
            };
            let suitable = (0..cards.len()).filter(|card| demand.suits(&cards[*card]) && !kept[site][*card]);
            let mut free: Vec<_> = suitable.clone().filter(|card| use_of(card) == Use::Free).collect();
            if free.len() >= demand.gpus {
                free.sort_by_key(|card| Reverse(cards[*card].memory_free_mib));
                free.truncate(demand.gpus);
                free.sort();
                return Some(Placement { rank, site, cards: free });
            }
            let is_within_reach = |card: &usize| match use_of(card) {
                Use::Free | Use::Unsure => true,
                Use::Job(holder) => holder > rank,
                Use::Outsider => false,
            };
            if suitable.filter(is_within_reach).count() >= demand.gpus {
                to_keep.extend(free.into_iter().map(|card| (site, card)));
            }
        }
        to_keep.into_iter().for_each(|(site, card)| kept[site][card] = true);
    }
    None
}

/// The driver keeps a little of every card for itself.
fn has_room(card: &Gpu, demand: &Demand) -> bool {
    card.memory_free_mib.zip(demand.gpu_memory).is_none_or(|(free, wanted)| free << 20 >= wanted.0 / 10 * 9)
}

#[cfg(test)]
mod tests {
    use proptest::{prelude::*, test_runner::RngSeed};
    use reach_schemas::{DeviceId, GpuState, Name, SandboxKind, Seconds, Site, Size, TaskId, WorkerView};

    use super::*;

    const GIB: u64 = 1 << 30;

    #[derive(Clone, Debug)]
    struct Wish {
        priority: i32,
        gpus: usize,
        needs_large: bool,
        lasts: u64,
    }

    /// One worker, stepped through time.
    struct World {
        offer: Offer,
        uses: Vec<Vec<Use>>,
        waiting: Vec<(Rank, Demand, u64)>,
        /// Each with the time at which it ends.
        running: Vec<(Rank, u64)>,
        now: u64,
        submitted: u64,
    }

    impl World {
        fn new(sites: &[Vec<bool>], slots: usize) -> Self {
            let card = |(index, is_large): (usize, &bool)| Gpu {
                device_id: DeviceId::Index(index as u32),
                uuid: String::new(),
                model: String::new(),
                memory_total_mib: Some(if *is_large { 81_559 } else { 16_376 }),
                memory_free_mib: None,
                state: GpuState::Free,
                job_id: None,
            };
            let site = |cards: &Vec<bool>| Site {
                host: None,
                sandboxes: vec![SandboxKind::Local],
                reachable: true,
                gpu_warning: None,
                paused: Vec::new(),
                gpus: cards.iter().enumerate().map(card).collect(),
            };
            let worker = WorkerView {
                name: Name::default_queue(),
                queues: vec![Name::default_queue()],
                slots,
                running: 0,
                draining: false,
                sites: sites.iter().map(site).collect(),
                mounts: Vec::new(),
                profiles: Vec::new(),
                secrets: Vec::new(),
            };
            let offer = Offer { worker, allow: Vec::new(), lasts: Seconds::new(1), tally: Default::default() };
            let uses = sites.iter().map(|cards| vec![Use::Free; cards.len()]).collect();
            Self { offer, uses, waiting: Vec::new(), running: Vec::new(), now: 0, submitted: 0 }
        }

        fn submit(&mut self, wish: &Wish) -> Rank {
            let demand = Demand {
                queue: Name::default_queue(),
                submitter: None,
                worker: None,
                host: None,
                sandbox: None,
                gpus: wish.gpus,
                gpu_memory: wish.needs_large.then_some(Size(40 * GIB)),
                gpu_model: None,
                mounts: Vec::new(),
                profile: None,
                secrets: Vec::new(),
                has_requirements: false,
                has_agents_code: false,
            };
            self.submitted += 1;
            let rank = (Reverse(wish.priority), self.submitted, TaskId(0));
            self.waiting.push((rank, demand, wish.lasts));
            rank
        }

        /// On each site, how many of the cards that suit `demand` have a use which passes `counts`.
        fn most(&self, demand: &Demand, counts: impl Fn(Use) -> bool) -> impl Iterator<Item = usize> {
            let on_site = move |(site, uses): (&Site, &Vec<Use>)| {
                site.gpus.iter().zip(uses).filter(|(card, used)| demand.suits(card) && counts(**used)).count()
            };
            self.offer.worker.sites.iter().zip(&self.uses).map(on_site)
        }

        /// Ends what is due, then starts all that can start, and checks each start.
        fn step(&mut self) {
            self.now += 1;
            for (ended, _) in self.running.extract_if(.., |(_, end)| *end <= self.now) {
                self.uses
                    .iter_mut()
                    .flatten()
                    .filter(|used| **used == Use::Job(ended))
                    .for_each(|used| *used = Use::Free);
            }
            loop {
                self.offer.worker.running = self.running.len();
                let waiting = self.waiting.iter().map(|(rank, demand, _)| (*rank, demand)).collect();
                let Some(Placement { rank, site, cards }) = pick(&self.offer, &self.uses, waiting) else { break };
                let (_, demand, lasts) =
                    self.waiting.remove(self.waiting.iter().position(|job| job.0 == rank).unwrap());
                assert!(self.running.len() < self.offer.worker.slots && cards.len() == demand.gpus);
                // The first in line is passed only if it cannot start, and never on cards that only later jobs deny it.
                if let Some((first, wanted, _)) = self.waiting.iter().filter(|job| job.0 < rank).min_by_key(|job| job.0)
                {
                    assert!(self.most(wanted, |used| used == Use::Free).all(|free| free < wanted.gpus));
                    let is_later = |used| used == Use::Free || matches!(used, Use::Job(holder) if holder > *first);
                    let is_due = self.most(wanted, is_later).nth(site).unwrap() >= wanted.gpus;
                    assert!(
                        !is_due || !cards.iter().any(|card| wanted.suits(&self.offer.worker.sites[site].gpus[*card]))
                    );
                }
                for card in cards {
                    assert!(demand.suits(&self.offer.worker.sites[site].gpus[card]));
                    assert_eq!(std::mem::replace(&mut self.uses[site][card], Use::Job(rank)), Use::Free, "given twice");
                }
                self.running.push((rank, self.now + lasts));
            }
            let has_slot = self.running.len() < self.offer.worker.slots;
            assert!(!has_slot || self.waiting.iter().all(|(_, demand, _)| demand.gpus > 0), "a CPU job waits");
        }
    }

    fn wishes() -> impl Strategy<Value = Vec<Wish>> {
        let wish = (0..3, 0..6_usize, any::<bool>(), 1..8_u64);
        prop::collection::vec(
            wish.prop_map(|(priority, gpus, needs_large, lasts)| Wish { priority, gpus, needs_large, lasts }),
            1..25,
        )
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(20_270_102), cases: 400, ..Default::default() })]

        #[test]
        fn no_card_is_given_twice_priorities_hold_and_all_that_fits_starts_under_endless_small_jobs(
            sites in prop::collection::vec(prop::collection::vec(any::<bool>(), 0..6), 1..3),
            slots in 1..10_usize,
            wishes in wishes(),
        ) {
            let mut world = World::new(&sites, slots);
            let mut watched = Vec::new();
            for tick in 0..wishes.len() * 20 + 100 {
                watched.extend(wishes.get(tick).map(|wish| world.submit(wish)));
                while world.waiting.iter().filter(|job| !watched.contains(&job.0)).count() < 4 {
                    world.submit(&Wish { priority: 0, gpus: 1, needs_large: false, lasts: 2 + world.submitted % 4 });
                }
                world.step();
            }
            for (_, demand, _) in world.waiting.iter().filter(|job| watched.contains(&job.0)) {
                prop_assert!(world.most(demand, |_| true).all(|cards| cards < demand.gpus), "it starves: {demand:?}");
            }
        }
    }

    #[test]
    fn small_jobs_fill_the_gap_beside_a_long_one_while_a_large_one_waits_for_it() {
        let mut world = World::new(&[vec![true; 4]], 8);
        let wish = |gpus, lasts| Wish { priority: 0, gpus, needs_large: false, lasts };
        let [_, large, small] = [wish(1, 100), wish(4, 1), wish(1, 1)].map(|wish| world.submit(&wish));
        world.step();
        assert!(world.running.iter().any(|job| job.0 == small) && world.waiting[0].0 == large);
    }
}
