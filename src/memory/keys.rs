//! Keys, which belong to a pair of segment and NIC. Cold threads write them, and workers read them
//! with no lock.
//!
//! A NIC addresses memory by its pointer, whatever the key. So a key that is read just as it is
//! replaced can only fail a request: it never leads to other bytes.

use std::collections::HashMap;
use std::sync::atomic::{AtomicU32, AtomicU64, Ordering};
use std::sync::{Arc, Mutex, OnceLock, Weak};

use super::id::Id;
use super::segments::Segments;
use crate::sync::lock;

/// The most NICs that an engine may have.
pub(crate) const MAX_NICS: usize = u64::BITS as usize;

/// Registered memory as one NIC addresses it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Keyed {
    /// The NIC's address of offset 0.
    pub address: u64,
    pub key: u32,
}

/// A region's lkeys, or its rkeys.
#[derive(Debug, Default)]
pub(crate) struct Keys {
    /// A bit for each NIC that has a key to every segment.
    nics: AtomicU64,
    segments: usize,
    /// By NIC, and then by segment.
    keys: Box<[AtomicU32]>,
}

impl Keys {
    /// No NIC has any yet.
    pub fn new(nics: usize, segments: usize) -> Self {
        let keys = (0..nics * segments).map(|_| AtomicU32::new(0)).collect();
        Self { nics: AtomicU64::new(0), segments, keys }
    }

    /// Replaces a NIC's keys with one for each segment, or with none.
    pub fn set(&self, nic: usize, keys: impl ExactSizeIterator<Item = u32>) {
        if keys.len() != self.segments {
            // Relaxed: it publishes nothing.
            self.nics.fetch_and(!(1 << nic), Ordering::Relaxed);
            return;
        }
        for (word, key) in self.keys[nic * self.segments..].iter().zip(keys) {
            // Relaxed: published below.
            word.store(key, Ordering::Relaxed);
        }
        // Release: pairs with the Acquire in `nics`.
        self.nics.fetch_or(1 << nic, Ordering::Release);
    }

    /// A bit for each NIC that has keys.
    #[inline]
    pub fn nics(&self) -> u64 {
        // Acquire: pairs with the Release in `set`.
        self.nics.load(Ordering::Acquire)
    }

    /// The NICs that have keys, and those of one NIC after another.
    pub fn all(&self) -> (u64, Vec<u32>) {
        let nics = self.nics();
        let with_keys = (0..MAX_NICS).filter(|nic| nics & 1 << nic != 0);
        (
            nics,
            with_keys.flat_map(|nic| (0..self.segments).map(move |at| self.get(nic, at))).collect(),
        )
    }

    /// The key of a NIC that has been seen among [`nics`](Self::nics).
    #[inline]
    pub fn get(&self, nic: usize, segment: usize) -> u32 {
        // Relaxed: ordered by `nics`.
        self.keys[nic * self.segments + segment].load(Ordering::Relaxed)
    }
}

/// The segments and the rkeys of a peer's region, once the peer has sent them.
#[derive(Debug, Default)]
pub(crate) struct RemoteKeys {
    table: OnceLock<(Segments, Keys)>,
    /// One more than the [renewals](PeerKeys::renewals) that came before the keys.
    stamp: AtomicU64,
}

impl RemoteKeys {
    /// Takes the rkeys of these NICs, out of the peer's `nic_count`, one NIC after another. Returns
    /// `false` if they do not fit the segments, or those are not the ones that it sent before.
    #[must_use]
    pub fn fill(
        &self,
        segments: Segments,
        (nics, nic_count): (u64, usize),
        keys: &[u32],
        renewals: u64,
    ) -> bool {
        let count = segments.ranges().len();
        let are_known = nics.unbounded_shr(nic_count as u32) == 0;
        if !are_known
            || keys.len() != count * nics.count_ones() as usize
            || self.table.get().is_some_and(|(known, _)| *known != segments)
        {
            return false;
        }
        let (_, table) = self.table.get_or_init(|| (segments, Keys::new(nic_count, count)));
        let mut keys = keys.chunks(count);
        for nic in 0..nic_count {
            let own = if nics & 1 << nic != 0 { keys.next() } else { None };
            table.set(nic, own.unwrap_or_default().iter().copied());
        }
        // Release: pairs with the Acquire in `get`.
        self.stamp.store(renewals + 1, Ordering::Release);
        true
    }

    /// The table, unless it has not come since the peer's last renewal.
    #[inline]
    pub fn get(&self, renewals: u64) -> Option<&(Segments, Keys)> {
        // Acquire: pairs with the Release in `fill`.
        (self.stamp.load(Ordering::Acquire) > renewals).then(|| self.table.get())?
    }
}

/// What we know of one peer's keys, besides those in its descriptors.
#[derive(Debug, Default)]
pub(crate) struct PeerKeys {
    renewals: AtomicU64,
    regions: Mutex<HashMap<Id, Weak<RemoteKeys>>>,
}

impl PeerKeys {
    /// How often the peer has registered its memory anew. From the first time on, the keys in its
    /// descriptors may be old.
    #[inline]
    pub fn renewals(&self) -> u64 {
        // Relaxed: the command that adds a rail on the reopened NIC publishes it.
        self.renewals.load(Ordering::Relaxed)
    }

    pub fn note_renewal(&self) {
        // Relaxed: see `renewals`.
        self.renewals.fetch_add(1, Ordering::Relaxed);
    }

    /// The one place for a region's table, which lasts as long as anybody holds it.
    pub fn of(&self, region: Id) -> Arc<RemoteKeys> {
        let mut regions = lock(&self.regions);
        if let Some(known) = regions.get(&region).and_then(Weak::upgrade) {
            return known;
        }
        if regions.len() == regions.capacity() {
            regions.retain(|_, keys| keys.strong_count() > 0);
            // So that the next sweep is as far off as this one was long.
            let kept = regions.len();
            regions.reserve(kept);
        }
        let new = Arc::default();
        regions.insert(region, Arc::downgrade(&new));
        new
    }
}
