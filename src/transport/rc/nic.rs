//! One port of a NIC that has RC queue pairs. Any cold thread may use it.

use std::ops::Deref;
use std::sync::{Arc, Mutex};

use super::alarms::Alarms;
use crate::config::VerbsSettings;
use crate::error::{Fault, Result};
use crate::sys::verbs::NicInfo;
use crate::sys::verbs::provider::Device;
use crate::sys::verbs::work::{Access, Completion};
use crate::transport::port::NicPort;
use crate::transport::{NicEvent, Registration, Source};

pub(crate) struct VerbsNic {
    base: NicPort,
    is_soft_roce: bool,
    pub(super) alarms: Arc<Alarms>,
    pub(super) has_passed_self_test: Mutex<bool>,
    /// Once that has been checked.
    pub(super) has_indirect_keys: Mutex<Option<bool>>,
}

impl Deref for VerbsNic {
    type Target = NicPort;

    fn deref(&self) -> &NicPort {
        &self.base
    }
}

impl VerbsNic {
    /// Opens a port, which need not be active yet.
    pub fn on(device: Arc<dyn Device>, port: u8, settings: &VerbsSettings) -> Result<Arc<Self>> {
        let info = device.info()?;
        let base = NicPort::open((device, &info), port, settings)?;
        let is_soft_roce = info.vendor_id == NicInfo::SOFT_ROCE_VENDOR_ID;
        let (alarms, has_passed_self_test, has_indirect_keys) = Default::default();
        Ok(Arc::new(Self { base, is_soft_roce, alarms, has_passed_self_test, has_indirect_keys }))
    }

    /// Asks the device whether the port carries traffic now.
    #[cfg(test)]
    pub fn is_active(&self) -> bool {
        self.device
            .port(self.port)
            .is_ok_and(|port| port.state == crate::sys::verbs::PortState::Active)
    }

    /// # Safety
    ///
    /// As for [`Nic::register`](crate::transport::Nic::register).
    pub unsafe fn register(
        &self,
        source: Source<'_>,
        writable: bool,
        remote: bool,
    ) -> Result<Registration> {
        // SAFETY: The caller vouches for the memory.
        unsafe { self.register_for(source, access(writable, remote)) }
    }

    /// What a completion that failed, and was not merely flushed, says of its link.
    #[cold]
    pub(super) fn fault(&self, status: u32, vendor: u32) -> Fault {
        match status {
            // Hardware blames a malformed request so. Soft-RoCE means that a packet could not
            // leave, as when its interface is going down, and then another link may succeed.
            Completion::LOCAL_OPERATION_ERROR if self.is_soft_roce => Fault::LinkDown,
            _ => Fault::Verbs { status, vendor },
        }
    }

    /// Takes and acknowledges all events, and fails the links that they name.
    pub fn events(&self) -> Vec<NicEvent> {
        self.take_events(|cookie, is_mute| self.alarms.raise(cookie, is_mute))
    }
}

pub(super) fn access(writable: bool, remote: bool) -> Access {
    let mut access = Access::empty();
    access.set(Access::LOCAL_WRITE, writable);
    access.set(Access::REMOTE_WRITE, writable && remote);
    access.set(Access::REMOTE_READ, remote);
    access
}

#[cfg(test)]
impl crate::sys::verbs::fake::FakeFabric {
    /// As [`VerbsNic::on`], for a NIC that was plugged into this fabric.
    pub fn open(&self, name: &str, settings: &VerbsSettings) -> Result<Arc<VerbsNic>> {
        VerbsNic::on(self.device(name)?, 1, settings)
    }
}
