//! The requests and responses between two drop-ins. Plain data.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::{Descriptor, Message};

/// The most that a message's list or text takes. The rest is for its header.
pub const MAX_PAYLOAD_BYTES: usize = Message::MAX_COPIED_BYTES - 32;

/// The most addresses in one message. Each takes ten bytes at most.
pub const MAX_ADDRESSES: usize = MAX_PAYLOAD_BYTES / 10;

/// The first address, and the one after the last.
pub type Range = (u64, u64);

#[derive(Serialize, Deserialize)]
pub enum Rpc {
    Request(u64, Request),
    Response(u64, Response),
    /// These registrations, which a lookup had found, have ended.
    Removed(Vec<u64>),
}

#[derive(Serialize, Deserialize)]
pub enum Request {
    Probe,
    /// Is this the name that the engine has published?
    IsNamed(String),
    /// The address of the oldest registration, or 0.
    FirstBuffer,
    /// Asks for grants of the registrations that overlap these ranges, which are in order.
    Lookup(Vec<Range>),
    /// A part of a notification.
    Notify {
        notification: u64,
        bytes: Vec<u8>,
        is_last: bool,
    },
}

#[derive(Serialize, Deserialize)]
pub enum Response {
    /// The last for its request: a number, or why the request is refused.
    Done(Result<u64, String>),
    /// The next of the registrations that a lookup has found.
    Found { entries: Vec<Entry>, is_last: bool },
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
