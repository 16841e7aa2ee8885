//! A counter that releases prepared operations. Any thread or kernel may raise it; pollers read it.

use std::fmt;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use super::device::Device;
use super::stream::Stream;
use super::words::Lease;
use crate::error::Result;
use crate::sys::cuda::Context;

/// A counter in host memory that starts at 0 and only rises. Clones name the same counter.
///
/// An operation can wait until it has reached a value. Unlike an [`Event`](super::Event) it works
/// inside a CUDA graph: capture one [`bump_on`](Self::bump_on) after each layer, and every replay
/// releases that layer's transfers. It also works on a machine with no GPU.
#[derive(Clone)]
pub struct Trigger(Arc<Lease>, u64);

impl Trigger {
    /// A new counter. This does not initialise CUDA.
    pub fn new() -> Self {
        static TRIGGERS: AtomicU64 = AtomicU64::new(0);
        // Relaxed: it only has to be unique.
        Self(Arc::new(Lease::new()), TRIGGERS.fetch_add(1, Ordering::Relaxed))
    }

    /// The same for its clones, and for no other trigger.
    pub(crate) fn number(&self) -> u64 {
        self.1
    }

    /// Where the CPU has the word of [`address`](Self::address).
    pub(crate) fn host_address(&self) -> u64 {
        self.0.gpu_count.as_ptr() as u64
    }

    /// How often it has been raised, by the host and by the GPU together.
    pub fn value(&self) -> u64 {
        // Acquire: pairs with `bump`, and with the fence before a kernel's addition.
        let by_gpu = self.0.gpu_count.load(Ordering::Acquire);
        by_gpu.saturating_add(self.0.host_count.load(Ordering::Acquire))
    }

    /// Adds 1 now. An operation that this releases sees what this thread has written.
    pub fn bump(&self) {
        // Release: pairs with `value`.
        self.0.host_count.fetch_add(1, Ordering::Release);
    }

    /// Adds 1 once the work that is in `stream` now has finished. If the stream is being captured,
    /// every replay of the graph does so. Use each trigger from one GPU at a time.
    ///
    /// # Errors
    ///
    /// Fails if there is no such GPU, or if CUDA refuses the launch.
    pub fn bump_on(&self, stream: Stream) -> Result<()> {
        let launched = self.0.bump_on(&*Device::open(stream.ordinal)?, stream);
        launched
            .map_err(|code| code.error(format_args!("bump a trigger on GPU {}", stream.ordinal)))
    }

    /// The address of a `u64` through which a kernel on this GPU raises the counter: with
    /// `__threadfence_system()` after its data, and then `atomicAdd`.
    ///
    /// The word holds only the GPU's share of [`value`](Self::value), because the bus has no atomic
    /// addition that spans the CPU and a GPU. It is valid while a clone of the trigger lives.
    ///
    /// # Errors
    ///
    /// Fails if there is no such GPU, or if the word cannot be pinned.
    pub fn address(&self, ordinal: u32) -> Result<u64> {
        let map = || self.0.map(&Context::get(ordinal)?.enter()?, &self.0.gpu_count);
        map().map_err(|code| code.error(format_args!("show a trigger to GPU {ordinal}")))
    }
}

impl Default for Trigger {
    fn default() -> Self {
        Self::new()
    }
}

impl fmt::Debug for Trigger {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Trigger").field("value", &self.value()).finish()
    }
}
