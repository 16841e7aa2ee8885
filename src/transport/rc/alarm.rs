//! A link's end of its NIC's [alarms](super::alarms).

use std::sync::Arc;
use std::sync::atomic::Ordering;

use super::alarms::State;
use super::nic::VerbsNic;
use super::stop::{Stop, Wish};
use crate::sys::verbs::provider::Stopper;

pub(super) struct Alarm {
    pub cookie: usize,
    pub nic: Arc<VerbsNic>,
    state: Arc<State>,
}

impl Alarm {
    pub fn new(nic: &Arc<VerbsNic>) -> Self {
        let (cookie, state) = nic.alarms.add();
        Self { cookie, nic: nic.clone(), state }
    }

    pub fn set_stopper(&self, pairs: Arc<dyn Stopper>, count: usize) {
        self.state.stop.get_or_init(|| Stop::new(pairs, count));
    }

    /// Relaxed, here and below: see [`State`].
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
            self.nic.alarms.remove(self.cookie);
        }
    }
}
