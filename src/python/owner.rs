//! Learning when the engine has let go of memory. A thread of the engine drops the owner.

use std::sync::Arc;
use std::time::Duration;

use crossbeam_channel::{Receiver, RecvTimeoutError, Sender, bounded};
use pyo3::prelude::*;

use super::background::Background;

/// What keeps the bytes of Python objects where they are. Dropping it takes no GIL.
pub type Holder = Arc<Py<PyAny>>;

/// What the engine holds for as long as it may touch the caller's memory.
pub struct Owner {
    holder: Option<Holder>,
    _held: Sender<()>,
}

/// Ends once the [`Owner`] has been dropped.
#[derive(Clone)]
pub struct Release(Receiver<()>);

impl Owner {
    pub fn new(holder: Option<Holder>) -> (Self, Release) {
        let (held, release) = bounded(0);
        (Self { holder, _held: held }, Release(release))
    }
}

impl Drop for Owner {
    fn drop(&mut self) {
        if self.holder.take().and_then(Arc::into_inner).is_some() {
            Background::current().inspect(|background| background.release_objects());
        }
    }
}

impl Release {
    pub fn comes_within(&self, timeout: Duration) -> bool {
        self.0.recv_timeout(timeout) == Err(RecvTimeoutError::Disconnected)
    }
}
