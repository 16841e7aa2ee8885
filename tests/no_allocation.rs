//! From submission to completion, no thread of either process allocates or frees.

mod support;

use std::alloc::{GlobalAlloc, Layout, System};
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use spinlane::gpu::{Latch, Trigger};
use spinlane::{
    Atomic, Element, Fault, Message, Path, Plan, Read, Receive, Reduce, Revoke, Rights, Scatter,
    Signal, Transport, Write,
};
use support::{Memory, Setup, Side, are_cold_threads_at_rest, both};

/// Counts every call, on every thread.
struct Counting;

static CALLS: AtomicU64 = AtomicU64::new(0);

#[global_allocator]
static ALLOCATOR: Counting = Counting;

// SAFETY: Both calls go to the system's allocator as they are.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        // Relaxed: only a count.
        CALLS.fetch_add(1, Ordering::Relaxed);
        // SAFETY: The caller's promise.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        // Relaxed: only a count.
        CALLS.fetch_add(1, Ordering::Relaxed);
        // SAFETY: The caller's promise.
        unsafe { System.dealloc(pointer, layout) }
    }
}

/// The signal by which the sides meet, as the side channel allocates.
const MEETING: u32 = 0;

/// Has both sides do `work` once to warm up, and then again and again with the count standing still.
struct Trial<'a> {
    side: &'a mut Side,
    meetings: u64,
    allocating: Vec<(&'static str, u64)>,
}

impl Trial<'_> {
    const ROUNDS: usize = 5;

    fn meet(&mut self) {
        self.meetings += 1;
        self.side.port.run(Signal::raise(&self.side.peer, MEETING));
        self.side.port.run(Signal::wait(MEETING, self.meetings));
    }

    fn of(&mut self, what: &'static str, mut work: impl FnMut(&mut Side)) {
        work(self.side);
        self.meet();
        // Twice, as the peer's last control message may arrive after this side has settled.
        for _ in 0..2 {
            self.settle();
            self.meet();
        }
        // Relaxed: a completion orders the calls that were made for it.
        let before = CALLS.load(Ordering::Relaxed);
        (0..Self::ROUNDS).for_each(|_| work(self.side));
        self.meet();
        let calls = CALLS.load(Ordering::Relaxed) - before;
        self.meet();
        if calls > 0 {
            self.allocating.push((what, calls));
        }
    }

    /// Lets the cold threads finish what earlier engines, connecting and the warm-up gave them to do.
    fn settle(&mut self) {
        self.side.until("the cold threads rest", |_| are_cold_threads_at_rest());
        self.side.until("the process stops allocating", |side| {
            // Relaxed: only a count.
            let before = CALLS.load(Ordering::Relaxed);
            side.pause(Duration::from_millis(5));
            CALLS.load(Ordering::Relaxed) == before
        });
    }
}

