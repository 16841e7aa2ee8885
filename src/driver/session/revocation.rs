//! Revocation: showing that no byte of a grant can land any more.
//!
//! Where the owner's own rails do all the writing, it is enough that each has *quiesced*: it has
//! seen the grant closed, and its kernels have finished.
//!
//! On verbs the peer's NIC writes too, so first the peer must stop. We send it `Revoke` and `Mark`.
//! It issues nothing more under the grant, sends a fence down each rail, and on their answers says
//! `Confirm`. If that takes longer than the grace period we shut the rails, which needs no help.
//! A rail that we open after the `Revoke` is no danger, as the peer reads the two in order.

use std::collections::VecDeque;

use super::Session;
use super::transfers::fence;
use crate::driver::bits;
use crate::driver::context::Context;
use crate::driver::hub::{Notice, Patience};
use crate::driver::marks::Defect;
use crate::driver::party::Party;
use crate::driver::rail::{Broken, Order};
use crate::error::Fault;
use crate::memory::id::Id;
use crate::transport::Link;
use crate::wire::frame::Frame;

/// Revocations are numbered from 1 as the session takes them. Each count here is such a number.
pub(super) struct Revocations {
    /// Ours that are not quiet yet, each with when it was taken.
    pending: VecDeque<(Id, u64)>,
    taken: u64,
    /// The round of quiescing: how many it covers, and the rails that have not reported.
    quiescing: Option<(u64, u64)>,
    is_verbs: bool,
    /// Indices to tell the peer of, and by index the last grant, or 0 if it is not among them.
    unsent: VecDeque<u32>,
    unsent_grants: Box<[u64]>,
    marked: u64,
    confirmed: u64,
    /// Of the peer's: its last `Mark`, the last that fences have covered, the last that we confirmed.
    their_mark: u64,
    their_fenced: u64,
    their_confirmed: u64,
    /// The round of fences: the mark that it covers, and the rails that have not answered.
    fencing: Option<(u64, u64)>,
}

impl Revocations {
    pub fn new(max_grants: usize, is_verbs: bool) -> Self {
        let told = if is_verbs { max_grants } else { 0 };
        Self {
            pending: VecDeque::with_capacity(max_grants),
            taken: 0,
            quiescing: None,
            is_verbs,
            unsent: VecDeque::with_capacity(told),
            unsent_grants: vec![0; told].into(),
            marked: 0,
            confirmed: 0,
            their_mark: 0,
            their_fenced: 0,
            their_confirmed: 0,
            fencing: None,
        }
    }

    #[inline]
    pub fn have_work(&self, party: &Party) -> bool {
        party.ledger.has_revocations() || !self.are_settled()
    }

    #[inline]
    pub fn are_settled(&self) -> bool {
        self.pending.is_empty() && self.their_fenced == self.their_mark
    }

    #[inline]
    pub fn have_frames(&self) -> bool {
        self.is_verbs && (self.marked < self.taken || self.their_confirmed < self.their_fenced)
    }

    pub fn take_mark(&mut self, number: u64) -> Result<(), Broken> {
        let is_valid = self.is_verbs && number > self.their_mark;
        self.their_mark = is_valid.then_some(number).ok_or(Broken)?;
        Ok(())
    }

    pub fn take_confirmation(&mut self, number: u64) -> Result<(), Broken> {
        let is_valid = number > self.confirmed && number <= self.marked;
        self.confirmed = is_valid.then_some(number).ok_or(Broken)?;
        Ok(())
    }

    pub fn note_quiesced(&mut self, place: usize) {
        self.quiescing.iter_mut().for_each(|(_, waiting)| *waiting &= !(1 << place));
    }

    /// The peer has seen a rail's fence, or its end of the rail is drained.
    pub fn note_fenced(&mut self, place: usize) {
        self.fencing.iter_mut().for_each(|(_, waiting)| *waiting &= !(1 << place));
    }

    /// How many are quiet.
    fn retired(&self) -> u64 {
        self.taken - self.pending.len() as u64
    }
}

impl Session {
    pub(super) fn advance_revocations(&mut self, cx: &mut Context) -> usize {
        let state = &mut self.revocations;
        let before = state.taken;
        self.party.ledger.take_revocations(|grant| {
            state.pending.push_back((grant, cx.now));
            state.taken += 1;
            if let Some(unsent) = state.unsent_grants.get_mut(grant.index())
                && std::mem::replace(unsent, grant.0) == 0
            {
                state.unsent.push_back(grant.index() as u32);
            }
        });
        (state.taken - before) as usize + self.quiesce(cx) + self.fence_for_peer(cx)
    }

