//! Turns a batch or a reduction into one kernel launch. It keeps no state and allocates nothing.
//!
//! The `repr(C)` structs mirror those in `kernels/`, which explains units and tasks.

use super::copier::{MAX_INDEX_BYTES, MAX_LAYERS};
use crate::memory::batch::{Batch, Grid, Piece, Side, copy_pairs};
use crate::memory::recall::Recall;
use crate::memory::span::Span;
use crate::reduce::{Element, Reduce};
use crate::sys::cuda::{Code, Context, Current, Kernel, Pointer, PointerKind, RawStream};

/// Threads in a block, and so the most pieces in a task.
const THREADS: u64 = 512;
const UNIT_BYTES: u64 = 16;
/// Enough blocks to fill the bus to host memory. The model keeps the rest of the chip.
const BUS_BLOCKS: u64 = 16;
/// A smaller task would leave its threads with one load in flight each.
const MIN_TASK_UNITS: u64 = 1024;
/// A larger task would leave most of the chip idle at the end of a launch.
const MAX_TASK_UNITS: u64 = 8192;
/// Bounds the table of a batch of ranges, whose tasks grow instead.
const MAX_FULL_TASKS: u64 = 4096;
/// So few pairs travel as parameters, which saves the kernel a trip over the bus.
const FEW_PAIRS: usize = 64;

/// The size of what the blocks of one launch share.
pub(super) const COUNTS_BYTES: u64 = 8;

#[derive(Debug)]
pub(super) struct Kernels {
    /// For any alignment, and for multiples of a unit.
    pages: [Kernel; 2],
    ranges: [Kernel; 2],
    reduce: Kernel,
    pub bump: Kernel,
    pub hold: Kernel,
    multiprocessors: u64,
}

impl Kernels {
    pub fn load(context: &Context) -> Result<Self, Code> {
        let cuda = context.enter()?;
        let names =
            [c"copy_any_pages", c"copy_aligned_pages", c"copy_any_ranges", c"copy_aligned_ranges"];
        let copy = match context.overlaps_launches {
            true => cuda.load(include_str!("kernels/copy_90.ptx"), names)?,
            false => cuda.load(include_str!("kernels/copy.ptx"), names)?,
        };
        let [reduce] = cuda.load(include_str!("kernels/reduce.ptx"), [c"reduce"])?;
        let [bump, hold] = cuda.load(include_str!("kernels/order.ptx"), [c"bump", c"hold"])?;
        let (pages, ranges) = ([copy[0], copy[1]], [copy[2], copy[3]]);
        let multiprocessors = context.multiprocessors.into();
        Ok(Self { pages, ranges, reduce, bump, hold, multiprocessors })
    }
}

/// How a launch reports its end. The default reports nothing.
#[derive(Clone, Copy, Default)]
#[repr(C)]
pub(super) struct Report {
    /// [`COUNTS_BYTES`] of zeroed device memory that no other running launch uses.
    pub counts: u64,
    /// A `u64` in pinned host memory, which receives the ticket.
    pub word: u64,
    pub ticket: u64,
}

#[repr(C)]
struct Layout {
    address: u64,
    stride: u64,
    is_packed: u64,
}

#[repr(C)]
struct Pages {
    report: Report,
    recall: Recall,
    source: Layout,
    destination: Layout,
    pairs: u64,
    len: u64,
    page_units: u64,
    reciprocal: u64,
    units: u64,
    task_units: u64,
    few_pairs: [[u32; 2]; FEW_PAIRS],
    layers: [[u64; 2]; MAX_LAYERS],
}

#[repr(C)]
struct Range {
    source: u64,
    destination: u64,
    len: u64,
    first_unit: u64,
}

#[repr(C)]
struct Task {
    first_unit: u64,
    units: u32,
    first_range: u16,
    ranges: u16,
}

#[repr(C)]
struct Ranges {
    report: Report,
    recall: Recall,
    ranges: u64,
    tasks: u64,
    task_count: u64,
}

#[repr(C)]
struct Reduction {
    report: Report,
    source: u64,
    destination: u64,
    len: u64,
    operator: u32,
    element: u32,
}

