//! NIXL's descriptor lists as one plan for each pair of registrations. Plain data.

use std::collections::HashMap;
use std::ops::Range;

use super::failure::Outcome;
use crate::Plan;

/// Names a registration among those of all agents, and is never used again.
///
/// NIXL carries it in place of a pointer. A list that outlives its memory then finds nothing.
pub type Key = u64;

/// NIXL's `nixlMetaDesc`.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct Piece {
    address: u64,
    len: u64,
    device: u64,
    key: Key,
}

/// What a request moves between one of our registrations and one of the other agent's.
pub struct Part {
    pub local: Key,
    pub remote: Key,
    pub plan: Plan,
}

pub struct Transfer {
    pub is_write: bool,
    pub parts: Vec<Part>,
}

/// The pieces of two lists that lie in one pair of registrations, as runs of their indices.
pub struct Group {
    pub keys: [Key; 2],
    runs: Vec<Range<usize>>,
}

impl Group {
    /// Sorts out two lists of equal length.
    pub fn all(local: &[Piece], remote: &[Piece]) -> Vec<Self> {
        let (mut groups, mut places) = (Vec::<Self>::new(), HashMap::new());
        let (mut start, mut next) = (0, 0);
        while start < local.len() {
            let keys = [local[start].key, remote[start].key];
            let rest = local[start..].iter().zip(&remote[start..]);
            let end = start + rest.take_while(|(near, far)| [near.key, far.key] == keys).count();
            // A list that goes page by page meets the layers in the same order each time.
            if groups.get(next).is_none_or(|group| group.keys != keys) {
                next = *places.entry(keys).or_insert_with(|| {
                    groups.push(Self { keys, runs: Vec::new() });
                    groups.len() - 1
                });
            }
            groups[next].runs.push(start..end);
            (start, next) = (end, next + 1);
        }
        groups
    }

    /// Its plan, given where the two registrations start.
    pub fn part(
        &self,
        [local, remote]: [&[Piece]; 2],
        [local_start, remote_start]: [u64; 2],
        is_write: bool,
    ) -> Outcome<Part> {
        let range = |(near, far): (&Piece, &Piece)| {
            let here = near.address.wrapping_sub(local_start);
            let there = far.address.wrapping_sub(remote_start);
            if is_write { (here, there, near.len) } else { (there, here, near.len) }
        };
        let ranges = |run: &Range<usize>| local[run.clone()].iter().zip(&remote[run.clone()]);
        let plan = match &self.runs[..] {
            // Its length is known, so the plan is allocated once.
            [run] => Plan::ranges(ranges(run).map(range)),
            runs => Plan::ranges(runs.iter().flat_map(ranges).map(range)),
        }?;
        Ok(Part { local: self.keys[0], remote: self.keys[1], plan })
    }
}
