//! The operating system: memory, clocks, sleeping and waking, sockets and identity.
//!
//! Any thread may call anything here.

pub(crate) mod affinity;
pub(crate) mod barrier;
pub(crate) mod clock;
mod errno;
pub(crate) mod event;
pub(crate) mod fork;
pub(crate) mod futex;
mod headroom;
pub(crate) mod interfaces;
pub(crate) mod maps;
pub(crate) mod memory;
pub(crate) mod numa;
pub(crate) mod random;
pub(crate) mod socket;
pub(crate) mod sparse;
pub(crate) mod unix;

#[cfg(all(test, not(spinlane_loom)))]
mod tests;

pub(crate) use errno::is_out_of_descriptors;

/// The same for all processes under one running kernel, and for no other.
///
/// Where the boot id cannot be read it is random, so that no other engine counts as local.
pub(crate) fn host_id() -> [u8; 16] {
    boot_id().unwrap_or_else(|| {
        let mut id = [0; 16];
        if let Err(error) = random::fill(&mut id) {
            tracing::warn!(%error, "this host has no identity");
        }
        id
    })
}

fn boot_id() -> Option<[u8; 16]> {
    let text = std::fs::read_to_string("/proc/sys/kernel/random/boot_id").ok()?;
    u128::from_str_radix(&text.trim().replace('-', ""), 16).ok().map(u128::to_be_bytes)
}

/// Lets this process open as many descriptors as it may.
#[cfg(all(test, not(spinlane_loom)))]
pub(crate) fn raise_descriptor_limit() {
    use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
    let Rlimit { maximum, .. } = getrlimit(Resource::Nofile);
    setrlimit(Resource::Nofile, Rlimit { current: maximum, maximum }).unwrap();
}
