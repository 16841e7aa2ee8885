//! Regions: the memory of Python objects, or the engine's own. Any thread may use them.

#![allow(unsafe_code)]

use std::ops::Range;
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::{Duration, Instant};

use pyo3::prelude::*;
use pyo3::types::{PyBytes, PySlice};

use super::arguments::{items, wrong_type};
use super::errors::{ClosedError, InputError};
use super::holds::Brings;
use super::living::Living;
use super::mutex::lock;
use super::options::After;
use super::owner::{Holder, Owner, Release};
use super::patience::{Patience, SLOW_BYTES, Seconds, blocking};
use super::pool::Buf;
use super::ports::Flight;
use super::runtime::Runtime;
use super::stream::Follows;
use super::view::{View, gpu_of};
use crate::{Engine, Fault, LocalMemory, Port, Rejected};

/// What one more segment costs to register, as bytes.
const SEGMENT_BYTES: u64 = 64 << 10;

/// How long a close waits for a peer to unmap GPU memory. It is quiet by then, and a frozen peer
/// delays only the release of its objects.
const UNMAP_PATIENCE: Duration = Duration::from_secs(1);

/// Allocates or registers about `len` bytes. If the wait ends early, the outcome is dropped.
pub fn make<T: Send + 'static>(
    runtime: &Arc<Runtime>,
    patience: &mut Patience,
    len: u64,
    make: impl Fn(&Engine) -> crate::Result<T> + Send + 'static,
) -> PyResult<T> {
    runtime.engine()?;
    let runtime = runtime.clone();
    let call = move || runtime.with_room(make);
    Ok(if len < SLOW_BYTES { call() } else { patience.aside("memory", call)? }?)
}

/// The local side of an operation.
pub enum Memory {
    Region(Py<Region>),
    Buf(Py<Buf>),
}

impl FromPyObject<'_, '_> for Memory {
    type Error = PyErr;

    fn extract(object: Borrowed<'_, '_, PyAny>) -> PyResult<Self> {
        let wanted = "give a Region, as from engine.register(memory), or a Buf of a pool";
        Self::of(&object).ok_or_else(|| wrong_type(wanted, &object))
    }
}

impl Memory {
    pub fn of(object: &Bound<'_, PyAny>) -> Option<Self> {
        let region = object.cast().ok().map(|region| Self::Region(region.clone().unbind()));
        region.or_else(|| object.cast().ok().map(|buf| Self::Buf(buf.clone().unbind())))
    }

    /// The caller's kernels cannot reach a buffer.
    pub fn follows(&self) -> Follows {
        match self {
            Self::Region(region) => region.get().follows(),
            Self::Buf(_) => Follows::Nothing,
        }
    }

    pub fn submit(
        &self,
        runtime: &Arc<Runtime>,
        submit: impl FnOnce(&mut Port, LocalMemory<'_>) -> Result<crate::Token, Rejected>,
    ) -> PyResult<Arc<Flight>> {
        let region = match self {
            Self::Buf(buf) => {
                return buf.get().submit(runtime, |port, buf| submit(port, buf.into()));
            }
            Self::Region(region) => region.get(),
        };
        let (port, part) = (runtime.port()?, region.part()?);
        let flight = port.submit(None, |port| submit(port, part.slice().into()))?;
        region.add_flight(&flight);
        Ok(flight)
    }
}

/// What a region and its slices share.
struct Whole {
    runtime: Arc<Runtime>,
    gpu: Option<u32>,
    follows: Follows,
    /// Locked only with the GIL.
    uses: Mutex<Uses>,
}

/// What closing a region has to end, and growing it changes.
struct Uses {
    is_closed: bool,
    /// Until its grants are quiet.
    region: Option<crate::Region>,
    /// Until the engine has let go, so that a close itself releases the objects.
    holders: Vec<Holder>,
    /// Of the caller's memory. The engine's own has none.
    releases: Vec<Release>,
    /// The offset and the address of each thing that was registered.
    segments: Vec<(u64, u64)>,
    flights: Living<Flight>,
}

/// The bytes of an open region. It does not keep the region open once the GIL has been let go.
pub struct Part(crate::Region, Range<u64>);

impl Part {
    pub fn slice(&self) -> crate::Slice<'_> {
        self.0.slice(self.1.clone())
    }
}

