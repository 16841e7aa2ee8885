//! The keywords that operations share: `after`, `release` and `timeout`. They are read under the GIL.

use std::sync::Arc;
use std::time::{Duration, Instant};

use pyo3::prelude::*;

use super::arguments::{number, wrong_type};
use super::holds::{Awaits, Book, Brings, point_in};
use super::patience::{Patience, Seconds, nap};
use super::stream::{Event, Follows, Latch, Trigger};

/// The type of spinlane.NOW. With after=NOW, an operation or a grant waits for no CUDA stream.
#[pyclass(module = "spinlane", frozen)]
pub struct Now;

#[pymethods]
impl Now {
    fn __repr__(&self) -> &'static str {
        "spinlane.NOW"
    }
}

/// What an operation waits for.
#[derive(Clone)]
pub enum After {
    Now,
    Event(crate::gpu::Event),
    Trigger(crate::gpu::Trigger, u64),
}

impl FromPyObject<'_, '_> for After {
    type Error = PyErr;

    fn extract(object: Borrowed<'_, '_, PyAny>) -> PyResult<Self> {
        if object.is_instance_of::<Now>() {
            return Ok(Self::Now);
        }
        if let Ok(event) = object.cast::<Event>() {
            return Ok(Self::Event(event.get().0.clone()));
        }
        let wanted = "give spinlane.Event(stream), (trigger, count) or spinlane.NOW as `after`";
        let (trigger, count): (Bound<'_, Trigger>, Bound<'_, PyAny>) =
            object.extract().map_err(|_| wrong_type(wanted, &object))?;
        Ok(Self::Trigger(trigger.get().0.clone(), number(&count)?))
    }
}

impl After {
    /// What the caller gave, or else the work that is in the memory's current stream now.
    ///
    /// A stream that is being captured runs none of its work, so there is nothing to wait for.
    pub fn or_current(
        py: Python<'_>,
        given: Option<Self>,
        follows: Follows,
        (latch, brings): (Option<&Book>, Brings<'_>),
    ) -> PyResult<Self> {
        if let Some(given) = given {
            return Ok(given);
        }
        Ok(match follows.current_stream(py)? {
            Some(stream) if !stream.is_capturing()? => {
                Self::Event(point_in(stream, latch, brings)?)
            }
            _ => Self::Now,
        })
    }

    pub fn has_passed(&self) -> Result<bool, crate::Fault> {
        match self {
            Self::Now => Ok(true),
            Self::Event(event) => event.is_done(),
            Self::Trigger(trigger, count) => Ok(trigger.value() >= *count),
        }
    }

    /// Waits for it on this thread.
    pub fn wait(&self, patience: &mut Patience) -> PyResult<()> {
        let start = Instant::now();
        Ok(patience.until("the work in a CUDA stream", |slice| match self.has_passed() {
            Ok(false) => {
                nap(start, slice);
                None
            }
            outcome => Some(outcome.map(drop)),
        })??)
    }
}

#[derive(Clone)]
pub struct Options {
    pub after: Option<After>,
    pub book: Option<Arc<Book>>,
    pub timeout: Option<Duration>,
}

impl Options {
    pub fn new(after: Option<After>, release: Option<&Latch>, timeout: Option<Seconds>) -> Self {
        let (book, timeout) = (release.map(|latch| latch.0.clone()), timeout.map(|time| time.0));
        Self { after, book, timeout }
    }

    /// Makes the operation follow its memory's current stream, unless the caller has said otherwise.
    pub fn follow(self, py: Python<'_>, follows: Follows, brings: Brings<'_>) -> PyResult<Self> {
        let after = After::or_current(py, self.after, follows, (self.book.as_deref(), brings))?;
        Ok(Self { after: Some(after), ..self })
    }

    /// The operation has been accepted.
    pub fn submitted(&self, awaits: Awaits) {
        if let Some(book) = &self.book {
            book.add_operation(awaits);
        }
    }
}

/// Gives an operation of any type its [`Options`].
macro_rules! with_options {
    (ungated $operation:expr, $options:expr) => {{
        let mut operation = $operation;
        if let Some(timeout) = $options.timeout {
            operation = operation.timeout(timeout);
        }
        if let Some(book) = &$options.book {
            operation = operation.release(&book.latch);
        }
        operation
    }};
    ($operation:expr, $options:expr) => {{
        use $crate::python::options::After;
        let operation = with_options!(ungated $operation, $options);
        match &$options.after {
            Some(After::Event(event)) => operation.after(event),
            Some(After::Trigger(trigger, count)) => operation.after_trigger(trigger, *count),
            Some(After::Now) | None => operation,
        }
    }};
}
pub(super) use with_options;
