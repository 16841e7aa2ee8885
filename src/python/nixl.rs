//! What `spinlane.nixl` needs in order to hand the back end to NIXL.

use pyo3::prelude::*;

use super::background::Background;

/// Has the log records of this process reach Python. A forked child must call it for itself.
#[pyfunction]
pub fn start_log(py: Python<'_>) -> PyResult<()> {
    Background::start(py).map(drop)
}

/// The address of the functions that the plugin calls.
#[pyfunction]
pub fn nixl_calls() -> usize {
    std::ptr::from_ref(&crate::nixl::CALLS).expose_provenance()
}
