//! Plans: many pieces as one immutable value, and the cursor that cuts it into batches.

pub(crate) mod late;

use std::fmt;
use std::ops::{Deref, Range};
use std::sync::Arc;

use super::batch::{Batch, Grid, PAIR_BYTES, Piece, Reach, Repeat};
use super::spare::{Kept, Spare};
use crate::error::{Error, ErrorKind, Result};
use crate::sys::copy::with_wide_vectors;
use crate::sys::verbs::mlx5::wqe::RdmaWqe;

/// No plan lists more page pairs or ranges. Layers repeat them at no cost.
const MAX_LISTED: usize = 1 << 26;

/// No plan reaches or moves more bytes, so that sums of offsets never overflow.
const MAX_BYTES: u64 = 1 << 60;

/// A plan is built from so many pages at a time, so that each pass finds them in the first cache.
const CHUNK_PAGES: usize = 1024;

/// A cut never leaves less of a piece than this. Some NICs deliver shorter reads with the CPU,
/// which cannot write GPU memory.
pub(crate) const MIN_TAIL_BYTES: u64 = 128;

static SPARE_PAIRS: Spare<[u32; 2]> = Spare::new();
static SPARE_RANGES: Spare<Piece> = Spare::new();

/// Many pieces to copy from a source to a destination, as one submission and one token.
///
/// Offsets count from the start of each side, whichever of them is remote. A plan is immutable and
/// cheap to clone, and submitting it costs the same whatever its length. Where two pieces share
/// destination bytes, those bytes are unspecified.
///
/// ```
/// use spinlane::{Pages, Plan};
///
/// // Pages 7 and 2 of the source go to pages 0 and 1 of the destination, in each of 32 layers.
/// let plan = Pages::new(4096).layers(32, 1 << 20, 1 << 20).plan(&[7, 2], &[0, 1])?;
/// assert_eq!(plan.bytes(), 32 * 2 * 4096);
///
/// // (source offset, destination offset, length)
/// let plan = Plan::ranges([(0, 100, 10), (64, 0, 3)])?;
/// assert_eq!(plan.bytes(), 13);
/// # Ok::<(), spinlane::Error>(())
/// ```
#[derive(Clone)]
pub struct Plan(pub(crate) Arc<Shape>);

/// How a paged cache is laid out. It makes a [`Plan`] from page numbers.
#[derive(Clone, Copy, Debug)]
pub struct Pages {
    grid: Grid,
    layers: u32,
    layer_strides: [u64; 2],
}

#[derive(Clone)]
enum List {
    Pages(Pages, Pairs, [u32; 2]),
    Ranges(Arc<Kept<Piece>>),
}

#[derive(Clone)]
enum Pairs {
    Own(Arc<Kept<[u32; 2]>>),
    /// Where a GPU has put them, with any WQEs that it has made of them.
    Late(&'static [[u32; 2]], &'static [RdmaWqe]),
}

impl Deref for Pairs {
    type Target = [[u32; 2]];

    #[inline]
    fn deref(&self) -> &Self::Target {
        match self {
            Self::Own(pairs) => pairs,
            Self::Late(pairs, _) => pairs,
        }
    }
}

/// A plan, with what is known about it as a whole.
///
/// It is aligned away from its reference counts: ports change those while workers read this.
#[repr(align(128))]
pub(crate) struct Shape {
    list: List,
    /// Runs of neighbours in one layer.
    runs: u64,
    pub reach: Reach,
    pub shortest_bytes: u64,
}

impl Pages {
    /// One layer of pages of this length, back to back on both sides.
    pub fn new(page_bytes: u64) -> Self {
        let (source_stride, destination_stride) = (page_bytes, page_bytes);
        let grid =
            Grid { source: 0, destination: 0, source_stride, destination_stride, len: page_bytes };
        Self { grid, layers: 1, layer_strides: [0, 0] }
    }

