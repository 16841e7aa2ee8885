//! What a link shares with the cold threads of its NIC: the one that reads the NIC's events and
//! fails links, and the one that stops their queue pairs.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, OnceLock};
use std::thread::{self, Thread};
use std::time::Instant;

use super::stop::{DRAIN_TIMEOUT, Stop};
use crate::error::{Error, Result};
use crate::sync::lock;
use crate::sys::os::affinity;

/// The links of one NIC.
#[derive(Default)]
pub(super) struct Alarms {
    links: Mutex<Links>,
    /// Without it a link stops its own pairs, which keeps a simulation on one thread.
    pub stopping_thread: OnceLock<Thread>,
}

#[derive(Default)]
struct Links {
    last_cookie: usize,
    by_cookie: BTreeMap<usize, Arc<State>>,
}

/// Both flags are relaxed: each says all that there is to know, and orders nothing else.
#[derive(Default)]
pub(super) struct State {
    pub is_raised: AtomicBool,
    pub is_mute: AtomicBool,
    /// Set once the link has its queues.
    pub stop: OnceLock<Stop>,
}

impl Alarms {
    /// Returns a new link's cookie, and what it shares.
    pub fn add(&self) -> (usize, Arc<State>) {
        let mut links = lock(&self.links);
        links.last_cookie += 1;
        let (cookie, state) = (links.last_cookie, Arc::<State>::default());
        links.by_cookie.insert(cookie, state.clone());
        (cookie, state)
    }

    pub fn remove(&self, cookie: usize) {
        lock(&self.links).by_cookie.remove(&cookie);
    }

    /// Fails the link with this cookie, or all. Says whether there was any.
    pub fn raise(&self, cookie: Option<usize>, is_mute: bool) -> bool {
        let (links, cookies) = (lock(&self.links), cookie.map_or(0..=usize::MAX, |at| at..=at));
        let raise = |(_, state): (_, &Arc<State>)| {
            state.is_mute.fetch_or(is_mute, Ordering::Relaxed);
            state.is_raised.store(true, Ordering::Relaxed);
        };
        links.by_cookie.range(cookies).map(raise).count() > 0
    }

    /// Starts the stopping thread, which sleeps until a link is shut, and ends with the NIC.
    pub fn start_thread(self: &Arc<Self>, cores: Vec<usize>) -> Result<()> {
        let alarms = Arc::downgrade(self);
        let serve = move || {
            affinity::spread(&cores);
            while let Some(pending) = alarms.upgrade().map(|alarms| alarms.pending()) {
                let stops = pending.iter().filter_map(|state| state.stop.get());
                stops.for_each(|stop| stop.work(Some(Instant::now())));
                let is_idle = pending.is_empty();
                drop(pending);
                if is_idle { thread::park() } else { thread::park_timeout(DRAIN_TIMEOUT / 4) }
            }
        };
        let thread = thread::Builder::new().name("spinlane-stop".into()).spawn(serve);
        let thread = thread.map_err(|cause| Error::os("start a NIC's thread", cause))?;
        self.stopping_thread.get_or_init(|| thread.thread().clone());
        Ok(())
    }

    fn pending(&self) -> Vec<Arc<State>> {
        let is_pending = |state: &&Arc<State>| state.stop.get().is_some_and(Stop::is_pending);
        lock(&self.links).by_cookie.values().filter(is_pending).cloned().collect()
    }
}

impl Drop for Alarms {
    fn drop(&mut self) {
        self.stopping_thread.get().inspect(|thread| thread.unpark());
    }
}
