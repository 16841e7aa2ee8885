//! The settings that take one of a few names.

use std::{fmt, str::FromStr};

use super::text::{Parsed, choice, read_as};
use crate::error::{Error, Result};

/// How bytes reach a peer.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, serde::Serialize, serde::Deserialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum Transport {
    /// Shared memory, between processes of one host.
    Shm,
    /// RDMA through libibverbs.
    Verbs,
    /// TCP sockets.
    Tcp,
    /// An engine's connection to itself. It is always there, and no setting may name it.
    Local,
}

/// Which thread makes progress.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, serde::Serialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum Drive {
    /// A pinned poller per NIC. Callers stay free to compute.
    #[default]
    Thread,
    /// The engine's one port, inside `poll` and `wait`.
    Inline,
}

/// What a poller does when a pass finds no work.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, serde::Serialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum Idle {
    /// Keeps spinning.
    Spin,
    /// Keeps polling, and offers its core to other threads between passes.
    Yield,
    /// Spins for a moment, then sleeps until a link or a port wakes it.
    Sleep,
}

/// Gives an enum its names, for `Display` and for a `FromStr` that ignores letter case.
macro_rules! named {
    ($type:ident, $what:literal, $($variant:ident = $name:literal),+) => {
        impl $type {
            pub(super) fn parse(text: &str) -> Parsed<Self> {
                choice(text, &[$(($name, Self::$variant)),+])
            }
        }

        impl fmt::Display for $type {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.pad(match self { $(Self::$variant => $name),+ })
            }
        }

        impl FromStr for $type {
            type Err = Error;

            fn from_str(text: &str) -> Result<Self> {
                read_as($what, text, Self::parse)
            }
        }
    };
}

named!(Transport, "a transport", Shm = "shm", Verbs = "verbs", Tcp = "tcp", Local = "local");
named!(Drive, "a drive", Thread = "thread", Inline = "inline");
named!(Idle, "an idle policy", Spin = "spin", Yield = "yield", Sleep = "sleep");