    /// The distance from one page's start to the next one's, on each side.
    pub fn strides(mut self, source_bytes: u64, destination_bytes: u64) -> Self {
        (self.grid.source_stride, self.grid.destination_stride) = (source_bytes, destination_bytes);
        self
    }

    /// Repeats the pages over `count` layers, which start this far apart on each side.
    pub fn layers(mut self, count: u32, source_bytes: u64, destination_bytes: u64) -> Self {
        (self.layers, self.layer_strides) = (count, [source_bytes, destination_bytes]);
        self
    }

    /// The plan that copies page `source[i]` to page `destination[i]`.
    ///
    /// # Errors
    ///
    /// If the lists differ in length or hold more than 2^26 pages, or an offset passes 2^60.
    pub fn plan(self, source: &[u32], destination: &[u32]) -> Result<Plan> {
        if source.len() != destination.len() {
            let (sources, destinations) = (source.len(), destination.len());
            return Err(invalid(format!(
                "it has {sources} source and {destinations} destination pages"
            )));
        }
        check_listed(source.len())?;
        let Grid { source_stride, destination_stride, len, .. } = self.grid;
        let is_dense = source_stride == len && destination_stride == len;
        let mut pairs = room_for(&SPARE_PAIRS, source.len())?;
        let (mut highest, mut runs) = ([0; 2], source.len() as u64);
        with_wide_vectors(
            #[inline(always)]
            || {
                for start in (0..source.len()).step_by(CHUNK_PAGES) {
                    let end = source.len().min(start + CHUNK_PAGES);
                    let (from, to) = (&source[start..end], &destination[start..end]);
                    pairs.extend(from.iter().zip(to).map(|(&from, &to)| [from, to]));
                    highest[0] = from.iter().fold(highest[0], |most, &page| most.max(page));
                    highest[1] = to.iter().fold(highest[1], |most, &page| most.max(page));
                    if is_dense {
                        let before = start.saturating_sub(1);
                        runs -=
                            u64::from(neighbours(&source[before..end], &destination[before..end]));
                    }
                }
            },
        );
        self.finish(Pairs::Own(Arc::new(pairs)), highest, runs)
    }

    fn finish(self, pairs: Pairs, highest: [u32; 2], runs: u64) -> Result<Plan> {
        let reach = self.reach(pairs.len(), highest).filter(Reach::is_sane).ok_or_else(too_far)?;
        let list = List::Pages(self, pairs, highest);
        Ok(Plan(Arc::new(Shape { list, runs, reach, shortest_bytes: self.grid.len })))
    }

    fn reach(&self, pairs: usize, highest: [u32; 2]) -> Option<Reach> {
        if pairs == 0 || self.layers == 0 || self.grid.len == 0 {
            return Some(Reach::default());
        }
        let one = self.grid.reach(pairs, highest)?;
        Repeat { more: (self.layers - 1).into(), strides: self.layer_strides }.reach(one)
    }

    /// The grid of a layer that exists, in a plan that moves something.
    fn layer(&self, layer: u32) -> Grid {
        Grid {
            source: self.grid.source + u64::from(layer) * self.layer_strides[0],
            destination: self.grid.destination + u64::from(layer) * self.layer_strides[1],
            ..self.grid
        }
    }
}

impl Reach {
    fn is_sane(&self) -> bool {
        self.source.max(self.destination).max(self.bytes) <= MAX_BYTES
    }
}

/// How many pages follow the one before them on both sides. A 32-bit sum vectorises twice as wide,
/// and the count fits.
#[inline(always)]
fn neighbours(source: &[u32], destination: &[u32]) -> u32 {
    let follows = |pages: &[u32], at: usize| pages[at - 1].wrapping_add(1) == pages[at];
    let mut count = 0;
    for at in 1..source.len().min(destination.len()) {
        count += u32::from(follows(source, at) & follows(destination, at));
    }
    count
}

fn invalid(cause: impl fmt::Display) -> Error {
    Error::new(ErrorKind::InvalidInput, "make a plan", cause)
}

