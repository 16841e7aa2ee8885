//! A batch: consecutive pieces of a plan, in the plan's own compact form.
//!
//! It is what the worker hands to a NIC, to a kernel and to a peer, so that no step does work
//! per page that the next one repeats.

use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout};

use super::recall::Recall;
use super::span::Span;
use crate::sys::copy::{LINE_BYTES, stream_pairs, with_wide_vectors};

/// A source and a destination page number.
pub(crate) const PAIR_BYTES: usize = size_of::<[u32; 2]>();

/// One contiguous copy, as offsets into the source and the destination.
#[derive(Clone, Copy, Debug, PartialEq, Eq, FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
pub(crate) struct Piece {
    pub source: u64,
    pub destination: u64,
    pub len: u64,
}

/// Where pages lie: page `i` of the source starts at `source + i * source_stride`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
pub(crate) struct Grid {
    pub source: u64,
    pub destination: u64,
    pub source_stride: u64,
    pub destination_stride: u64,
    /// The length of every page.
    pub len: u64,
}

impl Grid {
    /// The piece for a pair of source and destination page numbers.
    #[inline(always)]
    pub fn piece(&self, [source, destination]: [u32; 2]) -> Piece {
        Piece {
            source: self.source + u64::from(source) * self.source_stride,
            destination: self.destination + u64::from(destination) * self.destination_stride,
            len: self.len,
        }
    }

    /// The reach of `count` pages whose highest numbers are these, unless it overflows.
    pub fn reach(&self, count: usize, [source, destination]: [u32; 2]) -> Option<Reach> {
        let end = |start: u64, page: u32, stride: u64| {
            start.checked_add(stride.checked_mul(page.into())?)?.checked_add(self.len)
        };
        Some(Reach {
            source: end(self.source, source, self.source_stride)?,
            destination: end(self.destination, destination, self.destination_stride)?,
            bytes: self.len.checked_mul(count as u64)?,
        })
    }
}

/// Where some pieces end on each side, and how many bytes they hold.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Reach {
    pub source: u64,
    pub destination: u64,
    pub bytes: u64,
}

impl Reach {
    /// With one more piece, unless that overflows.
    #[inline]
    pub fn with(self, piece: Piece) -> Option<Self> {
        Some(Self {
            source: self.source.max(piece.source.checked_add(piece.len)?),
            destination: self.destination.max(piece.destination.checked_add(piece.len)?),
            bytes: self.bytes.checked_add(piece.len)?,
        })
    }
}

/// A batch of pages repeated, each time this much further into the source and the destination.
#[derive(Clone, Copy, Debug, PartialEq, Eq, FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
pub(crate) struct Repeat {
    /// How many layers follow the first.
    pub more: u64,
    pub strides: [u64; 2],
}

impl Repeat {
    pub const NONE: Self = Self { more: 0, strides: [0; 2] };

    /// The reach of all layers, from that of the first, unless it overflows.
    #[inline]
    pub fn reach(self, first: Reach) -> Option<Reach> {
        let [source, destination] = self.strides.map(|stride| stride.checked_mul(self.more));
        Some(Reach {
            source: first.source.checked_add(source?)?,
            destination: first.destination.checked_add(destination?)?,
            bytes: first.bytes.checked_mul(self.more.checked_add(1)?)?,
        })
    }
}

/// At least one piece, none of them empty.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Batch<'a> {
    /// Pages of one length, as pairs of source and destination page numbers.
    Pages(Grid, &'a [[u32; 2]]),
    Ranges(&'a [Piece]),
}

impl<'a> Batch<'a> {
    /// A batch of one piece that borrows nothing.
    pub fn single(Piece { source, destination, len }: Piece) -> Self {
        let grid = Grid { source, destination, source_stride: 0, destination_stride: 0, len };
        Self::Pages(grid, &[[0, 0]])
    }

    pub fn count(&self) -> usize {
        match self {
            Self::Pages(_, pairs) => pairs.len(),
            Self::Ranges(pieces) => pieces.len(),
        }
    }

    pub fn bytes(&self) -> u64 {
        match self {
            Self::Pages(grid, pairs) => grid.len * pairs.len() as u64,
            Self::Ranges(pieces) => pieces.iter().map(|piece| piece.len).sum(),
        }
    }

    #[inline(always)]
    pub fn piece(&self, index: usize) -> Piece {
        match self {
            Self::Pages(grid, pairs) => grid.piece(pairs[index]),
            Self::Ranges(pieces) => pieces[index],
        }
    }

    pub fn pieces(self) -> impl Iterator<Item = Piece> + 'a {
        (0..self.count()).map(move |index| self.piece(index))
    }

    /// The pieces after the first `count`.
    pub fn skip(self, count: usize) -> Self {
        match self {
            Self::Pages(grid, pairs) => Self::Pages(grid, &pairs[count..]),
            Self::Ranges(pieces) => Self::Ranges(&pieces[count..]),
        }
    }

    /// The first `count` pieces.
    pub fn first(self, count: usize) -> Self {
        match self {
            Self::Pages(grid, pairs) => Self::Pages(grid, &pairs[..count]),
            Self::Ranges(pieces) => Self::Ranges(&pieces[..count]),
        }
    }

    /// How far the pieces reach, unless that overflows or one is empty. Nothing else here is safe
    /// to call on a peer's batch before this.
    pub fn reach(&self) -> Option<Reach> {
        match self {
            Self::Pages(grid, pairs) => grid.reach(pairs.len(), highest(pairs)),
            Self::Ranges(pieces) => pieces.iter().try_fold(Reach::default(), |reach, &piece| {
                reach.with(piece).filter(|_| piece.len > 0)
            }),
        }
        .filter(|reach| reach.bytes > 0)
    }

    /// The size of one entry of the [index](Self::index).
    pub fn entry_bytes(&self) -> usize {
        match self {
            Self::Pages(..) => PAIR_BYTES,
            Self::Ranges(_) => size_of::<Piece>(),
        }
    }

    /// The pairs or pieces, as the wire and the kernels take them.
    pub fn index(&self) -> &'a [u8] {
        match *self {
            Self::Pages(_, pairs) => pairs.as_bytes(),
            Self::Ranges(pieces) => pieces.as_bytes(),
        }
    }
}

