//! Plays the host in tests: its allocators, streams, graphs and a slow kernel.
//!
//! Everything here is on GPU 0, and lives until the process ends.

use std::sync::{LazyLock, Mutex, OnceLock};
use std::time::Duration;

use super::builds::Builds;
use super::stream::Stream;
use crate::error::Result;
use crate::sync::lock;
use crate::sys::cuda::{self, Code, Context, Current, Kernel, RawGraph, on_cpu};

const MAPPING_BYTES: usize = 2 << 20;

/// The ways in which a host comes by GPU memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Allocator {
    /// The middle of a `cuMemAlloc` allocation, as from PyTorch's caching allocator.
    Middle,
    /// A range that starts inside one `cuMemMap` mapping of 2 MiB and spans as many as it needs.
    Mapped,
    /// The same with mappings that can be exported, as in PyTorch's expandable segments.
    Exportable,
    /// The stream-ordered pool.
    Pooled,
    /// `cuMemAllocManaged`.
    Managed,
}

impl Allocator {
    /// Every allocator.
    pub const ALL: [Self; 5] =
        [Self::Middle, Self::Mapped, Self::Exportable, Self::Pooled, Self::Managed];

    /// The address of `len` bytes with unspecified contents, aligned to 256.
    pub fn allocate(self, len: usize) -> Result<u64> {
        const LEAD_BYTES: usize = MAPPING_BYTES - 4352;
        with_gpu("allocate", |cuda| match self {
            Self::Middle => {
                Ok(Context::get(0)?.allocate(len + 2 * LEAD_BYTES)? + LEAD_BYTES as u64)
            }
            Self::Mapped | Self::Exportable => {
                // The reservation has room for one more.
                let count = (LEAD_BYTES + len).div_ceil(MAPPING_BYTES);
                let address =
                    cuda.reserve(((count + 1) * MAPPING_BYTES) as u64)? + LEAD_BYTES as u64;
                // SAFETY: The reservation is new.
                mappings(address, len).try_for_each(|each| unsafe {
                    cuda.map_new(0, each, self == Self::Exportable)
                })?;
                Ok(address)
            }
            Self::Pooled => cuda.allocate_pooled(cuda.create_stream(0)?, len),
            Self::Managed => cuda.allocate_managed(len),
        })
    }
}

/// The mappings behind a range from [`Allocator::Mapped`] or [`Allocator::Exportable`].
fn mappings(address: u64, len: usize) -> impl Iterator<Item = (u64, usize)> {
    let starts = address - address % MAPPING_BYTES as u64..address + len as u64;
    starts.step_by(MAPPING_BYTES).map(|start| (start, MAPPING_BYTES))
}

/// Puts new memory behind a range from [`Allocator::Exportable`], as a server that sleeps and wakes.
///
/// # Safety
///
/// Nothing uses the mappings that hold the range during the call.
pub unsafe fn remap(address: u64, len: usize) -> Result<()> {
    with_gpu("map new memory", |cuda| {
        // SAFETY: The caller vouches for the mappings.
        mappings(address, len)
            .try_for_each(|each| unsafe { cuda.unmap(each).and(cuda.map_new(0, each, true)) })
    })
}

/// How much of the GPU's memory nobody has taken.
pub fn free_bytes() -> Result<u64> {
    with_gpu("ask for free memory", Current::free_bytes)
}

/// The address of `len` bytes of pinned host memory.
pub fn allocate_pinned(len: usize) -> Result<u64> {
    with_gpu("allocate pinned memory", |cuda| cuda.allocate_pinned(len))
}

/// Copies bytes to the GPU, waiting for no stream.
///
/// # Safety
///
/// The range is the caller's to write.
pub unsafe fn write(address: u64, bytes: &[u8]) -> Result<()> {
    cuda::write(0, address, bytes)
}

/// Copies bytes from the GPU, waiting for no stream.
pub fn read(address: u64, len: usize) -> Result<Vec<u8>> {
    let mut bytes = vec![0; len];
    cuda::read(0, address, &mut bytes).map(|()| bytes)
}

