//! Showing memory to the NICs, and taking it back. It runs on the caller's thread.

#![allow(unsafe_code)]

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use crate::config::Transport;
use crate::control::{Desk, Hold, Lendable, OpenNic};
use crate::error::{Error, ErrorKind, Result, Size};
use crate::gpu::Device;
use crate::memory::Place;
use crate::memory::id::Id;
use crate::memory::region::{Keeper, Keys, Memory};
use crate::memory::segments::Segments;
use crate::memory::window::Spot;
use crate::transport::verbs::{Registration, Source};

/// How long a call that finds no memory waits for what was dropped before it. A test must not
/// depend on how soon the releasing thread gets a core.
const RELEASE_PATIENCE: Duration = Duration::from_secs(if cfg!(test) { 60 } else { 1 });

/// What memory is for.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Role {
    Region,
    ReadOnlyRegion,
    /// No peer ever reaches it.
    Pool,
}

/// A checked range, and what keeps it valid.
pub(super) struct Backing {
    pub place: Place,
    /// The address and the length of each segment. One is empty only if it is alone.
    pub ranges: Vec<(u64, u64)>,
    pub owner: Box<dyn Send>,
    /// Through which a peer on this host can map it.
    pub memfd: Option<Arc<OwnedFd>>,
}

/// Registers memory with every NIC or with none, and gives it an id.
///
/// # Safety
///
/// The range may be read, and unless it is read-only written, until its owner is dropped.
pub(super) unsafe fn enrol(desk: &Arc<Desk>, backing: Backing, role: Role) -> Result<Arc<Memory>> {
    let Backing { place, ranges, owner, memfd } = backing;
    let (start, len) = (Spot { address: ranges[0].0, place }, ranges[0].1);
    let too_long =
        || Error::new(ErrorKind::InvalidInput, "register memory", "its total length overflows");
    let segments =
        (ranges.len() > 1).then(|| Segments::new(&ranges).ok_or_else(too_long)).transpose()?;
    let hold: Hold = Arc::new(Mutex::new(Owner(Some(owner))));
    let settings = &desk.hub.settings;
    let may_lend = role != Role::Pool && len > 0 && settings.transports.contains(&Transport::Shm);
    let (registered, lendable, is_required) = match start.place {
        Place::Host => {
            let source = Source::Host { address: start.address, len };
            // SAFETY: The caller vouches for the range, and `Kept` drops the owner last.
            let on_all =
                || desk.nics.iter().map(|nic| unsafe { on_nic(nic, source, role) }).collect();
            let lendable = memfd.filter(|_| may_lend).map(|fd| Lendable::Memfd(fd, len));
            (with_released(desk, on_all), lendable, settings.transports == [Transport::Verbs])
        }
        Place::Gpu(ordinal) => {
            let device = Device::open(ordinal)?;
            desk.use_gpu(&device)?;
            if let Err(error) = device.set_sync_memops(start.address) {
                tracing::debug!(%error, "order the driver's own copies into it with an event");
            }
            let export =
                may_lend.then(|| device.export_ipc(start.address, len)).and_then(|export| {
                    export
                        .inspect_err(
                            |error| tracing::info!(%error, "peers on this host cannot map it"),
                        )
                        .ok()
                });
            let lendable = export.map(|export| Lendable::Gpu(export, hold.clone()));
            let registered =
                match (desk.nics.is_empty(), device.unfit_for_nics(start.address, len)?) {
                    (true, _) if settings.require_gpudirect => {
                        Err(no_gpudirect(len, "the engine has no NIC"))
                    }
                    (true, _) => Ok(Vec::new()),
                    (false, Some(cause)) => Err(no_gpudirect(len, cause)),
                    (false, None) => {
                        let dma_buf = device.dma_buf(start.address, len);
                        let dma_buf = dma_buf.as_ref().map(|buf| (buf.fd.as_fd(), buf.offset));
                        // SAFETY: As for host memory.
                        unsafe { directly(&desk.nics, (start.address, len), dma_buf, role) }
                    }
                };
            (registered, lendable, settings.require_gpudirect)
        }
    };
    let (registrations, refusal) = match registered {
        Ok(registrations) => (registrations, None),
        Err(error) if is_required => return Err(error),
        Err(error) => {
            tracing::warn!(%error, "over verbs this memory takes the packed path");
            (Vec::new(), Some(error.to_string()))
        }
    };
    let is_lendable = lendable.is_some();
    let id = desk.shelve(lendable).ok_or_else(|| {
        let cause = format!("the engine has {} regions and pools already", settings.max_regions);
        Error::new(ErrorKind::Limit, "register memory", cause)
            .remedy("drop some, or raise max_regions")
    })?;
    let keys = registrations.iter().map(|each| Keys { local: each.local(), remote: each.remote() });
    Ok(Arc::new(Memory {
        engine: desk.hub.id,
        fork: desk.hub.fork,
        id,
        start,
        len: segments.as_ref().map_or(len, Segments::bytes),
        writable: role != Role::ReadOnlyRegion,
        lendable: is_lendable && segments.is_none(),
        keys: keys.filter(|_| segments.is_none()).collect(),
        segments,
        refusal,
        grants: Default::default(),
        keeper: Box::new(Kept { desk: desk.clone(), id, parts: Some((registrations, hold)) }),
    }))
}

