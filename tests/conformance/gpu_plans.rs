//! Plans that a kernel builds. Where there is no GPU, the same kernel runs on the CPU.

use std::time::Duration;

use spinlane::gpu::{Latch, Stream};
use spinlane::testkit::{self, Allocator, Graph};
use spinlane::{
    Drive, Fault, GpuPlan, GpuTransfer, Pages, Read, Region, Rejection, Remote, Rights, Transport,
    Write,
};

use crate::support::{Memory, Setup, Side, assert_same, contents, pair, pattern};

const PAGE_BYTES: usize = 2048;
const PAGES: u32 = 200;
const LAYER_BYTES: usize = PAGES as usize * PAGE_BYTES;
const LEN: usize = 2 * LAYER_BYTES;

/// Where builds run.
#[derive(Clone, Copy)]
enum Runner {
    Cpu,
    /// With the addresses of the two lists and the count.
    Gpu(Stream, [u64; 3]),
}

impl Runner {
    fn gpu() -> Self {
        let list = || Allocator::Middle.allocate(4 * PAGES as usize).unwrap();
        Self::Gpu(testkit::stream().unwrap(), [list(), list(), list()])
    }

    fn write_lists(lists: [u64; 3], words: [&[u32]; 3]) {
        for (address, words) in lists.into_iter().zip(words) {
            let bytes = Vec::from_iter(words.iter().flat_map(|word| word.to_ne_bytes()));
            // SAFETY: The lists are long enough, and no kernel is reading them.
            unsafe { testkit::write(address, &bytes) }.unwrap();
        }
    }

    fn launch(plan: &GpuPlan, stream: Stream, lists: [u64; 3]) -> spinlane::Result<()> {
        // SAFETY: The lists are never freed, and tests keep a plan until its stream is idle.
        unsafe { plan.build_on(stream, lists[0] as _, lists[1] as _, lists[2] as _) }
    }

    /// Returns once the build has ended.
    fn build(self, plan: &GpuPlan, [source, destination]: &[Vec<u32>; 2]) {
        let count = source.len() as u32;
        let Self::Gpu(stream, lists) = self else {
            return testkit::build_on_cpu(plan, [source, destination], count);
        };
        Self::write_lists(lists, [source, destination, &[count]]);
        Self::launch(plan, stream, lists).unwrap();
        testkit::synchronize(stream).unwrap();
    }
}

/// The first side, with a region of its own and one of the second's, and what each should hold.
struct Ends<'a> {
    side: &'a mut Side,
    local: Region,
    remote: Remote,
    expected: [Vec<u8>; 2],
    random: fastrand::Rng,
}

impl<'a> Ends<'a> {
    fn new(side: &'a mut Side) -> Self {
        let (local, remote) = (side.filled(LEN, 1), side.borrow());
        let (expected, random) = ([pattern(1, LEN), pattern(2, LEN)], fastrand::Rng::with_seed(1));
        Self { side, local, remote, expected, random }
    }

    fn plan(&self, is_read: bool) -> GpuPlan {
        let pages = Pages::new(PAGE_BYTES as u64).layers(2, LAYER_BYTES as u64, LAYER_BYTES as u64);
        match is_read {
            true => GpuPlan::read(&self.remote, &self.local, pages, PAGES).unwrap(),
            false => GpuPlan::write(&self.local, &self.remote, pages, PAGES).unwrap(),
        }
    }

    fn lists(&mut self, count: u32) -> [Vec<u32>; 2] {
        [(); 2].map(|()| {
            let mut pages = Vec::from_iter(0..PAGES);
            self.random.shuffle(&mut pages);
            pages[..count as usize].to_vec()
        })
    }

    fn start(&mut self, plan: &GpuPlan) -> spinlane::Token {
        self.side.port.start(GpuTransfer::new(plan, &self.local, &self.remote))
    }