    /// How many revocations the peer's NICs can no longer break.
    fn beyond_the_peer(&mut self) -> u64 {
        let state = &self.revocations;
        let opened =
            bits(self.rails.alive).filter_map(|place| self.rails.at(place).announced_after);
        opened
            .min()
            .filter(|_| !Defect::HastyRevocation.is_on())
            .unwrap_or(state.taken)
            .max(state.confirmed)
    }

    fn quiesce(&mut self, cx: &mut Context) -> usize {
        let mut work = 0;
        let state = &mut self.revocations;
        if let Some((covered, _)) = state.quiescing.take_if(|(_, waiting)| *waiting == 0) {
            let count = covered - state.retired();
            state
                .pending
                .drain(..count as usize)
                .for_each(|(grant, _)| self.party.ledger.retire(grant));
            self.party.counters.revocations.add(count);
            if self.party.ledger.is_awaited() {
                cx.notify(Notice::Retired { peer: self.peer });
            }
            work += 1;
        }
        let covered = self.beyond_the_peer();
        let state = &mut self.revocations;
        if state.quiescing.is_none() && covered > state.retired() {
            state.quiescing = Some((covered, self.rails.alive));
            bits(self.rails.alive).for_each(|place| self.rails.order(place, Order::Quiesce));
            work += 1;
        }
        work
    }

    /// Drains what we had issued before the peer's last revocations reached us.
    fn fence_for_peer(&mut self, cx: &Context) -> usize {
        let mut work = 0;
        let state = &mut self.revocations;
        if let Some((mark, _)) = state.fencing.take_if(|(_, waiting)| *waiting == 0) {
            state.their_fenced = mark;
            work += 1;
        }
        if state.fencing.is_none() && state.their_fenced < state.their_mark {
            let rails = &mut self.rails;
            let waiting = (rails.alive | rails.dead) & rails.opened & !rails.drained;
            state.fencing = Some((state.their_mark, waiting));
            bits(waiting & rails.usable())
                .for_each(|place| rails.carry(place, None, fence(None), 0, cx.now));
            work += 1;
        }
        work
    }

    /// Cuts the rails through which a revocation that is overdue could still be broken.
    pub(super) fn shut_out_overdue(&mut self, cx: &Context) -> usize {
        if self.revocations.pending.is_empty() {
            return 0;
        }
        let safe = self.beyond_the_peer().max(self.revocations.retired());
        let oldest = self.revocations.pending.get((safe - self.revocations.retired()) as usize);
        let Some(waited_ns) = oldest.map(|&(_, since)| cx.now - since) else { return 0 };
        // Cutting links may fail other work, so a grant that was merely dropped waits longer.
        let Patience { grace_ns, deadline_ns } = cx.patience;
        if waited_ns < grace_ns || (waited_ns < deadline_ns && !self.is_revocation_awaited()) {
            return 0;
        }
        let alive = self.rails.alive;
        let is_danger =
            |place: &usize| self.rails.at(*place).announced_after.is_some_and(|n| n <= safe);
        let dangers = bits(alive).filter(is_danger).fold(0, |mask, place| mask | 1 << place);
        let is_news = self.rails.shut(dangers, Fault::ShutOut);
        self.party.counters.shut_outs.add(is_news.into());
        is_news.into()
    }

    /// Whether a caller or a dropped region waits for one of this peer's grants.
    fn is_revocation_awaited(&self) -> bool {
        self.revocations.pending.iter().any(|&(grant, _)| self.party.ledger.is_urgent(grant))
    }

    /// Writes confirmations and revocations, and behind those opens new rails.
    #[cold]
    pub(super) fn write_revocations(&mut self, link: &mut dyn Link) -> usize {
        let (state, stream) = (&mut self.revocations, &mut self.stream);
        let mut work = 0;
        let mut write = |frame| {
            let is_written = stream.write(link, frame);
            work += usize::from(is_written);
            is_written
        };
        if state.their_confirmed < state.their_fenced && write(Frame::Confirm(state.their_fenced)) {
            state.their_confirmed = state.their_fenced;
        }
        while let Some(grant) =
            state.unsent.front().map(|&index| &mut state.unsent_grants[index as usize])
            && write(Frame::Revoke(Id(*grant)))
        {
            *grant = 0;
            state.unsent.pop_front();
        }
        if state.unsent.is_empty() && state.marked < state.taken && write(Frame::Mark(state.taken))
        {
            state.marked = state.taken;
        }
        for place in bits(self.rails.unannounced).filter(|_| state.unsent.is_empty()) {
            let end = self.rails.at(place);
            if write(Frame::Open(end.id())) {
                // Nothing lands through a TCP link that our own rail does not write.
                end.announced_after = (end.max_piece_bytes != u64::MAX).then_some(state.taken);
                self.rails.unannounced &= !(1 << place);
            }
        }
        work
    }
}
