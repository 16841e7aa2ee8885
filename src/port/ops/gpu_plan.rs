//! Plans that a GPU builds, and the transfers that follow them.

#![allow(unsafe_code)]

use std::fmt;
use std::sync::Arc;

use super::operation::{Operation, Submit, options};
use super::transfer::transfer_options;
use crate::error::Result;
use crate::gpu::Stream;
use crate::gpu::builds::{Builds, DEPTH};
use crate::memory::plan::late::Frame;
use crate::memory::{Pages, Slice};
use crate::peer::Remote;
use crate::port::args::{LocalMemory, Options, Spec};
use crate::port::completion::{Rejected, Token};
use crate::port::submit::Submitter;
use crate::shared::Path;
use crate::sys::verbs::work::Opcode;
use crate::transport::Direction;

/// A plan whose page numbers lie in GPU memory, as a router kernel leaves them. Clones name the same
/// plan.
///
/// [`build_on`](Self::build_on) puts a kernel into a stream, which checks the numbers and makes a
/// *build* of them. The *n*th [`GpuTransfer`] of the plan waits for the *n*th build, and moves its
/// pages. So the host never waits for the numbers, and each replay of a graph may have other ones.
///
/// It works on every transport. With `verbs.direct`, the NIC runs WQEs that the kernel has written.
#[derive(Clone)]
pub struct GpuPlan {
    pub(crate) builds: Arc<Builds>,
    direction: Direction,
}

impl GpuPlan {
    /// How many transfers of one plan may be under way, and how many builds may wait for theirs.
    pub const DEPTH: usize = DEPTH as usize;

    /// For writes of up to `max_count` pages from `from` to `to`. It keeps neither: they only set
    /// the bounds of the page numbers, and the addresses in the WQEs. This does not initialise CUDA.
    ///
    /// # Errors
    ///
    /// If page 0 does not fit either side, or `max_count` times the layers is 0 or more than 2^20.
    pub fn write<'a>(
        from: impl Into<Slice<'a>>,
        to: &Remote,
        pages: Pages,
        max_count: u32,
    ) -> Result<Self> {
        Self::new(Direction::Write, from.into(), to, pages, max_count)
    }

    /// As [`write`](Self::write), for reads.
    ///
    /// # Errors
    ///
    /// As for `write`.
    pub fn read<'a>(
        from: &Remote,
        into: impl Into<Slice<'a>>,
        pages: Pages,
        max_count: u32,
    ) -> Result<Self> {
        Self::new(Direction::Read, into.into(), from, pages, max_count)
    }

    fn new(
        direction: Direction,
        local: Slice<'_>,
        remote: &Remote,
        pages: Pages,
        max_count: u32,
    ) -> Result<Self> {
        let is_read = direction == Direction::Read;
        let ordered = |near, far| if is_read { [far, near] } else { [near, far] };
        let (offset, len) = local.bounds()?;
        let frame = Frame::new(pages, max_count, ordered(len, remote.len()))?;
        let near = local.memory.view(offset).address();
        let far = remote.descriptor.keys.first().map(|keyed| keyed.address);
        let addresses = near.zip(far).map(|(near, far)| ordered(near, far));
        let opcode = if is_read { Opcode::Read } else { Opcode::Write };
        Ok(Self { builds: Arc::new(Builds::new(frame, opcode, addresses)?), direction })
    }

    /// Puts the next build into `stream`: page `source[i]` goes to page `destination[i]`, for each
    /// `i` below `*count`. All three are read when the stream gets there, and the pages move only
    /// after that. If the stream is being captured, every replay of the graph makes a build.
    ///
    /// The first call loads a module and pins memory, so make it while no stream is
    /// [held](crate::gpu::Latch).
    ///
    /// # Errors
    ///
    /// If there is no such GPU, the plan has been built on another, or CUDA refuses the launch. Also
    /// if a pointer is not aligned, or is not to that GPU's memory or pinned memory.
    ///
    /// # Safety
    ///
    /// Both lists have room for `max_count` numbers. They, the count and a clone of the plan live
    /// until the kernel has finished, in every replay. No two builds of one plan run at once.
    pub unsafe fn build_on(
        &self,
        stream: Stream,
        source: *const u32,
        destination: *const u32,
        count: *const u32,
    ) -> Result<()> {
        // SAFETY: The caller's promise.
        unsafe { self.builds.launch(stream, [source, destination, count].map(|at| at as u64)) }
    }
}

impl fmt::Debug for GpuPlan {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "GpuPlan({:?})", self.builds)
    }
}

/// Writes or reads the pages of a [`GpuPlan`]'s next build, once there is that build. In all else it
/// is a [`Write`](crate::Write) or a [`Read`](crate::Read).
///
/// It takes that build even if it is cancelled first. It moves nothing, and fails, with
/// [`OutOfRange`](crate::Fault::OutOfRange) if a page number or the count was out of bounds, and with
/// [`Overrun`](crate::Fault::Overrun) if the build came too early. It is rejected as
/// [`Full`](crate::Rejection::Full) until the one [`GpuPlan::DEPTH`] before it has ended.
#[derive(Debug)]
#[must_use = "an operation does nothing until it is submitted"]
pub struct GpuTransfer<'a> {
    plan: &'a GpuPlan,
    local: LocalMemory<'a>,
    spec: Spec<'a>,
    options: Options<'a>,
}

impl<'a> GpuTransfer<'a> {
    /// `local` and `remote` hold every page that those of the plan did. The kernel's WQEs serve any
    /// grant of the same memory; for other memory the poller writes its own.
    pub fn new(plan: &'a GpuPlan, local: impl Into<LocalMemory<'a>>, remote: &'a Remote) -> Self {
        let spec = Spec::new(plan.direction, remote, Some(plan.builds.widest()));
        Self { plan, local: local.into(), spec, options: Options::default() }
    }

    transfer_options!();
    options!();
}

impl Operation for GpuTransfer<'_> {}

impl Submit for GpuTransfer<'_> {
    fn submit(self, port: Submitter<'_>) -> Result<Token, Rejected> {
        port.transfer_once_built(self.local, &self.spec, &self.options, &self.plan.builds)
    }
}