    fn expect(&mut self, is_read: bool, [source, destination]: &[Vec<u32>; 2]) {
        let [local, remote] = &mut self.expected;
        let (from, to) = if is_read { (remote, local) } else { (local, remote) };
        for layer in [0, LAYER_BYTES] {
            for (&source, &destination) in source.iter().zip(destination) {
                let [source, at] =
                    [source, destination].map(|page| layer + page as usize * PAGE_BYTES);
                to[at..][..PAGE_BYTES].copy_from_slice(&from[source..][..PAGE_BYTES]);
            }
        }
    }

    #[track_caller]
    fn check(&mut self) {
        let copy = self.side.region(LEN);
        self.side.port.run(Read::new(&self.remote, &copy));
        assert_same(&contents(&self.local), &self.expected[0]);
        assert_same(&contents(&copy), &self.expected[1]);
    }

    fn gpu_wqes(&self) -> u64 {
        self.side.engine.metrics().nics.iter().map(|nic| nic.gpu_wqes).sum()
    }

    /// Whichever of a build and its transfer comes first.
    fn pages_move(&mut self, runner: Runner) {
        let mut wqes = 0;
        for is_read in [false, true] {
            let plan = self.plan(is_read);
            for (round, count) in [PAGES, 0, 1, 37, 3, PAGES].into_iter().enumerate() {
                let lists = self.lists(count);
                let early = (round % 2 == 0).then(|| self.start(&plan));
                early.inspect(|&token| self.side.port.assert_pending(token));
                runner.build(&plan, &lists);
                let token = early.unwrap_or_else(|| self.start(&plan));
                let bytes = self.side.port.succeed(token).value;
                assert_eq!(bytes, 2 * u64::from(count) * PAGE_BYTES as u64);
                self.expect(is_read, &lists);
                self.check();
                wqes += 2 * u64::from(count);
            }
        }
        let is_direct = self.side.setup.transport == Transport::Verbs;
        assert_eq!(self.gpu_wqes(), if is_direct { wqes } else { 0 });
    }

    /// The kernel's WQEs name the memory that the plan was made for.
    fn other_memory_moves_too(&mut self, runner: Runner) {
        let (plan, lists, before) = (self.plan(false), self.lists(PAGES), self.gpu_wqes());
        let _first = std::mem::replace(&mut self.local, self.side.filled(LEN, 3));
        self.expected[0] = pattern(3, LEN);
        let short = GpuTransfer::new(&plan, self.local.slice(1..), &self.remote);
        assert_eq!(self.side.port.submit(short).unwrap_err().reason, Rejection::LocalRange);
        runner.build(&plan, &lists);
        let token = self.start(&plan);
        self.side.port.succeed(token);
        self.expect(false, &lists);
        self.check();
        assert_eq!(self.gpu_wqes(), before);
    }

    fn a_transfer_that_fails_moves_nothing_and_takes_its_build(&mut self, runner: Runner) {
        let (plan, mut outside) = (self.plan(false), self.lists(PAGES));
        outside[1][PAGES as usize - 1] = PAGES;
        let tokens = Vec::from_iter((0..GpuPlan::DEPTH).map(|_| self.start(&plan)));
        let one_more = GpuTransfer::new(&plan, &self.local, &self.remote);
        assert_eq!(self.side.port.submit(one_more).unwrap_err().reason, Rejection::Full);
        runner.build(&plan, &outside);
        assert_eq!(self.side.port.end(tokens[0]).result, Err(Fault::OutOfRange));
        for &token in &tokens[1..] {
            self.side.port.cancel(token).unwrap();
            assert_eq!(self.side.port.end(token).result, Err(Fault::Cancelled));
            runner.build(&plan, &self.lists(PAGES));
        }
        self.check();

        let builds = Vec::from_iter((0..=GpuPlan::DEPTH).map(|_| self.lists(20)));
        builds.iter().for_each(|lists| runner.build(&plan, lists));
        for lists in &builds[..GpuPlan::DEPTH] {
            let token = self.start(&plan);
            self.side.port.succeed(token);
            self.expect(false, lists);
        }
        let token = self.start(&plan);
        assert_eq!(self.side.port.end(token).result, Err(Fault::Overrun));
        self.check();
    }