/// A new stream of the default priority.
pub fn stream() -> Result<Stream> {
    // Loading it later would wait for a stream that the test holds.
    fill_kernel()?;
    with_gpu("make a stream", |cuda| Ok(Stream { ordinal: 0, raw: cuda.create_stream(0)? }))
}

/// Waits for the work in the stream.
pub fn synchronize(stream: Stream) -> Result<()> {
    with_gpu("wait for a stream", |cuda| cuda.synchronize(stream.raw))
}

/// Whether the work in the stream has finished.
pub fn is_idle(stream: Stream) -> Result<bool> {
    with_gpu("query a stream", |cuda| cuda.is_idle(stream.raw))
}

/// Puts a kernel into the stream that sets `len` bytes to `value` after a delay.
///
/// # Safety
///
/// The GPU may write the range until the kernel has finished, in every replay if it is captured.
pub unsafe fn fill_late(
    stream: Stream,
    address: u64,
    len: u64,
    value: u8,
    delay: Duration,
) -> Result<()> {
    let kernel = fill_kernel()?;
    let fill = [address, len, delay.as_nanos() as u64, value.into()];
    // SAFETY: `fill` is the struct of `kernels/testkit.cu`, and the caller vouches for the range.
    with_gpu("launch a kernel", |cuda| unsafe { cuda.launch(stream.raw, kernel, (16, 256), &fill) })
}

/// A captured CUDA graph.
#[derive(Clone, Copy, Debug)]
pub struct Graph(RawGraph);

impl Graph {
    /// Captures what `work` puts into the stream. The capture is in the global mode, so it fails if
    /// any thread of the process makes a call that is unsafe during a capture.
    pub fn capture(stream: Stream, work: impl FnOnce() -> Result<()>) -> Result<Self> {
        with_gpu("begin a capture", |cuda| cuda.begin_capture(stream.raw))?;
        let outcome = work();
        let graph = with_gpu("end a capture", |cuda| cuda.end_capture(stream.raw));
        outcome.and(graph).map(Self)
    }

    /// Puts the graph's work into the stream.
    pub fn replay(self, stream: Stream) -> Result<()> {
        // SAFETY: Whoever captured a kernel vouched for its memory in every replay.
        with_gpu("replay a graph", |cuda| unsafe { cuda.replay(self.0, stream.raw) })
    }
}

fn fill_kernel() -> Result<Kernel> {
    static KERNEL: OnceLock<Result<[Kernel; 1]>> = OnceLock::new();
    let load = |cuda: &Current| cuda.load(include_str!("kernels/testkit.ptx"), [c"fill_late"]);
    KERNEL.get_or_init(|| with_gpu("load a kernel", load)).clone().map(|[kernel]| kernel)
}

pub(super) fn with_gpu<T>(
    action: &str,
    work: impl FnOnce(&Current) -> Result<T, Code>,
) -> Result<T> {
    Context::get(0).and_then(|context| work(&context.enter()?)).map_err(|code| code.error(action))
}

/// Runs the kernel of a build on the CPU. Each list has `count` numbers, unless that is too many.
pub(crate) fn run_build_on_cpu(builds: &Builds, lists: [&[u32]; 2], count: u32) {
    static LAUNCH: LazyLock<Mutex<on_cpu::Launch>> = LazyLock::new(|| {
        Mutex::new(on_cpu::compile(include_str!("kernels/plan.cu"), "build_plan"))
    });
    assert!(count > builds.max_count() || lists.iter().all(|list| list.len() >= count as usize));
    let [source, destination] = lists.map(|list| list.as_ptr() as u64);
    let build = builds.parameter([source, destination, &raw const count as u64]);
    // SAFETY: This is the kernel's parameter, and the lock lets one run at a time.
    unsafe { lock(&LAUNCH)((&raw const build).cast()) }
}