fn too_far() -> Error {
    invalid("an offset or its total length overflows 2^60")
}

fn room_for<T>(spare: &'static Spare<T>, count: usize) -> Result<Kept<T>> {
    spare.take(count).ok_or_else(|| {
        let cause = format!("there is not enough memory for its {count} pieces");
        Error::new(ErrorKind::OutOfMemory, "make a plan", cause)
    })
}

fn check_listed(count: usize) -> Result<()> {
    if count > MAX_LISTED {
        let cause = format!("it lists more than {MAX_LISTED} pieces");
        return Err(Error::new(ErrorKind::Limit, "make a plan", cause).remedy("split it"));
    }
    Ok(())
}

impl Plan {
    /// Copies page `source[i]` to page `destination[i]`, with pages back to back on both sides.
    /// [`Pages`] adds strides and layers.
    ///
    /// # Errors
    ///
    /// As for [`Pages::plan`].
    pub fn pages(page_bytes: u64, source: &[u32], destination: &[u32]) -> Result<Self> {
        Pages::new(page_bytes).plan(source, destination)
    }

    /// Copies each (source offset, destination offset, length).
    ///
    /// # Errors
    ///
    /// If there are more than 2^26 ranges, or an offset passes 2^60.
    pub fn ranges(ranges: impl IntoIterator<Item = (u64, u64, u64)>) -> Result<Self> {
        let ranges = ranges.into_iter();
        check_listed(ranges.size_hint().0)?;
        let mut pieces = room_for(&SPARE_RANGES, ranges.size_hint().0)?;
        let mut reach = Reach::default();
        for (listed, (source, destination, len)) in ranges.enumerate() {
            check_listed(listed + 1)?;
            if len == 0 {
                continue;
            }
            let piece = Piece { source, destination, len };
            reach = reach.with(piece).filter(Reach::is_sane).ok_or_else(too_far)?;
            match pieces.last_mut() {
                Some(last)
                    if last.source + last.len == source
                        && last.destination + last.len == destination =>
                {
                    last.len += len;
                }
                _ => pieces.push(piece),
            }
        }
        let shortest_bytes = pieces.iter().map(|piece| piece.len).min().unwrap_or(0);
        let runs = pieces.len() as u64;
        let list = List::Ranges(Arc::new(pieces));
        Ok(Self(Arc::new(Shape { list, runs, reach, shortest_bytes })))
    }

    /// The part of this plan that lies in these layers. It shares the page numbers.
    ///
    /// # Errors
    ///
    /// If the plan has no such layers. A plan of ranges has one.
    pub fn layers(&self, layers: Range<u32>) -> Result<Self> {
        let count = self.0.layers();
        if layers.start > layers.end || layers.end > count {
            return Err(invalid(format!("layers {layers:?} are not among its {count}")));
        }
        match &self.0.list {
            _ if layers.is_empty() => Self::ranges([]),
            List::Pages(pages, pairs, highest) if self.bytes() > 0 => {
                let grid = pages.layer(layers.start);
                let part = Pages { grid, layers: layers.end - layers.start, ..*pages };
                part.finish(pairs.clone(), *highest, self.0.runs)
            }
            _ => Ok(self.clone()),
        }
    }

    /// How many bytes the plan moves.
    pub fn bytes(&self) -> u64 {
        self.0.reach.bytes
    }
}

impl fmt::Debug for Plan {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Plan({} bytes in {} runs)", self.bytes(), self.0.runs())
    }
}

/// How much one batch may hold. Each limit admits [`MIN_TAIL_BYTES`] twice over, and a page pair.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Budget {
    pub bytes: u64,
    pub index_bytes: usize,
    /// Whether the index counts against `bytes` too, as when both travel in one slot.
    pub shared: bool,
}

/// A position in a plan, or in a contiguous transfer.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Cursor {
    layer: u32,
    listed: u32,
    /// How much of the current piece has been cut.
    offset: u64,
}