/// Registered memory, which operations can use and peers can be granted.
///
/// region[a:b] is the part between two byte offsets. The memory stays alive while the engine or a
/// peer may touch it, even if the region is dropped.
#[pyclass(module = "spinlane", frozen)]
pub struct Region {
    whole: Arc<Whole>,
    range: Range<u64>,
}

/// What `_foreign.Memory` finds.
#[derive(FromPyObject)]
struct Found<'py> {
    spans: Bound<'py, PyAny>,
    read_only: bool,
    is_pinned: bool,
    is_cupy: bool,
    holders: Py<PyAny>,
}

impl<'py> Found<'py> {
    /// With the address and the length of each item.
    fn of(object: &Bound<'py, PyAny>) -> PyResult<(Self, Vec<(u64, u64)>)> {
        let foreign = object.py().import("spinlane._foreign")?;
        let found: Self = foreign.call_method1("Memory", (object,))?.extract()?;
        let spans = items(&found.spans, "memory", usize::MAX, |span| span.extract())?;
        Ok((found, spans))
    }
}

/// The offset and the address of each span, laid end to end from `start`, and their cost in bytes.
fn lay_out(spans: &[(u64, u64)], start: u64) -> (Vec<(u64, u64)>, u64) {
    let mut end = start;
    let place = |&(address, len): &(u64, u64)| {
        let offset = end;
        end = len.saturating_add(end);
        (offset, address)
    };
    let segments = spans.iter().map(place).collect();
    (segments, (end - start).saturating_add(spans.len() as u64 * SEGMENT_BYTES))
}

impl Region {
    pub(super) fn own(runtime: &Arc<Runtime>, region: crate::Region) -> Self {
        let segments = vec![(0, region.as_ptr() as u64)];
        Self::new(runtime, region, segments, (false, false), None)
    }

    fn new(
        runtime: &Arc<Runtime>,
        region: crate::Region,
        segments: Vec<(u64, u64)>,
        (is_pinned, is_cupy): (bool, bool),
        callers: Option<(Holder, Release)>,
    ) -> Self {
        let (gpu, range) = (gpu_of(region.place()), 0..region.len());
        let follows = match gpu.is_some() || is_pinned {
            true => Follows::Stream { gpu, is_cupy },
            false => Follows::Nothing,
        };
        let (holders, releases) = callers.into_iter().unzip();
        let (region, flights) = (Some(region), Living::new());
        let uses = Uses { is_closed: false, region, holders, releases, segments, flights };
        let (runtime, uses) = (runtime.clone(), uses.into());
        Self { whole: Arc::new(Whole { runtime, gpu, follows, uses }), range }
    }

    pub(super) fn register(
        runtime: &Arc<Runtime>,
        object: &Bound<'_, PyAny>,
        read_only: bool,
    ) -> PyResult<Self> {
        let py = object.py();
        runtime.engine()?;
        let (found, spans) = Found::of(object)?;
        let (segments, cost) = lay_out(&spans, 0);
        let (holder, read_only) = (Arc::new(found.holders), read_only || found.read_only);
        let (owner, release) = Owner::new(Some(holder.clone()));
        let owner = Arc::new(owner);
        // SAFETY: The holder keeps the bytes where they are, and Rust makes no reference to them.
        let register = move |engine: &Engine| unsafe {
            let spans = spans.iter().copied();
            if read_only {
                let segments = Vec::from_iter(spans.map(|(at, len)| (at as *const u8, len)));
                return engine.register_segments_read_only(&segments, owner.clone());
            }
            let segments = Vec::from_iter(spans.map(|(at, len)| (at as *mut u8, len)));
            engine.register_segments(&segments, owner.clone())
        };
        let region = blocking(py, None, |patience| make(runtime, patience, cost, register))?;
        let kinds = (found.is_pinned, found.is_cupy);
        Ok(Self::new(runtime, region, segments, kinds, Some((holder, release))))
    }

