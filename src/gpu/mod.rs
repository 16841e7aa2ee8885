//! Orders operations with the work in CUDA streams.
//!
//! An operation can wait for an [`Event`] or a [`Trigger`], and a [`Stream`] for a [`Latch`]. Any
//! thread may use them. They leave its CUDA context, and any graph capture, as they were.

// The rest is the engine's GPU memory, kernels and staging. A copier belongs to one driver's
// thread, and everything else may be shared.

#![allow(unsafe_code)]

pub(crate) mod builds;
pub(crate) mod copier;
mod device;
mod dma;
#[cfg(any(test, feature = "testkit"))]
pub(crate) mod fake;
mod imports;
mod latch;
mod later;
mod launch;
mod locate;
pub(crate) mod pipeline;
mod queue;
mod relay;
pub(crate) mod sequence;
mod share;
pub(crate) mod space;
pub(crate) mod stager;
mod stages;
mod stream;
#[cfg(any(test, feature = "testkit"))]
pub(crate) mod testkit;
#[cfg(all(test, not(spinlane_loom)))]
pub(crate) mod tests;
mod trigger;
mod vmm;
mod words;

pub(crate) use device::Device;
pub(crate) use imports::GpuImports;
pub use latch::Latch;
pub(crate) use locate::{locate, starts_allocation};
pub(crate) use share::{IpcExport, PinnedHost};
pub use stream::{Event, Stream};
pub use trigger::Trigger;
pub(crate) use vmm::{Mappings, VmmExport, VmmImport};
