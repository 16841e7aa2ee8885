//! What this process holds, as the allocator and the kernel count it.

use std::alloc::{GlobalAlloc, Layout, System};
use std::fs;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

use crate::harm::run;
use crate::support::nics;

/// Bytes that are allocated now. All accesses are Relaxed: it is only a count.
static HEAP_BYTES: AtomicUsize = AtomicUsize::new(0);

struct Counting;

#[global_allocator]
static ALLOCATOR: Counting = Counting;

// SAFETY: Each call goes to the system's allocator unchanged.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        HEAP_BYTES.fetch_add(layout.size(), Ordering::Relaxed);
        // SAFETY: The caller's promise.
        unsafe { System.alloc(layout) }
    }

    unsafe fn alloc_zeroed(&self, layout: Layout) -> *mut u8 {
        HEAP_BYTES.fetch_add(layout.size(), Ordering::Relaxed);
        // SAFETY: The caller's promise.
        unsafe { System.alloc_zeroed(layout) }
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        HEAP_BYTES.fetch_sub(layout.size(), Ordering::Relaxed);
        // SAFETY: The caller's promise.
        unsafe { System.dealloc(pointer, layout) }
    }
}

#[derive(Clone, Copy, Debug)]
pub struct Gauges {
    pub descriptors: usize,
    /// Those of engines.
    pub threads: usize,
    /// Of memfds and devices.
    pub shared_mappings: usize,
    pub heap_bytes: usize,
    pub resident_bytes: usize,
    pub pinned_bytes: usize,
}

impl Gauges {
    pub fn read() -> Self {
        // Left to itself glibc raises both thresholds, and keeps megabytes of free pages resident.
        // `malloc_trim` leaves the free top of each thread's arena, so none may have one.
        // SAFETY: The calls only make it return free pages.
        unsafe {
            libc::mallopt(libc::M_MMAP_THRESHOLD, 128 << 10);
            libc::mallopt(libc::M_TRIM_THRESHOLD, 0);
            libc::mallopt(libc::M_TOP_PAD, 0);
            libc::malloc_trim(0);
        }
        let heap_bytes = HEAP_BYTES.load(Ordering::Relaxed);
        let status = fs::read_to_string("/proc/self/status").unwrap();
        let bytes = |key: &str| {
            let line = status.lines().find_map(|line| line.strip_prefix(key)).unwrap();
            1024 * line.split_whitespace().next().unwrap().parse::<usize>().unwrap()
        };
        let maps = fs::read_to_string("/proc/self/maps").unwrap();
        let is_shared =
            |line: &&str| line.split(' ').nth(1).is_some_and(|mode| mode.ends_with('s'));
        Self {
            descriptors: fs::read_dir("/proc/self/fd").unwrap().count(),
            threads: engine_threads("comm").count(),
            shared_mappings: maps.lines().filter(is_shared).count(),
            heap_bytes,
            resident_bytes: bytes("RssAnon:") + bytes("RssShmem:"),
            pinned_bytes: bytes("VmPin:"),
        }
    }

    /// Whether nothing has grown since `start`. One peer alone takes more than either allowance.
    pub fn is_level_with(&self, start: &Self) -> bool {
        self.descriptors <= start.descriptors
            && self.threads <= start.threads
            && self.shared_mappings <= start.shared_mappings
            && self.pinned_bytes <= start.pinned_bytes
            && self.heap_bytes <= start.heap_bytes + (32 << 10)
            && self.resident_bytes <= start.resident_bytes + (1 << 20)
    }
}

/// One file of each thread that an engine has started.
fn engine_threads(file: &str) -> impl Iterator<Item = String> {
    fs::read_dir("/proc/self/task").unwrap().flatten().filter_map(move |thread| {
        let read = |file| fs::read_to_string(thread.path().join(file)).ok();
        read("comm").filter(|name| name.starts_with("spinlane-")).and_then(|_| read(file))
    })
}

/// How long the threads of engines have run.
pub fn engine_cpu_time() -> Duration {
    let nanoseconds = |stat: String| stat.split(' ').next().unwrap().parse::<u64>().unwrap();
    Duration::from_nanos(engine_threads("schedstat").map(nanoseconds).sum())
}

/// The first side's queue pairs, memory regions and completion queues, as `rdma res` lists them.
///
/// They are told by their device, as the kernel names the thread that made them and not its process.
pub fn verbs_resources() -> [usize; 3] {
    let ([nic, _], kinds) = (nics(), ["qp", "mr", "cq"]);
    if std::env::var_os("EMULATED_NIC").is_some() {
        return kinds.map(|kind| run(&format!("test-link 0 {kind}")).parse().unwrap());
    }
    let is_ours = |line: &&str| line.split([' ', '/']).nth(1) == Some(&nic);
    kinds.map(|kind| run(&format!("rdma res show {kind}")).lines().filter(is_ours).count())
}
