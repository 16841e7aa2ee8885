//! The caller's CUDA streams and events.

use std::ffi::c_void;
use std::sync::Arc;

use super::latch::Latch;
use crate::error::{Error, ErrorKind, Fault, Result};
use crate::sys::cuda::{Code, Context, RawEvent, RawStream};

/// One of the caller's CUDA streams. It owns nothing.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Stream {
    pub(crate) ordinal: u32,
    pub(super) raw: RawStream,
}

impl Stream {
    /// Names a `CUstream` or `cudaStream_t` of the GPU with this ordinal. Null is the default stream.
    ///
    /// # Safety
    ///
    /// The stream belongs to that GPU's primary context, which is the one that the CUDA runtime and
    /// PyTorch use. It is live in every call that is given this value or a copy of it.
    pub unsafe fn from_raw(ordinal: u32, handle: *mut c_void) -> Self {
        // SAFETY: The caller keeps it live.
        Self { ordinal, raw: unsafe { RawStream::new(handle) } }
    }

    /// Whether the work that enters it goes into a graph, and does not run.
    ///
    /// # Errors
    ///
    /// Fails if there is no such GPU.
    pub fn is_capturing(self) -> Result<bool> {
        let ask = || Context::get(self.ordinal)?.enter()?.is_capturing(self.raw);
        ask().map_err(|code| code.error(format_args!("use a stream of GPU {}", self.ordinal)))
    }
}

/// A point in a stream that an operation can wait for. Clones name the same point.
#[derive(Clone, Debug)]
pub struct Event(Arc<Inner>);

#[derive(Debug)]
struct Inner {
    context: &'static Context,
    raw: RawEvent,
    is_ours: bool,
    /// It counts as done once any of these latches has begun its nth hold.
    holds: Box<[(Latch, u64)]>,
}

impl Event {
    /// The point after all the work that is in `stream` now.
    ///
    /// # Errors
    ///
    /// Fails if there is no such GPU, or if the stream is being captured. In a graph, use a
    /// [`Trigger`](super::Trigger).
    pub fn record(stream: Stream) -> Result<Self> {
        Self::record_or_hold(stream, [])
    }

    /// As [`record`](Self::record), or the start of the *n*th hold of any of these latches, if that
    /// comes first. With it an operation follows a stream only as far as the hold that waits for it.
    ///
    /// # Errors
    ///
    /// As for `record`.
    pub fn record_or_hold(
        stream: Stream,
        holds: impl IntoIterator<Item = (Latch, u64)>,
    ) -> Result<Self> {
        let action = format_args!("record an event on GPU {}", stream.ordinal);
        let failed = |code: Code| code.error(action);
        let context = Context::get(stream.ordinal).map_err(failed)?;
        let cuda = context.enter().map_err(failed)?;
        if cuda.is_capturing(stream.raw).map_err(failed)? {
            return Err(Error::new(ErrorKind::Unsupported, action, "its stream is being captured")
                .remedy("in a graph, use a trigger"));
        }
        let raw = cuda.record(stream.raw).map_err(failed)?;
        Ok(Self(Arc::new(Inner {
            context,
            raw,
            is_ours: true,
            holds: holds.into_iter().collect(),
        })))
    }

    /// Names a `CUevent` or `cudaEvent_t` that the caller has recorded and goes on owning.
    ///
    /// An event that was never recorded counts as done, and recording it again moves the point.
    ///
    /// # Errors
    ///
    /// Fails if there is no such GPU.
    ///
    /// # Safety
    ///
    /// The event stays live, and out of any graph capture, until every operation that waits for it
    /// has completed.
    pub unsafe fn from_raw(ordinal: u32, handle: *mut c_void) -> Result<Self> {
        let context = Context::get(ordinal)
            .map_err(|code| code.error(format_args!("use an event of GPU {ordinal}")))?;
        // SAFETY: The caller keeps it live.
        let raw = unsafe { RawEvent::new(handle) };
        Ok(Self(Arc::new(Inner { context, raw, is_ours: false, holds: Box::default() })))
    }

    /// Whether the GPU has passed the point. It does not wait.
    ///
    /// # Errors
    ///
    /// If the GPU has failed.
    pub fn is_done(&self) -> Result<bool, Fault> {
        if self.0.holds.iter().any(|(latch, nth)| latch.holds_begun() >= *nth) {
            return Ok(true);
        }
        Ok(self.0.context.enter()?.has_happened(self.0.raw)?)
    }
}

impl Drop for Inner {
    fn drop(&mut self) {
        if self.is_ours
            && let Ok(cuda) = self.context.enter()
        {
            // SAFETY: The last clone is going.
            unsafe { cuda.destroy(self.raw) };
        }
    }
}
