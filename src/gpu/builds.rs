//! The ring in host memory that a kernel builds plans in, and whose turn each place is.
//!
//! Build `n` and transfer `n` share place `n % depth`. A port submits a transfer, and the kernel
//! writes a place, only once the place's last transfer has ended. The worker that has the transfer
//! reads the place from the end of the build until the end of the transfer.

use std::cell::UnsafeCell;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex};
use std::{fmt, slice};

use super::device::Device;
use super::locate::locate;
use super::share::PinnedHost;
use super::stream::Stream;
use super::trigger::Trigger;
use crate::error::{Error, ErrorKind, Fault, Result};
use crate::memory::batch::PAIR_BYTES;
use crate::memory::plan::Shape;
use crate::memory::plan::late::Frame;
use crate::memory::{Place, Plan};
use crate::sync::lock;
use crate::sys::cuda::{Code, Context, Kernel, Pointer};
use crate::sys::os::memory::Mapping;
use crate::sys::verbs::mlx5::wqe::{self, RdmaWqe};
use crate::sys::verbs::work::Opcode;

/// How many transfers of one plan may be under way.
pub(crate) const DEPTH: u64 = 4;

/// The most pages of a build, counting each layer's.
const MAX_PAGES: u64 = 1 << 20;

/// No NIC takes a longer page in one WQE.
const MAX_WQE_BYTES: u64 = 1 << 30;

const THREADS: u32 = 1024;

/// These three mirror `kernels/plan.cu`.
#[derive(Clone, Copy)]
#[repr(C)]
struct Side {
    pages: u64,
    highest: u64,
    address: u64,
    stride: u64,
    layer_stride: u64,
}

#[derive(Clone, Copy)]
#[repr(C)]
pub(crate) struct Build {
    builds: u64,
    places: u64,
    place_bytes: u64,
    depth: u64,
    count: u64,
    max_count: u64,
    wqes_at: u64,
    layers: u64,
    page_bytes: u64,
    opcode: u64,
    sides: [Side; 2],
}

#[repr(C, align(64))]
struct Head {
    transfers_ended: AtomicU64,
    unused: [u64; 7],
    builds: AtomicU64,
    count: AtomicU64,
}

pub(crate) struct Builds {
    frame: Frame,
    /// All that is the same for every launch.
    build: Build,
    memory: Arc<Mapping>,
    /// It counts the builds that have ended.
    pub trigger: Trigger,
    submitted: AtomicU64,
    /// By place. Only the worker that has the place's transfer writes one.
    shapes: [UnsafeCell<Shape>; DEPTH as usize],
    /// From the first launch on: its GPU, and the kernel there.
    gpu: Mutex<Option<(u32, Kernel, PinnedHost)>>,
}

// SAFETY: See the top of this module for the shapes. All else may be shared.
unsafe impl Sync for Builds {}

impl fmt::Debug for Builds {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} builds", self.trigger.value())
    }
}

impl Builds {
    /// With `addresses`, those of the source and the destination, a build has WQEs too.
    pub fn new(frame: Frame, opcode: Opcode, addresses: Option<[u64; 2]>) -> Result<Self> {
        let (max_count, grid) = (u64::from(frame.max_count), frame.grid());
        let (layers, layer_strides) = frame.layers();
        if max_count * layers > MAX_PAGES {
            let cause = format!("it may list more than {MAX_PAGES} pages, counting each layer's");
            return Err(Error::new(ErrorKind::Limit, "make a plan", cause).remedy("split it"));
        }
        let addresses = addresses.filter(|_| grid.len <= MAX_WQE_BYTES);
        let layers = if addresses.is_some() { layers } else { 0 };
        let lines = |bytes: u64| bytes.next_multiple_of(align_of::<Head>() as u64);
        let wqes_at = size_of::<Head>() as u64 + lines(max_count * PAIR_BYTES as u64);
        let place_bytes = wqes_at + lines(max_count * layers * size_of::<RdmaWqe>() as u64);
        let memory = Arc::new(Mapping::anonymous((DEPTH * place_bytes) as usize)?);
        let sides = [0, 1].map(|side| Side {
            pages: 0,
            highest: frame.highest[side].into(),
            address: addresses.map_or(0, |addresses| addresses[side]),
            stride: [grid.source_stride, grid.destination_stride][side],
            layer_stride: layer_strides[side],
        });
        let trigger = Trigger::new();
        let build = Build {
            builds: trigger.host_address(),
            places: memory.range().0,
            place_bytes,
            depth: DEPTH,
            count: 0,
            max_count,
            wqes_at,
            layers,
            page_bytes: grid.len,
            opcode: wqe::opcode(opcode).into(),
            sides,
        };
        let shapes = std::array::from_fn(|_| UnsafeCell::new(frame.fill(&[], &[])));
        let (submitted, gpu) = Default::default();
        Ok(Self { frame, build, memory, trigger, submitted, shapes, gpu })
    }

    /// A plan that reaches as far as any build can, for a port to check. It must never be cut.
    pub fn widest(&self) -> &Plan {
        &self.frame.widest
    }

    #[cfg(any(test, feature = "testkit"))]
    pub fn max_count(&self) -> u32 {
        self.frame.max_count
    }

    fn place(&self, number: u64) -> u64 {
        self.build.places + number % DEPTH * self.build.place_bytes
    }

    fn head(&self, number: u64) -> &Head {
        // SAFETY: A place starts with one, aligned, and whatever is written there is atomic.
        unsafe { &*(self.place(number) as *const Head) }
    }

