//! Showing memory to the NICs, and taking it back. It runs on the caller's thread.

#![allow(unsafe_code)]

use std::any::Any;
use std::os::fd::OwnedFd;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use super::mrs::{Block, Mrs, Role, no_gpudirect};
use crate::config::Transport;
use crate::control::{ControlHandle, Exportable, Hold, OpenNic};
use crate::error::{Error, ErrorKind, Result};
use crate::gpu::Device;
use crate::memory::id::Id;
use crate::memory::keys::Keys;
use crate::memory::region::{Keeper, Memory};
use crate::memory::segments::{MAX_SEGMENTS, Segments};
use crate::memory::{Place, Spot};
use crate::shared::bits;
use crate::sync::lock;
use crate::topology::{ANYWHERE, Costs, Site};

/// How long a call that finds no memory waits for what was dropped before it. A test must not
/// depend on how soon the releasing thread gets a core.
const RELEASE_TIMEOUT: Duration = Duration::from_secs(if cfg!(test) { 60 } else { 1 });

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
    // SAFETY: The caller vouches for the ranges.
    let block = unsafe { Block::new(&control.nics, (place, role), &ranges, owner) };
    enrol_blocks(control, (place, role), (ranges, memfd), vec![Arc::new(block)])
}

/// Makes a memory of an `old` one of this engine and more behind it. `ranges` are the segments of
/// the whole. Only what is new is registered.
///
/// # Safety
///
/// As for [`enrol`].
pub(super) unsafe fn enrol_longer(
    control: &Arc<ControlHandle>,
    (old, more): (&Memory, Backing),
    role: Role,
    ranges: Vec<(u64, u64)>,
) -> Result<Arc<Memory>> {
    let kept = (&*old.keeper as &dyn Any).downcast_ref::<Kept>();
    let parts = kept.and_then(|kept| kept.parts.as_ref()).filter(|_| old.len > 0);
    let mut blocks = parts.map_or_else(Vec::new, |(_, blocks)| blocks.to_vec());
    // SAFETY: The caller vouches for the ranges.
    let block = unsafe { Block::new(&control.nics, (more.place, role), &more.ranges, more.owner) };
    blocks.push(Arc::new(block));
    enrol_blocks(control, (more.place, role), (ranges, None), blocks)
}

/// The blocks hold the bytes of `ranges`, in order.
fn enrol_blocks(
    control: &Arc<ControlHandle>,
    (place, role): (Place, Role),
    (ranges, memfd): (Vec<(u64, u64)>, Option<Arc<OwnedFd>>),
    blocks: Vec<Arc<Block>>,
) -> Result<Arc<Memory>> {
    let blocks = Arc::new(blocks);
    let hold: Hold = blocks.clone();
    let too_long =
        || Error::new(ErrorKind::InvalidInput, "register memory", "its total length overflows");
    let segments =
        (ranges.len() > 1).then(|| Segments::new(&ranges).ok_or_else(too_long)).transpose()?;
    let len = segments.as_ref().map_or(ranges[0].1, Segments::bytes);
    let mr_ranges: Vec<_> = blocks.iter().flat_map(|block| &block.ranges).copied().collect();
    if mr_ranges.len() > MAX_SEGMENTS {
        let cause = format!("a region has at most {MAX_SEGMENTS} segments, merged or not");
        return Err(Error::new(ErrorKind::Limit, "grow a region", cause).remedy("make another"));
    }
    let mrs = (mr_ranges.len() > ranges.len()).then(|| Segments::new(&mr_ranges)).flatten();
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
    let gpu_site = if let Place::Gpu(gpu) = place { control.sites.of_gpu(gpu) } else { ANYWHERE };
    let is_in_reach = |nic: &OpenNic| nic.choice.costs.of(gpu_site) != Costs::OUT_OF_REACH;
    control.registry.register(|| {
        let on_nic = |(index, nic)| match is_in_reach(nic) {
            // SAFETY: `Kept` drops the blocks last, and so does this function if it fails.
            true => with_released(control, || unsafe { Mrs::new(&blocks, index, nic) }),
            false => Ok(Mrs::default()),
        };
        let outcomes: Vec<_> = control.nics.iter().enumerate().map(on_nic).collect();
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
        let keys = [(); 2].map(|()| Keys::new(by_nic.len(), mr_ranges.len()));
        by_nic.iter().enumerate().for_each(|(nic, made)| made.publish(keys.each_ref(), nic));
        let ([lkeys, rkeys], parts) = (keys, Some((Mutex::new(by_nic), blocks.clone())));
        let site = if place == Place::Host { control.sites.of_host(&ranges) } else { gpu_site };
        let site = settle(control, (site, place), lkeys.nics());
        Ok(Arc::new(Memory {
            engine: control.workers.id,
            fork: control.workers.fork,
            id,
            start,
            site,
            segments,
            mrs,
            len,
            writable: role != Role::ReadOnlyRegion,
            exportable: is_exportable,
            lkeys,
            rkeys,
            refusal,
            grants: Default::default(),
            keeper: Box::new(Kept { control: control.clone(), id, parts }),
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

struct Kept {
    control: Arc<ControlHandle>,
    id: Id,
    /// In the order in which they are dropped.
    parts: Option<(Mutex<Vec<Mrs>>, Blocks)>,
}

type Blocks = Arc<Vec<Arc<Block>>>;

impl Keeper for Kept {
    fn staging_bytes(&self) -> u64 {
        self.control.workers.settings.gpu.staging_bytes as u64
    }

    fn deregister(&self, nic: usize) {
        let Some((by_nic, blocks)) = &self.parts else { return };
        lock(by_nic)[nic] = Mrs::default();
        blocks.iter().for_each(|block| block.forget(nic));
    }

    fn register_again(&self, memory: &Memory, nic: usize) {
        let Some((by_nic, blocks)) = &self.parts else { return };
        let made = &mut lock(by_nic)[nic];
        // SAFETY: The blocks are dropped last.
        let register = || unsafe { Mrs::new(blocks, nic, &self.control.nics[nic]) };
        match with_released(&self.control, register) {
            Ok(mrs) => *made = mrs,
            Err(error) => tracing::warn!(%error, "a reopened NIC does not take this memory"),
        }
        made.publish([&memory.lkeys, &memory.rkeys], nic);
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