/// Tries once more if memory ran out, since dropped regions are released in the background.
pub(super) fn with_released<T>(desk: &Desk, attempt: impl Fn() -> Result<T>) -> Result<T> {
    attempt().or_else(|error| match error.kind() {
        ErrorKind::LockedMemory | ErrorKind::OutOfMemory => {
            desk.releases.wait(RELEASE_PATIENCE);
            attempt()
        }
        _ => Err(error),
    })
}

/// # Safety
///
/// The memory is as [`enrol`] needs it while the registration lives.
unsafe fn on_nic(nic: &OpenNic, source: Source<'_>, role: Role) -> Result<Registration> {
    // SAFETY: The caller vouches for the memory.
    unsafe { nic.verbs.register(source, role != Role::ReadOnlyRegion, role != Role::Pool) }
}

/// Registers GPU memory with each NIC by its dma-buf, else by nvidia-peermem.
///
/// # Safety
///
/// As for [`on_nic`]. The dma-buf holds the range at this offset.
pub(super) unsafe fn directly(
    nics: &[OpenNic],
    (address, len): (u64, u64),
    dma_buf: Result<(BorrowedFd<'_>, u64), &Error>,
    role: Role,
) -> Result<Vec<Registration>> {
    let on_one = |nic| {
        // SAFETY: The caller vouches for the memory.
        let register = |source| unsafe { on_nic(nic, source, role) };
        let source = |(fd, offset)| Source::DmaBuf { fd, offset, len, iova: address };
        dma_buf.map_err(Error::clone).map(source).and_then(register).or_else(|first| {
            tracing::debug!(error = %first, "trying nvidia-peermem in place of a dma-buf");
            register(Source::PeerMemory { address, len }).map_err(|second| {
                no_gpudirect(
                    len,
                    &format!("dma-buf failed ({first}), and so did nvidia-peermem ({second})"),
                )
            })
        })
    };
    nics.iter().map(on_one).collect()
}

fn no_gpudirect(len: u64, cause: &str) -> Error {
    Error::new(ErrorKind::Unsupported, format!("use GPUDirect for {}", Size(len)), cause)
}

/// A caller's value, whose drop may panic.
struct Owner(Option<Box<dyn Send>>);

impl Drop for Owner {
    fn drop(&mut self) {
        if catch_unwind(AssertUnwindSafe(|| drop(self.0.take()))).is_err() {
            tracing::error!("the owner of registered memory panicked as it was dropped");
        }
    }
}

struct Kept {
    desk: Arc<Desk>,
    id: Id,
    /// In the order in which they are dropped.
    parts: Option<(Vec<Registration>, Hold)>,
}

impl Keeper for Kept {}

impl Drop for Kept {
    fn drop(&mut self) {
        if self.desk.is_inherited() {
            // The registrations are the parent's, and so is whatever the owner would free.
            return std::mem::forget(self.parts.take());
        }
        self.desk.unshelve(self.id);
        self.desk.release(self.parts.take());
    }
}
