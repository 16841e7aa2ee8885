//! Showing memory to the NICs, and taking it back. It runs on the caller's thread.

#![allow(unsafe_code)]

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use crate::config::Transport;
use crate::control::{ControlHandle, Exportable, Hold, OpenNic};
use crate::error::{Error, ErrorKind, Result, Size};
use crate::gpu::Device;
use crate::memory::id::Id;
use crate::memory::keys::Keys;
use crate::memory::region::{Keeper, Memory};
use crate::memory::segments::Segments;
use crate::memory::{Place, Spot};
use crate::shared::bits;
use crate::sync::lock;
use crate::topology::{ANYWHERE, Costs, Site};
use crate::transport::{Registration, Source};

/// How long a call that finds no memory waits for what was dropped before it. A test must not
/// depend on how soon the releasing thread gets a core.
const RELEASE_TIMEOUT: Duration = Duration::from_secs(if cfg!(test) { 60 } else { 1 });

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

/// Registers memory with each NIC that takes it, and gives it an id.
///
/// # Safety
///
/// The ranges may be read, and unless they are read-only written, until their owner is dropped.
pub(super) unsafe fn enrol(
    control: &Arc<ControlHandle>,
    backing: Backing,
    role: Role,
) -> Result<Arc<Memory>> {
    let Backing { place, ranges, owner, memfd } = backing;
    let hold: Hold = Arc::new(Mutex::new(Owner(Some(owner))));
    let too_long =
        || Error::new(ErrorKind::InvalidInput, "register memory", "its total length overflows");
    let segments =
        (ranges.len() > 1).then(|| Segments::new(&ranges).ok_or_else(too_long)).transpose()?;
    let len = segments.as_ref().map_or(ranges[0].1, Segments::bytes);
    let settings = &control.workers.settings;
    let may_export = role != Role::Pool && len > 0 && settings.transports.contains(&Transport::Shm);
    let (exportable, is_required) = match place {
        Place::Host => {
            let exportable = memfd.filter(|_| may_export).map(|fd| Exportable::Memfd(fd, len));
            (exportable, settings.transports == [Transport::Verbs])
        }
        Place::Gpu(_) if settings.require_gpudirect && control.nics.is_empty() => {
            return Err(no_gpudirect(len, "the engine has no NIC"));
        }
        Place::Gpu(ordinal) => {
            let device = Device::open(ordinal)?;
            control.use_gpu(&device)?;
            let refusals = ranges.iter().filter_map(|range| device.set_sync_memops(range.0).err());
            if let Some(error) = refusals.reduce(|first, _| first) {
                tracing::debug!(%error, "order the driver's own copies into it with an event");
            }
            let exportable = || match device.is_vmm(&ranges)? {
                true => Ok(Exportable::Vmm(device.clone(), ranges[..].into(), hold.clone())),
                false => Ok(Exportable::Ipc(device.export_all(&ranges)?.into(), hold.clone())),
            };
            let note = |error: &Error| tracing::info!(%error, "peers on this host get it staged");
            let exportable =
                may_export.then(exportable).and_then(|made| made.inspect_err(note).ok());
            (exportable, settings.require_gpudirect)
        }
    };
    let start = Spot { address: ranges[0].0, place };
    let layout = Layout { place, ranges, role };
    let gpu_site = if let Place::Gpu(gpu) = place { control.sites.of_gpu(gpu) } else { ANYWHERE };
    let is_in_reach = |nic: &OpenNic| nic.choice.costs.of(gpu_site) != Costs::OUT_OF_REACH;
    control.registry.register(|| {
        // SAFETY: The caller vouches for the ranges, and `Kept` drops the owner last.
        let on_nic = |nic| with_released(control, || unsafe { layout.register(nic) });
        let on_nic = |nic| if is_in_reach(nic) { on_nic(nic) } else { Ok(Vec::new()) };
        let outcomes: Vec<_> = control.nics.iter().map(on_nic).collect();
        let asked = control.nics.iter().filter(|nic| is_in_reach(nic)).count();
        let refusals: Vec<_> =
            outcomes.iter().filter_map(|outcome| outcome.as_ref().err()).collect();
        if let Some(&first) = refusals.first().filter(|_| is_required && refusals.len() == asked) {
            return Err(first.clone());
        }
        let mut causes: Vec<_> = refusals.into_iter().map(Error::to_string).collect();
        causes.dedup();
        let refusal = (!causes.is_empty()).then(|| causes.join("; "));
        if let Some(error) = &refusal {
            tracing::warn!(%error, "over verbs this memory takes other NICs, or the packed path");
        }
        let is_exportable = exportable.is_some();
        let id = control.registry.add(exportable.clone()).or_else(|| {
            crate::shared::catch_up(&control.workers, &control.directory.peers());
            control.registry.add(exportable)
        });
        let id = id.ok_or_else(|| {
            let cause =
                format!("the engine has {} regions and pools already", settings.max_regions);
            Error::new(ErrorKind::Limit, "register memory", cause)
                .remedy("drop some, or raise max_regions")
        })?;
        let by_nic: Vec<_> = outcomes.into_iter().map(Result::unwrap_or_default).collect();
        let keys = [(); 2].map(|()| Keys::new(by_nic.len(), layout.ranges.len()));
        by_nic.iter().enumerate().for_each(|(nic, made)| set_keys(keys.each_ref(), nic, made));
        let ([lkeys, rkeys], parts) = (keys, Some((Mutex::new(by_nic), hold)));
        let site =
            if place == Place::Host { control.sites.of_host(&layout.ranges) } else { gpu_site };
        let site = settle(control, (site, place), lkeys.nics());
        Ok(Arc::new(Memory {
            engine: control.workers.id,
            fork: control.workers.fork,
            id,
            start,
            site,
            segments,
            len,
            writable: role != Role::ReadOnlyRegion,
            exportable: is_exportable,
            lkeys,
            rkeys,
            refusal,
            grants: Default::default(),
            keeper: Box::new(Kept { control: control.clone(), id, layout, parts }),
        }))
    })
}

