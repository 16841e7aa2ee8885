//! How an operation is checked, gets a slot and reaches its worker.

use std::sync::Arc;
use std::sync::atomic::Ordering;

use super::args::{After, LocalMemory, Options, Source, Spec};
use super::channels::Channels;
use super::completion::{Rejected, Token};
use super::slots::Slots;
use crate::error::Rejection;
use crate::gpu::builds::Builds;
use crate::memory::grants::Grantee;
use crate::memory::id::Id;
use crate::memory::region::EngineId;
use crate::memory::{Place, Rights};
use crate::op::{Extent, Gate, Intake, Request, Transfer, Work};
use crate::peer::Remote;
use crate::reduce::{Element, Reduce};
use crate::shared::{PeerState, SIGNAL_WORKER};
use crate::wire::frame::{MAX_WHOLE_BYTES, Update};

/// A port, for the length of one submission.
///
/// Workers trust the addresses in a request, and a port's requests are all made here. No method
/// takes an address. Each finds it in a handle that it has checked, and puts that handle in the
/// operation's slot, which keeps it until the operation has ended.
#[allow(missing_debug_implementations, reason = "it cannot be named outside the crate")]
pub struct Submitter<'a> {
    slots: &'a mut Slots,
    channels: &'a mut Channels,
}

/// Messages.
impl Submitter<'_> {
    #[inline(always)]
    pub(super) fn send_copy(
        self,
        peer: &PeerState,
        bytes: &[u8],
        options: &Options<'_>,
    ) -> Result<Token, Rejection> {
        self.check(peer.engine, 1)?;
        if bytes.len() > MAX_WHOLE_BYTES {
            return Err(Rejection::TooLong);
        }
        if options.are_plain() && self.channels.send_fast(peer.id, bytes) {
            return Ok(self.slots.claim_sent(options.tag, peer.id, bytes.len() as u64));
        }
        let slot = self.slots.claim(options.tag).0.slot();
        let work = Work::Send(self.slots.copy_in(slot, bytes));
        Ok(self.dispatch(slot, (peer.home, peer.id), work, Gate::Open, options))
    }

    #[inline(always)]
    pub(super) fn send(
        mut self,
        peer: &PeerState,
        from: LocalMemory<'_>,
        options: &Options<'_>,
    ) -> Result<Token, Rejected> {
        let work = match self.check(peer.engine, 1).and_then(|()| from.extent(peer.engine, false)) {
            Ok(extent) => Work::Send(extent),
            Err(reason) => return Err(from.reject(reason)),
        };
        let slot = self.claim_with(options.tag, from);
        Ok(self.dispatch(slot, (peer.home, peer.id), work, Gate::Open, options))
    }

    #[inline(always)]
    pub(super) fn receive(
        mut self,
        peer: Option<&PeerState>,
        local: LocalMemory<'_>,
        reduce: Option<(Reduce, Element)>,
        keeps_place: bool,
        options: &Options<'_>,
    ) -> Result<Token, Rejected> {
        let loses_place = options.after.is_some() && !keeps_place;
        let into = match self.check_receive(peer, &local, reduce, loses_place) {
            Ok(into) => into,
            Err(reason) => return Err(local.reject(reason)),
        };
        let (mut worker, from) = peer.map_or((0, Id::NONE), |peer| (peer.home, peer.id));
        let is_plain = options.are_plain() && reduce.is_none() && into.start.place == Place::Host;
        if is_plain && self.channels.receive_fast(self.slots, from, into) {
            let (token, slot) = self.slots.claim(options.tag);
            (slot.is_receive, slot.peer) = (true, from);
            slot.hold(local);
            return Ok(token);
        }
        let mut contested = peer.is_none() && self.channels.are_several();
        if contested && options.timeout.is_some_and(|timeout| timeout.is_zero()) {
            // The first worker would time it out before another had looked.
            let turn = (self.slots.next_serial() >> 16) as usize;
            (worker, contested) = (self.channels.worker_with_a_message(turn), false);
        }
        let slot = self.claim_with(options.tag, local);
        let work = Work::Receive(Intake { into, reduce, contested, keeps_place });
        Ok(self.dispatch(slot, (worker, from), work, Gate::Open, options))
    }

    #[inline(always)]
    fn check_receive(
        &self,
        peer: Option<&PeerState>,
        local: &LocalMemory<'_>,
        reduce: Option<(Reduce, Element)>,
        loses_place: bool,
    ) -> Result<Extent, Rejection> {
        let engine = peer.map_or(self.channels.engine(), |peer| peer.engine);
        self.check(engine, 1)?;
        let into = local.extent(engine, true)?;
        if reduce.is_some_and(|(_, it)| !into.start.address.is_multiple_of(it.size() as u64)) {
            return Err(Rejection::Misaligned);
        }
        if peer.is_none() {
            if loses_place {
                return Err(Rejection::NeedsPeer);
            }
            // It goes to every worker, and must leave each channel its room for other operations.
            if self.channels.has_backlog(self.slots.depth()) {
                return Err(why_not(self.channels, engine));
            }
        }
        Ok(into)
    }

    pub(super) fn put_back(
        mut self,
        peer: &PeerState,
        local: LocalMemory<'_>,
        is_whole: bool,
    ) -> Result<Token, Rejection> {
        self.check(peer.engine, 1)?;
        let from = local.extent(peer.engine, false)?;
        if from.start.place != Place::Host {
            return Err(Rejection::NeedsHostMemory);
        }
        let (slot, work) = (self.claim_with(0, local), Work::PutBack { from, is_whole });
        Ok(self.dispatch(slot, (peer.home, peer.id), work, Gate::Open, &Options::default()))
    }
}

