//! The settings in force and where each came from, as [`Builder::configuration`] gives them.
//!
//! The builder, the environment and the file each yield assignments to the keys of one table,
//! and one merge applies them in order of precedence. Everything here is plain data, owned by its
//! caller. `docs/configuration.md` lists the keys.

mod address;
mod assignment;
pub(crate) mod builder;
pub(crate) mod choices;
mod environment;
mod file;
mod filter;
mod inherited;
mod keys;
mod merge;
pub(crate) mod nic;
pub(crate) mod settings;
#[cfg(all(any(test, feature = "testkit"), not(spinlane_loom)))]
pub(crate) mod testkit;
#[cfg(all(test, not(spinlane_loom)))]
mod tests;
mod text;

pub(crate) use address::Address;
pub use assignment::Origin;
pub(crate) use builder::Builder;
pub(crate) use choices::{Drive, Idle, Transport};
pub(crate) use filter::Filter;
pub use merge::{Configuration, Setting};
pub(crate) use nic::{Nic, Selector};
#[cfg(any(test, feature = "testkit"))]
pub(crate) use settings::GpuSettings;
pub(crate) use settings::{MAX_READ_QPS, Partition, Settings, VerbsSettings};
pub(crate) use text::{CoreList, nearest, write_table};
/// For the `spinlane` command. Not part of the API.
#[doc(hidden)]
pub use text::{parse_cores, parse_size};
