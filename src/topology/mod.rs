//! What this machine has, how close its parts are to each other, and where an engine polls.
//!
//! [`Topology::discover`] looks at the machine, and [`Builder::placement`](crate::Builder::placement)
//! says what an engine would take of it. A *port* here is a NIC's connector.
//!
//! Everything here is cold, and is plain data owned by its caller.

mod address;
mod claim;
mod cores;
mod layout;
mod machine;
#[cfg(all(test, not(spinlane_loom)))]
pub(crate) mod model;
mod pci;
mod placement;
mod select;
mod sites;
#[cfg(all(test, not(spinlane_loom)))]
mod tests;

pub use address::host_address;
pub(crate) use cores::allowed_cores;
pub use cores::pin_current_thread;
pub(crate) use layout::{Layout, NicChoice, PollerChoice, layout};
pub use machine::{GpuDevice, NicDevice, NumaNode, Topology};
pub use pci::Distance;
pub use placement::{Placement, PollerPlacement};
pub use select::NicPort;
#[cfg(all(test, not(spinlane_loom)))]
pub(crate) use sites::PRETEND;
pub(crate) use sites::{ANYWHERE, Costs, MAX_SITES, Site, Sites};

pub use crate::sys::cuda::GpuInfo;
pub use crate::sys::verbs::{GidInfo, GidKind, LinkLayer, NicInfo, PortInfo, PortState};

/// The trimmed text of a file in sysfs or procfs, if it can be read.
fn read(file: impl AsRef<std::path::Path>) -> Option<String> {
    Some(String::from_utf8_lossy(&std::fs::read(file).ok()?).trim().to_owned())
}

/// The paths in a folder, or none if it cannot be listed.
fn list(folder: impl AsRef<std::path::Path>) -> impl Iterator<Item = std::path::PathBuf> {
    std::fs::read_dir(folder).into_iter().flatten().flatten().map(|entry| entry.path())
}
