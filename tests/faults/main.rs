//! Real processes under faults: aborts, deaths, broken links, and many peers.
//!
//! `SPINLANE_TEST_FULL=1` raises every count to its full value, which takes too long for each run.
//! docs/testing.md says where those with `test_links`, `in_guest` or `emulated` in their path run.

#[path = "../support/mod.rs"]
mod support;

/// Makes tests of functions that take a `Setup`, for every transport.
macro_rules! everywhere {
    ($($(#[$attribute:meta])* $name:ident,)*) => {
        mod on_host {
            $(#[test] $(#[$attribute])*
            fn $name() {
                crate::support::Setup::on_host().into_iter().for_each(super::$name);
            })*
        }

        mod on_verbs {
            $(#[test] #[ignore = "needs an RDMA device"] $(#[$attribute])*
            fn $name() {
                crate::verbs_setups().for_each(super::$name);
            })*
        }
    };
}

mod crowd;
mod delivery;
mod descriptors;
mod efa;
mod fallback;
mod gauges;
mod harm;
mod host;
mod keys;
mod leaks;
mod links;
mod load;
mod machines;
mod measure;
mod peers;
mod revocation;
mod scale;
mod soak;
mod sources;
#[cfg(feature = "testkit")]
mod staging;
mod traffic;

use spinlane::{Drive, Transport};
use support::Setup;

fn is_full() -> bool {
    std::env::var_os("SPINLANE_TEST_FULL").is_some_and(|value| value == "1")
}

/// The guest is slow, so only a full run has the inline drive too.
fn verbs_setups() -> impl Iterator<Item = Setup> {
    Setup::on_verbs().into_iter().filter(|setup| setup.drive == Drive::Thread || is_full())
}

/// How often to do something: on shared memory and TCP, on verbs, or in a full run.
fn count(setup: &Setup, [on_host, on_verbs, full]: [u32; 3]) -> u32 {
    match setup.transport {
        _ if is_full() => full,
        Transport::Verbs => on_verbs,
        _ => on_host,
    }
}
