//! RC as the code above the transports sees it.

use std::sync::Arc;

use super::endpoint::Endpoint;
use super::indirect::indirect_key;
use super::nic::{VerbsNic, access};
use super::self_test::self_test;
use crate::error::Result;
use crate::transport::port::NicPort;
use crate::transport::{self, Address, Keyed, Link, Nic, NicCaps, NicEvent, Registration, Source};

pub(crate) const CAPS: NicCaps = NicCaps { protocol: *b"RC  ", can_read: true, can_write: true };

impl Nic for VerbsNic {
    fn port(&self) -> &NicPort {
        self
    }

    fn caps(&self) -> NicCaps {
        CAPS
    }

    fn start(self: Arc<Self>, cores: Vec<usize>) -> Result<()> {
        self.alarms.start_thread(cores)?;
        self_test(&self)
    }

    fn endpoint(self: Arc<Self>) -> Result<Box<dyn transport::Endpoint>> {
        self_test(&self)?;
        Ok(Box::new(Endpoint::new(&self)?))
    }

    unsafe fn register(
        &self,
        source: Source<'_>,
        writable: bool,
        remote: bool,
    ) -> Result<Registration> {
        // SAFETY: The caller's promise is passed on.
        unsafe { Self::register(self, source, writable, remote) }
    }

    unsafe fn indirect_key(
        self: Arc<Self>,
        parts: &[(Keyed, u64)],
        writable: bool,
        remote: bool,
    ) -> Option<Registration> {
        // SAFETY: The caller's promise is passed on.
        unsafe { indirect_key(&self, parts, access(writable, remote)) }
    }

    fn events(&self) -> Vec<NicEvent> {
        Self::events(self)
    }
}

impl transport::Endpoint for Endpoint {
    fn address(&self) -> Address {
        let ours = Self::address(self);
        Address::new(ours.lanes.map(|lane| lane.slot_bytes), ours.lanes[0].slots, &ours)
    }

    fn connect(self: Box<Self>, peer: &Address) -> Result<Box<dyn Link>> {
        let mut details: super::EndpointAddress = peer.details()?;
        // These are the ones that were checked against what its engine stated.
        details.lanes[0].slots = peer.message_slots;
        (0..2).for_each(|lane| details.lanes[lane].slot_bytes = peer.slot_bytes[lane]);
        Ok(Box::new(Self::connect(*self, &details)?))
    }
}
