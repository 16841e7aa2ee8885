//! The real provider. This file alone knows where the bindings come from.

mod context;
mod device;
mod direct;
#[cfg(all(test, not(spinlane_loom)))]
mod direct_tests;
mod domain;
mod efadv;
mod indirect;
mod layout;
#[cfg(feature = "verbs-dlopen")]
mod loaded;
mod mlx5dv;
mod queues;
mod srd;
#[cfg(all(test, not(spinlane_loom)))]
mod tests;
mod thread_domain;

#[cfg(feature = "verbs-dlopen")]
use loaded as ffi;
#[cfg(not(feature = "verbs-dlopen"))]
mod ffi {
    pub(super) use rdma_sys::{___ibv_query_port as query_port, *};

    /// A program that links the library does not start without it.
    pub(super) fn absence() -> Option<&'static str> {
        None
    }
}

pub(crate) use context::devices;
pub(crate) use device::open;
