//! One port of a NIC: registration and events. Any cold thread may use it.

use std::fmt::Display;
use std::io;
use std::net::Ipv6Addr;
use std::os::fd::BorrowedFd;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};

use super::Source;
use super::alarms::Alarms;
use crate::config::VerbsSettings;
use crate::error::{Error, ErrorKind, Fault, Result, Size};
use crate::sys::verbs::provider::{Device, Event, MemoryKey};
use crate::sys::verbs::work::{Access, Completion};
use crate::sys::verbs::{NicInfo, NicLimits};
use crate::transport::Keyed;

/// One port of an open device, with a protection domain of its own.
pub(crate) struct VerbsNic {
    pub(super) device: Arc<dyn Device>,
    pub(super) port: u8,
    pub(super) limits: NicLimits,
    pub(super) settings: VerbsSettings,
    name: String,
    is_soft_roce: bool,
    pub(super) alarms: Arc<Alarms>,
    /// Relaxed: a flag alone.
    is_replaced: AtomicBool,
    pub(super) has_passed_self_test: Mutex<bool>,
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

impl VerbsNic {
    /// Opens a port, which need not be active yet.
    pub fn on(device: Arc<dyn Device>, port: u8, settings: &VerbsSettings) -> Result<Arc<Self>> {
        let info = device.info()?;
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
        let (name, limits, settings) = (info.name, info.limits, settings.clone());
        let (is_soft_roce, alarms) =
            (info.vendor_id == NicInfo::SOFT_ROCE_VENDOR_ID, Arc::default());
        Ok(Arc::new(Self {
            device,
            port,
            limits,
            settings,
            name,
            is_soft_roce,
            alarms,
            is_replaced: AtomicBool::new(false),
            has_passed_self_test: Mutex::new(false),
        }))
    }

    /// From now on a thread on these cores stops the queue pairs of links that are shut.
    pub fn stop_links_in_background(&self, cores: Vec<usize>) -> Result<()> {
        self.alarms.start_thread(cores)
    }

    /// After a fatal event, the device has been opened again and takes commands there. If it
    /// still refuses ours it has been reset, and so runs none of our queue pairs.
    pub fn note_replaced(&self) {
        self.is_replaced.store(true, Ordering::Relaxed);
    }

    pub(super) fn is_replaced(&self) -> bool {
        self.is_replaced.load(Ordering::Relaxed)
    }

    /// The address that a new link would have.
    pub fn gid(&self) -> Option<Ipv6Addr> {
        let port = self.device.port(self.port).ok()?;
        let index = self.settings.gid_of(&port).or(port.chosen_gid)?;
        port.gids.iter().find(|gid| gid.index == index).map(|gid| gid.value)
    }

    /// The device's name.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// Asks the device whether the port carries traffic now.
    #[cfg(test)]
    pub fn is_active(&self) -> bool {
        self.device
            .port(self.port)
            .is_ok_and(|port| port.state == crate::sys::verbs::PortState::Active)
    }

    /// Registers memory. Reads need it `writable` as their destination. With `remote`, every
    /// link of this NIC lets its peer read it, and write it if it is `writable`.
    ///
    /// # Safety
    ///
    /// The memory stays valid, and may be accessed in those ways, while the registration lives.
    pub unsafe fn register(
        &self,
        source: Source<'_>,
        writable: bool,
        remote: bool,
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
        let mut access = Access::empty();
        access.set(Access::LOCAL_WRITE, writable);
        access.set(Access::REMOTE_WRITE, writable && remote);
        access.set(Access::REMOTE_READ, remote);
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

    /// Readable while [`events`](Self::events) has something to take. It never blocks.
    pub fn event_fd(&self) -> BorrowedFd<'_> {
        self.device.event_fd()
    }

    /// Takes and acknowledges all events, and fails the links that they name.
    pub fn events(&self) -> Vec<NicEvent> {
        let translate = |event| match event {
            Event::PortUp(port) => (port == self.port).then_some(NicEvent::PortUp),
            Event::PortDown(port) => (port == self.port).then_some(NicEvent::PortDown),
            Event::AddressChanged(port) => (port == self.port).then_some(NicEvent::AddressChanged),
            Event::DeviceFatal => {
                self.alarms.raise(None, true);
                Some(NicEvent::DeviceFatal)
            }
            Event::PairFatal(cookie) | Event::CompletionsFatal(cookie) => {
                let is_mute = matches!(event, Event::CompletionsFatal(_));
                self.alarms.raise(Some(cookie), is_mute).then_some(NicEvent::LinkFatal)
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
    /// For our own requests.
    pub fn local(&self) -> Keyed {
        Keyed { address: self.address, key: self.key.as_ref().map_or(0, |key| key.local()) }
    }

    /// For a peer's requests.
    pub fn remote(&self) -> Keyed {
        Keyed { address: self.address, key: self.key.as_ref().map_or(0, |key| key.remote()) }
    }
}

#[cfg(any(test, feature = "testkit"))]
impl crate::sys::verbs::fake::FakeFabric {
    /// As [`VerbsNic::on`], for a NIC that was plugged into this fabric.
    pub fn open(&self, name: &str, settings: &VerbsSettings) -> Result<Arc<VerbsNic>> {
        VerbsNic::on(self.device(name)?, 1, settings)
    }
}
