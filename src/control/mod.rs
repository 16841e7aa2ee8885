//! The control plane: handshakes, liveness, links, lending and NIC events.
//!
//! One sleeping, unpinned thread owns every socket and never blocks on one. Callers reach it
//! through the [`Desk`], and workers through their notices. What may block for seconds, such as
//! resolving a RoCE address or dropping a region's owner, goes to [chores](chores::Chores).

mod channel;
mod chores;
mod desk;
mod dial;
mod doorman;
mod greeting;
mod import;
mod keys;
mod lending;
mod listen;
mod message;
mod nic;
mod pairing;
mod peers;
mod probe;
mod promotion;
mod rails;
mod session;
mod socket;
mod staging;
#[cfg(all(any(test, feature = "testkit"), not(spinlane_loom)))]
pub(crate) mod testkit;
#[cfg(all(test, not(spinlane_loom)))]
mod tests;
mod thread;
mod trial;

use std::time::{Duration, Instant};

pub(crate) use desk::{Desk, Hold, Lendable, News};
pub(crate) use nic::{OpenNic, Opener};
pub(crate) use thread::{Control, ControlThread, Homes};

/// A time that is beyond any process's life stands for those that overflow.
fn later(now: Instant, wait: Duration) -> Instant {
    now + wait.min(Duration::from_secs(u32::MAX.into()))
}
