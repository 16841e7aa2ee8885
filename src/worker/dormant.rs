//! The pollers that have no thread yet, and the cores that all of them hold. Cold threads use it
//! under a lock.

use super::poller::Poller;
use crate::sys::os::affinity::ThreadId;
use crate::topology::{Layout, PollerChoice};

pub(super) struct Dormant {
    layout: Layout,
    /// By worker.
    pollers: Vec<Option<Poller>>,
    /// The first poller, until it has had a link. Only then is it known where it belongs.
    unplaced: Option<ThreadId>,
}

impl Dormant {
    pub fn new(layout: Layout, pollers: Vec<Option<Poller>>, first: Option<ThreadId>) -> Self {
        let unplaced = first.filter(|_| pollers.iter().any(Option::is_some));
        Self { layout, pollers, unplaced }
    }

    /// For a worker that is to get a link of this NIC: its poller and a core near the NIC, unless it
    /// is running.
    pub fn wake(&mut self, worker: usize, nic: usize) -> Option<(Poller, PollerChoice)> {
        if let Some(thread) = self.unplaced.take_if(|_| worker == 0) {
            thread.spread(self.layout.place_near(worker, nic).core.as_slice());
        }
        Some((self.pollers[worker].take()?, self.layout.place_near(worker, nic).clone()))
    }

    /// For one whose thread could not be started.
    pub fn put_back(&mut self, worker: usize, poller: Poller) {
        self.pollers[worker] = Some(poller);
    }

    pub fn take_all(&mut self) -> impl Iterator<Item = Poller> {
        self.pollers.iter_mut().filter_map(Option::take)
    }
}
