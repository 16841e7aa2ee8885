//! What two back ends tell each other: notes of any length, in order, cut into messages.

use std::collections::VecDeque;

use serde::{Deserialize, Serialize};

use super::transfer::Key;
use crate::{Completion, Engine, Message, Peer, Place, Pool, Port, Receive, Result};

/// The messages in flight in each direction.
pub const WINDOW: usize = 16;

#[derive(Serialize, Deserialize)]
pub enum Note<'a> {
    /// The first in each direction.
    Hello {
        agent: &'a [u8],
        instance: u64,
    },
    Notification(&'a [u8]),
    /// Asks for a grant. The answer comes once any earlier grant of that key is quiet.
    Ask(Key),
    /// The descriptor, or why there is none.
    Answer(Key, std::result::Result<&'a [u8], &'a str>),
}

pub struct Stream {
    peer: Peer,
    pool: Pool,
    inbox: Vec<u8>,
    outbox: VecDeque<u8>,
    sends: usize,
    /// How many bytes have ever been pushed, and how many of those have left.
    pushed: u64,
    sent: u64,
}

impl Stream {
    /// The tag of its operations.
    pub const TAG: u64 = 0;

    pub fn new(engine: &Engine, peer: Peer) -> Result<Self> {
        let pool = engine.pool(WINDOW, Message::MAX_COPIED_BYTES, Place::Host)?;
        let (inbox, outbox) = Default::default();
        Ok(Self { peer, pool, inbox, outbox, sends: 0, pushed: 0, sent: 0 })
    }

    /// Queues a note, and returns the position of its end.
    pub fn push(&mut self, note: &Note<'_>) -> u64 {
        let bytes = postcard::to_stdvec(note).expect("a note has no list of unknown length");
        self.pushed += bytes.len() as u64;
        self.outbox.extend(bytes);
        self.pushed
    }

    pub fn has_sent(&self, position: u64) -> bool {
        self.sent >= position
    }

    pub fn is_flushed(&self) -> bool {
        self.has_sent(self.pushed)
    }

    /// Submits as many sends and receives as it may.
    pub fn submit(&mut self, port: &mut Port) -> Result<()> {
        while self.sends < WINDOW && !self.outbox.is_empty() {
            let (front, _) = self.outbox.as_slices();
            let len = front.len().min(Message::MAX_COPIED_BYTES);
            port.submit(Message::bytes(&self.peer, &front[..len]).tag(Self::TAG))?;
            self.outbox.drain(..len);
            self.sends += 1;
        }
        while let Ok(buf) = self.pool.take() {
            port.submit(Receive::new(buf).from(&self.peer).tag(Self::TAG))?;
        }
        Ok(())
    }

    /// After a failure the stream has a gap, and is of no more use.
    pub fn complete(&mut self, completion: Completion) -> Result<()> {
        let done = completion.into_result()?;
        match &done.buf {
            Some(buf) => self.inbox.extend(buf.as_slice().unwrap_or_default()),
            None => (self.sends, self.sent) = (self.sends - 1, self.sent + done.value),
        }
        Ok(())
    }

    /// Gives `take` each note that has arrived whole. False if the peer has sent something else.
    pub fn read(&mut self, mut take: impl FnMut(Note<'_>)) -> bool {
        let mut rest = &self.inbox[..];
        let error = loop {
            match postcard::take_from_bytes(rest) {
                Ok((note, after)) => {
                    take(note);
                    rest = after;
                }
                Err(error) => break error,
            }
        };
        self.inbox.drain(..self.inbox.len() - rest.len());
        error == postcard::Error::DeserializeUnexpectedEnd
    }
}