    pub(super) fn follows(&self) -> Follows {
        self.whole.follows
    }

    pub(super) fn part(&self) -> PyResult<Part> {
        let uses = self.uses()?;
        let region = uses.region.clone().filter(|_| !uses.is_closed);
        Ok(Part(
            region.ok_or_else(|| ClosedError::new_err("the region is closed"))?,
            self.range.clone(),
        ))
    }

    /// For an operation on a [`part`](Self::part), with the GIL held ever since.
    pub(super) fn add_flight(&self, flight: &Arc<Flight>) {
        lock(&self.whole.uses).flights.add(flight);
    }

    fn uses(&self) -> PyResult<MutexGuard<'_, Uses>> {
        self.whole.runtime.check_process()?;
        Ok(lock(&self.whole.uses))
    }

    fn close_with(&self, py: Python<'_>, mut patience: Patience) -> PyResult<()> {
        let Ok(mut uses) = self.uses() else { return Ok(()) };
        uses.is_closed = true;
        let (region, flights) = (uses.region.clone(), uses.flights.all());
        drop(uses);
        flights.iter().for_each(|flight| flight.ask_to_cancel());
        let (runtime, start) = (&self.whole.runtime, Instant::now());
        patience.block(py, |patience| {
            runtime.poll();
            if let Some(region) = region {
                patience.until_quiet(|slice| region.close(slice))?;
            }
            let mut has_leaked = false;
            for flight in flights {
                let ended = |slice| flight.rest(start, slice);
                has_leaked |= patience.until("its operations", ended)?.err() == Some(Fault::Leaked);
            }
            if has_leaked { Err(Fault::Leaked.into()) } else { Ok(()) }
        })?;
        let region = lock(&self.whole.uses).region.take();
        let releases = lock(&self.whole.uses).releases.clone();
        patience.block(py, |patience| {
            drop(region);
            let start = Instant::now();
            let has_waited = || self.whole.gpu.is_some() && start.elapsed() > UNMAP_PATIENCE;
            releases.iter().try_for_each(|release| {
                let released = |slice| (release.comes_within(slice) || has_waited()).then_some(());
                patience.until("the engine to let go of the memory, which is quiet", released)
            })
        })?;
        // Releasing the objects may run any code, so the lock goes first.
        let holders = std::mem::take(&mut lock(&self.whole.uses).holders);
        drop(holders);
        Ok(())
    }
}

#[pymethods]
impl Region {
    /// The length in bytes.
    #[getter]
    fn nbytes(&self) -> u64 {
        self.range.end - self.range.start
    }

    /// The first byte: a host pointer, or a CUDA device pointer.
    #[getter]
    fn address(&self) -> u64 {
        let segments = &lock(&self.whole.uses).segments;
        let (offset, address) =
            segments[segments.partition_point(|it| it.0 <= self.range.start) - 1];
        address + (self.range.start - offset)
    }

    /// Where each item of the list that was registered starts, in the whole region.
    #[getter]
    fn offsets(&self) -> Vec<u64> {
        lock(&self.whole.uses).segments.iter().map(|&(offset, _)| offset).collect()
    }

    /// The CUDA ordinal of the memory, or None on the host.
    #[getter]
    pub(super) fn gpu(&self) -> Option<u32> {
        self.whole.gpu
    }

    /// Why the engine's NICs cannot reach this memory, if they cannot. It then takes the packed path.
    #[getter]
    fn nic_refusal(&self) -> PyResult<Option<String>> {
        Ok(self.part()?.0.nic_refusal().map(str::to_owned))
    }

    /// The memory of a region from Engine.allocate, with no copy: for memoryview, numpy.frombuffer
    /// and torch.frombuffer, or on a GPU for torch.as_tensor. It stays valid after a close.
    fn view(&self) -> PyResult<View> {
        if !lock(&self.whole.uses).releases.is_empty() {
            return Err(InputError::new_err("a registered region has no view; use its object"));
        }
        Ok(View { region: self.part()?.0, address: self.address(), len: self.nbytes() })
    }

