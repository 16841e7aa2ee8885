//! What transports have in common on a port of a verbs device: opening it, MRs and events. Any
//! cold thread may use it.

use std::fmt::Display;
use std::io;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use super::{Keyed, Source};
use crate::config::VerbsSettings;
use crate::error::{Error, ErrorKind, Result, Size};
use crate::sys::verbs::provider::{Device, Event, MemoryKey};
use crate::sys::verbs::work::Access;
use crate::sys::verbs::{NicInfo, NicLimits, PortInfo, PortState};

/// One port of an open device, with a protection domain of its own.
pub(crate) struct NicPort {
    pub(super) device: Arc<dyn Device>,
    pub(super) port: u8,
    pub(super) limits: NicLimits,
    pub(super) settings: VerbsSettings,
    name: String,
    /// Relaxed: a flag alone.
    is_replaced: AtomicBool,
}

/// What happened to a NIC.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum NicEvent {
    PortUp,
    PortDown,
    /// The port's LID, GID table or partition table changed. New endpoints follow it.
    AddressChanged,
    /// The device works no more until it is opened again. Every link's next `poll` fails; wake their pollers.
    DeviceFatal,
    /// The queues of some link failed. Its next `poll` fails; wake its poller.
    LinkFatal,
}

impl NicPort {
    /// Opens a port, which need not be active yet.
    pub(super) fn open(
        (device, info): (Arc<dyn Device>, &NicInfo),
        port: u8,
        settings: &VerbsSettings,
    ) -> Result<Self> {
        let action = format_args!("open port {port} of {}", info.name);
        if let Some(reason) = &info.unsupported {
            return Err(Error::new(ErrorKind::Unsupported, action, reason)
                .remedy("choose another NIC, or the TCP transport"));
        }
        if info.ports.iter().all(|known| known.number != port) {
            let ports: Vec<_> = info.ports.iter().map(|port| port.number).collect();
            return Err(Error::new(ErrorKind::NoDevice, action, "there is no such port")
                .remedy(format_args!("choose one of {ports:?}")));
        }
        let (name, limits, settings) = (info.name.clone(), info.limits, settings.clone());
        Ok(Self { device, port, limits, settings, name, is_replaced: AtomicBool::new(false) })
    }

    /// The device's name.
    pub fn name(&self) -> &str {
        &self.name
    }

    pub fn max_registration_bytes(&self) -> u64 {
        self.limits.max_registration_bytes
    }

    pub(super) fn note_replaced(&self) {
        self.is_replaced.store(true, Ordering::Relaxed);
    }

    pub(super) fn is_replaced(&self) -> bool {
        self.is_replaced.load(Ordering::Relaxed)
    }

    /// The port as it is now, if it carries traffic.
    pub(super) fn active(&self, action: &str) -> Result<PortInfo> {
        let port = self.device.port(self.port);
        let port = port.map_err(|cause| Error::new(ErrorKind::Verbs, action, cause))?;
        if port.state != PortState::Active {
            let cause = format_args!("its state is {}", port.state);
            return Err(Error::new(ErrorKind::Connect, action, cause)
                .remedy("check the cable, and the interface or the subnet manager"));
        }
        Ok(port)
    }

    /// # Safety
    ///
    /// The memory stays valid, and may be accessed in those ways, while the registration lives.
    pub(super) unsafe fn register_for(
        &self,
        source: Source<'_>,
        access: Access,
    ) -> Result<Registration> {
        let (address, len) = source.extent();
        let action = format_args!("register {} on {}", Size(len), self.name);
        if len == 0 {
            return Ok(Registration { address, key: None });
        }
        if address.checked_add(len).is_none() {
            let cause = "the range wraps around the address space";
            return Err(Error::new(ErrorKind::InvalidInput, action, cause));
        }
        if len > self.limits.max_registration_bytes {
            let cause = format!("its limit is {}", Size(self.limits.max_registration_bytes));
            return Err(Error::new(ErrorKind::Limit, action, cause)
                .remedy("register the memory as several smaller regions"));
        }
        // SAFETY: The caller vouches for the memory.
        let register = |access| unsafe { self.device.clone().register(source, access) };
        let key = match self.settings.relaxed_ordering {
            // Older kernels and libraries refuse the flag, each with an error of its own.
            true => register(access | Access::RELAXED_ORDERING).or_else(|_| register(access)),
            false => register(access),
        };
        let unsupported = |cause| Error::new(ErrorKind::Unsupported, action, cause);
        let key = key.map_err(|cause| match source {
            Source::Host { .. } => self.explain(action, cause),
            Source::PeerMemory { .. } => {
                unsupported(cause).remedy("load the nvidia-peermem kernel module")
            }
            Source::DmaBuf { .. } => unsupported(cause)
                .remedy("dma-buf needs Linux 5.12, rdma-core 34 and a NIC driver that supports it"),
        })?;
        Ok(Registration { address, key: Some(key) })
    }

    /// Explains the failure of a call that locks host memory.
    pub(super) fn explain(&self, action: impl Display, cause: io::Error) -> Error {
        use io::ErrorKind::{OutOfMemory, PermissionDenied};
        match (cause.kind(), self.device.locked_limit_bytes()) {
            (OutOfMemory, Some(limit)) | (PermissionDenied, Some(limit @ 0)) => {
                let cause = format_args!("the locked-memory limit is {}", Size(limit));
                Error::new(ErrorKind::LockedMemory, action, cause)
                    .remedy("raise it with ulimit -l, or --ulimit memlock=-1 in Docker")
            }
            (OutOfMemory, None) => Error::new(ErrorKind::OutOfMemory, action, cause),
            _ => Error::new(ErrorKind::Verbs, action, cause),
        }
    }

    /// Takes and acknowledges all events. `fail` gets the cookie of the queues that have failed, or
    /// none for all, and whether completions may never come again. It says whether a link had them.
    pub(super) fn take_events(&self, fail: impl Fn(Option<usize>, bool) -> bool) -> Vec<NicEvent> {
        let translate = |event| match event {
            Event::PortUp(port) => (port == self.port).then_some(NicEvent::PortUp),
            Event::PortDown(port) => (port == self.port).then_some(NicEvent::PortDown),
            Event::AddressChanged(port) => (port == self.port).then_some(NicEvent::AddressChanged),
            Event::DeviceFatal => {
                fail(None, true);
                Some(NicEvent::DeviceFatal)
            }
            Event::PairFatal(cookie) | Event::CompletionsFatal(cookie) => {
                let is_mute = matches!(event, Event::CompletionsFatal(_));
                fail(Some(cookie), is_mute).then_some(NicEvent::LinkFatal)
            }
        };
        std::iter::from_fn(|| self.device.next_event()).filter_map(translate).collect()
    }
}

/// Memory that one NIC can reach. After the drop, it no longer can.
pub(crate) struct Registration {
    address: u64,
    /// Empty memory has none.
    key: Option<Box<dyn MemoryKey>>,
}

impl Registration {
    pub(super) fn new(address: u64, key: Box<dyn MemoryKey>) -> Self {
        Self { address, key: Some(key) }
    }

    /// For our own requests.
    pub fn local(&self) -> Keyed {
        Keyed { address: self.address, key: self.key.as_ref().map_or(0, |key| key.local()) }
    }

    /// For a peer's requests.
    pub fn remote(&self) -> Keyed {
        Keyed { address: self.address, key: self.key.as_ref().map_or(0, |key| key.remote()) }
    }
}