/// Reads and writes.
impl Submitter<'_> {
    #[inline(always)]
    pub(super) fn transfer(
        self,
        local: LocalMemory<'_>,
        spec: &Spec<'_>,
        options: &Options<'_>,
    ) -> Result<Token, Rejected> {
        let engine = self.channels.engine();
        match self.check(engine, 1).and_then(|()| spec.check(engine, &local)) {
            Ok(checked) => {
                let slot = self.slots.claim(options.tag).0.slot();
                Ok(self.start_transfer(slot, local, spec, checked, options))
            }
            Err(reason) => Err(local.reject(reason)),
        }
    }

    /// A transfer whose plan is the widest of these builds, until the next of them replaces it.
    pub(super) fn transfer_once_built(
        self,
        local: LocalMemory<'_>,
        spec: &Spec<'_>,
        options: &Options<'_>,
        builds: &Arc<Builds>,
    ) -> Result<Token, Rejected> {
        let engine = self.channels.engine();
        let checked = self.check(engine, 1).and_then(|()| spec.check(engine, &local));
        // Last, so that one which is rejected takes no build.
        match checked.and_then(|checked| Ok((checked, builds.submit().ok_or(Rejection::Full)?))) {
            Ok((checked, number)) => {
                let options = Options { after: Some(After::Built(builds, number)), ..*options };
                let slot = self.slots.claim(options.tag).0.slot();
                Ok(self.start_transfer(slot, local, spec, checked, &options))
            }
            Err(reason) => Err(local.reject(reason)),
        }
    }

    /// Starts all of these writes or none, under one token.
    pub(super) fn scatter<'w>(
        self,
        writes: impl ExactSizeIterator<Item = (&'w LocalMemory<'w>, &'w Spec<'w>, &'w Options<'w>)>
        + Clone,
        tag: u64,
    ) -> Result<Token, Rejection> {
        let engine = self.channels.engine();
        self.check(engine, writes.len() + 1)?;
        for (local, spec, _) in writes.clone() {
            if matches!(local.0, Source::Buf(_)) {
                return Err(Rejection::NeedsRegion);
            }
            spec.check(engine, local)?;
        }
        let (token, _) = self.slots.claim(tag);
        self.slots.make_group(token.slot(), writes.len());
        for (local, spec, options) in writes {
            if let (Source::Slice(slice), Ok(checked)) = (&local.0, spec.check(engine, local)) {
                let slot = self.slots.claim_member(token.slot());
                let member = Submitter::new(self.slots, self.channels);
                member.start_transfer(slot, (*slice).into(), spec, checked, options);
            }
        }
        Ok(token)
    }

    /// Starts a transfer in a claimed slot, with what [`Spec::check`] found for it.
    #[inline(always)]
    fn start_transfer(
        self,
        slot: u16,
        local: LocalMemory<'_>,
        spec: &Spec<'_>,
        (local_offset, bytes): (u64, u64),
        options: &Options<'_>,
    ) -> Token {
        let Spec { remote, signal, trailer, forbidden, .. } = *spec;
        let trailer =
            trailer.map(|it| (self.slots.copy_in(slot, it).start.address, it.len() as u16));
        let (route, shape) = self.slots.at(slot).hold_transfer(local, local_offset, spec);
        let work = Work::Transfer(Transfer { route, shape, bytes, signal, trailer, forbidden });
        self.dispatch(slot, (remote.home, remote.peer), work, Gate::Open, options)
    }
}

