//! What a link shares with the cold threads of its NIC: the one that reads the NIC's events and
//! fails links, and the one that stops their queue pairs.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, OnceLock};
use std::thread::{self, Thread};
use std::time::Instant;

use super::VerbsNic;
use super::stop::{DRAIN_TIMEOUT, Stop, Wish};
use crate::error::{Error, Result};
use crate::sync::lock;
use crate::sys::os::affinity;
use crate::sys::verbs::provider::Stopper;

/// The links of one NIC.
#[derive(Default)]
pub(super) struct Alarms {
    links: Mutex<Links>,
    /// Without it a link stops its own pairs, which keeps a simulation on one thread.
    stopping_thread: OnceLock<Thread>,
}

#[derive(Default)]
struct Links {
    last_cookie: usize,
    by_cookie: BTreeMap<usize, Arc<State>>,
}

/// Both flags are relaxed: each says all that there is to know, and orders nothing else.
#[derive(Default)]
struct State {
    is_raised: AtomicBool,
    is_mute: AtomicBool,
    /// Set once the link has its queues.
    stop: OnceLock<Stop>,
}

impl Alarms {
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

/// A link's end of it.
pub(super) struct Alarm {
    pub cookie: usize,
    pub nic: Arc<VerbsNic>,
    state: Arc<State>,
}

impl Alarm {
    pub fn new(nic: &Arc<VerbsNic>) -> Self {
        let mut links = lock(&nic.alarms.links);
        links.last_cookie += 1;
        let (cookie, state) = (links.last_cookie, Arc::<State>::default());
        links.by_cookie.insert(cookie, state.clone());
        Self { cookie, nic: nic.clone(), state }
    }

    pub fn set_stopper(&self, pairs: Arc<dyn Stopper>) {
        self.state.stop.get_or_init(|| Stop::new(pairs));
    }

    #[inline]
    pub fn is_raised(&self) -> bool {
        self.state.is_raised.load(Ordering::Relaxed)
    }

    /// Whether completions may never come again.
    pub fn is_mute(&self) -> bool {
        self.state.is_mute.load(Ordering::Relaxed)
    }

    pub fn stop(&self) -> &Stop {
        self.state.stop.get().expect("a link has queues")
    }

    /// Waking the thread takes no lock and allocates nothing.
    pub fn wish(&self, wish: Wish) {
        self.stop().wish(wish);
        match self.nic.alarms.stopping_thread.get() {
            _ if !self.stop().is_pending() => {}
            Some(thread) => thread.unpark(),
            None => self.stop().work(None),
        }
    }
}

impl Drop for Alarm {
    fn drop(&mut self) {
        // A forked child may have inherited the lock in the hands of a thread that it lacks.
        if !self.nic.device.is_inherited() {
            lock(&self.nic.alarms.links).by_cookie.remove(&self.cookie);
        }
    }
}
