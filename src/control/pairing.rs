//! Which of our NICs to try with which of a peer's, and when. No I/O and no clock: the control
//! thread of the side that leads owns it.

use std::net::IpAddr;
use std::time::{Duration, Instant};

use super::candidate::Candidate;
use super::message::{NicInfo, Pair};
use super::shortlist::{Entry, Shortlist, Usage};
use crate::shared::Demand;
use crate::topology::{ANYWHERE, Site};

/// The longest that a transfer waits for nearer links than there are: one probe that gets no
/// answer, and a little.
const LONGEST_DEMAND: Duration = Duration::from_millis(2500);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Side {
    Leader,
    Follower,
}

pub(super) struct Pairing {
    /// The likeliest first.
    candidates: Vec<Candidate>,
    /// With the leader's site first. They last as long as the peer, and the first is the primary's.
    demands: Vec<Demand>,
    /// Who waits for links between which sites, and since when.
    unanswered: Vec<(Side, [Site; 2], Instant)>,
    /// The last site of the leader, and of the follower.
    last_sites: [Site; 2],
    links_per_pair: usize,
    /// Whether TCP serves the peer meanwhile, so that having no link is no hurry.
    pub has_tcp: bool,
    /// The end of the first back-off, as of the last call of `next`.
    next_due: Option<Instant>,
}

impl Pairing {
    /// Where every NIC is as near as any other, all get links at once. Otherwise there is one link
    /// until more are demanded, near to these sites. `turn` chooses among NICs that are as near.
    pub fn new(
        [ours, theirs]: [&[NicInfo]; 2],
        links_per_pair: usize,
        (homes, turn): ([Site; 2], u8),
    ) -> Self {
        let last_sites = [ours, theirs]
            .map(|nics| nics.iter().map(|nic| nic.costs.0.len()).max().unwrap_or(0) as Site);
        let is_wide = last_sites == [ANYWHERE; 2];
        let mut pairs: Vec<Pair> = (0..ours.len() as u8)
            .flat_map(|leader| {
                (0..theirs.len() as u8).map(move |follower| Pair { leader, follower })
            })
            .collect();
        let nics_of = |pair: &Pair| (&ours[pair.leader as usize], &theirs[pair.follower as usize]);
        pairs.retain(|pair| nics_of(pair).0.may_reach(nics_of(pair).1));
        pairs.sort_by_key(|pair| {
            let (ours, theirs) = nics_of(pair);
            let turn = pair.leader ^ if is_wide { 0 } else { turn };
            (!share_subnet(ours, theirs), pair.leader ^ pair.follower, turn)
        });
        let candidate = |pair| {
            let (ours, theirs) = nics_of(&pair);
            Candidate::new(pair, [ours.costs.clone(), theirs.costs.clone()])
        };
        Self {
            candidates: pairs.into_iter().map(candidate).collect(),
            demands: vec![Demand { sites: homes, is_wide }],
            unanswered: Vec::new(),
            last_sites,
            links_per_pair,
            has_tcp: false,
            next_due: None,
        }
    }

    /// Takes a demand as that side made it, with its own site first.
    pub fn demand(&mut self, demand: Demand, side: Side, now: Instant) {
        let sites = side.sees(demand.sites);
        if (0..2).any(|end| sites[end] > self.last_sites[end]) {
            return;
        }
        match self.demands.iter_mut().find(|known| known.sites == sites) {
            Some(known) => known.is_wide |= demand.is_wide,
            None => self.demands.push(Demand { sites, ..demand }),
        }
        if !self.unanswered.iter().any(|&(who, what, _)| (who, what) == (side, sites)) {
            self.unanswered.push((side, sites, now));
        }
    }

    /// The demands to answer now, each with its sites as their side gave them.
    pub fn take_met(
        &mut self,
        now: Instant,
        usage: impl Fn(Pair) -> Usage,
    ) -> Vec<(Side, [Site; 2])> {
        if self.unanswered.is_empty() {
            return Vec::new();
        }
        let all = entries(&self.candidates, usage);
        let is_met = |&mut (_, sites, since): &mut (Side, _, Instant)| {
            let mut demands = self.demands.iter().filter(|demand| demand.sites == sites);
            now >= since + LONGEST_DEMAND || demands.all(|&it| !Shortlist::new(&all, it).is_open)
        };
        let met = self.unanswered.extract_if(.., is_met);
        met.map(|(side, sites, _)| (side, side.sees(sites))).collect()
    }

    /// The pair on which to build one more link now.
    pub fn next(&mut self, now: Instant, usage: impl Fn(Pair) -> Usage) -> Option<Pair> {
        let all = entries(&self.candidates, usage);
        let has_none = all.iter().all(|(_, usage)| usage.live == 0);
        let lists = match has_none && self.candidates.iter().any(|it| it.is_suspect) {
            true => vec![Shortlist::search(&all, self.demands[0])],
            false => self.demands.iter().map(|&demand| Shortlist::new(&all, demand)).collect(),
        };
        let wanted = lists.iter().flat_map(|list| list.wanted(self.links_per_pair));
        let wanted = Vec::from_iter(wanted.map(|it| (it, it.due(has_none && !self.has_tcp))));
        self.next_due = wanted.iter().filter_map(|&(_, due)| due).min();
        let due = wanted.iter().filter(|(_, due)| due.is_none_or(|due| due <= now));
        let best = due.min_by_key(|(candidate, _)| (!candidate.is_proven, candidate.failures));
        best.map(|(candidate, _)| candidate.pair)
    }

