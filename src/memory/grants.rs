//! The grants of one region, so that ending them costs nothing for those of any other.
//!
//! Any cold thread may use the list, under its lock. Workers never do.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, Weak};
use std::time::{Duration, Instant};

use crossbeam_utils::CachePadded;

use super::id::Id;
use crate::error::Fault;
use crate::sync::lock;

/// A peer, as the regions that are granted to it know it.
pub(crate) trait Grantee: Send + Sync {
    /// Whether no byte of the grant can land any more.
    fn is_quiet(&self, grant: Id) -> Result<bool, Fault>;

    /// Starts a revocation that somebody waits for.
    fn revoke(&self, grant: Id);

    /// Revokes the grant, unless it is quiet, and lets go of the memory that quiet grants hold.
    fn release(&self, grant: Id);

    /// Waits until no byte of a revoked grant can land.
    fn wait_until_quiet(&self, grant: Id, timeout: Duration) -> Result<(), Fault>;
}

#[derive(Default)]
pub(crate) struct Grants {
    /// Padded, as callers change it while workers read the rest of the memory's description.
    list: CachePadded<Mutex<List>>,
    has_leaked: AtomicBool,
}

#[derive(Default)]
struct List {
    /// Every grant that is not quiet, and some that are. A peer that has been dropped has none.
    entries: Vec<(Weak<dyn Grantee>, Id)>,
    is_closed: bool,
}

impl List {
    fn forget_quiet(&mut self) {
        self.entries.retain(|(peer, grant)| {
            peer.upgrade().is_some_and(|peer| peer.is_quiet(*grant) != Ok(true))
        });
    }
}

impl Grants {
    /// Records a grant before its descriptor exists. Returns `false` if the region is closed.
    #[must_use]
    pub fn add(&self, peer: Weak<dyn Grantee>, grant: Id) -> bool {
        let mut list = lock(&self.list);
        if list.is_closed {
            return false;
        }
        if list.entries.len() == list.entries.capacity() {
            // It is then at most half full, so the next sweep is as many grants away as it costs.
            list.forget_quiet();
            let kept = list.entries.len();
            list.entries.reserve(kept);
        }
        list.entries.push((peer, grant));
        true
    }

    /// Refuses new grants, and starts to revoke the others. Returns those.
    pub fn revoke_all(&self) -> Vec<(Arc<dyn Grantee>, Id)> {
        let mut list = lock(&self.list);
        list.is_closed = true;
        let held = |(peer, grant): &(Weak<dyn Grantee>, Id)| Some((peer.upgrade()?, *grant));
        let grants: Vec<_> = list.entries.iter().filter_map(held).collect();
        list.forget_quiet();
        drop(list);
        grants.iter().for_each(|(peer, grant)| peer.release(*grant));
        grants
    }

    /// As [`revoke_all`](Self::revoke_all), and waits until all are quiet.
    pub fn close(&self, timeout: Duration) -> Result<(), Fault> {
        let start = Instant::now();
        let left = || timeout.saturating_sub(start.elapsed());
        // The others are waited for after a leak too, so that it is the only thing left to report.
        let mut outcome = Ok(());
        for (peer, grant) in self.revoke_all() {
            match peer.wait_until_quiet(grant, left()) {
                Err(Fault::TimedOut) => return Err(Fault::TimedOut),
                waited => outcome = outcome.and(waited),
            }
        }
        // Acquire: pairs with `leak`.
        if self.has_leaked.load(Ordering::Acquire) { Err(Fault::Leaked) } else { outcome }
    }

    /// One of the grants could not be shown to be quiet. That outlasts its peer.
    pub fn leak(&self) {
        // Release: pairs with `close`.
        self.has_leaked.store(true, Ordering::Release);
    }
}
