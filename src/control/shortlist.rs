//! The pairs of NICs that would serve one demand better than its links do now. It keeps no state.
//!
//! A demand is served by the live pairs that cost least. Cheaper pairs are tried for the first time
//! in order of cost, so that a far one gets a link, and its NIC a poller, only if the near ones fail.

use super::candidate::Candidate;
use super::message::Pair;
use crate::memory::keys::MAX_NICS;
use crate::shared::Demand;
use crate::topology::Costs;

/// The links of one pair of NICs.
#[derive(Clone, Copy, Default)]
pub(super) struct Usage {
    pub live: usize,
    pub building: usize,
}

pub(super) type Entry<'a> = (&'a Candidate, Usage);

/// How many pairs of large machines are tried when no link is left, besides those that have worked.
const SEARCHED_PAIRS: usize = 64;

pub(super) struct Shortlist<'a> {
    /// Those that serve the demand or would add to that, the likeliest first.
    pairs: Vec<Entry<'a>>,
    /// What the pairs cost that may now have their first try, if any may.
    frontier: Option<u16>,
    /// Whether a first try is under way or still to come.
    pub is_open: bool,
    /// Absent for a search.
    demand: Option<Demand>,
}

impl<'a> Shortlist<'a> {
    /// The demand's first site is the leader's.
    pub fn new(all: &[Entry<'a>], demand: Demand) -> Self {
        let cost = |(candidate, _): &Entry<'_>| candidate.cost(demand.sites);
        let best = all.iter().filter(|(_, usage)| usage.live > 0).map(cost).min();
        let serving = matching(all.iter().filter(|it| it.1.live > 0 && Some(cost(it)) == best));
        let least = all.iter().map(cost).min();
        let width = match demand.is_wide {
            true => matching(all.iter().filter(|it| Some(cost(it)) == least)).len(),
            false => 1,
        };
        let adds_to_them =
            |pair| serving.len() < width && serving.iter().all(|&other| !are_rivals(pair, other));
        let is_listed = |entry: &&Entry<'_>| match best {
            Some(best) if cost(entry) == best && entry.1.live > 0 => true,
            Some(best) if cost(entry) >= best && !adds_to_them(entry.0.pair) => false,
            Some(best) => cost(entry) <= best.min(u16::from(Costs::OUT_OF_REACH) - 1),
            None => true,
        };
        let pairs = Vec::from_iter(all.iter().filter(is_listed).copied());
        let untried = || pairs.iter().filter(|entry| is_untried(entry));
        let (frontier, under_way) =
            (untried().map(cost).min(), untried().filter(|(_, usage)| usage.building > 0).count());
        let taken = under_way + if frontier == best { serving.len() } else { 0 };
        let frontier = frontier.filter(|_| taken < width);
        Self { pairs, frontier, is_open: frontier.is_some() || under_way > 0, demand: Some(demand) }
    }

    /// For a peer with no link, after a failure: any pair will do, and soon.
    pub fn search(all: &[Entry<'a>], first: Demand) -> Self {
        let mut pairs = all.to_vec();
        if pairs.iter().any(|(candidate, _)| candidate.cost(first.sites) > 0) {
            // NICs in the same position are on one rail, which may be all that a fabric joins.
            pairs.sort_by_key(|(it, _)| {
                (!it.is_proven, it.pair.leader != it.pair.follower, it.cost(first.sites))
            });
            pairs.truncate(SEARCHED_PAIRS + all.iter().filter(|(it, _)| it.is_proven).count());
        }
        Self { pairs, frontier: None, is_open: true, demand: None }
    }

    pub fn has(&self, pair: Pair) -> bool {
        self.pairs.iter().any(|(candidate, _)| candidate.pair == pair)
    }

    /// The pairs that lack a link and whose NICs are free, whatever their back-off.
    pub fn wanted(&self, links_per_pair: usize) -> impl Iterator<Item = &'a Candidate> {
        // By end and NIC: whether a pair that is a long shot, and one that is not, is being built,
        // and the fewest failures of a long shot.
        let mut nics = [[([false; 2], u32::MAX); MAX_NICS]; 2];
        let ends = |pair: Pair| [(0, usize::from(pair.leader)), (1, usize::from(pair.follower))];
        let may_try = |entry: &&Entry<'_>| {
            let is_next = |demand: Demand| Some(entry.0.cost(demand.sites)) == self.frontier;
            !is_untried(entry) || self.demand.is_none_or(is_next)
        };
        for entry @ (candidate, usage) in &self.pairs {
            for (end, nic) in ends(candidate.pair) {
                let (is_building, fewest_failures) = &mut nics[end][nic];
                is_building[usize::from(candidate.is_proven)] |= usage.building > 0;
                if !candidate.is_proven && may_try(&entry) {
                    *fewest_failures = candidate.failures.min(*fewest_failures);
                }
            }
        }
        let is_wanted = move |&&(candidate, Usage { live, building }): &&Entry<'_>| {
            let is_free = |(end, nic): (usize, usize)| {
                let ([long_shot, proven], fewest_failures) = nics[end][nic];
                // A long shot does not keep a pair that has worked waiting. Long shots take turns,
                // or two that fail slowly could keep a third out for ever.
                !proven
                    && (candidate.is_proven || !long_shot && candidate.failures <= fewest_failures)
            };
            // One link finds out whether a pair works, and only then come the others.
            match live {
                0 => building == 0 && ends(candidate.pair).into_iter().all(is_free),
                _ => live + building < links_per_pair,
            }
        };
        self.pairs.iter().filter(may_try).filter(is_wanted).map(|&(candidate, _)| candidate)
    }
}

fn is_untried((candidate, usage): &Entry<'_>) -> bool {
    usage.live == 0 && !candidate.is_suspect
}

/// Each of these pairs that shares no NIC with an earlier one that is kept.
fn matching<'a>(entries: impl Iterator<Item = &'a Entry<'a>>) -> Vec<Pair> {
    entries.fold(Vec::new(), |mut kept, (candidate, _)| {
        if kept.iter().all(|&other| !are_rivals(candidate.pair, other)) {
            kept.push(candidate.pair);
        }
        kept
    })
}

/// Whether two different pairs need the same NIC.
fn are_rivals(a: Pair, b: Pair) -> bool {
    (a.leader == b.leader) != (a.follower == b.follower)
}
