//! Revocation: showing that no byte of a grant can land any more.
//!
//! Where the owner's own rails do all the copying, it is enough that each has *quiesced*: it has
//! seen the grant closed, and its kernels have finished.
//!
//! Where the peer's NIC reaches our memory, first the peer must stop. We send it `Revoke` and
//! `Drain`. It issues nothing more under the grant, sends a fence down each rail, and on their
//! answers says `Confirm`. If that takes longer than the grace period we shut the rails, which needs
//! no help. A rail that we open after the `Revoke` is no danger, as the peer reads the two in order.
//!
//! A NIC that cannot write is a danger only to a grant that it may read. Of any other the peer is
//! merely told.

use std::collections::VecDeque;
use std::sync::Arc;

use super::rails::Rails;
use super::stream::Stream;
use crate::error::Fault;
use crate::memory::id::Id;
use crate::op::Context;
use crate::shared::defects::Defect;
use crate::shared::{Notice, PeerState, Timeouts};
use crate::transport::Link;
use crate::wire::Broken;
use crate::wire::frame::Frame;

/// Revocations are numbered from 1 as they are taken. Each count here is such a number.
pub(super) struct Revocations {
    /// Ours that are not quiet yet, each with when it was taken.
    pending: VecDeque<(Id, u64)>,
    taken: u64,
    /// Those that the peer's NIC has nothing to do with, which have no number.
    unexposed: VecDeque<Id>,
    /// With how many of those it is for.
    quiescing: Option<(Round, usize)>,
    /// Whether the peer has to hear of them.
    tells_peer: bool,
    /// Indices to tell the peer of, and by index the last grant, or 0 if it is not among them.
    unsent: VecDeque<u32>,
    unsent_grants: Box<[u64]>,
    asked: u64,
    confirmed: u64,
    /// Of the peer's: its last `Drain`, the last that fences have covered, the last that we confirmed.
    their_asked: u64,
    their_fenced: u64,
    their_confirmed: u64,
    fencing: Option<Round>,
    peer: Arc<PeerState>,
}

/// Something that every rail has to do.
#[derive(Clone, Copy)]
struct Round {
    /// The last revocation that it is for.
    covers: u64,
    /// The rails that have not answered.
    awaits: u64,
}

impl Revocations {
    pub fn new(peer: Arc<PeerState>, max_grants: usize) -> Self {
        let tells_peer = peer.caps.has_rdma();
        let told = if tells_peer { max_grants } else { 0 };
        Self {
            pending: VecDeque::with_capacity(max_grants),
            taken: 0,
            unexposed: VecDeque::with_capacity(if peer.caps.writes_by_reading() {
                told
            } else {
                0
            }),
            quiescing: None,
            tells_peer,
            unsent: VecDeque::with_capacity(told),
            unsent_grants: vec![0; told].into(),
            asked: 0,
            confirmed: 0,
            their_asked: 0,
            their_fenced: 0,
            their_confirmed: 0,
            fencing: None,
            peer,
        }
    }

    #[inline]
    pub fn have_work(&self) -> bool {
        self.peer.ledger.has_revocations() || !self.are_settled()
    }

    #[inline]
    pub fn are_settled(&self) -> bool {
        self.pending.is_empty()
            && self.unexposed.is_empty()
            && self.their_fenced == self.their_asked
    }

    #[inline]
    pub fn have_frames(&self) -> bool {
        let has_news = self.asked < self.taken || !self.unsent.is_empty();
        self.tells_peer && (has_news || self.their_confirmed < self.their_fenced)
    }

    pub fn take_frame(&mut self, frame: Frame) -> Result<(), Broken> {
        match frame {
            Frame::Revoke(grant) if self.peer.revoked.raise(grant.index(), grant.0) => {}
            Frame::Drain(n) if self.tells_peer && n > self.their_asked => self.their_asked = n,
            Frame::Confirm(n) if n > self.confirmed && n <= self.asked => self.confirmed = n,
            _ => return Err(Broken),
        }
        Ok(())
    }

    pub fn note_quiesced(&mut self, place: usize) {
        self.quiescing.iter_mut().for_each(|(round, _)| round.awaits &= !(1 << place));
    }

    /// The peer has seen a rail's fence, or its end of the rail is drained.
    pub fn note_fenced(&mut self, place: usize) {
        self.fencing.iter_mut().for_each(|round| round.awaits &= !(1 << place));
    }

    /// How many are quiet.
    fn retired(&self) -> u64 {
        self.taken - self.pending.len() as u64
    }