/// Operations that have no local memory.
impl Submitter<'_> {
    pub(super) fn raise_signal(
        self,
        peer: &PeerState,
        number: u32,
        options: &Options<'_>,
    ) -> Result<Token, Rejection> {
        self.check(peer.engine, 1)?;
        if number >= peer.terms.signals {
            return Err(Rejection::UnknownSignal);
        }
        let slot = self.slots.claim(options.tag).0.slot();
        Ok(self.dispatch(slot, (peer.home, peer.id), Work::Signal(number), Gate::Open, options))
    }

    pub(super) fn await_signal(
        self,
        number: u32,
        value: u64,
        options: &Options<'_>,
    ) -> Result<Token, Rejection> {
        self.check(self.channels.engine(), 1)?;
        if number as usize >= self.channels.workers().signals.len() {
            return Err(Rejection::UnknownSignal);
        }
        let (slot, gate) = (self.slots.claim(options.tag).0.slot(), Gate::Signal(number, value));
        Ok(self.dispatch(slot, (SIGNAL_WORKER, Id::NONE), Work::Nothing, gate, options))
    }

    /// It needs neither room nor a running engine.
    pub(super) fn revoke(
        self,
        peer: &Arc<PeerState>,
        grant: Id,
        options: &Options<'_>,
    ) -> Result<Token, Rejection> {
        if self.channels.is_forked() {
            return Err(Rejection::Forked);
        }
        if peer.engine != self.channels.engine() {
            return Err(Rejection::ForeignHandle);
        }
        let has_room = self.slots.free() > 0 && !self.channels.is_stopping();
        peer.revoke(grant);
        if !has_room {
            return self.channels.follow_revocation(self.slots, (peer, grant), *options);
        }
        let (token, slot) = self.slots.claim(options.tag);
        let gate = Gate::Quiet(slot.hold_revoker(peer), grant);
        Ok(self.dispatch(token.slot(), (peer.home, Id::NONE), Work::Nothing, gate, options))
    }

    pub(super) fn update(
        self,
        remote: &Remote,
        update: Update,
        options: &Options<'_>,
    ) -> Result<Token, Rejection> {
        self.check(remote.engine, 1)?;
        if remote.descriptor.on_gpu {
            return Err(Rejection::NeedsHostMemory);
        }
        remote.admit(Rights::ATOMIC, update.offset, 8)?;
        if !update.offset.is_multiple_of(8) {
            return Err(Rejection::Misaligned);
        }
        let (slot, work) = (self.slots.claim(options.tag).0.slot(), Work::Atomic(update));
        Ok(self.dispatch(slot, (remote.home, remote.peer), work, Gate::Open, options))
    }
}

/// What all of them do.
impl<'a> Submitter<'a> {
    #[inline(always)]
    pub(super) fn new(slots: &'a mut Slots, channels: &'a mut Channels) -> Self {
        Self { slots, channels }
    }

    /// Whether the port can take this many slots for handles of this engine.
    #[inline(always)]
    fn check(&self, engine: EngineId, slots: usize) -> Result<(), Rejection> {
        let is_fine = engine == self.channels.engine()
            && self.slots.free() >= slots
            && !self.channels.is_forked()
            && !self.channels.is_stopping();
        if is_fine { Ok(()) } else { Err(why_not(self.channels, engine)) }
    }

    /// Takes a slot, which holds this memory.
    #[inline(always)]
    fn claim_with(&mut self, tag: u64, local: LocalMemory<'_>) -> u16 {
        let (token, slot) = self.slots.claim(tag);
        slot.hold(local);
        token.slot()
    }

    /// Hands a claimed slot's operation to a worker, for a peer or for `Id::NONE`. The slot holds all
    /// that `work` and `gate` point to, and `work` stays inside its memory.
    #[inline(always)]
    fn dispatch(
        self,
        slot: u16,
        (worker, peer): (usize, Id),
        work: Work,
        gate: Gate,
        options: &Options<'_>,
    ) -> Token {
        let token = self.slots.token(slot);
        let held = self.slots.at(slot);
        (held.worker, held.is_receive) = (worker as u16, matches!(work, Work::Receive(_)));
        held.peer = peer;
        let (mut deadline_ns, mut gate, mut latch) = (0, gate, None);
        if !options.are_plain() {
            // By value, so that nothing of a plain operation has to be in memory.
            let own;
            (deadline_ns, own, latch) = held.hold_options(Options { ..*options });
            gate = own.unwrap_or(gate);
        }
        let request = Request { serial: token.serial, peer, deadline_ns, gate, latch, work };
        self.channels.send(worker, request);
        token
    }
}

#[cold]
fn why_not(channels: &Channels, engine: EngineId) -> Rejection {
    if channels.is_forked() {
        Rejection::Forked
    } else if channels.is_stopping() {
        Rejection::Closed
    } else if engine != channels.engine() {
        Rejection::ForeignHandle
    } else {
        // Relaxed: only a count.
        channels.workers().back_pressure.fetch_add(1, Ordering::Relaxed);
        Rejection::Full
    }
}
