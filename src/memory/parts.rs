//! A batch as copies take it, whose sides are plain addresses: whole where one segment holds it on
//! each side, and otherwise in parts. It keeps no state, so any thread may run it.

#![allow(unsafe_code)]

use std::convert::Infallible;

use arrayvec::ArrayVec;

use super::Place;
use super::batch::{Batch, Piece, Side};
use super::copy::copy_batch;
use super::recall::Recall;
use super::segments::{Position, View};

/// So many small pages keep a GPU busy for as long as the next launch takes.
const PART_PIECES: usize = if cfg!(test) { 5 } else { 2048 };

/// One side of a copy, as a [`Side`] that may have segments.
#[derive(Clone, Copy, Debug)]
pub(crate) enum End<'a> {
    Placed(View<'a>),
    Packed(u64),
    Exported(View<'a>, Recall),
}

/// The pieces from `at` on, with addresses in place of offsets. It moves past each as it gives it.
pub(crate) fn addresses(
    at: &mut Position,
    batch: Batch<'_>,
    ends: [End<'_>; 2],
) -> impl Iterator<Item = Piece> {
    let (sides, mut packed) = (ends.map(|end| end.side(0, at.bytes_before(batch))), 0);
    at.addressed(batch, ends.map(End::view)).map(move |Piece { source, destination, len }| {
        let (source, destination) =
            (sides[0].address(source, packed), sides[1].address(destination, packed));
        packed += len;
        Piece { source, destination, len }
    })
}

impl<'a> End<'a> {
    /// A packed side has no edges.
    #[inline(always)]
    fn view(self) -> View<'a> {
        match self {
            Self::Placed(view) | Self::Exported(view, _) => view,
            Self::Packed(_) => View::at(0, Place::Host),
        }
    }

    /// For offsets that count from `base`, after `packed` bytes of pieces.
    #[inline(always)]
    fn side(self, base: u64, packed: u64) -> Side {
        match self {
            Self::Placed(_) => Side::Placed(base),
            Self::Packed(address) => Side::Packed(address + packed),
            Self::Exported(_, recall) => Side::Exported(base, recall),
        }
    }
}

/// Gives `copy` the part of `batch` that starts `at`, and moves past it if the answer is `Some`.
#[inline(always)]
pub(crate) fn with_part<T, E>(
    at: &mut Position,
    batch: Batch<'_>,
    [from, to]: [End<'_>; 2],
    copy: impl FnOnce(Batch<'_>, [Side; 2]) -> Result<Option<T>, E>,
) -> Result<Option<T>, E> {
    let views = [from.view(), to.view()];
    let bases = match views.map(View::address) {
        _ if *at != Position::default() => None,
        [Some(from), Some(to)] => Some([from, to]),
        _ => bases_of_one_run(batch, views),
    };
    let (copied, next) = match bases {
        Some(bases) => {
            (copy(batch, [from.side(bases[0], 0), to.side(bases[1], 0)]), Position::end(batch))
        }
        None => with_addresses(*at, batch, [from, to], copy),
    };
    if matches!(copied, Ok(Some(_))) {
        *at = next;
    }
    copied
}

/// Where the offsets of each side count from, if one segment holds the batch there.
fn bases_of_one_run(batch: Batch<'_>, views: [View<'_>; 2]) -> Option<[u64; 2]> {
    let (mut at, run) = (Position::default(), Position::default().run(batch, views));
    at.pass(batch, &run, run.batch.count());
    let bases = run.within.map(|within| within.base);
    // A segment whose address is below its offset has a base that wraps.
    (at.is_at_end(batch) && (bases[0] | bases[1]) as i64 >= 0).then_some(bases)
}

/// A function of its own, so that only this case pays for the stack.
#[inline(never)]
fn with_addresses<R>(
    mut at: Position,
    batch: Batch<'_>,
    ends: [End<'_>; 2],
    copy: impl FnOnce(Batch<'_>, [Side; 2]) -> R,
) -> (R, Position) {
    let sides = ends.map(|end| end.side(0, at.bytes_before(batch)));
    let mut pieces = ArrayVec::<Piece, PART_PIECES>::new();
    pieces.extend(at.addressed(batch, ends.map(End::view)).take(PART_PIECES));
    (copy(Batch::Ranges(&pieces), sides), at)
}

/// As [`copy_batch`], between sides that may have segments.
///
/// # Safety
///
/// As for [`copy_batch`].
#[inline(always)]
pub(crate) unsafe fn copy_parts(batch: Batch<'_>, ends: [End<'_>; 2], streaming: bool) {
    let mut at = Position::default();
    while !at.is_at_end(batch) {
        let Ok(_) = with_part(&mut at, batch, ends, |part, [from, to]| {
            // SAFETY: These are the caller's pieces.
            unsafe { copy_batch(part, from, to, streaming) };
            Ok::<_, Infallible>(Some(()))
        });
    }
}
