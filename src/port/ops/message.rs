//! Sending and receiving messages.

use super::operation::{Operation, Submit, options};
use crate::memory::Slice;
use crate::peer::Peer;
use crate::port::args::{LocalMemory, Options};
use crate::port::completion::{Rejected, Token};
use crate::port::submit::Submitter;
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

const _: () = assert!(Message::MAX_COPIED_BYTES == crate::wire::frame::MAX_WHOLE_BYTES);

impl Operation for Message<'_> {}

impl Submit for Message<'_> {
    #[inline(always)]
    fn submit(self, port: Submitter<'_>) -> Result<Token, Rejected> {
        match self.body {
            Body::Copied(bytes) => Ok(port.send_copy(&self.peer.state, bytes, &self.options)?),
            Body::Registered(from) => port.send(&self.peer.state, from, &self.options),
        }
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
    /// it is rejected as [`Full`](crate::Rejection::Full) although the port has room.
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
}

impl Operation for Receive<'_> {}

impl Submit for Receive<'_> {
    #[inline(always)]
    fn submit(self, port: Submitter<'_>) -> Result<Token, Rejected> {
        let peer = self.peer.map(|peer| &*peer.state);
        port.receive(peer, self.into, self.reduce, self.keeps_place, &self.options)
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
    fn submit(self, port: Submitter<'_>) -> Result<Token, Rejected> {
        Ok(port.put_back(&self.peer.state, self.from.into(), self.is_whole)?)
    }
}
