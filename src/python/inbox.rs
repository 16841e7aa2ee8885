//! The receives that `receive_bytes` keeps for each peer between calls. Any thread may use them.

use std::collections::HashMap;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};

use super::mutex::lock;
use super::patience::Aside;
use super::ports::Flight;
use crate::{Peer, Region};

/// A longer message gets memory of its own.
pub const SCRATCH_BYTES: u64 = 16 << 10;

/// How many scratch regions are kept between calls.
const MAX_SPARES: usize = 4;

/// A receive that no call has returned yet.
pub struct Pending {
    pub into: Region,
    pub flight: Arc<Flight>,
    /// The engine may keep a message that was put back in its memory.
    pub is_lent: AtomicBool,
}

#[derive(Default)]
pub struct Line {
    pub pending: Option<Arc<Pending>>,
    /// The calls that are in progress. They share the receive.
    pub callers: usize,
    /// Of memory for so many bytes, which a call had no time to wait for.
    pub allocation: Option<(u64, Aside<crate::Result<Region>>)>,
}

#[derive(Default)]
pub struct Inbox {
    lines: Mutex<HashMap<Peer, Line>>,
    spares: Mutex<Vec<Region>>,
}

impl Inbox {
    /// Lets go of all memory that holds no message.
    pub fn drop_spares(&self) {
        let has_message =
            |pending: &Arc<Pending>| pending.flight.outcome().is_none_or(|it| it.is_ok());
        lock(&self.lines)
            .retain(|_, line| line.callers > 0 || line.pending.as_ref().is_some_and(has_message));
        lock(&self.spares).clear();
    }

    pub fn take_spare(&self) -> Option<Region> {
        lock(&self.spares).pop()
    }

    pub fn has_pending(&self, peer: &Peer) -> bool {
        lock(&self.lines).get(peer).is_some_and(|line| line.pending.is_some())
    }

    /// The receives that calls have left, from this peer or from any. Their allocations end.
    pub fn left_behind(&self, peer: Option<&Peer>) -> Vec<(Peer, Arc<Pending>)> {
        let left_by = |(peer, line): (&Peer, &mut Line)| {
            line.allocation = None;
            Some((peer.clone(), line.pending.clone().filter(|_| line.callers == 0)?))
        };
        let mut lines = lock(&self.lines);
        match peer {
            Some(peer) => Vec::from_iter(lines.get_mut(peer).and_then(|it| left_by((peer, it)))),
            None => lines.iter_mut().filter_map(left_by).collect(),
        }
    }

    /// A line is kept only while it has something in it.
    pub fn with_line<T>(&self, peer: &Peer, call: impl FnOnce(&mut Line) -> T) -> T {
        let mut lines = lock(&self.lines);
        let line = lines.entry(peer.clone()).or_default();
        let value = call(line);
        if let Line { pending: None, callers: 0, allocation: None } = line {
            lines.remove(peer);
        }
        value
    }

    /// Says whether this receive was still the peer's.
    pub fn remove(&self, peer: &Peer, pending: &Arc<Pending>) -> bool {
        let is_it = |known: &mut Arc<Pending>| Arc::ptr_eq(known, pending);
        let removed = self.with_line(peer, |line| line.pending.take_if(is_it));
        let mut spares = lock(&self.spares);
        // Relaxed: see `put_one_back`.
        let is_scratch =
            pending.into.len() == SCRATCH_BYTES && !pending.is_lent.load(Ordering::Relaxed);
        if removed.is_some() && is_scratch && spares.len() < MAX_SPARES {
            spares.push(pending.into.clone());
        }
        removed.is_some()
    }
}