/// The highest page number of each side. A GPU copies a page in the time of a few instructions, so
/// this must take fewer.
fn highest(pairs: &[[u32; 2]]) -> [u32; 2] {
    with_wide_vectors(
        #[inline(always)]
        || {
            let (mut source, mut destination) = (0, 0);
            for pair in pairs {
                (source, destination) = (pair[0].max(source), pair[1].max(destination));
            }
            [source, destination]
        },
    )
}

/// Copies page pairs to a table that a GPU will read, and returns the highest page number of each
/// side in that table. The source is read once, so a peer that changes it gains nothing.
///
/// # Safety
///
/// `pairs` is readable and holds whole pairs. `table` is aligned to a line, has room for them, and
/// is this thread's alone.
#[allow(unsafe_code)]
pub(crate) unsafe fn copy_pairs(pairs: Span, table: *mut u8) -> [u32; 2] {
    let lines = pairs.len / LINE_BYTES;
    // SAFETY: The caller vouches for both sides, and the slice is of what was just written.
    unsafe {
        let streamed = stream_pairs(pairs.ptr, table, lines);
        let done = streamed.map_or(0, |_| lines * LINE_BYTES);
        let (rest, table) = (pairs.skip(done), table.add(done));
        table.copy_from_nonoverlapping(rest.ptr, rest.len);
        let copied = highest(std::slice::from_raw_parts(table.cast(), rest.len / PAIR_BYTES));
        [0, 1].map(|side| copied[side].max(streamed.unwrap_or_default()[side]))
    }
}

/// How one side of a copy is laid out.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Side {
    /// Each piece lies at its own offset from this address.
    Placed(u64),
    /// The pieces lie back to back from this address, with no padding.
    Packed(u64),
    /// A placed source that a peer exports. Nothing that is loaded after its recall is stored.
    Exported(u64, Recall),
}

impl Side {
    /// The address of a piece that has this offset, and `packed` bytes of pieces before it.
    #[inline(always)]
    pub fn address(self, offset: u64, packed: u64) -> u64 {
        match self {
            Self::Placed(address) | Self::Exported(address, _) => address.wrapping_add(offset),
            Self::Packed(address) => address.wrapping_add(packed),
        }
    }

    #[inline(always)]
    pub fn recall(self) -> Option<Recall> {
        match self {
            Self::Exported(_, recall) => Some(recall),
            _ => None,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[repr(align(64))]
    struct Table([[u32; 2]; 100]);

    #[test]
    #[allow(unsafe_code)]
    fn the_highest_pages_are_found_wherever_they_stand() {
        for (count, at) in (1..100).flat_map(|count| (0..count).map(move |at| (count, at))) {
            let mut pairs = vec![[1, 2]; count];
            (pairs[at][0], pairs[count - 1 - at][1]) = (u32::MAX, 1 << 31);
            assert_eq!(highest(&pairs), [u32::MAX, 1 << 31]);

            let mut table = Table([[7, 7]; 100]);
            let source = Span::at(pairs.as_ptr() as u64, size_of_val(&*pairs));
            // SAFETY: The table is aligned, and longer than the pairs.
            let found = unsafe { copy_pairs(source, table.0.as_mut_ptr().cast()) };
            assert_eq!(found, [u32::MAX, 1 << 31]);
            pairs.resize(100, [7, 7]);
            assert_eq!(table.0[..], pairs);
        }
    }
}
