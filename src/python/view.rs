//! Where Python's buffers meet the engine's memory. Any thread may use it.

#![allow(unsafe_code)]

use std::ffi::c_int;

use pyo3::buffer::PyUntypedBuffer;
use pyo3::exceptions::{PyAttributeError, PyBufferError};
use pyo3::ffi;
use pyo3::prelude::*;
use pyo3::types::PyDict;

use crate::Place;

pub fn gpu_of(place: Place) -> Option<u32> {
    match place {
        Place::Gpu(ordinal) => Some(ordinal),
        _ => None,
    }
}

/// The first element of a buffer.
#[pyfunction]
pub fn buffer_address(view: &Bound<'_, PyAny>) -> PyResult<usize> {
    Ok(PyUntypedBuffer::get(view)?.buf_ptr() as usize)
}

/// Engine memory as a buffer of bytes, or on a GPU as a CUDA array. It keeps the memory alive.
#[pyclass(module = "spinlane", frozen)]
pub struct View {
    pub(super) region: crate::Region,
    pub(super) address: u64,
    pub(super) len: u64,
}

#[pymethods]
impl View {
    /// # Safety
    ///
    /// `view` is the structure that Python wants filled.
    unsafe fn __getbuffer__(
        this: Bound<'_, Self>,
        view: *mut ffi::Py_buffer,
        flags: c_int,
    ) -> PyResult<()> {
        let Self { region, address, len } = this.get();
        if region.place() != Place::Host {
            return Err(PyBufferError::new_err("the memory is on a GPU; use torch.as_tensor"));
        }
        let (start, len) = (*address as *mut _, *len as isize);
        // SAFETY: The range is inside the region, and `view` gets a reference that keeps it alive.
        match unsafe { ffi::PyBuffer_FillInfo(view, this.as_ptr(), start, len, 0, flags) } {
            0 => Ok(()),
            _ => Err(PyErr::fetch(this.py())),
        }
    }

    #[getter]
    fn __cuda_array_interface__<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyDict>> {
        if self.region.place() == Place::Host {
            return Err(PyAttributeError::new_err("the memory is on the host"));
        }
        let interface = PyDict::new(py);
        interface.set_item("shape", (self.len,))?;
        interface.set_item("typestr", "|u1")?;
        interface.set_item("data", (self.address, false))?;
        interface.set_item("version", 2)?;
        Ok(interface)
    }
}
