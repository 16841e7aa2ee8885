//! Each GPU's primary context, which the host shares.

use std::sync::{Mutex, PoisonError};

use super::api::{self, Code, Handle};
use super::current::Current;
use super::info::{self, Uuid};
use super::stream::RawStream;

/// A primary context. It is retained until the process ends.
#[derive(Debug)]
pub(crate) struct Context {
    handle: Handle,
    pub ordinal: u32,
    pub uuid: Uuid,
    pub multiprocessors: u32,
    /// Whether a kernel can let the next of its stream start early.
    pub overlaps_launches: bool,
    /// Whether a NIC's writes need a flush that the host can ask for.
    pub flushes_nic_writes: bool,
    /// Whether a NIC's writes can be made visible at all: by that flush, or with none.
    pub sees_nic_writes: bool,
    /// Carries the blocking copies and fills of every thread.
    pub stream: RawStream,
}

impl Context {
    pub fn get(ordinal: u32) -> Result<&'static Self, Code> {
        static RETAINED: Mutex<Vec<&'static Context>> = Mutex::new(Vec::new());
        // First, so that a forked child never takes a lock that its parent held.
        let device = info::device(ordinal)?;
        let mut retained = RETAINED.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some(context) = retained.iter().find(|context| context.ordinal == ordinal) {
            return Ok(context);
        }
        let mut handle = 0;
        // SAFETY: The pointer is to a local.
        unsafe { api::cuDevicePrimaryCtxRetain(&mut handle, device) }?;
        let is_ordered =
            is_ordered_for_all(info::attribute(device, api::WRITE_ORDERING)?, info::count()?);
        let can_flush = info::attribute(device, api::FLUSH_OPTIONS)? & api::FLUSH_FROM_HOST != 0;
        let context = Box::leak(Box::new(Self {
            handle,
            ordinal,
            uuid: info::uuid(device)?,
            multiprocessors: info::attribute(device, api::MULTIPROCESSORS)?,
            overlaps_launches: info::attribute(device, api::CAPABILITY_MAJOR)? >= 9,
            flushes_nic_writes: !is_ordered && can_flush,
            sees_nic_writes: is_ordered || can_flush,
            stream: Current::enter(handle)?.create_urgent_stream()?,
        }));
        retained.push(context);
        Ok(context)
    }

    pub fn enter(&self) -> Result<Current, Code> {
        Current::enter(self.handle)
    }
}

/// Whether all of this process's GPUs see a NIC's writes to one that has this ordering.
fn is_ordered_for_all(ordering: u32, gpus: u32) -> bool {
    ordering >= if gpus > 1 { api::ORDERED_FOR_ALL } else { api::ORDERED_FOR_OWNER }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn ordering_for_the_owner_spares_the_flush_only_with_one_gpu() {
        let orderings = [0, api::ORDERED_FOR_OWNER, api::ORDERED_FOR_ALL];
        assert_eq!(orderings.map(|each| is_ordered_for_all(each, 1)), [false, true, true]);
        assert_eq!(orderings.map(|each| is_ordered_for_all(each, 2)), [false, false, true]);
    }
}
