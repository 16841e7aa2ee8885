//! Which of our NICs to try with which of a peer's, and when. No I/O and no clock: the control
//! thread of the side that leads owns it.

use std::net::IpAddr;
use std::time::{Duration, Instant};

use super::message::{NicInfo, Pair};

const FIRST_BACK_OFF: Duration = Duration::from_millis(50);

/// For a pair that has worked, and for any pair while the peer is cut off.
const LONGEST_BACK_OFF: Duration = Duration::from_secs(1);

/// A pair that has never worked may be on two networks, and is not worth a try every second.
const LONGEST_UNPROVEN_BACK_OFF: Duration = Duration::from_secs(60);

/// Failures in a row, over about 2.5 s, before a new peer does without verbs.
const SET_UP_TRIES: u32 = 7;

/// A link that fails sooner than this has flapped.
const STEADY: Duration = Duration::from_secs(60);

/// After a pair's second flap in a row, and doubling from there. Each failure holds transfers up
/// until the NIC has given up, so a bad pair is worse than none.
const FIRST_FLAP_BACK_OFF: Duration = Duration::from_millis(250);
const LONGEST_FLAP_BACK_OFF: Duration = Duration::from_secs(16);

/// The links of one pair of NICs.
#[derive(Clone, Copy, Default)]
pub(super) struct Usage {
    pub live: usize,
    pub building: usize,
}

struct Candidate {
    pair: Pair,
    is_proven: bool,
    failures: u32,
    /// The last failure, until the pair works or a port comes up.
    failed_at: Option<Instant>,
    /// Whether the last failure was one that only other settings can end.
    is_misconfigured: bool,
    /// How many links in a row have passed their probe and then flapped, and when the last did.
    flaps: Option<(u32, Instant)>,
}

pub(super) struct Pairing {
    /// The likeliest first.
    candidates: Vec<Candidate>,
    links_per_pair: usize,
    /// Whether TCP serves the peer meanwhile, so that having no link is no hurry.
    pub has_tcp: bool,
    /// The end of the first back-off, as of the last call of `next`.
    next_due: Option<Instant>,
}

impl Pairing {
    pub fn new(ours: &[NicInfo], theirs: &[NicInfo], links_per_pair: usize) -> Self {
        let mut pairs: Vec<Pair> = (0..ours.len() as u8)
            .flat_map(|leader| {
                (0..theirs.len() as u8).map(move |follower| Pair { leader, follower })
            })
            .collect();
        let nics_of = |pair: &Pair| (&ours[pair.leader as usize], &theirs[pair.follower as usize]);
        pairs.retain(|pair| nics_of(pair).0.may_reach(nics_of(pair).1));
        pairs.sort_by_key(|pair| {
            let (ours, theirs) = nics_of(pair);
            (!share_subnet(ours, theirs), pair.leader.abs_diff(pair.follower))
        });
        let candidate = |pair| Candidate {
            pair,
            is_proven: false,
            failures: 0,
            failed_at: None,
            is_misconfigured: false,
            flaps: None,
        };
        Self {
            candidates: pairs.into_iter().map(candidate).collect(),
            links_per_pair,
            has_tcp: false,
            next_due: None,
        }
    }

    /// The pair on which to build one more link now.
    pub fn next(&mut self, now: Instant, usage: impl Fn(Pair) -> Usage) -> Option<Pair> {
        self.next_due = self.wanted(&usage).filter_map(|(_, due)| due).min();
        let due = self.wanted(&usage).filter(|&(_, due)| due.is_none_or(|due| due <= now));
        let best = due.min_by_key(|(candidate, _)| (!candidate.is_proven, candidate.failures));
        best.map(|(candidate, _)| candidate.pair)
    }

    /// Whether a back-off may have ended. It is cheap, where `next` looks at every rival.
    pub fn is_due(&self, now: Instant) -> bool {
        self.next_due.is_some_and(|due| due <= now)
    }

    /// Whether a link that has passed its probe may join the live ones.
    pub fn has_room(&self, pair: Pair, usage: impl Fn(Pair) -> Usage) -> bool {
        usage(pair).live < self.links_per_pair
            && self.rivals(pair).all(|rival| usage(rival.pair).live == 0)
    }

    /// Whether every pair has been tried enough, and none has worked.
    pub fn is_exhausted(&self) -> bool {
        self.candidates.iter().all(|candidate| {
            !candidate.is_proven
                && (candidate.is_misconfigured || candidate.failures >= SET_UP_TRIES)
        })
    }

    fn candidate(&mut self, pair: Pair) -> &mut Candidate {
        let found = self.candidates.iter_mut().find(|candidate| candidate.pair == pair);
        found.expect("every attempt is on one of these pairs")
    }

    /// A link has passed its probe.
    pub fn worked(&mut self, pair: Pair) {
        let candidate = self.candidate(pair);
        (candidate.is_proven, candidate.failures, candidate.failed_at) = (true, 0, None);
    }

