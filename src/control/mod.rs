//! The control plane: handshakes, liveness, links, sharing and NIC events.
//!
//! One sleeping, unpinned thread owns every socket and never blocks on one. Callers reach it
//! through the [`ControlHandle`], and workers through their notices. What may block for seconds, such as
//! resolving a RoCE address or dropping a region's owner, goes to a thread pool.

mod acceptor;
mod binding;
mod candidate;
mod channel;
mod connection;
mod connections;
pub(crate) mod dial;
mod directory;
mod handle;
mod handshake;
mod handshakes;
mod import;
mod keys;
mod mailbox;
mod message;
mod negotiation;
mod nic;
mod pairing;
mod peers;
mod probe;
mod promotion;
mod rail_table;
mod rails;
mod registry;
mod setup;
mod sharing;
mod shortlist;
mod socket;
mod staging;
#[cfg(all(any(test, feature = "testkit"), not(spinlane_loom)))]
pub(crate) mod testkit;
#[cfg(all(test, not(spinlane_loom)))]
mod tests;
mod thread;
mod thread_pool;

use std::time::{Duration, Instant};

pub(crate) use binding::Binding;
pub(crate) use directory::PeerChange;
pub(crate) use handle::ControlHandle;
pub(crate) use nic::{OpenNic, Opener};
pub(crate) use registry::{Exportable, Hold};
pub(crate) use setup::Homes;
pub(crate) use thread::ControlThread;

/// A time that is beyond any process's life stands for those that overflow.
fn later(now: Instant, wait: Duration) -> Instant {
    now + wait.min(Duration::from_secs(u32::MAX.into()))
}