const _: () = assert!(MAX_INDEX_BYTES / size_of::<Piece>() <= u16::MAX as usize);

/// The most pinned memory that a launch with an index of this size needs for its table.
pub(super) const fn table_bytes(index_bytes: usize) -> usize {
    let ranges = index_bytes.div_ceil(size_of::<Piece>());
    let tasks = MAX_FULL_TASKS as usize + ranges / THREADS as usize + 1;
    ranges * size_of::<Range>() + tasks * size_of::<Task>()
}

/// The most that this batch's launch needs, which for pages is exact.
pub(super) fn table_bytes_of(batch: Batch<'_>) -> usize {
    match batch {
        Batch::Pages(_, pairs) if pairs.len() > FEW_PAIRS => size_of_val(pairs),
        Batch::Ranges(pieces) if pieces.len() > 1 => table_bytes(size_of_val(pieces)),
        _ => 0,
    }
}

/// One launch that is about to be made.
pub(super) struct Launch<'a> {
    pub cuda: &'a Current,
    pub kernels: &'a Kernels,
    pub stream: RawStream,
    pub report: Report,
    /// Whether it may run beside the launch before it. Only a copy that reports may.
    pub may_overlap: bool,
}

impl Launch<'_> {
    /// Copies `batch`, and returns how many bytes at `table` the kernel reads.
    ///
    /// # Safety
    ///
    /// The index is no larger than [`MAX_INDEX_BYTES`]. `table` is pinned, aligned to a line and
    /// has room for [`table_bytes_of`] it. Page pairs may be there already. The table and the
    /// pieces stay valid until the kernel has finished, and the GPU can reach them. So does the
    /// table of an exported source, whose launch must report.
    pub unsafe fn copy(
        self,
        batch: Batch<'_>,
        sides: [Side; 2],
        table: u64,
    ) -> Result<usize, Code> {
        // SAFETY: The caller's promise is passed on.
        unsafe {
            match batch {
                // One piece needs no table.
                Batch::Ranges(&[piece]) => self.copy(Batch::single(piece), sides, table),
                Batch::Pages(grid, pairs) => self.pages((grid, pairs), &[[0, 0]], sides, table),
                Batch::Ranges(pieces) => self.ranges(pieces, sides, table),
            }
        }
    }

    /// Copies the pages once for each layer, whose two numbers are added to the sides' addresses.
    ///
    /// # Safety
    ///
    /// As for [`copy`](Self::copy).
    pub unsafe fn pages(
        self,
        (grid, pairs): (Grid, &[[u32; 2]]),
        layers: &[[u64; 2]],
        sides: [Side; 2],
        table: u64,
    ) -> Result<usize, Code> {
        let layout = |side, offset, stride| match side {
            Side::Placed(address) | Side::Exported(address, _) => {
                Layout { address: address + offset, stride, is_packed: 0 }
            }
            Side::Packed(address) => Layout { address, stride: grid.len, is_packed: 1 },
        };
        let source = layout(sides[0], grid.source, grid.source_stride);
        let destination = layout(sides[1], grid.destination, grid.destination_stride);
        let layer_bits = layers.iter().fold(0, |bits, [from, to]| bits | from | to);
        let starts_aligned =
            |side: &Layout| (side.address | side.stride | layer_bits).is_multiple_of(UNIT_BYTES);
        let is_aligned = starts_aligned(&source)
            && starts_aligned(&destination)
            && grid.len.is_multiple_of(UNIT_BYTES);
        let head = if starts_aligned(&destination) { 0 } else { UNIT_BYTES - 1 };
        let page_units = (head + grid.len).div_ceil(UNIT_BYTES).max(1);
        let units = page_units * pairs.len() as u64;
        let first = |side: &Layout, number: u32| {
            side.address + (1 - side.is_packed) * u64::from(number) * side.stride
        };
        let ends = [first(&source, pairs[0][0]), first(&destination, pairs[0][1])];
        let ends = [0, 1].map(|side| ends[side] + layers[0][side]);
        let (task_units, max_blocks) = self.shape(units * layers.len() as u64, ends);
        // A task that starts in the middle of a page touches one more.
        let task_units = task_units.min((THREADS - 1) * page_units);
        let mut few_pairs = [[0; 2]; FEW_PAIRS];
        let used = table_bytes_of(Batch::Pages(grid, pairs));
        if used == 0 {
            few_pairs[..pairs.len()].copy_from_slice(pairs);
        }
        let mut pages = Pages {
            report: self.report,
            recall: sides[0].recall().unwrap_or(Recall::NEVER),
            source,
            destination,
            pairs: if used == 0 { 0 } else { table },
            len: grid.len,
            page_units,
            reciprocal: u64::MAX / page_units,
            units,
            task_units,
            few_pairs,
            layers: [[0; 2]; MAX_LAYERS],
        };
        pages.layers[..layers.len()].copy_from_slice(layers);
        let blocks = [units.div_ceil(task_units).min(max_blocks), layers.len() as u64];
        let kernel = self.kernels.pages[usize::from(is_aligned)];
        // SAFETY: The table has room for the pairs, and the caller vouches for the pages.
        unsafe {
            if used > 0 && pairs.as_ptr() as u64 != table {
                copy_pairs(Span::at(pairs.as_ptr() as u64, used), table as *mut u8);
            }
            self.start(kernel, is_aligned, blocks, &pages)?;
        }
        Ok(used)
    }

    /// # Safety
    ///
    /// As for [`copy`](Self::copy).
    unsafe fn ranges(self, pieces: &[Piece], sides: [Side; 2], table: u64) -> Result<usize, Code> {
        let (mut packed, mut units, mut low_bits) = (0, 0, 0);
        for (number, piece) in pieces.iter().enumerate() {
            let source = sides[0].address(piece.source, packed);
            let destination = sides[1].address(piece.destination, packed);
            let range = Range { source, destination, len: piece.len, first_unit: units };
            // SAFETY: `table_bytes` counts a range for each piece.
            unsafe { (table as *mut Range).add(number).write(range) };
            packed += piece.len;
            units += (destination % UNIT_BYTES + piece.len).div_ceil(UNIT_BYTES);
            low_bits |= source | destination | piece.len;
        }
        // SAFETY: They were written just above, and nothing writes them while this is borrowed.
        let ranges = unsafe { std::slice::from_raw_parts(table as *const Range, pieces.len()) };
        let (task_units, max_blocks) = self.shape(units, [ranges[0].source, ranges[0].destination]);
        let tasks = table + size_of_val(ranges) as u64;
        let mut task_count = 0;
        for task in cut(ranges, units, task_units.max(units.div_ceil(MAX_FULL_TASKS))) {
            // SAFETY: Every task but the last is full of units or of ranges, as `table_bytes` counts.
            unsafe { (tasks as *mut Task).add(task_count).write(task) };
            task_count += 1;
        }
        let list = Ranges {
            report: self.report,
            recall: sides[0].recall().unwrap_or(Recall::NEVER),
            ranges: table,
            tasks,
            task_count: task_count as u64,
        };
        let is_aligned = low_bits % UNIT_BYTES == 0;
        let kernel = self.kernels.ranges[usize::from(is_aligned)];
        // SAFETY: The table is complete, and the caller vouches for the pieces.
        unsafe { self.start(kernel, is_aligned, [list.task_count.min(max_blocks), 1], &list) }?;
        Ok(size_of_val(ranges) + task_count * size_of::<Task>())
    }

    /// # Safety
    ///
    /// Both ranges are whole elements that the GPU can reach until the kernel has finished.
    pub unsafe fn reduce(
        self,
        (operator, element): (Reduce, Element),
        source: u64,
        destination: u64,
        len: u64,
    ) -> Result<(), Code> {
        let operator = match operator {
            Reduce::Sum => 0,
            Reduce::Product => 1,
            Reduce::Min => 2,
            Reduce::Max => 3,
        };
        let element = match element {
            Element::F32 => 0,
            Element::F64 => 1,
            Element::F16 => 2,
            Element::Bf16 => 3,
            Element::I8 => 4,
            Element::I32 => 5,
            Element::I64 => 6,
            Element::U8 => 7,
            Element::U32 => 8,
            Element::U64 => 9,
        };
        let reduction =
            Reduction { report: self.report, source, destination, len, operator, element };
        let units = len.div_ceil(UNIT_BYTES);
        let (task_units, max_blocks) = self.shape(units, [source, destination]);
        let blocks = units.div_ceil(task_units).min(max_blocks);
        // SAFETY: The caller vouches for both ranges.
        unsafe { self.start(self.kernels.reduce, false, [blocks, 1], &reduction) }
    }

    /// The units in a task and the most blocks, for a launch between these two addresses.
    fn shape(&self, units: u64, ends: [u64; 2]) -> (u64, u64) {
        let is_pinned = |address| {
            matches!(
                Pointer::describe(address),
                Ok(Some(Pointer { kind: PointerKind::Pinned, .. }))
            )
        };
        // A small launch has few blocks anyway, which saves asking the driver.
        let (tasks, max_blocks) =
            if units > BUS_BLOCKS * MIN_TASK_UNITS && ends.into_iter().any(is_pinned) {
                (BUS_BLOCKS, BUS_BLOCKS)
            } else {
                (4 * self.kernels.multiprocessors, u16::MAX.into())
            };
        (
            (units / tasks).clamp(MIN_TASK_UNITS, MAX_TASK_UNITS).next_multiple_of(MIN_TASK_UNITS),
            max_blocks,
        )
    }

    /// Only the aligned copies are written so that they can overlap.
    ///
    /// # Safety
    ///
    /// As for [`Current::launch`].
    unsafe fn start<T>(
        &self,
        kernel: Kernel,
        can_overlap: bool,
        blocks: [u64; 2],
        argument: &T,
    ) -> Result<(), Code> {
        // Even a launch with nothing to do reports its ticket.
        let size = (blocks.map(|count| count.max(1) as u32), THREADS as u32);
        let is_early = self.may_overlap && can_overlap;
        // SAFETY: The caller's promise is passed on, and a copy that reports waits before it does.
        unsafe { self.cuda.launch_early_if(is_early, self.stream, kernel, size, argument) }
    }
}

