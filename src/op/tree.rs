//! An ordered set of operations, linked through them, so that it allocates nothing.
//!
//! It is a treap: a search tree that is also a heap by a hash, which keeps its depth logarithmic.

use std::ops::IndexMut;

use super::slab::{Node, Op, OpId};

pub(crate) type Key = (u64, u64);

/// Where the operations are.
pub(crate) trait Table: IndexMut<OpId, Output = Op> {}

/// Which of its nodes links an operation into a tree. It is in one tree of each role at most.
#[derive(Clone, Copy)]
pub(crate) enum Role {
    Timer,
    Gate,
    Line,
}

/// The finalizer of SplitMix64.
fn priority(node: Node) -> u64 {
    let mix = |word: u64, shift: u32, factor| (word ^ word >> shift).wrapping_mul(factor);
    mix(mix(node.rank.1, 30, 0xbf58_476d_1ce4_e5b9), 27, 0x94d0_49bb_1331_11eb)
}

#[derive(Clone, Copy)]
pub(crate) struct Tree {
    root: Option<OpId>,
    role: Role,
    inserted: u64,
}

impl Tree {
    pub fn new(role: Role) -> Self {
        Self { root: None, role, inserted: 0 }
    }

    #[inline(always)]
    pub fn is_empty(&self) -> bool {
        self.root.is_none()
    }

    /// A number above all that it has given before the last insertion.
    pub fn next_number(&self) -> u64 {
        self.inserted + 1
    }

    fn node<'a>(&self, ops: &'a mut impl Table, id: OpId) -> &'a mut Node {
        &mut ops[id].nodes[self.role as usize]
    }

    pub fn key(&self, ops: &impl Table, id: OpId) -> Key {
        ops[id].nodes[self.role as usize].rank.0
    }

    /// The oldest operation with the lowest key from `least` up.
    pub fn first_from(&self, ops: &impl Table, least: Key) -> Option<(Key, OpId)> {
        let (mut at, mut found) = (self.root, None);
        while let Some(id) = at {
            let Node { rank: (key, _), lower, higher } = ops[id].nodes[self.role as usize];
            (at, found) = if key < least { (higher, found) } else { (lower, Some((key, id))) };
        }
        found
    }

    pub fn first(&self, ops: &impl Table) -> Option<(Key, OpId)> {
        self.first_from(ops, (0, 0))
    }

    pub fn insert(&mut self, ops: &mut impl Table, id: OpId, key: Key) {
        self.inserted += 1;
        let rank = (key, self.inserted);
        *self.node(ops, id) = Node { rank, lower: None, higher: None };
        let (lower, higher) = self.split(ops, self.root, rank);
        let lower = self.join(ops, lower, Some(id));
        self.root = self.join(ops, lower, higher);
    }

    /// `id` is in this tree.
    pub fn remove(&mut self, ops: &mut impl Table, id: OpId) {
        let (key, number) = self.node(ops, id).rank;
        let (lower, rest) = self.split(ops, self.root, (key, number));
        let (removed, higher) = self.split(ops, rest, (key, number + 1));
        debug_assert_eq!(removed, Some(id));
        self.root = self.join(ops, lower, higher);
    }

    /// Into those below `rank`, and the others.
    fn split(
        &self,
        ops: &mut impl Table,
        top: Option<OpId>,
        rank: (Key, u64),
    ) -> (Option<OpId>, Option<OpId>) {
        let Some(id) = top else { return (None, None) };
        let node = *self.node(ops, id);
        if node.rank < rank {
            let (lower, higher) = self.split(ops, node.higher, rank);
            self.node(ops, id).higher = lower;
            (top, higher)
        } else {
            let (lower, higher) = self.split(ops, node.lower, rank);
            self.node(ops, id).lower = higher;
            (lower, top)
        }
    }

    /// All of `lower` ranks below all of `higher`.
    fn join(
        &self,
        ops: &mut impl Table,
        lower: Option<OpId>,
        higher: Option<OpId>,
    ) -> Option<OpId> {
        let (Some(low), Some(high)) = (lower, higher) else { return lower.or(higher) };
        let (below, above) = (*self.node(ops, low), *self.node(ops, high));
        if priority(below) > priority(above) {
            self.node(ops, low).higher = self.join(ops, below.higher, higher);
            lower
        } else {
            self.node(ops, high).lower = self.join(ops, lower, above.lower);
            higher
        }
    }
}

#[cfg(all(test, not(spinlane_loom)))]
mod tests {
    use std::collections::BTreeMap;

    use super::*;
    use crate::op::Ops;
    use crate::op::slab::Slab;

    fn depth(ops: &Ops, top: Option<OpId>) -> usize {
        let node = |id: OpId| ops[id].nodes[Role::Gate as usize];
        top.map_or(0, |id| 1 + depth(ops, node(id).lower).max(depth(ops, node(id).higher)))
    }

    #[test]
    fn it_agrees_with_a_sorted_map() {
        let (slab, mut ops, mut tree) = (Slab::new(200), Ops::new(), Tree::new(Role::Gate));
        let (mut model, mut ranks) = (BTreeMap::new(), [None; 200]);
        let mut random = fastrand::Rng::with_seed(1);
        for step in 0..20_000 {
            let (slot, key) = (random.usize(..200), (random.u64(..8), random.u64(..8)));
            if let Some(rank) = ranks[slot].take() {
                tree.remove(&mut ops, model.remove(&rank).unwrap());
            } else {
                tree.insert(&mut ops, slab.id(slot), key);
                model.insert(*ranks[slot].insert((key, step)), slab.id(slot));
            }
            let expected = model.range((key, 0)..).next().map(|(rank, &id)| (rank.0, id));
            assert_eq!(tree.first_from(&ops, key), expected);
        }
    }

    #[test]
    fn keys_in_order_leave_it_shallow() {
        let (slab, mut ops, mut tree) = (Slab::new(1 << 15), Ops::new(), Tree::new(Role::Gate));
        (0..slab.len()).for_each(|slot| tree.insert(&mut ops, slab.id(slot), (0, 0)));
        assert!(depth(&ops, tree.root) < 64);
    }
}