/// The site that memory keeps, once these NICs have taken it. If only farther ones have, it is none.
fn settle(control: &ControlHandle, (site, place): (Site, Place), keyed: u64) -> Site {
    if keyed != 0 && bits(keyed).all(|nic| control.nics[nic].choice.costs.of(site) > 0) {
        return ANYWHERE;
    }
    control.sites.note(site, place != Place::Host);
    site
}

fn set_keys([lkeys, rkeys]: [&Keys; 2], nic: usize, registrations: &[Registration]) {
    lkeys.set(nic, registrations.iter().map(|each| each.local().key));
    rkeys.set(nic, registrations.iter().map(|each| each.remote().key));
}

/// What a NIC is asked to register.
struct Layout {
    place: Place,
    ranges: Vec<(u64, u64)>,
    role: Role,
}

impl Layout {
    /// An MR for each segment.
    ///
    /// # Safety
    ///
    /// As for [`on_nic`].
    unsafe fn register(&self, nic: &OpenNic) -> Result<Vec<Registration>> {
        let one = |&(address, len): &(u64, u64)| {
            let Place::Gpu(ordinal) = self.place else {
                // SAFETY: The caller vouches for the memory.
                return unsafe { on_nic(nic, Source::Host { address, len }, self.role) };
            };
            let device = Device::open(ordinal)?;
            if let Some(cause) = device.unfit_for_nics(address, len)? {
                return Err(no_gpudirect(len, cause));
            }
            let dma_buf = device.dma_buf(address, len);
            let dma_buf = dma_buf.as_ref().map(|buf| (buf.fd.as_fd(), buf.offset));
            // SAFETY: The caller vouches for the memory.
            unsafe { directly(nic, (address, len), dma_buf, self.role) }
        };
        self.ranges.iter().map(one).collect()
    }
}

/// Tries once more if memory ran out, since dropped regions are released in the background.
pub(super) fn with_released<T>(
    control: &ControlHandle,
    attempt: impl Fn() -> Result<T>,
) -> Result<T> {
    attempt().or_else(|error| match error.kind() {
        ErrorKind::LockedMemory | ErrorKind::OutOfMemory => {
            control.releases.wait(RELEASE_TIMEOUT);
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
    unsafe { nic.verbs().register(source, role != Role::ReadOnlyRegion, role != Role::Pool) }
}

/// Registers GPU memory by its dma-buf, else by nvidia-peermem.
///
/// # Safety
///
/// As for [`on_nic`]. The dma-buf holds the range at this offset.
pub(super) unsafe fn directly(
    nic: &OpenNic,
    (address, len): (u64, u64),
    dma_buf: Result<(BorrowedFd<'_>, u64), &Error>,
    role: Role,
) -> Result<Registration> {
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
    control: Arc<ControlHandle>,
    id: Id,
    layout: Layout,
    /// In the order in which they are dropped.
    parts: Option<(Mutex<ByNic>, Hold)>,
}

/// A NIC that refused has none.
type ByNic = Vec<Vec<Registration>>;

impl Keeper for Kept {
    fn staging_bytes(&self) -> u64 {
        self.control.workers.settings.gpu.staging_bytes as u64
    }

    fn register_again(&self, memory: &Memory, nic: usize) {
        let Some((by_nic, _)) = &self.parts else { return };
        let made = &mut lock(by_nic)[nic];
        // The old ones go first, as they count against the locked-memory limit.
        made.clear();
        // SAFETY: As in `enrol`.
        match with_released(&self.control, || unsafe {
            self.layout.register(&self.control.nics[nic])
        }) {
            Ok(registrations) => *made = registrations,
            Err(error) => tracing::warn!(%error, "a reopened NIC does not take this memory"),
        }
        set_keys([&memory.lkeys, &memory.rkeys], nic, made);
    }
}

impl Drop for Kept {
    fn drop(&mut self) {
        if self.control.is_inherited() {
            // The registrations are the parent's, and so is whatever the owner would free.
            return std::mem::forget(self.parts.take());
        }
        self.control.withdraw(self.id);
        self.control.release(self.parts.take());
    }
}
