//! Numbered messages, for `latency` and `rate`: how they are made, and how they are checked.

use std::ops::Range;

use serde::{Deserialize, Serialize};
use spinlane::{Buf, Completion, Message, Receive, Token};

use crate::args::Messages;
use crate::cache::{Pattern, heap};
use crate::failure::{Outcome, within};
use crate::side::Side;

const MAX_SIZE_BYTES: u64 = 1 << 30;
const MAX_ITERS: u64 = 1 << 40;

/// How many messages are timed, and how long they are.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Batch {
    pub size: u64,
    pub iters: u64,
}

/// A stretch of messages that are treated alike.
pub struct Phase {
    pub numbers: Range<u64>,
    pub is_timed: bool,
    /// Whether every byte is written and checked, and not only the number at each end.
    is_thorough: bool,
}

impl Batch {
    /// Without `--iters` it has `most` messages, or fewer if they pass 1 GiB.
    pub fn new(Messages { size, iters }: Messages, most: u64) -> Self {
        Self { size, iters: iters.unwrap_or(((1 << 30) / size.max(1)).clamp(10, most)) }
    }

    pub fn check(self) -> Outcome<()> {
        within("--size", self.size, 0, MAX_SIZE_BYTES)?;
        within("--iters", self.iters, 1, MAX_ITERS)
    }

    /// A thorough check, a warm-up, the timed messages, and another thorough check.
    pub fn phases(self) -> [Phase; 4] {
        let thorough = ((4 << 20) / self.size.max(1)).min(self.iters).clamp(2, 256);
        let warm_up = self.iters.div_ceil(10).min(100_000);
        let mut end = 0;
        [
            (thorough, false, true),
            (warm_up, false, false),
            (self.iters, true, false),
            (thorough, false, true),
        ]
        .map(|(count, is_timed, is_thorough)| {
            end += count;
            Phase { numbers: end - count..end, is_timed, is_thorough }
        })
    }
}

/// One side's buffers. Each is in flight or in a list here.
pub struct Mail {
    /// The message, if it is sent by copy. Also room for what a thorough check expects.
    bytes: Vec<u8>,
    is_copied: bool,
    /// Whether timed messages carry their numbers. The CPU cannot put one in GPU memory in time.
    is_numbered: bool,
    outgoing: Vec<Buf>,
    incoming: Vec<Buf>,
}

impl Mail {
    /// Has room for this many sends and receives in flight. Both sides call it together.
    pub fn new(side: &mut Side, size: u64, sends: usize, receives: usize) -> Outcome<Self> {
        let (memory, len) = (side.memories[0], size as usize);
        side.tell(memory.is_gpu())?;
        let is_numbered = !side.hear::<bool>()? && !memory.is_gpu();
        let is_copied = len <= Message::MAX_COPIED_BYTES && !memory.is_gpu();
        let sends = if is_copied { 0 } else { sends };
        let pool = memory.pool(
            &side.engine,
            (sends + receives).max(1),
            len.max(1).next_multiple_of(64),
        )?;
        let take = |count| (0..count).map(|_| pool.take()).collect::<Result<Vec<_>, _>>();
        let (mut outgoing, incoming) = (take(sends)?, take(receives)?);
        outgoing.iter_mut().try_for_each(|buf| buf.set_len(len))?;
        Ok(Self { bytes: heap(size)?, is_copied, is_numbered, outgoing, incoming })
    }

    #[inline(always)]
    pub fn send(&mut self, side: &mut Side, phase: &Phase, number: u64) -> Outcome<Token> {
        if phase.is_thorough {
            Pattern(number).write(0, &mut self.bytes);
        } else if self.is_copied {
            stamp(&mut self.bytes, number);
        }
        if self.is_copied {
            return Ok(side.port.submit(Message::bytes(&side.peer, &self.bytes))?);
        }
        let mut buf =
            self.outgoing.pop().expect("no more sends are in flight than were allowed for");
        if phase.is_thorough {
            buf.fill(&self.bytes)?;
        } else if let Some(bytes) = buf.as_mut_slice() {
            stamp(bytes, number);
        }
        Ok(side.port.submit(Message::new(&side.peer, buf))?)
    }

    /// Takes back the buffer of a send, which must have succeeded.
    #[inline(always)]
    pub fn sent(&mut self, done: Completion) -> Outcome<()> {
        let Completion { result, buf, .. } = done;
        if let Some(buf) = buf {
            self.outgoing.push(buf);
        }
        Ok(result?)
    }

    /// Posts the receive of the message with this number.
    #[inline(always)]
    pub fn post(&mut self, side: &mut Side, number: u64) -> Outcome<Token> {
        let buf = self.incoming.pop().expect("no more receives are posted than were allowed for");
        Ok(side.port.submit(Receive::new(buf).from(&side.peer).tag(number))?)
    }

    /// Takes back the buffer of a message, and says whether it is right.
    #[inline(always)]
    pub fn received(&mut self, phase: &Phase, Arrival { number, buf }: Arrival) -> Outcome<bool> {
        let is_right = match buf.as_slice() {
            _ if buf.len() != self.bytes.len() => false,
            _ if phase.is_thorough => return self.received_thoroughly(number, buf),
            Some(bytes) if self.is_numbered => has_stamp(bytes, number),
            _ => true,
        };
        self.incoming.push(buf);
        Ok(is_right)
    }

    #[cold]
    fn received_thoroughly(&mut self, number: u64, buf: Buf) -> Outcome<bool> {
        Pattern(number).write(0, &mut self.bytes);
        let is_right = buf.to_vec()? == self.bytes;
        self.incoming.push(buf);
        Ok(is_right)
    }
}

/// A message that has been received, and the number that it should have.
pub struct Arrival {
    pub number: u64,
    buf: Buf,
}

impl Arrival {
    #[inline(always)]
    pub fn of(done: Completion) -> Outcome<Self> {
        let Completion { result, tag, buf, .. } = done;
        result?;
        Ok(Self { number: tag, buf: buf.expect("a receive gives its buffer back") })
    }
}

/// Puts the number at the start, as far as it fits, and again at the end if there is room.
#[inline(always)]
fn stamp(bytes: &mut [u8], number: u64) {
    let number = number.to_le_bytes();
    match bytes.split_first_chunk_mut() {
        Some((first, rest)) => {
            *first = number;
            if let Some(last) = rest.last_chunk_mut() {
                *last = number;
            }
        }
        None => bytes.copy_from_slice(&number[..bytes.len()]),
    }
}

#[inline(always)]
fn has_stamp(bytes: &[u8], number: u64) -> bool {
    let number = number.to_le_bytes();
    match bytes.split_first_chunk() {
        Some((first, rest)) => {
            *first == number && rest.last_chunk().is_none_or(|last| *last == number)
        }
        None => number.starts_with(bytes),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_stamp_tells_a_message_from_its_neighbour() {
        for len in 1..40 {
            let mut bytes = vec![0; len];
            stamp(&mut bytes, 7);
            assert!(has_stamp(&bytes, 7) && !has_stamp(&bytes, 8));
            bytes[len - 1] ^= 1;
            assert_eq!(has_stamp(&bytes, 7), (9..16).contains(&len));
        }
    }
}