    /// Whether a back-off or a demand's time may have ended. It is cheap, unlike `next`.
    pub fn is_due(&self, now: Instant) -> bool {
        self.next_due.is_some_and(|due| due <= now) || !self.unanswered.is_empty()
    }

    /// Whether a link that has passed its probe may join the live ones.
    pub fn has_room(&self, pair: Pair, usage: impl Fn(Pair) -> Usage) -> bool {
        usage(pair).live < self.links_per_pair && self.is_useful(pair, usage)
    }

    /// Whether a link on this pair serves some demand, or would.
    pub fn is_useful(&self, pair: Pair, usage: impl Fn(Pair) -> Usage) -> bool {
        let all = entries(&self.candidates, usage);
        self.demands.iter().any(|&demand| Shortlist::new(&all, demand).has(pair))
    }

    /// Whether every pair has been tried enough, and none has worked.
    pub fn is_exhausted(&self) -> bool {
        self.candidates.iter().all(Candidate::is_hopeless)
    }

    fn candidate(&mut self, pair: Pair) -> &mut Candidate {
        let found = self.candidates.iter_mut().find(|candidate| candidate.pair == pair);
        found.expect("every attempt is on one of these pairs")
    }

    /// A link has passed its probe.
    pub fn worked(&mut self, pair: Pair) {
        self.candidate(pair).worked();
    }

    /// An attempt has failed.
    pub fn failed(&mut self, pair: Pair, is_misconfigured: bool, now: Instant) {
        self.candidate(pair).failed(is_misconfigured, now);
    }

    /// A link has failed, after it had been in use for this long.
    pub fn lost(&mut self, pair: Pair, after: Duration, now: Instant) {
        self.candidate(pair).lost(after, now);
    }

    /// Ends the back-off of these pairs, since a port has come up.
    pub fn hasten(&mut self, is_affected: impl Fn(Pair) -> bool) {
        self.candidates.iter_mut().filter(|it| is_affected(it.pair)).for_each(Candidate::hasten);
    }
}

impl Side {
    /// Between the leader's order of two sites and this side's, either way.
    fn sees(self, [first, second]: [Site; 2]) -> [Site; 2] {
        if self == Self::Leader { [first, second] } else { [second, first] }
    }
}

fn entries(candidates: &[Candidate], usage: impl Fn(Pair) -> Usage) -> Vec<Entry<'_>> {
    candidates.iter().map(|candidate| (candidate, usage(candidate.pair))).collect()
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

    use super::super::candidate::{LONGEST_BACK_OFF, LONGEST_FLAP_BACK_OFF, STEADY};
    use super::*;

    fn flat(ours: &[NicInfo], theirs: &[NicInfo], links_per_pair: usize) -> Pairing {
        Pairing::new([ours, theirs], links_per_pair, ([ANYWHERE; 2], 0))
    }

    /// A NIC for each subnet, in that group if its number is 100 or more.
    fn nics(subnets: &[u8]) -> Vec<NicInfo> {
        let nic = |&subnet: &u8| NicInfo {
            name: String::new(),
            costs: Default::default(),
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
        let pairs = |ours, theirs| settle(&mut flat(&nics(ours), &nics(theirs), 1), |_, _| true);
        assert_eq!(pairs(&[1, 2], &[2, 1]), (vec![(0, 1), (1, 0)], 2));
        assert_eq!(pairs(&[1, 2, 3], &[4, 5, 6]), (vec![(0, 0), (1, 1), (2, 2)], 3));
        assert_eq!(pairs(&[1], &[2, 1, 3]), (vec![(0, 1)], 1));
    }

    #[test]
    fn probing_finds_crossed_cables_and_builds_every_link_of_a_pair() {
        let mut pairing = flat(&nics(&[1, 1]), &nics(&[1, 1]), 2);
        let links = vec![(0, 1), (0, 1), (1, 0), (1, 0)];
        assert_eq!(settle(&mut pairing, |ours, theirs| ours != theirs), (links, 6));
    }

    #[test]
    fn a_pair_that_failed_waits_for_those_that_were_never_tried() {
        let (now, pair) = (Instant::now(), |leader, follower| Pair { leader, follower });
        let mut pairing = flat(&nics(&[1, 1]), &nics(&[1, 1]), 1);
        pairing.failed(pair(0, 0), false, now);
        let still_busy = |at| Usage { live: 0, building: usize::from(at == pair(1, 1)) };
        assert_eq!(pairing.next(now + LONGEST_BACK_OFF, still_busy), None);
        pairing.failed(pair(1, 1), false, now);
        assert_eq!(pairing.next(now + LONGEST_BACK_OFF, |_| NONE), Some(pair(0, 1)));
    }

    #[test]
    fn groups_forbid_other_pairs() {
        let mut pairing = flat(&nics(&[100, 101, 1]), &nics(&[101, 102]), 1);
        assert_eq!(settle(&mut pairing, |_, _| true), (vec![(1, 0)], 1));
        assert!(flat(&nics(&[100]), &nics(&[1]), 1).is_exhausted());
    }

    #[test]
    fn a_dead_pair_is_tried_within_a_second_and_at_once_when_a_port_comes_up() {
        let (now, pair) = (Instant::now(), Pair { leader: 0, follower: 0 });
        let mut pairing = flat(&nics(&[1]), &nics(&[1]), 1);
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
        let mut pairing = flat(&nics(&[100, 101]), &nics(&[100, 101]), 1);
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
