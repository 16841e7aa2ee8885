//! How one port and one worker are joined: a channel there, and a ring back.

use std::sync::Arc;

use crossbeam_utils::CachePadded;

use super::request::{Done, Request};
use super::slab::{Op, Slab};
use crate::shared::Garbage;
use crate::sync::bell::Bell;
use crate::sync::flags::Flags;
use crate::sync::shim::{AtomicU64, Ordering, ZeroedWords, zeroed_words};
use crate::sync::words::Words;
use crate::sync::{counted, handoff};

/// No port has more slots, so that a slot's number has 16 bits.
pub(crate) const MAX_DEPTH: usize = 1 << 15;

/// No engine has more ports at once.
pub(crate) const MAX_PORTS: usize = 1024;

/// Beside a serial: the receive is behind its gate.
const WITHHELD: u64 = 1 << 63;

/// No less than one worker and its queues take for each slot of a port.
pub(crate) const SLOT_BYTES: usize = size_of::<Op>() + 2 * size_of::<Request>() + 256;

/// What a port shares with all of its workers.
pub(crate) struct PortShared {
    pub id: u32,
    /// Its thread sleeps on this.
    pub bell: CachePadded<Bell>,
    /// By slot, the serial of the last operation that was cancelled.
    pub cancelled: Words,
    /// By slot, the serial of a contested receive that no worker has claimed yet.
    unclaimed: ZeroedWords,
}

impl PortShared {
    pub fn new(id: u32, depth: usize) -> Arc<Self> {
        let bell = CachePadded::new(Bell::new());
        Arc::new(Self { id, bell, cancelled: Words::new(depth), unclaimed: zeroed_words(depth) })
    }

    fn contest(&self, serial: u64) -> &AtomicU64 {
        &self.unclaimed[usize::from(serial as u16)]
    }

    /// Before a receive is sent to several workers. None can claim one that is withheld.
    pub fn enter(&self, serial: u64, is_withheld: bool) {
        // Relaxed: the channels publish it.
        self.contest(serial)
            .store(if is_withheld { serial | WITHHELD } else { serial }, Ordering::Relaxed);
    }

    pub(crate) fn is_withheld(&self, serial: u64) -> bool {
        // Relaxed: only a hint, which `claim` checks.
        self.contest(serial).load(Ordering::Relaxed) == serial | WITHHELD
    }

    /// For the worker that has a withheld receive's gate: lets any worker claim it, or none.
    pub(crate) fn decide(&self, serial: u64, is_offered: bool) {
        // Release: pairs with `claim`, for what was done before the gate opened.
        self.contest(serial).store(if is_offered { serial } else { 0 }, Ordering::Release);
    }

    /// Returns `true` to the one worker that may use and finish this receive.
    pub(crate) fn claim(&self, serial: u64) -> bool {
        // Acquire: pairs with `decide`. Each worker has its own copy of the request.
        self.contest(serial)
            .compare_exchange(serial, 0, Ordering::Acquire, Ordering::Relaxed)
            .is_ok()
    }
}

/// The port's side.
pub(crate) struct WorkerEnd {
    pub requests: counted::Sender<Request>,
    pub completions: handoff::Taker<Done>,
    /// The slots whose word in `cancelled` has risen. A poke announces them.
    pub cancels: Arc<Flags>,
}

/// The worker's side, with its state of the port's operations.
#[repr(align(128))]
pub(crate) struct PortEnd {
    pub(crate) shared: Arc<PortShared>,
    pub(crate) requests: counted::Receiver<Request>,
    pub(crate) completions: handoff::Giver<Done>,
    pub(crate) cancels: Arc<Flags>,
    pub(crate) ops: Slab,
    pub(crate) live: usize,
    /// How many sends, and how many receives, wait in lines behind gates.
    pub(crate) in_lines: [usize; 2],
    /// Whether the port's thread may be asleep and has news.
    pub(crate) owes_wake: bool,
    /// Whether the port steps this worker itself, and so never sleeps on its bell.
    pub(crate) is_inline: bool,
    /// Whether a device may still use the memory of one of its operations.
    pub(crate) has_leaked: bool,
    /// Once the port has gone: what its operations point to.
    pub(crate) orphaned: Option<Garbage>,
}

impl PortEnd {
    /// A port that has gone never sees a leak's completion, so all that it held is leaked for it.
    pub(crate) fn leak_if_it_must(&mut self) {
        if self.has_leaked {
            std::mem::forget(self.orphaned.take());
        }
    }
}

/// Joins a port of `depth` slots to one worker, with room for `entries` requests on their way.
pub(crate) fn join(
    shared: &Arc<PortShared>,
    depth: usize,
    entries: usize,
) -> (WorkerEnd, Box<PortEnd>) {
    let (sender, requests) = counted::channel(entries);
    let (completions, taker) = handoff::ring(depth);
    let cancels = Arc::new(Flags::new(depth));
    let end = PortEnd {
        cancels: Arc::clone(&cancels),
        shared: Arc::clone(shared),
        requests,
        completions,
        ops: Slab::new(depth),
        live: 0,
        in_lines: [0; 2],
        owes_wake: false,
        is_inline: false,
        has_leaked: false,
        orphaned: None,
    };
    (WorkerEnd { requests: sender, completions: taker, cancels }, Box::new(end))
}
