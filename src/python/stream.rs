//! Stream order: events, triggers and latches. Any thread may use them.

#![allow(unsafe_code)]

use pyo3::prelude::*;

use super::patience::Seconds;
use crate::gpu::Stream;

/// Runs a call that names one of the caller's streams. CUDA may block it, so the GIL is let go.
fn on_stream<T: Send>(
    stream: &Bound<'_, PyAny>,
    call: impl FnOnce(Stream) -> crate::Result<T> + Send,
) -> PyResult<T> {
    let foreign = stream.py().import("spinlane._foreign")?;
    let (gpu, handle): (u32, usize) = foreign.call_method1("stream", (stream,))?.extract()?;
    // SAFETY: The handle is that of a PyTorch or CuPy stream, which the caller holds in this call.
    Ok(stream.py().detach(|| call(unsafe { Stream::from_raw(gpu, handle as *mut _) }))?)
}

/// The point after all the work that is in a PyTorch or CuPy stream now.
///
/// An operation with after=event starts only once the GPU has passed that point.
#[pyclass(module = "spinlane", frozen)]
pub struct Event(pub(super) crate::gpu::Event);

#[pymethods]
impl Event {
    #[new]
    fn new(stream: &Bound<'_, PyAny>) -> PyResult<Self> {
        on_stream(stream, crate::gpu::Event::record).map(Self)
    }
}

/// A counter that only rises. An operation with after=(trigger, n) starts once it has reached n.
///
/// Unlike an Event it works inside a CUDA graph, and with no GPU.
#[pyclass(module = "spinlane", frozen)]
pub struct Trigger(pub(super) crate::gpu::Trigger);

#[pymethods]
impl Trigger {
    #[new]
    fn new() -> Self {
        Self(crate::gpu::Trigger::new())
    }

    /// Adds 1: now, or once the work that is in `stream` has finished. If the stream is being
    /// captured, every replay of the graph does so.
    #[pyo3(signature = (stream = None))]
    fn bump(&self, stream: Option<&Bound<'_, PyAny>>) -> PyResult<()> {
        let Some(stream) = stream else {
            self.0.bump();
            return Ok(());
        };
        on_stream(stream, |stream| self.0.bump_on(stream))
    }

    /// How often it has been raised.
    #[getter]
    fn value(&self) -> u64 {
        self.0.value()
    }
}

/// Makes a CUDA stream wait for operations.
///
/// Each operation with release=latch releases it once as it ends, well or badly, and the nth hold
/// ends at the nth release. A hold gives up after `timeout` seconds, by default 60.
#[pyclass(module = "spinlane", frozen)]
pub struct Latch(pub(super) crate::gpu::Latch);

#[pymethods]
impl Latch {
    #[new]
    #[pyo3(signature = (timeout = None))]
    fn new(timeout: Option<Seconds>) -> Self {
        Self(timeout.map_or_else(crate::gpu::Latch::new, |timeout| {
            crate::gpu::Latch::with_timeout(timeout.0)
        }))
    }

    /// Makes the work that enters `stream` after this call wait for one more release.
    ///
    /// While a stream is held, free no GPU memory and launch no kernel for the first time.
    fn hold(&self, stream: &Bound<'_, PyAny>) -> PyResult<()> {
        on_stream(stream, |stream| self.0.hold(stream))
    }

    /// Raises the first Fault of an operation that released it, or of a hold that gave up.
    fn check(&self) -> PyResult<()> {
        Ok(self.0.status()?)
    }

    /// Forgets a fault. Call it when no operation that names the latch is in flight.
    fn clear(&self) {
        self.0.clear();
    }

    /// How many operations that name it have ended.
    #[getter]
    fn releases(&self) -> u64 {
        self.0.releases()
    }
}

/// What an operation waits for.
#[derive(FromPyObject)]
pub enum After {
    #[pyo3(annotation = "Event")]
    Event(Py<Event>),
    #[pyo3(annotation = "tuple[Trigger, int]")]
    Trigger(Py<Trigger>, u64),
}

/// Gives an operation of any type the options that Python passed.
macro_rules! with_options {
    ($operation:expr, $timeout:expr, $release:expr) => {{
        let mut operation = $operation;
        if let Some(timeout) = $timeout {
            operation = operation.timeout(timeout.0);
        }
        if let Some(latch) = $release {
            operation = operation.release(&latch.0);
        }
        operation
    }};
    ($operation:expr, $timeout:expr, $release:expr, $after:expr) => {{
        use $crate::python::stream::After;
        let operation = with_options!($operation, $timeout, $release);
        match &$after {
            Some(After::Event(event)) => operation.after(&event.get().0),
            Some(After::Trigger(trigger, value)) => {
                operation.after_trigger(&trigger.get().0, *value)
            }
            None => operation,
        }
    }};
}
pub(super) use with_options;
