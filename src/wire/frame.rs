//! Frames of the message lane. A slot holds one or more, each a whole number of 64-bit words.
//!
//! The first word has the kind in its low byte and a value above it. Words are little-endian.

use arrayvec::ArrayVec;

use super::bulk::Refusal;
use crate::memory::id::Id;

/// A message of at most this many bytes is one frame. A longer one is cut into chunks.
pub(crate) const MAX_WHOLE_BYTES: usize = 1024;

/// No frame is longer, with its payload.
pub(crate) const MAX_FRAME_BYTES: usize = 16 << 10;

/// The size of a frame that is only its first word.
pub(crate) const WORD_BYTES: usize = 8;

/// A change to one 64-bit word of a grant.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Update {
    pub grant: Id,
    pub offset: u64,
    pub operand: u64,
    /// With this, swap if the word equals it. Without, add.
    pub expected: Option<u64>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Frame {
    /// A whole message of this many bytes, which follow.
    Whole(usize),
    /// Starts a message of this many bytes.
    Begin(u64),
    /// The next bytes of the message, which follow. All chunks but the last are whole words.
    Chunk(usize),
    /// The sender has given up the message that it had begun.
    Abandon,
    /// The receiver has made room for this many more bytes of the four frames above.
    Credit(u32),
    /// Raises a signal, unless it names a grant that is no longer live.
    Signal(u32, Id),
    Atomic(Update),
    /// The word before the oldest unanswered update.
    Answer(Result<u64, Refusal>),
    /// The sender has revoked this grant of its own, and every earlier one with the same index.
    Revoke(Id),
    /// Asks for `Confirm` of this number, once nothing revoked so far can land.
    Drain(u64),
    Confirm(u64),
    /// This rail may carry transfers: every revocation that precedes it has been sent.
    Open(u32),
    /// Starts a new primary, alone in its slot: the sender has taken this many slots in all.
    Resume(u64),
}

/// The size of a frame with this much payload.
pub(crate) const fn framed_bytes(payload_bytes: usize) -> usize {
    WORD_BYTES + ((payload_bytes + WORD_BYTES - 1) & !(WORD_BYTES - 1))
}

impl Frame {
    /// The frame's first word.
    #[inline(always)]
    pub fn head(self) -> u64 {
        let (kind, value) = match self {
            Self::Whole(len) => (1, len as u64),
            Self::Begin(len) => (2, len),
            Self::Chunk(len) => (3, len as u64),
            Self::Abandon => (4, 0),
            Self::Credit(bytes) => (5, bytes.into()),
            Self::Signal(number, _) => (6, number.into()),
            Self::Atomic(update) => (7, update.expected.is_some().into()),
            Self::Answer(answer) => (8, answer.err().map_or(0, |refusal| refusal as u64)),
            Self::Revoke(_) => (9, 0),
            Self::Drain(number) => (10, number),
            Self::Confirm(number) => (11, number),
            Self::Open(rail) => (12, rail.into()),
            Self::Resume(slots) => (13, slots),
        };
        value << 8 | kind
    }

    /// The frame's words, without its payload.
    #[inline(always)]
    pub fn encode(self) -> ArrayVec<u64, 5> {
        let mut words = ArrayVec::new();
        words.push(self.head());
        match self {
            Self::Signal(_, grant) | Self::Revoke(grant) => words.push(grant.0),
            Self::Atomic(Update { grant, offset, operand, expected }) => {
                words.extend([grant.0, offset, operand, expected.unwrap_or(0)]);
            }
            Self::Answer(answer) => words.push(answer.unwrap_or(0)),
            _ => {}
        }
        words
    }

    /// Reads a frame up to its payload. Each word is asked for once.
    #[inline(always)]
    pub fn decode(mut next: impl FnMut() -> Option<u64>) -> Option<Self> {
        let head = next()?;
        let value = head >> 8;
        Some(match head as u8 {
            1 if value <= MAX_WHOLE_BYTES as u64 => Self::Whole(value as usize),
            2 if value > 0 => Self::Begin(value),
            3 if (1..=(MAX_FRAME_BYTES - WORD_BYTES) as u64).contains(&value) => {
                Self::Chunk(value as usize)
            }
            4 => Self::Abandon,
            5 => Self::Credit(value.try_into().ok()?),
            6 => Self::Signal(value.try_into().ok()?, Id(next()?)),
            7 if value <= 1 => Self::Atomic(Update {
                grant: Id(next()?),
                offset: next()?,
                operand: next()?,
                expected: Some(next()?).filter(|_| value == 1),
            }),
            8 if value == 0 => Self::Answer(Ok(next()?)),
            8 => next().and(Refusal::decode(value)).map(|refusal| Self::Answer(Err(refusal)))?,
            9 => Self::Revoke(Id(next()?)),
            10 => Self::Drain(value),
            11 => Self::Confirm(value),
            12 => Self::Open(value.try_into().ok()?),
            13 => Self::Resume(value),
            _ => return None,
        })
    }

    /// The length of the message, if this is the first word of a [`Whole`](Self::Whole).
    #[inline(always)]
    pub fn whole_len(head: u64) -> Option<usize> {
        // The kind moves to the top, so that one comparison checks it and the length.
        let len = (head ^ Self::Whole(0).head()).rotate_right(8);
        (len <= MAX_WHOLE_BYTES as u64).then_some(len as usize)
    }

    /// How many bytes follow the frame's words, before padding.
    #[inline]
    pub fn payload_bytes(self) -> usize {
        match self {
            Self::Whole(len) | Self::Chunk(len) => len,
            _ => 0,
        }
    }
}
