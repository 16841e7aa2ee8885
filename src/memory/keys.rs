//! Keys, which belong to a pair of segment and NIC. Cold threads write them, and workers read them
//! with no lock.
//!
//! A NIC addresses memory by its pointer, or through an indirect key by addresses that nothing else
//! ever has. So a key that is read just as it is replaced can only fail a request: it never leads to
//! other bytes.

use std::collections::HashMap;
use std::sync::atomic::{AtomicU32, AtomicU64, Ordering};
use std::sync::{Arc, Mutex, OnceLock, Weak};

use serde::{Deserialize, Serialize};

use super::Place;
use super::id::Id;
use super::segments::{Segments, View, Within};
use crate::sync::lock;

/// The most NICs that an engine may have.
pub(crate) const MAX_NICS: usize = u64::BITS as usize;

/// Registered memory as one NIC addresses it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Keyed {
    /// The NIC's address of offset 0.
    pub address: u64,
    pub key: u32,
}

/// Memory as one NIC addresses it, wherever its bytes lie.
#[derive(Clone, Copy)]
pub(crate) struct OnNic<'a> {
    pub view: View<'a>,
    keys: Lookup<'a>,
}

#[derive(Clone, Copy)]
enum Lookup<'a> {
    One(u32),
    BySegment(&'a [AtomicU32]),
}

impl OnNic<'_> {
    /// Memory with one key.
    #[inline]
    pub fn at(Keyed { address, key }: Keyed, place: Place) -> Self {
        Self { view: View::at(address, place), keys: Lookup::One(key) }
    }

    #[inline]
    pub fn skip(self, bytes: u64) -> Self {
        Self { view: self.view.skip(bytes), ..self }
    }

    /// The address and the key for offsets in this part of the view.
    #[inline]
    pub fn keyed(&self, within: Within) -> Keyed {
        Keyed { address: within.base, key: self.key(within.segment) }
    }

    /// Those for all offsets, if one key does.
    #[inline]
    pub fn only_key(&self) -> Option<Keyed> {
        self.view.address().map(|address| Keyed { address, key: self.key(0) })
    }

    /// Of our own memory: whether the CPU may read at these addresses, as for an inline request.
    #[inline]
    pub fn is_host_pointer(&self) -> bool {
        self.view.place == Place::Host && matches!(self.keys, Lookup::BySegment(_))
    }

    #[inline]
    fn key(&self, segment: usize) -> u32 {
        match self.keys {
            Lookup::One(key) => key,
            // Relaxed: ordered by `Keys::nics`.
            Lookup::BySegment(keys) => keys[segment].load(Ordering::Relaxed),
        }
    }
}

/// A region's lkeys, or its rkeys.
#[derive(Debug, Default)]
pub(crate) struct Keys {
    /// A bit for each NIC that has a key to every segment.
    nics: AtomicU64,
    segments: usize,
    /// By NIC, and then by segment.
    keys: Box<[AtomicU32]>,
    /// By NIC: the address and the key that stand for all segments, or the address 0.
    indirect: Box<[(AtomicU64, AtomicU32)]>,
}

impl Keys {
    /// No NIC has any yet.
    pub fn new(nics: usize, segments: usize) -> Self {
        let keys = (0..nics * segments).map(|_| AtomicU32::new(0)).collect();
        let indirect = (0..nics).map(|_| Default::default()).collect();
        Self { nics: AtomicU64::new(0), segments, keys, indirect }
    }

    /// Replaces a NIC's indirect key. The [`set`](Self::set) that follows publishes it.
    pub fn set_indirect(&self, nic: usize, keyed: Option<Keyed>) {
        let (address, key) = &self.indirect[nic];
        // Relaxed: published by `set`.
        key.store(keyed.map_or(0, |keyed| keyed.key), Ordering::Relaxed);
        address.store(keyed.map_or(0, |keyed| keyed.address), Ordering::Relaxed);
    }

    /// The indirect key of a NIC that has been seen among [`nics`](Self::nics), if it has one.
    #[inline]
    pub fn indirect(&self, nic: usize) -> Option<Keyed> {
        let (address, key) = &self.indirect[nic];
        // Relaxed: ordered by `nics`.
        let (address, key) = (address.load(Ordering::Relaxed), key.load(Ordering::Relaxed));
        (address != 0).then_some(Keyed { address, key })
    }

    /// How such a NIC addresses the memory. `all` starts at its first byte, and has these segments.
    #[inline]
    pub fn on_nic<'a>(&'a self, nic: usize, all: View<'a>) -> OnNic<'a> {
        let keys = Lookup::BySegment(&self.keys[nic * self.segments..][..self.segments]);
        self.indirect(nic).map_or(OnNic { view: all, keys }, |one| OnNic::at(one, all.place))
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
    /// Takes the rkeys of these NICs, out of the peer's `nic_count`, one NIC after another, and
    /// by NIC any indirect ones. Returns `false` if they do not fit the segments, or those are not
    /// the ones that it sent before.
    #[must_use]
    pub fn fill(
        &self,
        segments: Segments,
        (nics, nic_count): (u64, usize),
        (keys, indirect): (&[u32], &[Option<Keyed>]),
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
            table.set_indirect(nic, indirect.get(nic).copied().flatten());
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