    /// Adds memory, as Engine.register takes it, at the end of the whole region, and returns that.
    ///
    /// Only the new bytes are registered. This object is from then on a part of the result, and its
    /// grants and operations go on.
    fn grow(&self, memory: &Bound<'_, PyAny>) -> PyResult<Self> {
        let (found, spans) = Found::of(memory)?;
        let Part(old, _) = self.part()?;
        if found.read_only && !old.is_read_only() {
            return Err(InputError::new_err("a writable region cannot grow by immutable memory"));
        }
        if found.is_pinned && matches!(self.follows(), Follows::Nothing) {
            let text = "a region that follows no CUDA stream cannot grow by pinned memory";
            return Err(InputError::new_err(text));
        }
        let start = old.len();
        let (segments, cost) = lay_out(&spans, start);
        let holder = Arc::new(found.holders);
        let (owner, release) = Owner::new(Some(holder.clone()));
        let owner = Arc::new(owner);
        let grow = move |engine: &Engine| {
            let segments = Vec::from_iter(spans.iter().map(|&(at, len)| (at as *mut u8, len)));
            // SAFETY: As in `register`.
            unsafe { engine.grow(&old, &segments, owner.clone()) }
        };
        let runtime = &self.whole.runtime;
        let longer = blocking(memory.py(), None, |patience| make(runtime, patience, cost, grow))?;
        if gpu_of(longer.place()) != self.whole.gpu {
            return Err(InputError::new_err("the new memory is not on the region's device"));
        }
        if self.part()?.0.len() != start {
            return Err(InputError::new_err("another thread has grown the region meanwhile"));
        }
        let (mut uses, range) = (self.uses()?, 0..longer.len());
        uses.region = Some(longer);
        uses.holders.push(holder);
        uses.releases.push(release);
        uses.segments.extend(segments);
        Ok(Self { whole: self.whole.clone(), range })
    }

    /// Revokes every grant that was ever made of the whole region, cancels its operations, and
    /// waits until the engine has finished with the memory.
    ///
    /// After a TimedOutError or a KeyboardInterrupt, call it again.
    #[pyo3(signature = (timeout = None))]
    fn close(&self, py: Python<'_>, timeout: Option<Seconds>) -> PyResult<()> {
        self.close_with(py, Patience::new(timeout))
    }

    fn __getitem__(&self, bytes: &Bound<'_, PyAny>) -> PyResult<Self> {
        let wanted = "give a slice of byte offsets, as in region[0:4096]";
        let bytes = bytes.cast::<PySlice>().map_err(|_| wrong_type(wanted, bytes))?;
        let bound = |name| bytes.getattr(name)?.extract::<Option<i128>>();
        let (start, stop, len) = (bound("start")?, bound("stop")?, i128::from(self.nbytes()));
        let (start, stop) = (start.unwrap_or(0), stop.unwrap_or(len));
        // To clamp, as Python's own slices do, would move fewer bytes than were asked for.
        if bound("step")?.is_some_and(|step| step != 1) || start < 0 || start > stop || stop > len {
            let text = format!("{bytes} is no contiguous part of a region of {len} bytes");
            return Err(InputError::new_err(text));
        }
        let range = self.range.start + start as u64..self.range.start + stop as u64;
        Ok(Self { whole: self.whole.clone(), range })
    }

    fn __bytes__<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyBytes>> {
        let Part(region, range) = self.part()?;
        let after = After::or_current(py, None, self.follows(), (None, Brings::Nothing))?;
        PyBytes::new_with(py, self.nbytes() as usize, |into| {
            blocking(py, None, |patience| {
                after.wait(patience)?;
                Ok(region.read(range.start, into)?)
            })
        })
    }

    fn __enter__(this: Py<Self>) -> Py<Self> {
        this
    }

    #[pyo3(signature = (*_exception))]
    fn __exit__(&self, py: Python<'_>, _exception: &Bound<'_, PyAny>) -> PyResult<()> {
        self.close_with(py, Patience::to_the_end())
    }

    fn __repr__(&self) -> String {
        let place = self.gpu().map_or("the host".into(), |gpu| format!("GPU {gpu}"));
        format!("<spinlane.Region of {} bytes on {place}>", self.nbytes())
    }
}
