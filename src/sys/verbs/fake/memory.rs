//! The fake NIC's keys, and its accesses to memory. The fabric's mutex owns them.

use super::Dma;
use super::state::State;
use crate::sys::verbs::work::{Access, Segment};

pub(super) struct Region {
    pub domain: usize,
    /// The NIC's address of the first byte, and the real one.
    pub iova: u64,
    pub address: u64,
    pub len: u64,
    pub access: Access,
    pub locked_bytes: u64,
}

/// Bytes on their way from a NIC to memory.
pub(super) struct Placement {
    pub key: u32,
    pub address: u64,
    pub bytes: Vec<u8>,
    pub is_relaxed: bool,
}

impl State {
    /// The real address of a range of the region with this local key, if `access` is allowed.
    pub fn resolve(&self, pair: usize, range: Segment, access: Access) -> Option<u64> {
        self.resolve_in(self.pairs[pair].domain, range, access)
    }

    pub fn resolve_in(&self, domain: usize, range: Segment, access: Access) -> Option<u64> {
        let region = self.regions.get(&range.key)?;
        let offset = range.address.checked_sub(region.iova)?;
        let is_allowed = region.domain == domain
            && region.access.contains(access)
            && offset.checked_add(range.len.into())? <= region.len;
        is_allowed.then(|| region.address + offset)
    }

    pub fn is_gpu(&self, address: u64, len: u64) -> bool {
        self.gpu.iter().any(|gpu| gpu.start < address + len && address < gpu.end)
    }

    fn announce(&mut self, address: u64, len: usize, is_write: bool) {
        if let Some(hook) = &mut self.hook {
            hook(Dma { range: address..address + len as u64, is_write });
        }
    }

    /// Reads at an address that `resolve` gave.
    pub fn fetch(&mut self, address: u64, len: u32) -> Vec<u8> {
        self.announce(address, len as usize, false);
        // SAFETY: The range is registered, so whoever did that keeps it valid.
        unsafe { std::slice::from_raw_parts(address as *const u8, len as usize) }.to_vec()
    }

    /// Writes at an address that `resolve` gave, and whose region is still registered.
    pub fn store(&mut self, address: u64, bytes: &[u8]) {
        self.announce(address, bytes.len(), true);
        // SAFETY: The range is registered as writable, so whoever did that keeps it valid.
        unsafe { (address as *mut u8).copy_from_nonoverlapping(bytes.as_ptr(), bytes.len()) };
    }

    /// Queues a write that has arrived, in one or two parts.
    pub fn defer(&mut self, pair: usize, key: u32, address: u64, mut bytes: Vec<u8>) {
        let is_relaxed = self.regions[&key].access.contains(Access::RELAXED_ORDERING);
        let cut = self.random.usize(1..=bytes.len());
        let tail = bytes.split_off(cut);
        let parts = [(address, bytes), (address + cut as u64, tail)];
        let parts = parts.into_iter().filter(|(_, bytes)| !bytes.is_empty());
        let placement = |(address, bytes)| Placement { key, address, bytes, is_relaxed };
        self.pairs[pair].unplaced.extend(parts.map(placement));
    }

    /// Lands one part, if there is any. Only a relaxed one may pass those before it.
    pub fn place_one(&mut self, pair: usize) -> bool {
        let unplaced = &mut self.pairs[pair].unplaced;
        if unplaced.is_empty() {
            return false;
        }
        let pick = self.random.usize(0..unplaced.len());
        let part = unplaced.remove(if unplaced[pick].is_relaxed { pick } else { 0 });
        self.store(part.address, &part.bytes);
        true
    }

    pub fn place_all(&mut self, pair: usize) {
        while self.place_one(pair) {}
    }

    /// Deregistering waits for the accesses that have passed their key check.
    pub fn deregister(&mut self, key: u32) {
        for pair in 0..self.pairs.len() {
            if self.pairs[pair].unplaced.iter().any(|part| part.key == key) {
                self.place_all(pair);
            }
        }
        if let Some(region) = self.regions.remove(&key) {
            self.nics[self.domains[region.domain].nic].locked_bytes -= region.locked_bytes;
        }
    }
}
