//! Moves KV caches, weights and small messages between the host and GPU memory of processes, over
//! RDMA, shared memory or TCP.
//!
//! An [`Engine`] connects to [`Peer`]s and registers memory, as a [`Region`] or a [`Pool`]. A peer
//! may use a region while it has a [`Grant`]. Each thread submits operations to its own [`Port`],
//! such as a [`Write`] of a whole [`Plan`] of pages, and polls the [`Token`] that it gets back.
//! Once a [`Revoke`] has completed, no byte of its grant can land.
//!
//! What most programs need is at the root. The modules add stream order on a [`gpu`], an engine's
//! [`metrics`], the machine's [`topology`], and a view of the [`config`] in force.
//!
//! The README has an example, and `docs/api.md` a tour.

#![deny(unsafe_code)]
#![cfg_attr(
    spinlane_loom,
    allow(dead_code, unused_imports, reason = "loom leaves out the tests that use these")
)]

#[cfg(feature = "capi")]
mod capi;
pub mod config;
mod conn;
mod control;
mod engine;
mod error;
pub mod gpu;
mod local;
mod memory;
pub mod metrics;
#[cfg(feature = "python")]
mod nixl;
mod op;
mod peer;
mod port;
#[cfg(feature = "python")]
mod python;
mod rail;
mod reduce;
mod shared;
mod sync;
mod sys;
#[cfg(all(any(test, feature = "testkit"), not(spinlane_loom)))]
#[doc(hidden)]
pub mod testkit;
pub mod topology;
mod transport;
mod wire;
mod worker;

pub use config::builder::Builder;
pub use config::choices::{Drive, Idle, Transport};
pub use config::nic::Nic;
pub use engine::{Connecting, Engine, PeerEvent};
pub use error::{Error, ErrorKind, Fault, Rejection, Result};
pub use local::LocalCopy;
pub use memory::{Buf, Pages, Place, Plan, Pool, Region, Rights, Slice};
pub use peer::{Grant, Peer, PeerId, Remote};
#[doc(hidden)]
pub use port::ops::PutBack;
pub use port::ops::{
    Atomic, GpuPlan, GpuTransfer, LocalMemory, Message, Operation, Read, Receive, Revoke, Scatter,
    Signal, SignalWait, Write,
};
pub use port::{Completion, Port, Rejected, Token};
pub use reduce::{Element, Reduce};
pub use shared::{Notifier, Path};
/// For the C interface. Not part of the API.
#[cfg(feature = "capi")]
pub(crate) use sys::os::fork::fork_generation;
pub use wire::descriptor::Descriptor;

#[cfg(doctest)]
#[doc = include_str!("../docs/api.md")]
struct Tour;

#[cfg(doctest)]
#[doc = include_str!("../README.md")]
struct Readme;