impl Cursor {
    /// The next part of a piece that is cut on its own, and whether that was its last.
    pub fn cut_piece(&mut self, piece: Piece, budget: Budget) -> (Batch<'static>, bool) {
        let left = piece.len - self.offset;
        let most = budget.bytes - if budget.shared { PAIR_BYTES as u64 } else { 0 };
        // Whole multiples keep the next part as aligned as this one.
        let len = match left <= most {
            true => left,
            false => most.min(left - MIN_TAIL_BYTES) / MIN_TAIL_BYTES * MIN_TAIL_BYTES,
        };
        let source = piece.source + self.offset;
        let destination = piece.destination + self.offset;
        self.offset = if len == left { 0 } else { self.offset + len };
        (Batch::single(Piece { source, destination, len }), len == left)
    }
}

impl Shape {
    fn layers(&self) -> u32 {
        match &self.list {
            List::Pages(pages, ..) => pages.layers,
            List::Ranges(_) => 1,
        }
    }

    /// How many contiguous copies the plan comes to once neighbours are merged.
    pub fn runs(&self) -> u64 {
        self.runs * u64::from(self.layers())
    }

    /// The next batch. The cursor must not be at the end.
    pub fn cut(&self, cursor: &mut Cursor, budget: Budget) -> Batch<'_> {
        let first = cursor.listed as usize;
        let (rest, listed) = match &self.list {
            List::Pages(pages, pairs, _) => {
                (Batch::Pages(pages.layer(cursor.layer), &pairs[first..]), pairs.len())
            }
            List::Ranges(pieces) => (Batch::Ranges(&pieces[first..]), pieces.len()),
        };
        let (batch, passed) = match if cursor.offset == 0 { fitting(rest, budget) } else { 0 } {
            0 => {
                let (part, was_last) = cursor.cut_piece(rest.piece(0), budget);
                (part, usize::from(was_last))
            }
            count => (rest.first(count), count),
        };
        cursor.listed += passed as u32;
        if cursor.listed as usize == listed {
            (cursor.layer, cursor.listed) = (cursor.layer + 1, 0);
        }
        batch
    }

    /// After a cut that took a whole layer: moves past the next ones too, up to `most` layers and
    /// `most_bytes` with the first.
    pub fn repeat(
        &self,
        cursor: &mut Cursor,
        batch: Batch<'_>,
        most: u64,
        most_bytes: u64,
    ) -> Repeat {
        match &self.list {
            List::Pages(pages, pairs, _)
                if batch.count() == pairs.len() && batch.piece(0).len == pages.grid.len =>
            {
                let fitting = most.min(most_bytes / batch.bytes()).saturating_sub(1);
                let more = fitting.min((pages.layers - cursor.layer).into());
                cursor.layer += more as u32;
                Repeat { more, strides: pages.layer_strides }
            }
            _ => Repeat::NONE,
        }
    }

    /// The whole plan, batch by batch.
    pub fn batches(&self, budget: Budget) -> impl Iterator<Item = Batch<'_>> {
        let mut cursor = Cursor::default();
        let layers = if self.reach.bytes == 0 { 0 } else { self.layers() };
        std::iter::from_fn(move || (cursor.layer < layers).then(|| self.cut(&mut cursor, budget)))
    }
}

/// How many whole leading pieces fit.
fn fitting(batch: Batch<'_>, budget: Budget) -> usize {
    let entry_bytes = batch.entry_bytes();
    let overhead = if budget.shared { entry_bytes as u64 } else { 0 };
    let most = batch.count().min(budget.index_bytes / entry_bytes);
    match batch {
        Batch::Pages(grid, _) => most.min((budget.bytes / (grid.len + overhead)) as usize),
        Batch::Ranges(pieces) => {
            let mut total = 0;
            let fits = |piece: &&Piece| {
                total += piece.len + overhead;
                total <= budget.bytes
            };
            pieces[..most].iter().take_while(fits).count()
        }
    }
}

#[cfg(all(test, not(spinlane_loom)))]
mod tests;
