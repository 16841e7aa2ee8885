//! The cold side of a transport that runs on a NIC: its memory, its events, and making its links.

use std::net::Ipv6Addr;
use std::os::fd::BorrowedFd;
use std::sync::Arc;

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::caps::NicCaps;
use super::port::{NicEvent, NicPort, Registration};
use super::{Keyed, Link, Source};
use crate::error::{Error, ErrorKind, Result};

/// One port of an open device. Any cold thread may use it.
pub(crate) trait Nic: Send + Sync {
    fn port(&self) -> &NicPort;

    fn caps(&self) -> NicCaps;

    /// Gets it ready for an engine. From now on a thread on these cores does what would block a
    /// worker, such as stopping a link.
    fn start(self: Arc<Self>, cores: Vec<usize>) -> Result<()>;

    /// For a simulation, which starts no NIC: one turn of that thread.
    #[cfg(any(test, feature = "testkit"))]
    fn tend(&self) {}

    /// Makes our end of a new link, from the port's present state and addresses.
    fn endpoint(self: Arc<Self>) -> Result<Box<dyn Endpoint>>;

    /// Registers memory. Reads need it `writable` as their destination. With `remote`, every
    /// link of this NIC lets its peer read it, and write it if it is `writable`.
    ///
    /// # Safety
    ///
    /// The memory stays valid, and may be accessed in those ways, while the registration lives.
    unsafe fn register(
        &self,
        source: Source<'_>,
        writable: bool,
        remote: bool,
    ) -> Result<Registration>;

    /// One key for these ranges of MRs, each with its length, laid end to end, if this NIC has such
    /// keys. Its addresses are no pointers, and no other key ever has them.
    ///
    /// # Safety
    ///
    /// The MRs were made here with these rights, and outlive it.
    unsafe fn indirect_key(
        self: Arc<Self>,
        _parts: &[(Keyed, u64)],
        _writable: bool,
        _remote: bool,
    ) -> Option<Registration> {
        None
    }

    /// Takes and acknowledges all events, and fails the links that they name.
    fn events(&self) -> Vec<NicEvent>;

    /// Readable while [`events`](Self::events) has something to take. It never blocks.
    fn event_fd(&self) -> BorrowedFd<'_> {
        self.port().device.event_fd()
    }

    /// The address that a new link would have.
    fn gid(&self) -> Option<Ipv6Addr> {
        let NicPort { device, port, settings, .. } = self.port();
        let port = device.port(*port).ok()?;
        let index = settings.gid_of(&port).or(port.chosen_gid)?;
        port.gids.iter().find(|gid| gid.index == index).map(|gid| gid.value)
    }

    /// After a fatal event, the device has been opened again and takes commands there. If it
    /// still refuses ours it has been reset, and so runs none of our queue pairs.
    fn note_replaced(&self) {
        self.port().note_replaced();
    }
}

/// Our end of a link that is not connected yet. A cold thread owns it.
pub(crate) trait Endpoint: Send {
    /// What the peer needs to connect to this end.
    fn address(&self) -> Address;

    /// Connects to the end that `peer` describes, which may block for seconds. Send nothing until
    /// that end has connected too.
    fn connect(self: Box<Self>, peer: &Address) -> Result<Box<dyn Link>>;
}

/// One end of a link, as the control socket carries it. Plain data, and untrusted.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Address {
    /// By lane.
    pub(super) slot_bytes: [u32; 2],
    /// The credits that it gives for messages.
    pub(super) message_slots: u32,
    /// The rest, which only its own transport reads.
    details: Vec<u8>,
}

impl Address {
    pub(super) fn new(slot_bytes: [u32; 2], message_slots: u32, details: &impl Serialize) -> Self {
        let details = postcard::to_stdvec(details).expect("plain data has an encoding");
        Self { slot_bytes, message_slots, details }
    }

    pub(super) fn details<T: DeserializeOwned>(&self) -> Result<T> {
        postcard::from_bytes(&self.details).map_err(|_| {
            let cause = "the peer's description of its queue pairs is malformed";
            Error::new(ErrorKind::Connect, "connect a link", cause)
        })
    }

    /// Whether its slots are this long at least, by lane, and it gives no more credits for messages.
    pub fn keeps_to(&self, slot_bytes: [usize; 2], message_slots: u32) -> bool {
        (0..2).all(|lane| self.slot_bytes[lane] as usize >= slot_bytes[lane])
            && self.message_slots <= message_slots
    }
}