    /// In each replay a slow kernel writes the count, and the stream then waits for the transfer.
    fn replays_move_other_pages(&mut self, runner: Runner) {
        const COUNT: u8 = 50;
        let Runner::Gpu(stream, lists) = runner else { return };
        let (plan, latch) = (self.plan(false), Latch::new());
        // Its first build is captured, so the ring is pinned during the capture.
        let graph = Graph::capture(stream, || {
            // SAFETY: The count is never freed.
            unsafe { testkit::fill_late(stream, lists[2], 1, COUNT, Duration::from_millis(10)) }?;
            Runner::launch(&plan, stream, lists)?;
            latch.hold(stream)
        });
        let graph = graph.unwrap();
        for _ in 0..2 * GpuPlan::DEPTH {
            let pages = self.lists(COUNT.into());
            Runner::write_lists(lists, [&pages[0], &pages[1], &[0]]);
            let transfer = GpuTransfer::new(&plan, &self.local, &self.remote).release(&latch);
            let token = self.side.port.start(transfer);
            graph.replay(stream).unwrap();
            assert_eq!(
                self.side.port.succeed(token).value,
                2 * u64::from(COUNT) * PAGE_BYTES as u64
            );
            testkit::synchronize(stream).unwrap();
            self.expect(false, &pages);
        }
        self.check();
    }

    fn a_build_after_a_revocation_moves_nothing(&mut self, runner: Runner) {
        let (plan, lists) = (self.plan(false), self.lists(PAGES));
        self.side.port.run(Write::new(&self.local, &self.remote));
        let token = self.start(&plan);
        (0..2).for_each(|_| self.side.barrier());
        runner.build(&plan, &lists);
        assert_eq!(self.side.port.end(token).result, Err(Fault::Revoked));
        self.side.barrier();
    }
}

fn all_cases(setup: Setup, runner: fn() -> Runner) {
    let first = |side: &mut Side| {
        let (runner, mut ends) = (runner(), Ends::new(side));
        ends.pages_move(runner);
        ends.other_memory_moves_too(runner);
        ends.a_transfer_that_fails_moves_nothing_and_takes_its_build(runner);
        ends.replays_move_other_pages(runner);
        ends.a_build_after_a_revocation_moves_nothing(runner);
    };
    pair(&setup.patient(), first, |side| {
        let region = side.filled(LEN, 2);
        let grant = side.lend(&region, Rights::READ | Rights::WRITE);
        side.barrier();
        side.port.run(spinlane::Revoke::new(&grant));
        let before = contents(&region);
        (0..2).for_each(|_| side.barrier());
        assert_same(&contents(&region), &before);
    });
}

/// Pages are never packed, whatever their size.
fn direct() -> impl Iterator<Item = Setup> {
    let setups = Setup::on_verbs().into_iter();
    setups.map(|setup| setup.set("verbs.direct", "true").set("verbs.pack_below_bytes", "0"))
}

#[test]
fn on_shm_and_tcp() {
    Setup::on_host().into_iter().for_each(|setup| all_cases(setup, || Runner::Cpu));
}

#[test]
#[ignore = "needs an mlx5 device"]
fn on_verbs_on_mlx5() {
    direct().for_each(|setup| all_cases(setup, || Runner::Cpu));
}

#[test]
#[ignore = "needs a GPU"]
fn on_gpu_with_host_memory() {
    all_cases(Setup::new(Transport::Tcp, Drive::Thread), Runner::gpu);
}

#[test]
#[ignore = "needs a GPU"]
fn on_gpu_with_its_own_memory() {
    all_cases(
        Setup::new(Transport::Shm, Drive::Thread).memory(Memory::Gpu, Memory::Gpu),
        Runner::gpu,
    );
}

/// The NIC runs what a GPU has written. `make test-gpu-mlx5` runs it.
#[test]
#[ignore = "needs a GPU and an mlx5 device"]
fn with_gpu_and_mlx5() {
    direct().for_each(|setup| all_cases(setup, Runner::gpu));
}
