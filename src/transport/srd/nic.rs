//! One EFA, which has a hub while it has links. Any cold thread may use it.

use std::sync::{Arc, Mutex, OnceLock, Weak};

use super::endpoint::SrdEndpoint;
use super::hub::{Efa, Hub, READS};
use super::packet::{HEADER_BYTES, MAX_CELL_BYTES};
use crate::config::VerbsSettings;
use crate::error::{Error, ErrorKind, Result};
use crate::sync::lock;
use crate::sys::verbs::provider::Device;
use crate::sys::verbs::work::Access;
use crate::transport::port::NicPort;
use crate::transport::{Endpoint, MIN_SLOT_BYTES, Nic, NicCaps, NicEvent, Registration, Source};

pub(crate) struct SrdNic {
    efa: Arc<Efa>,
    /// New links join the last. Any other has failed, and its links are on their way out.
    hubs: Mutex<Vec<Weak<Hub>>>,
    /// For the thread of each.
    cores: OnceLock<Vec<usize>>,
}

impl SrdNic {
    pub fn on(device: Arc<dyn Device>, port: u8, settings: &VerbsSettings) -> Result<Arc<Self>> {
        let info = device.info()?;
        let port = NicPort::open((device.clone(), &info), port, settings)?;
        let unsupported = |action, cause| {
            Error::new(ErrorKind::Unsupported, format_args!("{action} {}", info.name), cause)
        };
        if settings.direct {
            return Err(unsupported("post directly on", "it is no mlx5 device".to_owned())
                .remedy("set verbs.direct = false, or choose other NICs"));
        }
        let device = device.srd().map_err(|cause| unsupported("open", cause.to_string()))?;
        let (hubs, cores) = Default::default();
        Ok(Arc::new(Self { efa: Arc::new(Efa { port, device }), hubs, cores }))
    }

    fn hubs(&self) -> Vec<Arc<Hub>> {
        lock(&self.hubs).iter().filter_map(Weak::upgrade).collect()
    }

    fn hub(&self, cell_bytes: u32) -> Result<Arc<Hub>> {
        let mut hubs = lock(&self.hubs);
        hubs.retain(|hub| hub.strong_count() > 0);
        let last = hubs.last().and_then(Weak::upgrade);
        if let Some(hub) = last.filter(|hub| !hub.lock().is_broken()) {
            return Ok(hub);
        }
        let hub = Hub::new(self.efa.clone(), cell_bytes, self.cores.get().cloned())?;
        hubs.push(Arc::downgrade(&hub));
        Ok(hub)
    }
}

impl Nic for SrdNic {
    fn port(&self) -> &NicPort {
        &self.efa.port
    }

    fn caps(&self) -> NicCaps {
        NicCaps { protocol: *b"SRD ", can_read: self.efa.can_read(), can_write: false }
    }

    fn start(self: Arc<Self>, cores: Vec<usize>) -> Result<()> {
        self.cores.get_or_init(|| cores);
        Ok(())
    }

    #[cfg(any(test, feature = "testkit"))]
    fn tend(&self) {
        self.hubs().iter().for_each(|hub| _ = hub.tend(true));
    }

    fn endpoint(self: Arc<Self>) -> Result<Box<dyn Endpoint>> {
        let action = &format!("make a link on {}", self.port().name());
        let port = self.port().active(action)?;
        let cell_bytes =
            MAX_CELL_BYTES.min(port.max_message_bytes.saturating_sub(HEADER_BYTES) & !63);
        let gid = port.gids.first().filter(|_| cell_bytes as usize >= MIN_SLOT_BYTES);
        let gid = gid.ok_or_else(|| {
            Error::new(
                ErrorKind::Unsupported,
                action,
                "it has no GID, or its packets are too short",
            )
        })?;
        Ok(Box::new(SrdEndpoint::new(self.hub(cell_bytes)?, gid.value)?))
    }

    /// Any memory may be the source of a write, which the peer does by reading it.
    unsafe fn register(&self, source: Source<'_>, writable: bool, _: bool) -> Result<Registration> {
        let mut access = Access::empty();
        access.set(Access::LOCAL_WRITE, writable);
        access.set(Access::REMOTE_READ, self.efa.can_read());
        // SAFETY: The caller vouches for the memory.
        unsafe { self.port().register_for(source, access) }
    }

    fn events(&self) -> Vec<NicEvent> {
        self.port().take_events(|cookie, _| {
            let hubs = self.hubs();
            for hub in &hubs {
                match cookie {
                    Some(READS) => _ = hub.lock().condemn(),
                    _ => hub.lock().fail_all(),
                }
                hub.wake_thread();
            }
            !hubs.is_empty()
        })
    }
}
