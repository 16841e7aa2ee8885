//! Sending and receiving messages.

use super::sealed::Submit;
use super::{LocalMemory, Operation, Options, Source, options};
use crate::error::Rejection;
use crate::memory::id::Id;
use crate::memory::region::Memory;
use crate::memory::{Place, Slice};
use crate::op::{Extent, Gate, Intake, Work};
use crate::peer::Peer;
use crate::port::{Port, Rejected, Token};
use crate::reduce::{Element, Reduce};

/// Sends a message of any length, for a [`Receive`] at the peer.
///
/// Messages from one port to one peer arrive in order. Success means only that the source is free.
/// While the peer's inbox is full, a message waits.
#[derive(Debug)]
#[must_use = "an operation does nothing until it is submitted"]
pub struct Message<'a> {
    peer: &'a Peer,
    body: Body<'a>,
    options: Options<'a>,
}

#[derive(Debug)]
enum Body<'a> {
    Copied(&'a [u8]),
    Registered(LocalMemory<'a>),
}

impl<'a> Message<'a> {
    /// The longest message that is copied at submission.
    pub const MAX_COPIED_BYTES: usize = 1024;

    /// A message from registered memory, on the host or on a GPU.
    #[inline]
    pub fn new(peer: &'a Peer, from: impl Into<LocalMemory<'a>>) -> Self {
        Self { peer, body: Body::Registered(from.into()), options: Options::default() }
    }

    /// A message of at most [`MAX_COPIED_BYTES`](Self::MAX_COPIED_BYTES), from any memory.
    #[inline]
    pub fn bytes(peer: &'a Peer, bytes: &'a [u8]) -> Self {
        Self { peer, body: Body::Copied(bytes), options: Options::default() }
    }

    options!(gated);
}

#[inline(always)]
fn extent(memory: &Memory, offset: u64, len: u64) -> Result<Extent, Rejection> {
    Ok(Extent { start: memory.view(offset).together(len).ok_or(Rejection::SpansSegments)?, len })
}

const _: () = assert!(Message::MAX_COPIED_BYTES == crate::wire::frame::MAX_WHOLE_BYTES);

impl Operation for Message<'_> {}

impl Submit for Message<'_> {
    #[inline(always)]
    fn submit(self, port: &mut Port) -> Result<Token, Rejected> {
        let Self { peer: Peer { state, .. }, body, options } = self;
        let local = match body {
            Body::Registered(local) => local,
            Body::Copied(bytes) => {
                port.check(state.engine, 1)?;
                if bytes.len() > Self::MAX_COPIED_BYTES {
                    return Err(Rejection::TooLong.into());
                }
                if options.are_plain()
                    && let Some(token) = port.send_fast(state.id, bytes, options.tag)
                {
                    return Ok(token);
                }
                let slot = port.claim(options.tag);
                let work = Work::Send(port.copy_in(slot, bytes));
                // SAFETY: The work points only to the slot's own copy.
                return Ok(unsafe {
                    port.dispatch(slot, (state.home, state.id), work, Gate::Open, &options)
                });
            }
        };
        let checked = port.check(state.engine, 1).and_then(|()| local.check(state.engine, false));
        let work = match checked.and_then(|(memory, offset, len)| extent(memory, offset, len)) {
            Ok(extent) => Work::Send(extent),
            Err(reason) => return Err(local.reject(reason)),
        };
        let slot = port.claim(options.tag);
        port.slot(slot).hold(local);
        // SAFETY: The slot holds the memory that the work points to.
        Ok(unsafe { port.dispatch(slot, (state.home, state.id), work, Gate::Open, &options) })
    }
}

/// Receives the next message, from one peer or from any.
///
/// Receives match messages in the order in which they were posted. If the next message is longer
/// than the memory, the receive fails with [`Fault::TooShort`](crate::Fault::TooShort) and the
/// message stays. A [`Buf`](crate::Buf) offers its whole capacity, and comes back with the
/// message's length.
///
/// With a [`timeout`](Self::timeout) of zero it does not wait: it takes a message that has begun to
/// arrive, and otherwise fails with [`Fault::TimedOut`](crate::Fault::TimedOut) at once.
#[derive(Debug)]
#[must_use = "an operation does nothing until it is submitted"]
pub struct Receive<'a> {
    into: LocalMemory<'a>,
    peer: Option<&'a Peer>,
    reduce: Option<(Reduce, Element)>,
    keeps_place: bool,
    options: Options<'a>,
}

impl<'a> Receive<'a> {
    /// A receive from any peer.
    ///
    /// It goes to every poller of the engine. While one of several is a whole port's depth behind,
    /// it is rejected as [`Full`](Rejection::Full) although the port has room.
    #[inline]
    pub fn new(into: impl Into<LocalMemory<'a>>) -> Self {
        Self {
            into: into.into(),
            peer: None,
            reduce: None,
            keeps_place: false,
            options: Options::default(),
        }
    }