    /// An attempt has failed.
    pub fn failed(&mut self, pair: Pair, is_misconfigured: bool, now: Instant) {
        let candidate = self.candidate(pair);
        candidate.failures = candidate.failures.saturating_add(1);
        (candidate.failed_at, candidate.is_misconfigured) = (Some(now), is_misconfigured);
    }

    /// A link has failed, after it had been in use for this long.
    pub fn lost(&mut self, pair: Pair, after: Duration, now: Instant) {
        let flaps = &mut self.candidate(pair).flaps;
        let count = flaps.map_or(0, |(count, _)| count).saturating_add(1);
        *flaps = (after < STEADY).then_some((count, now));
    }

    /// Ends the back-off of these pairs, since a port has come up.
    pub fn hasten(&mut self, is_affected: impl Fn(Pair) -> bool) {
        for candidate in self.candidates.iter_mut().filter(|candidate| is_affected(candidate.pair))
        {
            (candidate.failures, candidate.failed_at, candidate.flaps) = (0, None, None);
        }
    }

    /// The pairs that lack a link and whose NICs are free, each with the end of its back-off.
    fn wanted<'a>(
        &'a self,
        usage: &'a impl Fn(Pair) -> Usage,
    ) -> impl Iterator<Item = (&'a Candidate, Option<Instant>)> {
        let pairs = self.candidates.iter().map(|candidate| candidate.pair);
        let in_use: Vec<Pair> = pairs.filter(|&pair| usage(pair).live > 0).collect();
        let is_cut_off = in_use.is_empty() && !self.has_tcp;
        let is_free = move |pair: Pair| !in_use.iter().any(|&other| are_rivals(pair, other));
        let is_wanted = move |candidate: &&Candidate| {
            let Usage { live, building } = usage(candidate.pair);
            // One link finds out whether a pair works, and only then come the others.
            let links = if live > 0 { self.links_per_pair } else { 1 };
            let is_in_the_way = |rival: &Candidate| match (candidate.is_proven, rival.is_proven) {
                // A long shot does not keep a pair that has worked waiting.
                (true, false) => false,
                // Long shots take turns, or two that fail slowly could keep a third out for ever.
                (false, false) if rival.failures < candidate.failures && is_free(rival.pair) => {
                    true
                }
                _ => usage(rival.pair).building > 0,
            };
            live + building < links
                && is_free(candidate.pair)
                && !self.rivals(candidate.pair).any(is_in_the_way)
        };
        self.candidates.iter().filter(is_wanted).map(move |candidate| {
            let longest = match candidate.is_proven || is_cut_off {
                true => LONGEST_BACK_OFF,
                false => LONGEST_UNPROVEN_BACK_OFF,
            };
            let back_off = FIRST_BACK_OFF * (1 << candidate.failures.saturating_sub(1).min(16));
            let after_flaps = candidate.flaps.filter(|&(count, _)| count > 1).map(|(count, at)| {
                let longest = if is_cut_off { LONGEST_BACK_OFF } else { LONGEST_FLAP_BACK_OFF };
                at + (FIRST_FLAP_BACK_OFF * (1 << (count - 2).min(16))).min(longest)
            });
            (candidate, candidate.failed_at.map(|at| at + back_off.min(longest)).max(after_flaps))
        })
    }

    fn rivals(&self, pair: Pair) -> impl Iterator<Item = &Candidate> {
        self.candidates.iter().filter(move |other| are_rivals(pair, other.pair))
    }
}

/// Whether two different pairs need the same NIC.
fn are_rivals(a: Pair, b: Pair) -> bool {
    (a.leader == b.leader) != (a.follower == b.follower)
}

/// A guess, since a GID comes with no prefix length. It only orders the probes.
fn share_subnet(ours: &NicInfo, theirs: &NicInfo) -> bool {
    match [ours, theirs].map(|nic| nic.gid.map(|gid| gid.to_canonical())) {
        [Some(IpAddr::V4(a)), Some(IpAddr::V4(b))] => a.to_bits() >> 8 == b.to_bits() >> 8,
        [Some(IpAddr::V6(a)), Some(IpAddr::V6(b))] => a.to_bits() >> 64 == b.to_bits() >> 64,
        _ => false,
    }
}

#[cfg(test)]
mod tests {
    use std::collections::HashMap;
    use std::net::Ipv4Addr;

    use super::*;

    /// A NIC for each subnet, in that group if its number is 100 or more.
    fn nics(subnets: &[u8]) -> Vec<NicInfo> {
        let nic = |&subnet: &u8| NicInfo {
            name: String::new(),
            group: (subnet >= 100).then(|| subnet.to_string()),
            gid: Some(Ipv4Addr::new(10, 0, subnet, 1).to_ipv6_mapped()),
            caps: Default::default(),
        };
        subnets.iter().map(nic).collect()
    }

