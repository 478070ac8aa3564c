//! Which of several providers gets a call. It reads no clock, and takes its chance as an argument.

use std::time::Duration;

/// A provider's share of calls falls with this power of its cost: twice the cost, a sixteenth of the calls.
const PREFERENCE: i32 = 4;

/// One that costs up to this many times the best is asked before a call is put in line.
const GOOD_ENOUGH: f32 = 10.0;

#[derive(Clone, Copy, Debug, Default)]
pub struct Contender {
    /// `None` until something is known of it.
    pub cost: Option<f32>,
    pub slots: u32,
    /// As far as this sidecar knows.
    pub in_flight: u32,
    /// It has just said that it has no free slot, or this sidecar alone fills them.
    pub is_full: bool,
    /// Calls that went elsewhere since its figures were last fresh, and how long ago that was.
    pub passed_over: u32,
    pub unseen_for: Duration,
    /// It is new, or its last call went clearly better than expected.
    pub is_promising: bool,
}

#[derive(Debug, PartialEq)]
pub struct Pick {
    pub index: usize,
    /// Another good one may be idle, so this one should refuse the call rather than put it in line.
    pub only_if_free: bool,
}

impl Contender {
    /// About one call in a hundred at most, so that one that is still bad does little harm.
    fn deserves_a_try(&self, rivals: usize) -> bool {
        let is_due = self.passed_over as usize >= (25 * rivals).max(100) && self.unseen_for >= Duration::from_secs(1);
        self.is_promising || is_due || (self.passed_over >= 10 && self.unseen_for >= Duration::from_secs(60))
    }
}

/// `chance` is from 0 to 1.
pub fn pick(contenders: &[Contender], chance: f32) -> Pick {
    let best = contenders.iter().filter_map(|each| each.cost).min_by(f32::total_cmp).unwrap_or(1.0);
    let cost = |each: &Contender| each.cost.unwrap_or(best);
    let is_good_and_free = |each: &Contender| !each.is_full && cost(each) <= best * GOOD_ENOUGH;
    let free = contenders.iter().filter(|each| is_good_and_free(each)).count();
    if let Some(index) = contenders.iter().position(|each| !each.is_full && each.deserves_a_try(contenders.len())) {
        return Pick { index, only_if_free: true };
    }
    let share = |each: &Contender| {
        let ahead = (each.in_flight + 1).saturating_sub(each.slots).max(each.is_full.into());
        let waiting = 1.0 + ahead as f32 / each.slots.max(1) as f32;
        if free == 0 || is_good_and_free(each) { (best / (cost(each) * waiting)).powi(PREFERENCE) } else { 0.0 }
    };
    let mut left = chance * contenders.iter().map(share).sum::<f32>();
    let mut index = 0;
    for (at, share) in contenders.iter().map(share).enumerate().filter(|(_, share)| *share > 0.0) {
        (index, left) = (at, left - share);
        if left < 0.0 {
            break;
        }
    }
    Pick {
        index,
        only_if_free: free > 0 && contenders.iter().filter(|each| cost(each) <= best * GOOD_ENOUGH).count() > 1,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn costing(cost: f32) -> Contender {
        Contender { cost: Some(cost), slots: 4, ..Default::default() }
    }

    fn shares<const N: usize>(contenders: [Contender; N]) -> [usize; N] {
        let picks: Vec<_> = (0..1000).map(|step| pick(&contenders, step as f32 / 1000.0).index).collect();
        std::array::from_fn(|index| picks.iter().filter(|picked| **picked == index).count())
    }

    #[test]
    fn equals_share_and_the_best_gets_most() {
        assert_eq!(shares([costing(10.0), costing(10.0)]), [500, 500]);
        assert_eq!(shares([costing(200.0), costing(10.0), costing(20.0)]), [0, 942, 58]);
    }

    #[test]
    fn a_full_one_is_passed_over_for_a_good_one_but_not_for_a_bad_one() {
        let full = Contender { is_full: true, in_flight: 4, ..costing(10.0) };
        assert_eq!(shares([full, costing(50.0)]), [0, 1000]);
        assert_eq!(pick(&[full, costing(9000.0)], 0.5), Pick { index: 0, only_if_free: false });
    }

    #[test]
    fn a_shunned_one_is_tried_now_and_then() {
        let shunned = |passed_over| Contender { passed_over, unseen_for: Duration::from_secs(2), ..costing(9000.0) };
        assert_eq!(shares([costing(10.0), shunned(99)]), [1000, 0]);
        assert_eq!(shares([costing(10.0), shunned(100)]), [0, 1000]);
    }
}