    /// Takes a message only from this peer, and fails if the peer is lost with none left.
    #[inline]
    pub fn from(mut self, peer: &'a Peer) -> Self {
        self.peer = Some(peer);
        self
    }

    /// Combines the message with what the memory holds, part by part as it arrives.
    pub fn reduce(mut self, reduce: Reduce, element: Element) -> Self {
        self.reduce = Some((reduce, element));
        self
    }

    /// While it is behind its gate, makes this port's later receives wait if they could take the
    /// same message. Without this a gated receive counts as posted when its gate opens.
    ///
    /// A gated receive from any peer needs it.
    pub fn keep_place(mut self) -> Self {
        self.keeps_place = true;
        self
    }

    options!(gated);

    #[inline(always)]
    fn check(&self, port: &mut Port) -> Result<Extent, Rejection> {
        let engine = self.peer.map_or(port.engine(), |peer| peer.state.engine);
        port.check(engine, 1)?;
        let (memory, offset, mut len) = self.into.check(engine, true)?;
        if let Source::Buf(buf) = &self.into.0 {
            len = buf.capacity() as u64;
        }
        let Extent { start, .. } = extent(memory, offset, len)?;
        if self
            .reduce
            .is_some_and(|(_, element)| !start.address.is_multiple_of(element.size() as u64))
        {
            return Err(Rejection::Misaligned);
        }
        if self.peer.is_none() {
            if self.options.after.is_some() && !self.keeps_place {
                return Err(Rejection::NeedsPeer);
            }
            port.check_room_everywhere()?;
        }
        Ok(Extent { start, len })
    }
}

impl Operation for Receive<'_> {}

impl Submit for Receive<'_> {
    #[inline(always)]
    fn submit(self, port: &mut Port) -> Result<Token, Rejected> {
        let into = match self.check(port) {
            Ok(into) => into,
            Err(reason) => return Err(self.into.reject(reason)),
        };
        let Self { into: local, peer, reduce, keeps_place, options } = self;
        let mut target = peer.map_or((0, Id::NONE), |peer| (peer.state.home, peer.state.id));
        let is_plain = options.are_plain() && reduce.is_none() && into.start.place == Place::Host;
        // SAFETY: `check` found the extent in this memory, which the next slot gets.
        if is_plain && unsafe { port.receive_fast(target.1, into) } {
            return Ok(port.claim_fast(local, target.1, options.tag));
        }
        let mut contested = peer.is_none() && port.has_several_workers();
        if contested && options.timeout.is_some_and(|timeout| timeout.is_zero()) {
            // The first worker would time it out before another had looked.
            (target.0, contested) = (port.worker_with_a_message(), false);
        }
        let slot = port.claim(options.tag);
        port.slot(slot).hold(local);
        let work = Work::Receive(Intake { into, reduce, contested, keeps_place });
        // SAFETY: The slot holds the memory.
        Ok(unsafe { port.dispatch(slot, target, work, Gate::Open, &options) })
    }
}

/// Makes a message that a plain [`Receive`] into host memory has taken the peer's next one again.
/// It is for the Python package, and not part of the API.
///
/// It holds the memory, and so completes once another receive has taken the message. A peer has one
/// such message at a time: a second is dropped, with [`Fault::Abandoned`](crate::Fault::Abandoned).
#[derive(Debug)]
#[must_use = "an operation does nothing until it is submitted"]
pub struct PutBack<'a> {
    peer: &'a Peer,
    from: Slice<'a>,
    is_whole: bool,
}

impl<'a> PutBack<'a> {
    /// A message whose receive has completed.
    pub fn whole(peer: &'a Peer, message: Slice<'a>) -> Self {
        Self { peer, from: message, is_whole: true }
    }

    /// The message that a receive has begun to take into this memory, which cancels that
    /// receive. With no such receive it does nothing.
    pub fn begun(peer: &'a Peer, into: Slice<'a>) -> Self {
        Self { peer, from: into, is_whole: false }
    }
}

impl Operation for PutBack<'_> {}

impl Submit for PutBack<'_> {
    fn submit(self, port: &mut Port) -> Result<Token, Rejected> {
        let (state, local) = (&self.peer.state, LocalMemory::from(self.from));
        port.check(state.engine, 1)?;
        let (memory, offset, len) = local.check(state.engine, false)?;
        let from = extent(memory, offset, len)?;
        if from.start.place != Place::Host {
            return Err(Rejection::NeedsHostMemory.into());
        }
        let (slot, work) = (port.claim(0), Work::PutBack { from, is_whole: self.is_whole });
        port.slot(slot).hold(local);
        let target = (state.home, state.id);
        // SAFETY: The slot holds the memory, and the session reads only inside it.
        Ok(unsafe { port.dispatch(slot, target, work, Gate::Open, &Options::default()) })
    }
}
