//! Long transfers of GPU memory: staged, mapped from descriptors, and across a sleep.

use spinlane::testkit::{self, Allocator};
use spinlane::{Drive, Pages, Path, Read, Rights, Transport, Write};

use crate::support::{Memory, Setup, Side, assert_same, contents, pair};

const LAYERS: usize = 5;
const LAYER_BYTES: usize = 4 << 20;
const BYTES: usize = LAYERS * LAYER_BYTES;

fn filling(seed: u64) -> Vec<u8> {
    let mut bytes = vec![0; BYTES];
    fastrand::Rng::with_seed(seed).fill(&mut bytes);
    bytes
}

/// The first side writes and then reads every page of each size in reverse, with new bytes each time.
fn there_and_back(side: &mut Side, paths: [Path; 2]) {
    let region = side.region(BYTES);
    let grant = (!side.is_first()).then(|| side.lend(&region, Rights::READ | Rights::WRITE));
    let remote = grant.is_none().then(|| side.borrow());
    for (round, page) in [32 << 10, 4096, 4099, 32 << 10].into_iter().enumerate() {
        let count = LAYER_BYTES / page;
        let forward: Vec<_> = (0..count as u32).collect();
        let backward: Vec<_> = forward.iter().rev().copied().collect();
        let pages =
            Pages::new(page as u64).layers(LAYERS as u32, LAYER_BYTES as u64, LAYER_BYTES as u64);
        let plan = pages.plan(&forward, &backward).unwrap();
        for (is_write, path) in [true, false].into_iter().zip(paths) {
            let seed = 4 * round as u64 + 2 * u64::from(is_write);
            let is_source = is_write == side.is_first();
            let mut expected = filling(seed + u64::from(is_source));
            region.write(0, &expected).unwrap();
            side.barrier();
            if let Some(remote) = &remote {
                let done = match is_write {
                    true => side.port.run(Write::plan(&region, remote, &plan)),
                    false => side.port.run(Read::plan(remote, &region, &plan)),
                };
                assert_eq!(done.path, Some(path));
            }
            side.barrier();
            if !is_source {
                let source = filling(seed + 1);
                for (ours, theirs) in
                    expected.chunks_mut(LAYER_BYTES).zip(source.chunks(LAYER_BYTES))
                {
                    let pages = ours.chunks_exact_mut(page).zip(theirs.chunks_exact(page).rev());
                    pages.for_each(|(ours, theirs)| ours.copy_from_slice(theirs));
                }
                assert_same(&contents(&region), &expected);
            }
        }
    }
}

fn check(transport: Transport, staging: &str, memory: [Memory; 2], paths: [Path; 2]) {
    let setup = Setup::new(transport, Drive::Thread).memory(memory[0], memory[1]);
    let run = |side: &mut Side| there_and_back(side, paths);
    pair(&setup.set("gpu.staging_bytes", staging), run, run);
}

#[test]
#[ignore = "needs a GPU"]
fn engine_memory_is_mapped_and_the_way_back_is_staged_on_gpu() {
    check(Transport::Shm, "128MiB", [Memory::Engine, Memory::Gpu], [Path::Mapped, Path::Packed]);
    check(Transport::Shm, "0", [Memory::Gpu, Memory::Engine], [Path::Packed, Path::Mapped]);
}

#[test]
#[ignore = "needs a GPU"]
fn memory_is_imported_if_it_can_be_and_else_staged_on_gpu() {
    let [exportable, mapped, pooled] =
        [Allocator::Exportable, Allocator::Mapped, Allocator::Pooled].map(Memory::CallerGpu);
    check(Transport::Shm, "128MiB", [exportable, mapped], [Path::CudaIpc, Path::Packed]);
    check(Transport::Shm, "8MiB", [pooled, exportable], [Path::Packed, Path::CudaIpc]);
}

#[test]
#[ignore = "needs a GPU"]
fn slots_are_filled_and_emptied_through_staging_on_gpu() {
    check(Transport::Tcp, "8MiB", [Memory::Gpu; 2], [Path::Packed; 2]);
    check(Transport::Shm, "128MiB", [Memory::Gpu, Memory::Caller], [Path::Packed; 2]);
}

#[test]
#[ignore = "needs a GPU"]
fn a_cache_that_has_slept_is_imported_again_on_gpu() {
    let memory = Memory::CallerGpu(Allocator::Exportable);
    pair(
        &Setup::new(Transport::Shm, Drive::Thread).memory(memory, Memory::Gpu),
        |side| {
            let source = side.region(BYTES);
            let (_grant, remote) = (side.lend(&source, Rights::READ), side.borrow());
            for round in 0..6 {
                // Every other time only a mapping in the middle changes.
                let (skip, len) = if round < 4 { (0, BYTES) } else { (BYTES / 2, 1) };
                // SAFETY: No transfer is running.
                unsafe { testkit::remap(source.as_ptr() as u64 + skip as u64, len) }.unwrap();
                source.write(0, &filling(round)).unwrap();
                if round % 2 == 0 {
                    side.port.run(Write::new(&source, &remote).forbid(Path::Packed));
                }
                side.barrier();
                side.barrier();
            }
        },
        |side| {
            let (destination, remote) = (side.region(BYTES), side.borrow());
            let _grant = side.lend(&destination, Rights::WRITE);
            for round in 0..6 {
                side.barrier();
                if round % 2 == 1 {
                    side.port.run(Read::new(&remote, &destination));
                }
                assert_same(&contents(&destination), &filling(round));
                side.barrier();
            }
        },
    );
}

/// Whether the lender sleeps or dies, its memory comes back while the borrower does nothing.
#[test]
#[ignore = "needs a GPU to itself"]
fn an_import_keeps_no_memory_that_its_owner_has_given_up_on_gpu() {
    const LARGE: usize = 512 << 20;
    let has_most_of = |free: u64| testkit::free_bytes().unwrap() + LARGE as u64 / 2 > free;
    let memory = Memory::CallerGpu(Allocator::Exportable);
    pair(
        &Setup::new(Transport::Shm, Drive::Thread).memory(Memory::Gpu, memory),
        |side| {
            let (destination, remote) = (side.region(LARGE), side.borrow());
            side.port.run(Read::new(&remote, &destination).forbid(Path::Packed));
            let before = testkit::free_bytes().unwrap();
            side.barrier();
            side.barrier();
            side.until("the old memory to be freed", |_| has_most_of(before));
            side.port.run(Read::new(&remote, &destination).forbid(Path::Packed));
            side.partner.kill();
            side.until("the new memory to be freed", |_| has_most_of(before + LARGE as u64));
        },
        |side| {
            let source = side.region(LARGE);
            let _grant = side.lend(&source, Rights::READ);
            side.barrier();
            // SAFETY: No transfer is running.
            unsafe { testkit::remap(source.as_ptr() as u64, LARGE) }.unwrap();
            side.barrier();
            side.barrier();
        },
    );
}