/// Cuts `units` into tasks that each end after `task_units` units or [`THREADS`] ranges.
fn cut(ranges: &[Range], units: u64, task_units: u64) -> impl Iterator<Item = Task> {
    let (mut first, mut first_unit) = (0, 0);
    let start_of = move |number: usize| ranges.get(number).map_or(units, |range| range.first_unit);
    std::iter::from_fn(move || {
        if first_unit == units {
            return None;
        }
        let end_unit = start_of(first + THREADS as usize).min(first_unit + task_units);
        let count = ranges[first..].iter().take_while(|range| range.first_unit < end_unit).count();
        let task = Task {
            first_unit,
            units: (end_unit - first_unit) as u32,
            first_range: first as u16,
            ranges: count as u16,
        };
        first += count - usize::from(start_of(first + count) > end_unit);
        first_unit = end_unit;
        Some(task)
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn tasks_cover_every_unit_once_and_fit_the_table() {
        let mut random = fastrand::Rng::with_seed(1);
        for longest in [1, 2, 9, 3000, 1 << 26] {
            let mut units = 0;
            let ranges: Vec<_> = (0..MAX_INDEX_BYTES / size_of::<Piece>())
                .map(|_| {
                    let first_unit = units;
                    units +=
                        if random.u8(..) == 0 { longest } else { random.u64(1..=longest.min(3)) };
                    Range { source: 0, destination: 0, len: 0, first_unit }
                })
                .collect();
            let task_units = MIN_TASK_UNITS.max(units.div_ceil(MAX_FULL_TASKS));
            let tasks: Vec<_> = cut(&ranges, units, task_units).collect();
            assert!(size_of_val(&*ranges) + size_of_val(&*tasks) <= table_bytes(MAX_INDEX_BYTES));
            let holder = |unit| ranges.partition_point(|range| range.first_unit <= unit) - 1;
            let mut next = 0;
            for task in tasks {
                assert_eq!((task.first_unit, usize::from(task.first_range)), (next, holder(next)));
                next += u64::from(task.units);
                assert_eq!(usize::from(task.first_range + task.ranges) - 1, holder(next - 1));
                assert!(u64::from(task.ranges) <= THREADS);
            }
            assert_eq!(next, units);
        }
    }
}
