//! Orders operations with the work in CUDA streams.
//!
//! An operation can wait for an [`Event`] or a [`Trigger`], and a [`Stream`] for a [`Latch`]. Any
//! thread may use them. They leave its CUDA context, and any graph capture, as they were.

// The rest is the engine's GPU memory, kernels and staging. A copier belongs to one driver's
// thread, and everything else may be shared.

#![allow(unsafe_code)]

pub(crate) mod copier;
mod device;
#[cfg(any(test, feature = "testkit"))]
pub(crate) mod fake;
mod latch;
mod later;
mod launch;
mod locate;
mod queue;
pub(crate) mod sequence;
mod share;
mod stages;
mod stream;
#[cfg(any(test, feature = "testkit"))]
pub(crate) mod testkit;
#[cfg(all(test, not(spinlane_loom)))]
pub(crate) mod tests;
mod trigger;
mod words;

pub(crate) use device::Device;
pub use latch::Latch;
pub(crate) use locate::{locate, starts_allocation};
pub(crate) use share::{IpcExport, PinnedRecalls};
pub use stream::{Event, Stream};
pub use trigger::Trigger;
