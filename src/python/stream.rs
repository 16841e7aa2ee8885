//! Stream order: events, triggers and latches. Any thread may use them.

#![allow(unsafe_code)]

use std::sync::Arc;

use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;

use super::holds::Book;
use super::patience::Seconds;
use crate::gpu::Stream;

/// Names a stream by its GPU and its handle.
///
/// # Safety
///
/// It is a PyTorch or CuPy stream, or the default one, and is live while the value is used.
unsafe fn stream_of((gpu, handle): (u32, usize)) -> Stream {
    // SAFETY: Both libraries use the primary context, and the caller vouches for the rest.
    unsafe { Stream::from_raw(gpu, handle as *mut _) }
}

/// Runs a call that names one of the caller's streams. CUDA may block it, so the GIL is let go.
fn on_stream<T: Send>(
    stream: &Bound<'_, PyAny>,
    call: impl FnOnce(Stream) -> crate::Result<T> + Send,
) -> PyResult<T> {
    let foreign = stream.py().import("spinlane._foreign")?;
    // SAFETY: The caller holds the stream in this call. Later its value is only compared.
    let raw = unsafe { stream_of(foreign.call_method1("stream", (stream,))?.extract()?) };
    Ok(stream.py().detach(|| call(raw))?)
}

/// Whose current stream the work on some memory is in.
#[derive(Clone, Copy)]
pub enum Follows {
    /// No kernel or CUDA copy outlasts the call that gives it this memory.
    Nothing,
    /// With no GPU, it is pinned host memory, and that of the current GPU.
    Stream { gpu: Option<u32>, is_cupy: bool },
}

impl Follows {
    /// It is good until this thread next makes another stream current.
    pub fn current_stream(self, py: Python<'_>) -> PyResult<Option<Stream>> {
        static FIND: PyOnceLock<Py<PyAny>> = PyOnceLock::new();
        let Self::Stream { gpu, is_cupy } = self else { return Ok(None) };
        let found =
            FIND.import(py, "spinlane._foreign", "current_stream")?.call1((gpu, is_cupy))?;
        // SAFETY: A library keeps the thread's current stream alive.
        Ok(Some(unsafe { stream_of(found.extract()?) }))
    }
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
pub struct Latch(pub(super) Arc<Book>);

#[pymethods]
impl Latch {
    #[new]
    #[pyo3(signature = (timeout = None))]
    fn new(timeout: Option<Seconds>) -> Self {
        Self(Book::new(timeout.map_or_else(crate::gpu::Latch::new, |timeout| {
            crate::gpu::Latch::with_timeout(timeout.0)
        })))
    }

    /// Makes the work that enters `stream` after this call wait for one more release.
    ///
    /// While a stream is held, free no GPU memory and launch no kernel for the first time.
    fn hold(&self, stream: &Bound<'_, PyAny>) -> PyResult<()> {
        let (stream, is_captured) = on_stream(stream, |stream| {
            self.0.latch.hold(stream)?;
            Ok((stream, stream.is_capturing()?))
        })?;
        self.0.add_hold(stream, is_captured);
        Ok(())
    }

    /// Raises the first Fault of an operation that released it, or of a hold that gave up.
    fn check(&self) -> PyResult<()> {
        Ok(self.0.latch.status()?)
    }

    /// Forgets a fault. Call it when no operation that names the latch is in flight.
    fn clear(&self) {
        self.0.latch.clear();
    }

    /// How many operations that name it have ended.
    #[getter]
    fn releases(&self) -> u64 {
        self.0.latch.releases()
    }
}
