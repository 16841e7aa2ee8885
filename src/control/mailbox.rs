//! A queue that any thread may add to, and that wakes the control thread.

use std::sync::{Arc, Mutex};

use crate::sync::lock;
use crate::sys::os::event::EventFd;

pub(super) struct Mailbox<T> {
    pub alarm: Arc<EventFd>,
    /// `None` once the control thread has gone.
    queue: Mutex<Option<Vec<T>>>,
}

impl<T> Mailbox<T> {
    pub fn new(alarm: Arc<EventFd>) -> Self {
        Self { alarm, queue: Mutex::new(Some(Vec::new())) }
    }

    /// Once it is closed, the item is dropped.
    pub fn send(&self, item: T) {
        if let Some(queue) = &mut *lock(&self.queue) {
            queue.push(item);
            self.alarm.ring();
        }
    }

    pub fn take(&self) -> Vec<T> {
        lock(&self.queue).as_mut().map(std::mem::take).unwrap_or_default()
    }

    pub fn is_open(&self) -> bool {
        lock(&self.queue).is_some()
    }

    /// Returns what was left, since dropping that may send.
    pub fn close(&self) -> Option<Vec<T>> {
        lock(&self.queue).take()
    }
}