    /// The number of a new transfer, unless its place's last one has yet to end.
    pub fn submit(&self) -> Option<u64> {
        // Acquire, with `end`: the last worker has finished with the place's shape.
        let ended = |number| self.head(number).transfers_ended.load(Ordering::Acquire);
        let next = |number| (ended(number) >= number / DEPTH).then_some(number + 1);
        // Relaxed: it only has to be unique.
        self.submitted.fetch_update(Ordering::Relaxed, Ordering::Relaxed, next).ok()
    }

    /// The plan of a transfer.
    ///
    /// # Safety
    ///
    /// The caller has that transfer, has seen the trigger pass its number, calls this once, and uses
    /// the plan no more after [`end`](Self::end).
    pub unsafe fn take(&self, number: u64) -> Result<&Shape, Fault> {
        let (head, place) = (self.head(number), self.place(number));
        // Relaxed, both: the trigger has ordered all of the build.
        if head.builds.load(Ordering::Relaxed) != number + 1 {
            return Err(Fault::Overrun);
        }
        let count = Some(head.count.load(Ordering::Relaxed));
        let count =
            count.filter(|&count| count <= self.build.max_count).ok_or(Fault::OutOfRange)?;
        let (pairs, wqes) = (place + size_of::<Head>() as u64, place + self.build.wqes_at);
        // SAFETY: Both lists lie in the place. It and its shape are the caller's until `end`.
        unsafe {
            let pairs = slice::from_raw_parts(pairs as _, count as usize);
            let wqes = slice::from_raw_parts(wqes as _, (count * self.build.layers) as usize);
            let shape = self.shapes[(number % DEPTH) as usize].get();
            // The old one owns nothing.
            shape.write(self.frame.fill(pairs, wqes));
            Ok(&*shape)
        }
    }

    /// A transfer has ended, whether or not its build had.
    pub fn end(&self, number: u64) {
        // Release: pairs with `submit`, and with the fence behind the kernel's load.
        self.head(number).transfers_ended.store(number / DEPTH + 1, Ordering::Release);
    }

    /// The kernel's parameter for these lists and this count, with the trigger as the CPU addresses it.
    pub fn parameter(&self, [source, destination, count]: [u64; 3]) -> Build {
        let mut build = Build { count, ..self.build };
        (build.sides[0].pages, build.sides[1].pages) = (source, destination);
        build
    }

    /// # Safety
    ///
    /// As for `GpuPlan::build_on`.
    pub unsafe fn launch(&self, stream: Stream, lists: [u64; 3]) -> Result<()> {
        let ordinal = stream.ordinal;
        let action = format_args!("build a plan on GPU {ordinal}");
        let failed = |code: Code| code.error(action);
        let invalid = |cause: String| Error::new(ErrorKind::InvalidInput, action, cause);
        let cuda = Context::get(ordinal).and_then(Context::enter).map_err(failed)?;
        let list_bytes = 4 * self.build.max_count;
        let wanted = [("source list", list_bytes), ("destination list", list_bytes), ("count", 4)];
        for (address, (name, len)) in lists.into_iter().zip(wanted) {
            // A kernel that met either would end the process's whole context.
            if address == 0 || !address.is_multiple_of(4) {
                return Err(invalid(format!("its {name} is null, or not aligned to 4 bytes")));
            }
            let is_pinned = || Pointer::describe(address).is_ok_and(|known| known.is_some());
            let place = locate(address, len)?;
            if place != Place::Gpu(ordinal) && !(place == Place::Host && is_pinned()) {
                return Err(invalid(format!("its {name} is neither on that GPU nor pinned")));
            }
        }
        let kernel = self.load(ordinal)?;
        let mut build = self.parameter(lists);
        build.builds = self.trigger.address(ordinal)?;
        // SAFETY: This is `Build` of the kernel. The caller keeps the lists, and with us the ring.
        unsafe { cuda.launch(stream.raw, kernel, (1, THREADS), &build) }.map_err(failed)
    }

    /// Loads the kernel and pins the ring, unless that has been done.
    fn load(&self, ordinal: u32) -> Result<Kernel> {
        static LOADED: Mutex<Vec<(u32, Kernel)>> = Mutex::new(Vec::new());
        let action = format_args!("build a plan on GPU {ordinal}");
        let mut gpu = lock(&self.gpu);
        match *gpu {
            Some((first, kernel, _)) if first == ordinal => return Ok(kernel),
            Some((first, ..)) => {
                let cause = format_args!("it has been built on GPU {first}");
                return Err(Error::new(ErrorKind::InvalidInput, action, cause)
                    .remedy("make a plan for each GPU"));
            }
            None => {}
        }
        let mut loaded = lock(&LOADED);
        let known = loaded.iter().find(|&&(known, _)| known == ordinal).map(|&(_, kernel)| kernel);
        let kernel = known.map_or_else(
            || {
                let cuda = Context::get(ordinal)?.enter()?;
                let [kernel] = cuda.load(include_str!("kernels/plan.ptx"), [c"build_plan"])?;
                loaded.push((ordinal, kernel));
                Ok(kernel)
            },
            Ok,
        );
        let kernel = kernel.map_err(|code: Code| code.error(action))?;
        let (device, owner) = (Device::open(ordinal)?, self.memory.clone());
        // SAFETY: A mapping starts a page, and has whole ones.
        let pinned = unsafe { device.pin(self.memory.range(), true, owner) }?;
        *gpu = Some((ordinal, kernel, pinned));
        Ok(kernel)
    }
}
