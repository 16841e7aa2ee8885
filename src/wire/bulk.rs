//! Slots of the bulk lane, one to a slot.
//!
//! A slot starts with a [`Head`]. A request goes on with a [`Job`] and the index of its batch. A
//! payload comes last, packed. A slot of [`Fence`]s lists nothing else, and each is a request.
//! Requests are answered in order, so nothing is numbered.

use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout, TryFromBytes};

use crate::error::Fault;
use crate::memory::batch::{Batch, Grid, PAIR_BYTES, Piece, Reach, Repeat};
use crate::memory::id::Id;

#[cfg(target_endian = "big")]
compile_error!("the wire format is the memory layout of a little-endian machine");

/// No more requests than this are unanswered on one link.
pub(crate) const MAX_UNANSWERED: usize = 256;

/// The longest index of a `Get`, which its target has to keep until it answers.
pub(crate) const MAX_GET_INDEX_BYTES: usize = 2048;

/// The most that one `Pull` copies with the CPU, and about the most that one pass does.
pub(crate) const PASS_BYTES: u64 = 128 << 10;

/// A payload starts at a multiple of this in the sender's memory.
pub(crate) const PAYLOAD_ALIGN_BYTES: usize = 64;

/// The most that a slot spends on other things than an index and a payload.
pub(crate) const OVERHEAD_BYTES: usize = size_of::<Head>() + size_of::<Job>() + PAYLOAD_ALIGN_BYTES;

#[derive(Clone, Copy, Debug, PartialEq, Eq, TryFromBytes, IntoBytes, Immutable)]
#[repr(u8)]
pub(crate) enum Kind {
    /// Scatter the payload into the grant.
    Put = 1,
    /// Copy from a region that the sender has exported into the grant.
    Pull,
    /// Answer with `Data` gathered from the grant.
    Get,
    /// `count` of [`Fence`].
    Fence,
    /// The oldest `count` unanswered requests succeeded.
    Ack,
    /// The oldest failed, and `count` is the [`Refusal`].
    Refused,
    /// The oldest was a `Get`, and this is its payload.
    Data,
    /// A `Put` whose payload is in the sender's staging, where the job's region and offset say.
    /// It stays there until the answer.
    PutExported,
    /// The same for `Data`, with a job that says nothing else. It stays there until `Freed`.
    DataExported,
    /// The payloads of the oldest `count` of `DataExported` are read no more.
    Freed,
    /// Have your NIC read the sender's memory into the grant.
    Rendezvous,
    /// The same for a part of the next `Rendezvous`, whose answer covers it.
    RendezvousPart,
}

/// How far a request's payload may be staged, by whichever end has it on a GPU.
#[derive(
    Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, TryFromBytes, IntoBytes, Immutable,
)]
#[repr(u32)]
pub(crate) enum Staging {
    None,
    /// It still travels in the slot.
    InSlot,
    /// It may also be exported, in host memory.
    Host,
    /// Or in GPU memory.
    Device,
}

/// Why a target did not do what it was asked.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Refusal {
    Revoked = 1,
    Denied,
    Failed,
    /// The destination cannot be reached from the exported region. Packing would work.
    Unreachable,
}

impl Refusal {
    pub fn decode(code: u64) -> Option<Self> {
        [Self::Revoked, Self::Denied, Self::Failed, Self::Unreachable]
            .into_iter()
            .find(|&refusal| refusal as u64 == code)
    }

    pub fn fault(self) -> Fault {
        match self {
            Self::Revoked => Fault::Revoked,
            Self::Denied => Fault::Denied,
            Self::Failed => Fault::Remote,
            Self::Unreachable => Fault::PathForbidden,
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, TryFromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub(crate) struct Head {
    pub kind: Kind,
    /// The index lists ranges, not page pairs.
    pub ranges: bool,
    /// More requests follow, so the `Ack` can wait for theirs.
    pub lazy: bool,
    /// The transfer is too large to stay in the caches.
    pub streaming: bool,
    /// Of a request, the entries of its index.
    pub count: u32,
    /// Where the payload starts in the slot.
    pub payload_at: u32,
    pub staging: Staging,
}

impl Head {
    pub fn new(kind: Kind, count: u32) -> Self {
        Self {
            kind,
            ranges: false,
            lazy: false,
            streaming: false,
            count,
            payload_at: 0,
            staging: Staging::None,
        }
    }

    pub fn decode(bytes: &[u8]) -> Option<Self> {
        Self::try_read_from_bytes(bytes).ok()
    }

    /// The length of a request's index.
    pub fn index_bytes(&self) -> usize {
        self.count as usize * if self.ranges { size_of::<Piece>() } else { PAIR_BYTES }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
pub(crate) struct Job {
    pub grant: Id,
    /// Where the batch's offsets count from, in the grant.
    pub offset: u64,
    /// Of a `Pull`: the exported region, and where the batch's offsets count from in it. Of a
    /// `Rendezvous` only the latter, as an address.
    pub region: Id,
    pub region_offset: u64,
    /// Of a `Pull`: the number under which its sender would recall it. Of a `Rendezvous`: the rkey.
    pub stripe: u64,
    /// Unless the index lists ranges.
    pub grid: Grid,
    /// Only of a `Pull` of pages into a GPU.
    pub repeat: Repeat,
}

/// Make what has arrived visible. If it names a grant, check that the grant is live.
#[derive(Clone, Copy, Debug, PartialEq, Eq, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub(crate) struct Fence {
    pub grant: Id,
    /// If it ends a read from an exported region: the region, and the number of that export.
    pub region: Id,
    pub export: u64,
}

impl Job {
    /// The batch of a request, from a private copy of its index, unless it is empty or overflows.
    pub fn batch<'a>(&self, head: &Head, index: &'a [u64]) -> Option<(Batch<'a>, Reach)> {
        let index = index.as_bytes().get(..head.index_bytes())?;
        let batch = match head.ranges {
            true => Batch::Ranges(FromBytes::ref_from_bytes(index).ok()?),
            false => Batch::Pages(self.grid, FromBytes::ref_from_bytes(index).ok()?),
        };
        Some((batch, self.repeat.reach(batch.reach()?)?))
    }
}
