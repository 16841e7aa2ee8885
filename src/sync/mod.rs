//! The lock-free structures. Each has a loom model.

#![allow(unsafe_code)]

pub(crate) mod bell;
pub(crate) mod biased;
pub(crate) mod counted;
pub(crate) mod flags;
pub(crate) mod handoff;
#[cfg(all(test, spinlane_loom))]
mod models;
pub(crate) mod ring;
pub(crate) mod shim;
pub(crate) mod stack;
pub(crate) mod table;
pub(crate) mod words;

use std::sync::{Mutex, MutexGuard, PoisonError};

/// Locks cold state. A panic on another thread is no reason to panic on this one.
pub(crate) fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
