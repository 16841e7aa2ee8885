//! Which rails are nearest to a transfer's memory at both ends, and asking for nearer ones.
//!
//! Only a peer with which that makes a difference has one. Its links are built on demand, so the
//! first transfer between two sites may have to wait for the leader's answer.

use super::rails::Rails;
use crate::memory::id::Id;
use crate::op::{Context, Transfer};
use crate::shared::{Demand, Notice};
use crate::topology::{ANYWHERE, Costs, Site};

/// A shorter transfer is no reason for a second link, and its poller, unless the first is full.
const WIDE_BYTES: u64 = 1 << 20;

/// What has been asked for between two sites.
#[derive(Clone, Copy, Default)]
struct Asked {
    /// The last demand's `is_wide`.
    is_wide: Option<bool>,
    is_answered: bool,
    /// What a link between the nearest NICs costs.
    least_cost: u16,
}

pub(crate) struct Nearest {
    peer: Id,
    /// Of our NICs, and of the peer's.
    costs: [Vec<Costs>; 2],
    /// By our site, and then by the peer's.
    asked: Vec<Vec<Asked>>,
}

impl Nearest {
    pub fn new(peer: Id, costs: [Vec<Costs>; 2]) -> Box<Self> {
        let [ours, theirs] = costs.each_ref().map(|nics| {
            let sites = nics.iter().map(|costs| costs.0.len()).max().unwrap_or(0) as Site;
            let least = |site| nics.iter().map(|costs| costs.of(site)).min().unwrap_or(0);
            Vec::from_iter((ANYWHERE..=sites).map(|site| u16::from(least(site))))
        });
        let asked = |least_cost| Asked { least_cost, ..Asked::default() };
        let row = |ours: &u16| theirs.iter().map(|theirs| asked(ours + theirs)).collect();
        Box::new(Self { peer, costs, asked: ours.iter().map(row).collect() })
    }

    /// The nearest of these rails, or `None` while a nearer one may be on its way.
    pub(super) fn among(
        &mut self,
        cx: &mut Context,
        rails: &Rails,
        transfer: &Transfer,
        able: u64,
    ) -> Option<u64> {
        let (ours, theirs) = (transfer.route.local.site, transfer.route.remote.site);
        let row = &mut self.asked[usize::from(ours)];
        // A descriptor may name a site that the peer does not have.
        let theirs = if usize::from(theirs) < row.len() { theirs } else { ANYWHERE };
        let asked = &mut row[usize::from(theirs)];
        let (mut least_cost, mut nearest, mut is_busy) = (u16::MAX, 0, true);
        for (place, (near, far), stripes) in rails.nics(able) {
            let cost =
                u16::from(self.costs[0][near].of(ours)) + u16::from(self.costs[1][far].of(theirs));
            if cost < least_cost {
                (least_cost, nearest, is_busy) = (cost, 0, true);
            }
            if cost == least_cost {
                (nearest, is_busy) = (nearest | 1 << place, is_busy && stripes > 0);
            }
        }
        if asked.is_wide != Some(true) {
            // If no rail is able, another pair of NICs may have the keys.
            let is_wide = transfer.bytes >= WIDE_BYTES
                || (is_busy && rails.any_alive() && rails.pick(nearest).is_none());
            if asked.is_wide.replace(is_wide) != Some(is_wide) {
                asked.is_answered = false;
                let demand = Demand { sites: [ours, theirs], is_wide };
                cx.notify(Notice::Demand { peer: self.peer, demand });
            }
        }
        (asked.is_answered || least_cost == asked.least_cost).then_some(nearest)
    }

    /// The links between these sites are as near as they will be for now.
    pub fn answer(&mut self, sites: [Site; 2]) {
        let [ours, theirs] = sites.map(usize::from);
        if let Some(asked) = self.asked.get_mut(ours).and_then(|row| row.get_mut(theirs)) {
            asked.is_answered = true;
        }
    }
}
