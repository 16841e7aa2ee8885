//! The messages between two drop-ins. Plain data.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::{Descriptor, Message};

/// The most that a note's entries or addresses take. The rest of a message is for its head.
pub const MAX_LIST_BYTES: usize = Message::MAX_COPIED_BYTES - 32;

/// The most addresses in one note. Each takes ten bytes at most.
pub const MAX_ADDRESSES: usize = MAX_LIST_BYTES / 10;

#[derive(Serialize, Deserialize)]
pub enum Note {
    Lookup(Lookup),
    /// The next of the registrations that a lookup asked for, or why they cannot be granted.
    Found {
        lookup: u64,
        entries: Result<Vec<Entry>, String>,
        is_last: bool,
    },
    /// These registrations, which had been found, have ended.
    Removed(Vec<u64>),
}

/// Asks for grants of the first `count` registrations that overlap a range. With none it is a probe.
#[derive(Serialize, Deserialize)]
pub struct Lookup {
    pub id: u64,
    pub address: u64,
    pub len: u64,
    pub count: usize,
}

#[derive(Serialize, Deserialize)]
pub struct Entry {
    pub address: u64,
    /// How long ago it was registered.
    pub age: Duration,
    pub descriptor: Descriptor,
}

pub fn encode(value: &impl Serialize) -> Vec<u8> {
    // It cannot fail: every list has a known length.
    postcard::to_stdvec(value).unwrap_or_default()
}
