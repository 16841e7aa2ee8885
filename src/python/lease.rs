//! Who has a buffer: its Python object, or an operation. Any thread may ask.

use std::sync::{Arc, Mutex};

use pyo3::prelude::*;

use super::errors::{BusyError, ClosedError};
use super::mutex::lock;

enum Stage {
    Held(crate::Buf),
    /// An operation or a copy has it.
    Lent,
    Closed,
}

/// Where a buffer is kept between its operations.
#[derive(Clone)]
pub struct Lease(Arc<Mutex<Stage>>);

impl Lease {
    pub fn new(buf: crate::Buf) -> Self {
        Self(Arc::new(Mutex::new(Stage::Held(buf))))
    }

    /// The buffer goes back to its pool: now, or once it is given back.
    pub fn close(&self) {
        *lock(&self.0) = Stage::Closed;
    }

    pub fn lend(&self) -> PyResult<crate::Buf> {
        let mut stage = lock(&self.0);
        match std::mem::replace(&mut *stage, Stage::Lent) {
            Stage::Held(buf) => Ok(buf),
            Stage::Lent => Err(BusyError::new_err("the buffer is in flight; wait for its token")),
            Stage::Closed => {
                *stage = Stage::Closed;
                Err(ClosedError::new_err("the buffer has gone back to its pool"))
            }
        }
    }

    /// With no buffer, it was leaked.
    pub fn give_back(&self, buf: Option<crate::Buf>) {
        let mut stage = lock(&self.0);
        if matches!(*stage, Stage::Lent) {
            *stage = buf.map_or(Stage::Closed, Stage::Held);
        }
    }
}