fn each_kind_of_operation(side: &mut Side) {
    const LEN: usize = 300_000;
    let (source, target, into) = (side.filled(LEN, 1), side.region(LEN), side.region(LEN));
    let (words, pool) = (Memory::Engine.region(&side.engine, 8), side.pool(2, 2000));
    let halves = [1, 0].map(|half| (target.as_ptr().wrapping_add(half * LEN / 2), LEN as u64 / 2));
    // SAFETY: The region is the owner of its bytes.
    let swapped = unsafe { side.engine.register_segments(&halves, target.clone()) }.unwrap();
    let _grant = side.lend(&swapped, Rights::READ | Rights::WRITE);
    let segments = side.borrow();
    let _grants = [
        side.lend(&source, Rights::READ),
        side.lend(&target, Rights::WRITE),
        side.lend(&words, Rights::ATOMIC),
    ];
    let (readable, writable, word) = (side.borrow(), side.borrow(), side.borrow());
    let grant = || side.peer.grant(&target, Rights::WRITE).unwrap();
    let doomed: Vec<_> = std::iter::repeat_with(grant).take(Trial::ROUNDS + 1).collect();
    let (pages, reversed): (Vec<u32>, Vec<u32>) = (0..64).zip((0..64).rev()).unzip();
    let plans = [
        Plan::pages(4096, &pages, &reversed).unwrap(),
        Plan::pages(100, &pages, &reversed).unwrap(),
        Plan::ranges([(0, 9, 70_000), (5, 0, 3)]).unwrap(),
    ];
    let (trigger, latch) = (Trigger::new(), Latch::new());
    let mut trial = Trial { side, meetings: 0, allocating: Vec::new() };

    trial.of("copied messages", |Side { port, peer, .. }| {
        port.run(Message::bytes(peer, b"short"));
        port.run(Receive::new(pool.take().unwrap()));
    });
    trial.of("messages in buffers", |Side { port, peer, .. }| {
        let receive = port.start(Receive::new(pool.take().unwrap()).from(peer));
        port.run(Message::new(peer, pool.take().unwrap()));
        port.succeed(receive);
    });
    trial.of("long messages that are reduced", |Side { port, peer, .. }| {
        let send = port.start(Message::new(peer, source.slice(..40_000)));
        port.run(Receive::new(&into).reduce(Reduce::Sum, Element::U64));
        port.succeed(send);
    });
    trial.of("contiguous transfers", |Side { port, .. }| {
        port.run(Write::new(&source, &writable));
        port.run(Read::new(&readable, &into));
    });
    trial.of("plans", |Side { port, .. }| {
        for plan in &plans {
            port.run(Write::plan(&source, &writable, plan));
            port.run(Read::plan(&readable, &into, plan));
        }
    });
    trial.of("segments", |Side { port, .. }| {
        port.run(Write::plan(&source, &segments, &plans[0]));
        port.run(Read::new(&segments, &swapped));
    });
    trial.of("the packed path", |Side { port, .. }| {
        let direct = Path::ALL.iter().copied().filter(|&path| path != Path::Packed);
        port.run(direct.clone().fold(Write::new(&source, &writable), Write::forbid));
        port.run(direct.fold(Read::new(&readable, &into), Read::forbid));
    });
    trial.of("signals and trailing messages", |Side { port, .. }| {
        port.run(Write::new(source.slice(..8), &writable).then_signal(1).then_send(b"done"));
        port.run(Receive::new(&into));
    });
    trial.of("scatters", |Side { port, .. }| {
        let writes = [0, 5000].map(|at| Write::new(source.slice(..5000), &writable).at(at));
        port.run(Scatter::new(&writes));
    });
    trial.of("atomics", |Side { port, .. }| {
        port.run(Atomic::fetch_add(&word, 0, 1));
        port.run(Atomic::compare_swap(&word, 0, 1, 2));
    });
    trial.of("gates and latches", |Side { port, .. }| {
        let write = Write::new(source.slice(..8), &writable).release(&latch);
        let write = port.start(write.after_trigger(&trigger, trigger.value() + 1));
        trigger.bump();
        port.succeed(write);
    });
    trial.of("cancels and timeouts", |Side { port, .. }| {
        let receive = port.start(Receive::new(&into));
        port.cancel(receive).unwrap();
        assert_eq!(port.end(receive).result, Err(Fault::Cancelled));
        let wait = Signal::wait(2, 1).timeout(Duration::from_micros(1));
        assert_eq!(port.attempt(wait).result, Err(Fault::TimedOut));
    });
    let mut doomed = doomed.iter();
    trial.of("revocations", |Side { port, .. }| {
        port.run(Revoke::new(doomed.next().unwrap()));
        // The control thread frees the grant's entry on its next tick.
        port.next(Duration::from_millis(25));
    });
    assert_eq!(trial.allocating, []);
}

/// Heartbeats are the control thread's own business, and come on a timer, so there are none here.
fn check(setups: impl IntoIterator<Item = Setup>, pairings: &[[Memory; 2]]) {
    for setup in setups {
        let setup = setup.set("heartbeat", "1h").set("peer_timeout", "1d").set("grace", "1h");
        for &[first, second] in pairings {
            both(&setup.clone().memory(first, second), each_kind_of_operation);
        }
    }
}

/// One test, as the threads of others would be counted too.
#[test]
fn nothing_allocates() {
    let setups = Setup::on_host().into_iter().chain(Setup::drives(Transport::Local));
    check(setups, &[[Memory::Engine, Memory::Caller]]);
}

#[test]
#[ignore = "needs an RDMA device"]
fn nothing_allocates_on_verbs() {
    check(Setup::on_verbs(), &[[Memory::Engine, Memory::Caller]]);
}

#[test]
#[ignore = "needs a GPU"]
fn nothing_allocates_on_gpu() {
    check(Setup::on_host(), &[[Memory::Gpu, Memory::Gpu], [Memory::Engine, Memory::Gpu]]);
}
