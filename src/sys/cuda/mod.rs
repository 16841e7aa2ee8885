//! The CUDA driver, loaded at run time. Any thread may call it.
//!
//! Without the `cuda` feature, without a driver and in a forked child, every call fails with a
//! [`Code`] that says so, and nothing reaches the driver.

mod api;
mod context;
mod current;
mod errors;
mod info;
mod memory;
#[cfg(any(test, feature = "testkit"))]
pub(crate) mod on_cpu;
mod stream;
#[cfg(any(test, feature = "testkit"))]
#[cfg_attr(not(test), allow(dead_code, reason = "only the unit tests use all of it"))]
mod testkit;
mod vmm;

pub(crate) use api::{Code, IpcHandle, is_forked};
pub(crate) use context::Context;
pub(crate) use current::Current;
pub use info::GpuInfo;
#[cfg(all(test, not(spinlane_loom)))]
pub(crate) use info::WriteOrdering;
pub(crate) use info::{Uuid, describe, devices, ordinal_of};
pub(crate) use memory::{Pointer, PointerKind, copies_in_batches, host_page_bytes, read, write};
pub(crate) use stream::{Kernel, RawEvent, RawStream};
#[cfg(any(test, feature = "testkit"))]
pub(crate) use testkit::RawGraph;
#[cfg(test)]
pub(crate) use testkit::holds_in_forked_child;
pub(crate) use vmm::buffer_id;
