//! Locking a mutex, poisoned or not.

use std::sync::{Mutex, MutexGuard, PoisonError};

/// A panic has reached Python as an exception, and the program may go on.
pub fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