    /// How many the peer's NICs can no longer break.
    fn beyond_the_peer(&self, rails: &Rails) -> u64 {
        let oldest_rail = rails.exposed().map(|(_, after)| after).min();
        let oldest_rail = oldest_rail.filter(|_| !Defect::HastyRevocation.is_on());
        oldest_rail.unwrap_or(self.taken).max(self.confirmed)
    }

    pub fn advance(&mut self, cx: &mut Context, rails: &mut Rails) -> usize {
        let mut work = 0;
        self.peer.ledger.take_revocations(|grant| {
            if self.peer.ledger.is_only_written_here(grant) {
                self.unexposed.push_back(grant);
            } else {
                self.pending.push_back((grant, cx.now));
                self.taken += 1;
            }
            work += 1;
            if let Some(unsent) = self.unsent_grants.get_mut(grant.index())
                && std::mem::replace(unsent, grant.0) == 0
            {
                self.unsent.push_back(grant.index() as u32);
            }
        });
        work + self.quiesce(cx, rails) + self.fence_for_peer(cx, rails)
    }

    fn quiesce(&mut self, cx: &mut Context, rails: &mut Rails) -> usize {
        let mut work = 0;
        if let Some((round, unexposed)) = self.quiescing.take_if(|(round, _)| round.awaits == 0) {
            let (count, ledger) = (round.covers - self.retired(), &self.peer.ledger);
            self.pending.drain(..count as usize).for_each(|(grant, _)| ledger.retire(grant));
            self.unexposed.drain(..unexposed).for_each(|grant| ledger.retire(grant));
            self.peer.counters.revocations.add(count + unexposed as u64);
            if ledger.is_awaited() {
                cx.notify(Notice::Retired { peer: self.peer.id });
            }
            (cx.ops.owes_wake, work) = (true, 1);
        }
        let (covers, unexposed) =
            (self.beyond_the_peer(rails).max(self.retired()), self.unexposed.len());
        if self.quiescing.is_none() && (covers > self.retired() || unexposed > 0) {
            self.quiescing = Some((Round { covers, awaits: rails.quiesce_all() }, unexposed));
            work += 1;
        }
        work
    }

    /// Drains what we had issued before the peer's last revocations reached us.
    fn fence_for_peer(&mut self, cx: &Context, rails: &mut Rails) -> usize {
        let mut work = 0;
        if let Some(round) = self.fencing.take_if(|round| round.awaits == 0) {
            (self.their_fenced, work) = (round.covers, 1);
        }
        if self.fencing.is_none() && self.their_fenced < self.their_asked {
            self.fencing = Some(Round { covers: self.their_asked, awaits: rails.fence_all(cx) });
            work += 1;
        }
        work
    }

    /// Cuts the rails through which a revocation that is overdue could still be broken.
    pub fn shut_out_overdue(&self, cx: &Context, rails: &mut Rails) -> usize {
        if self.pending.is_empty() {
            return 0;
        }
        let safe = self.beyond_the_peer(rails).max(self.retired());
        let Some(&(_, since)) = self.pending.get((safe - self.retired()) as usize) else {
            return 0;
        };
        // Cutting links may fail other work, so a grant that was merely dropped waits longer.
        let is_awaited = || self.pending.iter().any(|&(it, _)| self.peer.ledger.is_urgent(it));
        let (waited_ns, Timeouts { grace_ns, deadline_ns }) = (cx.now - since, cx.timeouts);
        if waited_ns < grace_ns || (waited_ns < deadline_ns && !is_awaited()) {
            return 0;
        }
        let dangers = rails.exposed().filter(|&(_, after)| after <= safe);
        let dangers = dangers.fold(0, |mask, (place, _)| mask | 1 << place);
        let is_news = rails.shut(dangers, Fault::ShutOut);
        self.peer.counters.shut_outs.add(is_news.into());
        is_news.into()
    }

    /// Writes confirmations and revocations, and behind those opens new rails.
    #[cold]
    pub fn write(&mut self, stream: &mut Stream, link: &mut dyn Link, rails: &mut Rails) -> usize {
        let mut work = 0;
        let mut write = |frame| {
            let is_written = stream.write(link, frame);
            work += usize::from(is_written);
            is_written
        };
        if self.their_confirmed < self.their_fenced && write(Frame::Confirm(self.their_fenced)) {
            self.their_confirmed = self.their_fenced;
        }
        while let Some(grant) = self.unsent.front().map(|&at| &mut self.unsent_grants[at as usize])
            && write(Frame::Revoke(Id(*grant)))
        {
            *grant = 0;
            self.unsent.pop_front();
        }
        if self.unsent.is_empty() {
            if self.tells_peer && self.asked < self.taken && write(Frame::Drain(self.taken)) {
                self.asked = self.taken;
            }
            rails.announce(self.taken, |id| write(Frame::Open(id)));
        }
        work
    }
}
