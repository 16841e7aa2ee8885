//! What `spinlane.nixl` needs in order to hand the back end to NIXL.

use pyo3::prelude::*;

use super::background::Background;

/// The address of the functions that the plugin calls. Their log records now reach Python.
#[pyfunction]
pub fn nixl_calls(py: Python<'_>) -> PyResult<usize> {
    Background::start(py)?;
    Ok(std::ptr::from_ref(&crate::nixl::CALLS).expose_provenance())
}
