//! Holds a stream until an operation has ended. Pollers release it; any thread may do the rest.

use std::fmt;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use crossbeam_utils::atomic::AtomicCell;

use super::device::Device;
use super::stream::Stream;
use super::words::Lease;
use crate::error::{Error, ErrorKind, Fault, Result};
use crate::sys::cuda::Context;

/// Longer than an operation's default deadline, so that its own fault comes first.
const DEFAULT_TIMEOUT: Duration = Duration::from_secs(60);

/// How many hardware queues CUDA spreads a process's streams over.
const CONNECTIONS: &str = "CUDA_DEVICE_MAX_CONNECTIONS";
const DEFAULT_QUEUES: usize = 8;
const MAX_QUEUES: usize = 32;
/// Queues that no hold may take: one for the engine's kernels, and one for the host's other work.
const FREE_QUEUES: usize = 2;

/// Makes a CUDA stream wait for operations. Clones name the same latch.
///
/// A latch counts. Every operation that names it releases it once when it ends, well or badly, and
/// the *n*th [`hold`](Self::hold) to run ends at the *n*th release, whichever of the two comes
/// first. So it needs no reset, and each replay of a captured hold waits for one more operation.
/// Operations end in any order: give each thing that is waited for, such as a layer, its own latch.
///
/// A failure sets the [`status`](Self::status) before it lets the stream go. Dropping the last
/// clone fails the status and lets every hold go, since nothing could release them any more.
///
/// # While a stream is held
///
/// The operation may need a kernel of the engine's, and CUDA can keep that kernel behind the hold.
/// The hold then fails at its [timeout](Self::with_timeout). To stay clear of that:
///
/// - Free no GPU or pinned memory and load no module, since those calls wait for every stream and
///   block every launch. A kernel's first launch loads it: warm up, or set
///   `CUDA_MODULE_LOADING=EAGER`. The engine puts its own frees off while a hold is pending, and
///   for as long as a latch that was captured in a graph lives.
/// - Leave two of CUDA's hardware queues free. There are 8, unless `CUDA_DEVICE_MAX_CONNECTIONS`
///   says otherwise, and each waiting stream takes one. [`hold`](Self::hold) checks this, but cannot
///   count replays of graphs, or streams that wait for a held one.
#[derive(Clone)]
pub struct Latch(Arc<Inner>);

struct Inner {
    words: Lease,
    timeout: Duration,
    /// The first failure. Only a failure, and a reader of one, touch it.
    fault: AtomicCell<Option<Fault>>,
}

impl Latch {
    /// A latch whose holds time out after a minute. This does not initialise CUDA.
    pub fn new() -> Self {
        Self::with_timeout(DEFAULT_TIMEOUT)
    }

    /// A latch whose holds each give up after this long, so that no stream waits for ever.
    ///
    /// The status is then [`Fault::TimedOut`]. That is no completion: the operation may still be
    /// using its memory, and its release, when it comes, counts for the hold that gave up.
    pub fn with_timeout(timeout: Duration) -> Self {
        Self(Arc::new(Inner { words: Lease::new(), timeout, fault: AtomicCell::new(None) }))
    }

    /// Makes the work that enters `stream` after this call wait for one more release. It does not
    /// block, and it can be captured in a graph. Hold each latch on one GPU at a time.
    ///
    /// # Errors
    ///
    /// Fails if there is no such GPU, or if CUDA refuses the launch. It is [`ErrorKind::Limit`] if
    /// the hold would not leave two hardware queues free: for a seventh stream by default, and
    /// always with `CUDA_DEVICE_MAX_CONNECTIONS=1`. No priority lets a kernel pass a hold in its
    /// own queue.
    pub fn hold(&self, stream: Stream) -> Result<()> {
        let action = format_args!("hold a stream of GPU {}", stream.ordinal);
        let device = Device::open(stream.ordinal)?;
        let queues = std::env::var(CONNECTIONS).ok().and_then(|count| count.trim().parse().ok());
        let queues = queues.unwrap_or(DEFAULT_QUEUES).min(MAX_QUEUES);
        let max_streams = queues.saturating_sub(FREE_QUEUES);
        let is_held = self.0.words.hold(&device, stream, self.0.timeout, max_streams);
        if is_held.map_err(|code| code.error(action))? {
            return Ok(());
        }
        let cause = format_args!(
            "with {CONNECTIONS}={queues}, the engine's kernels could be stuck behind more than \
             {max_streams} held streams"
        );
        Err(Error::new(ErrorKind::Limit, action, cause)
            .remedy("raise that variable, or wait for the token on the host"))
    }

    /// How many operations that name it have ended.
    pub fn releases(&self) -> u64 {
        // Acquire: pairs with `release`.
        self.0.words.host_count.load(Ordering::Acquire)
    }

    /// How many holds have begun, each after all the work that was before it in its stream.
    pub(super) fn holds_begun(&self) -> u64 {
        // Acquire: that work's kernels had ended before the hold's added to this.
        self.0.words.gpu_count.load(Ordering::Acquire)
    }

    /// Whether every operation that has released it succeeded, and no hold timed out.
    ///
    /// # Errors
    ///
    /// The first fault since the latch was made or [cleared](Self::clear). A later success does not
    /// hide it.
    pub fn status(&self) -> Result<(), Fault> {
        // Acquire: pairs with `release`. Only a hold that timed out sets the word with no fault.
        match self.0.words.status.load(Ordering::Acquire) {
            0 => Ok(()),
            _ => Err(self.0.fault.load().unwrap_or(Fault::TimedOut)),
        }
    }

    /// Forgets a failure. Call it when no operation that names the latch is in flight, and the
    /// kernels that read its status have run.
    pub fn clear(&self) {
        self.0.fault.store(None);
        // Relaxed: the caller's next launch or submission orders it.
        self.0.words.status.store(0, Ordering::Relaxed);
    }

    /// The address at which a kernel on this GPU reads the status, as a `u32` that is 0 unless an
    /// operation has failed. It is valid while a clone of the latch lives.
    ///
    /// # Errors
    ///
    /// Fails if there is no such GPU, or if the word cannot be pinned.
    pub fn status_address(&self, ordinal: u32) -> Result<u64> {
        let words = &self.0.words;
        let map = || words.map(&Context::get(ordinal)?.enter()?, &words.status);
        map().map_err(|code| code.error(format_args!("show a latch to GPU {ordinal}")))
    }

    /// Ends one hold. It calls nothing in the driver.
    pub(crate) fn release(&self, outcome: Result<(), Fault>) {
        if let Err(fault) = outcome {
            let first = self.status().err().unwrap_or(fault);
            let _ = self.0.fault.compare_exchange(None, Some(first));
            // Release: pairs with `status`.
            self.0.words.status.store(1, Ordering::Release);
        }
        // Release: pairs with `releases`, and with the fence at the end of the holding kernel.
        self.0.words.host_count.fetch_add(1, Ordering::Release);
    }
}

impl Drop for Inner {
    fn drop(&mut self) {
        // Relaxed: the count publishes it. Release: as in `release`.
        self.words.status.store(1, Ordering::Relaxed);
        self.words.host_count.store(u64::MAX, Ordering::Release);
    }
}

impl Default for Latch {
    fn default() -> Self {
        Self::new()
    }
}

impl fmt::Debug for Latch {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Latch")
            .field("releases", &self.releases())
            .field("status", &self.status())
            .finish()
    }
}
