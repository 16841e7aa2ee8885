//! What operations are given, and the checks of it that need no port.

use std::sync::Arc;
use std::time::Duration;

use super::completion::Rejected;
use crate::error::Rejection;
use crate::gpu::builds::Builds;
use crate::gpu::{Event, Latch, Trigger};
use crate::memory::region::{EngineId, Memory};
use crate::memory::{Buf, Plan, Region, Rights, Slice};
use crate::op::Extent;
use crate::peer::Remote;
use crate::transport::Direction;
use crate::wire::frame::MAX_WHOLE_BYTES;

/// The local memory of an operation: a [`Buf`], a `&`[`Region`] or a [`Slice`] of one.
///
/// A buffer moves into the operation and comes back in its completion. A region is kept alive
/// until then.
#[derive(Debug)]
pub struct LocalMemory<'a>(pub(super) Source<'a>);

#[derive(Debug)]
pub(super) enum Source<'a> {
    Buf(Buf),
    Slice(Slice<'a>),
}

impl From<Buf> for LocalMemory<'_> {
    #[inline]
    fn from(buf: Buf) -> Self {
        Self(Source::Buf(buf))
    }
}

impl<'a> From<Slice<'a>> for LocalMemory<'a> {
    #[inline]
    fn from(slice: Slice<'a>) -> Self {
        Self(Source::Slice(slice))
    }
}

impl<'a> From<&'a Region> for LocalMemory<'a> {
    #[inline]
    fn from(region: &'a Region) -> Self {
        Slice::from(region).into()
    }
}

impl LocalMemory<'_> {
    /// The memory, and the offset and the length in it, if this engine may use them so.
    #[inline(always)]
    pub(super) fn check(
        &self,
        engine: EngineId,
        writing: bool,
    ) -> Result<(&Memory, u64, u64), Rejection> {
        let (memory, (offset, len)) = match &self.0 {
            Source::Buf(buf) => (buf.memory(), (buf.offset(), buf.len() as u64)),
            Source::Slice(slice) => (&**slice.memory, slice.bounds()?),
        };
        if memory.engine != engine {
            return Err(Rejection::ForeignHandle);
        }
        if writing && !memory.writable {
            return Err(Rejection::ReadOnly);
        }
        Ok((memory, offset, len))
    }

    /// Its bytes, if they lie together. A buffer that is written offers its whole capacity.
    #[inline(always)]
    pub(super) fn extent(&self, engine: EngineId, writing: bool) -> Result<Extent, Rejection> {
        let (memory, offset, mut len) = self.check(engine, writing)?;
        if writing && let Source::Buf(buf) = &self.0 {
            len = buf.capacity() as u64;
        }
        let start = memory.view(offset).together(len).ok_or(Rejection::SpansSegments)?;
        Ok(Extent { start, len })
    }

    #[inline(always)]
    pub(super) fn memory(&self) -> &Memory {
        match &self.0 {
            Source::Buf(buf) => buf.memory(),
            Source::Slice(slice) => slice.memory,
        }
    }

    #[inline(always)]
    pub(super) fn reject(self, reason: Rejection) -> Rejected {
        match self.0 {
            Source::Buf(buf) => Rejected { reason, buf: Some(buf) },
            Source::Slice(_) => reason.into(),
        }
    }
}

/// What an operation waits for before it starts.
#[derive(Clone, Copy, Debug)]
pub(super) enum After<'a> {
    Event(&'a Event),
    Trigger(&'a Trigger, u64),
    Built(&'a Arc<Builds>, u64),
}

/// What every operation can be given.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Options<'a> {
    pub timeout: Option<Duration>,
    pub after: Option<After<'a>>,
    pub latch: Option<&'a Latch>,
    pub tag: u64,
}

impl Options<'_> {
    #[inline(always)]
    pub fn are_plain(&self) -> bool {
        self.timeout.is_none() && self.after.is_none() && self.latch.is_none()
    }
}

/// All of a read or a write but its local memory.
#[derive(Clone, Copy, Debug)]
pub(super) struct Spec<'a> {
    pub direction: Direction,
    pub remote: &'a Remote,
    pub offset: u64,
    pub plan: Option<&'a Plan>,
    pub signal: Option<u32>,
    pub trailer: Option<&'a [u8]>,
    pub forbidden: u8,
}

impl<'a> Spec<'a> {
    #[inline]
    pub fn new(direction: Direction, remote: &'a Remote, plan: Option<&'a Plan>) -> Self {
        Self { direction, remote, offset: 0, plan, signal: None, trailer: None, forbidden: 0 }
    }

    /// Where the transfer starts in `local` and how many bytes it moves, if both ends allow it.
    #[inline(always)]
    pub fn check(
        &self,
        engine: EngineId,
        local: &LocalMemory<'_>,
    ) -> Result<(u64, u64), Rejection> {
        let Self { direction, remote, offset, plan, signal, trailer, .. } = *self;
        if remote.engine != engine {
            return Err(Rejection::ForeignHandle);
        }
        let (_, local_offset, len) = local.check(engine, direction == Direction::Read)?;
        let reach = plan.map(|plan| plan.0.reach);
        let (source, destination) =
            reach.map_or((len, len), |reach| (reach.source, reach.destination));
        let (near, far, rights) = match direction {
            Direction::Write => (source, destination, Rights::WRITE),
            Direction::Read => (destination, source, Rights::READ),
        };
        if near > len {
            return Err(Rejection::LocalRange);
        }
        remote.admit(rights, offset, far)?;
        if signal.is_some_and(|number| number >= remote.signals) {
            return Err(Rejection::UnknownSignal);
        }
        if trailer.is_some_and(|bytes| bytes.len() > MAX_WHOLE_BYTES) {
            return Err(Rejection::TooLong);
        }
        Ok((local_offset, reach.map_or(len, |reach| reach.bytes)))
    }
}
