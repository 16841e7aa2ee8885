//! Pools and their buffers. Any thread may use them.

use std::sync::Arc;

use pyo3::prelude::*;
use pyo3::types::PyBytes;

use super::arguments::{content, number};
use super::errors::InputError;
use super::lease::Lease;
use super::ports::Flight;
use super::runtime::Runtime;
use super::view::gpu_of;
use crate::{Port, Rejected};

/// Buffers of one size, in memory that was registered once. Engine.pool makes it.
#[pyclass(module = "spinlane", frozen)]
pub struct Pool {
    pub(super) runtime: Arc<Runtime>,
    pub(super) pool: crate::Pool,
}

#[pymethods]
impl Pool {
    /// Leases a buffer, as long as its capacity. Raises BusyError while every buffer is leased.
    fn take(&self) -> PyResult<Buf> {
        self.runtime.check_process()?;
        let buf = self.pool.take().or_else(|_| {
            self.runtime.poll();
            self.pool.take()
        });
        let lease = Lease::new(buf?);
        Ok(Buf { runtime: self.runtime.clone(), lease })
    }

    /// How many buffers are free at this moment.
    #[getter]
    fn available(&self) -> PyResult<usize> {
        self.runtime.check_process()?;
        self.runtime.poll();
        Ok(self.pool.available())
    }

    /// The capacity of each buffer.
    #[getter]
    fn slot_bytes(&self) -> usize {
        self.pool.slot_bytes()
    }

    /// The CUDA ordinal of the buffers, or None on the host.
    #[getter]
    fn gpu(&self) -> Option<u32> {
        gpu_of(self.pool.place())
    }
}

/// The lease of one buffer of a Pool. Closing or dropping it returns the buffer.
///
/// While an operation has it, any other use raises BusyError. bytes(buf) is a copy of its content.
#[pyclass(module = "spinlane", frozen)]
pub struct Buf {
    runtime: Arc<Runtime>,
    lease: Lease,
}

impl Buf {
    pub(super) fn submit(
        &self,
        runtime: &Arc<Runtime>,
        submit: impl FnOnce(&mut Port, crate::Buf) -> Result<crate::Token, Rejected>,
    ) -> PyResult<Arc<Flight>> {
        self.runtime.check_process()?;
        let (port, buf) = (runtime.port()?, self.lease.lend()?);
        match port.submit(Some(&self.lease), |port| submit(port, buf)) {
            Ok(flight) => Ok(flight),
            Err(Rejected { reason, buf, .. }) => {
                self.lease.give_back(buf);
                Err(reason.into())
            }
        }
    }

    fn with<T>(&self, call: impl FnOnce(&mut crate::Buf) -> T) -> PyResult<T> {
        self.runtime.check_process()?;
        let mut buf = self.lease.lend()?;
        let value = call(&mut buf);
        self.lease.give_back(Some(buf));
        Ok(value)
    }
}

#[pymethods]
impl Buf {
    /// Copies bytes in, and sets the length to theirs.
    fn fill(&self, py: Python<'_>, data: &Bound<'_, PyAny>) -> PyResult<()> {
        let capacity = self.with(|buf| buf.capacity())?;
        let bytes = content(data, |len| {
            let text =
                || format!("cannot fill a buffer with {len} bytes: its capacity is {capacity}");
            (len <= capacity).then_some(()).ok_or_else(|| InputError::new_err(text()))
        })?;
        Ok(self.with(|buf| py.detach(|| buf.fill(&bytes)))??)
    }

    /// The bytes that a send, a write or a read moves. A receive sets it to the message's length.
    #[getter]
    fn nbytes(&self) -> PyResult<usize> {
        self.with(|buf| buf.len())
    }

    #[setter]
    fn set_nbytes(&self, nbytes: &Bound<'_, PyAny>) -> PyResult<()> {
        let nbytes = number(nbytes)?;
        Ok(self.with(|buf| buf.set_len(nbytes))??)
    }

    /// Returns the buffer to its pool: now, or once its operation has ended.
    fn close(&self) {
        if self.runtime.check_process().is_ok() {
            self.lease.close();
        }
    }

    fn __bytes__<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyBytes>> {
        PyBytes::new_with(py, self.nbytes()?, |into| {
            self.with(|buf| {
                py.detach(|| {
                    match buf.as_slice() {
                        Some(bytes) => into.copy_from_slice(bytes),
                        None => into.copy_from_slice(&buf.to_vec()?),
                    }
                    Ok(())
                })
            })?
        })
    }

    fn __enter__(this: Py<Self>) -> Py<Self> {
        this
    }

    #[pyo3(signature = (*_exception))]
    fn __exit__(&self, _exception: &Bound<'_, PyAny>) {
        self.close();
    }
}