    /// Tries pairs in rounds until none is due, and returns the live links and the count of tries.
    fn settle(pairing: &mut Pairing, works: impl Fn(u8, u8) -> bool) -> (Vec<(u8, u8)>, usize) {
        let (now, mut links, mut tries) = (Instant::now(), Vec::new(), 0);
        let mut usage = HashMap::<Pair, Usage>::new();
        loop {
            let mut round = Vec::new();
            while let Some(pair) = pairing.next(now, |pair| *usage.get(&pair).unwrap_or(&NONE)) {
                usage.entry(pair).or_default().building += 1;
                round.push(pair);
            }
            if round.is_empty() {
                links.sort();
                return (links, tries);
            }
            for pair in round {
                tries += 1;
                let usage = usage.entry(pair).or_default();
                usage.building -= 1;
                if works(pair.leader, pair.follower) {
                    usage.live += 1;
                    pairing.worked(pair);
                    links.push((pair.leader, pair.follower));
                } else {
                    pairing.failed(pair, false, now);
                }
            }
        }
    }

    const NONE: Usage = Usage { live: 0, building: 0 };

    #[test]
    fn the_subnet_counts_first_and_then_the_position() {
        let pairs =
            |ours, theirs| settle(&mut Pairing::new(&nics(ours), &nics(theirs), 1), |_, _| true);
        assert_eq!(pairs(&[1, 2], &[2, 1]), (vec![(0, 1), (1, 0)], 2));
        assert_eq!(pairs(&[1, 2, 3], &[4, 5, 6]), (vec![(0, 0), (1, 1), (2, 2)], 3));
        assert_eq!(pairs(&[1], &[2, 1, 3]), (vec![(0, 1)], 1));
    }

    #[test]
    fn probing_finds_crossed_cables_and_builds_every_link_of_a_pair() {
        let mut pairing = Pairing::new(&nics(&[1, 1]), &nics(&[1, 1]), 2);
        let links = vec![(0, 1), (0, 1), (1, 0), (1, 0)];
        assert_eq!(settle(&mut pairing, |ours, theirs| ours != theirs), (links, 6));
    }

    #[test]
    fn a_pair_that_failed_waits_for_those_that_were_never_tried() {
        let (now, pair) = (Instant::now(), |leader, follower| Pair { leader, follower });
        let mut pairing = Pairing::new(&nics(&[1, 1]), &nics(&[1, 1]), 1);
        pairing.failed(pair(0, 0), false, now);
        let still_busy = |at| Usage { live: 0, building: usize::from(at == pair(1, 1)) };
        assert_eq!(pairing.next(now + LONGEST_BACK_OFF, still_busy), None);
        pairing.failed(pair(1, 1), false, now);
        assert_eq!(pairing.next(now + LONGEST_BACK_OFF, |_| NONE), Some(pair(0, 1)));
    }

    #[test]
    fn groups_forbid_other_pairs() {
        let mut pairing = Pairing::new(&nics(&[100, 101, 1]), &nics(&[101, 102]), 1);
        assert_eq!(settle(&mut pairing, |_, _| true), (vec![(1, 0)], 1));
        assert!(Pairing::new(&nics(&[100]), &nics(&[1]), 1).is_exhausted());
    }

    #[test]
    fn a_dead_pair_is_tried_within_a_second_and_at_once_when_a_port_comes_up() {
        let (now, pair) = (Instant::now(), Pair { leader: 0, follower: 0 });
        let mut pairing = Pairing::new(&nics(&[1]), &nics(&[1]), 1);
        pairing.worked(pair);
        (0..100).for_each(|_| pairing.failed(pair, false, now));
        assert!(!pairing.is_exhausted());
        assert_eq!(pairing.next(now, |_| NONE), None);
        assert!(!pairing.is_due(now) && pairing.is_due(now + LONGEST_BACK_OFF));
        pairing.hasten(|_| true);
        assert_eq!(pairing.next(now, |_| NONE), Some(pair));
    }

    #[test]
    fn flaps_back_off_for_longer_beside_a_link_that_works_until_one_link_lasts() {
        let (now, pair) = (Instant::now(), Pair { leader: 0, follower: 0 });
        let mut pairing = Pairing::new(&nics(&[100, 101]), &nics(&[100, 101]), 1);
        let other_works = |at| Usage { live: usize::from(at != pair), building: 0 };
        for flaps in 1..100 {
            pairing.worked(pair);
            pairing.lost(pair, Duration::ZERO, now);
            assert_eq!(pairing.next(now, other_works).is_some(), flaps == 1);
        }
        assert_eq!(pairing.next(now + LONGEST_FLAP_BACK_OFF / 2, other_works), None);
        assert_eq!(pairing.next(now + LONGEST_FLAP_BACK_OFF, other_works), Some(pair));
        assert_eq!(pairing.next(now + LONGEST_BACK_OFF, |_| NONE), Some(pair));
        pairing.lost(pair, STEADY, now);
        assert_eq!(pairing.next(now, other_works), Some(pair));
    }
}
