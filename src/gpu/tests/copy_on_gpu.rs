//! The kernels, against a byte-by-byte model.

use super::{eventually, finish, gpu, in_own_process, random_bytes};
use crate::error::Fault;
use crate::gpu::copier::{Copier, MAX_INDEX_BYTES, STAGE_BYTES, Ticket};
use crate::gpu::testkit::{self, Allocator};
use crate::memory::batch::{Batch, Grid, Piece, Side, copy_pairs};
use crate::memory::recall::tests::table;
use crate::memory::span::Span;
use crate::reduce::{Element, Reduce, reference};
use crate::sys::cuda;

const BYTES: usize = 6 << 20;

/// Launches a copy within memory that is never freed.
fn launch(copier: &mut dyn Copier, batch: Batch<'_>, source: Side, destination: Side) -> Ticket {
    eventually(|| copier.has_room(batch.index().len()));
    // SAFETY: There is room, and every caller keeps its pieces within its allocations.
    unsafe { copier.copy(batch, source, destination) }.unwrap()
}

/// Copies `batch` in all four layouts, and compares the whole destination each time.
fn check(copier: &mut dyn Copier, batch: Batch<'_>, [from, to]: [u64; 2], skew: u64) {
    let end = batch.pieces().map(|piece| piece.source.max(piece.destination) + piece.len).max();
    let len = (end.unwrap() + skew + 64) as usize;
    assert!(len <= BYTES);
    let (source, before) = (random_bytes(len, 1), random_bytes(len, 2));
    cuda::write(0, from, &source).unwrap();
    for source_side in [Side::Placed, Side::Packed] {
        for destination_side in [Side::Placed, Side::Packed] {
            let (mut expected, mut packed) = (before.clone(), 0);
            for piece in batch.pieces() {
                let from = source_side(0).address(piece.source, packed) as usize;
                let to = destination_side(skew).address(piece.destination, packed) as usize;
                expected[to..][..piece.len as usize]
                    .copy_from_slice(&source[from..][..piece.len as usize]);
                packed += piece.len;
            }
            cuda::write(0, to, &before).unwrap();
            let sides = (source_side(from), destination_side(to + skew));
            let ticket = launch(copier, batch, sides.0, sides.1);
            finish(copier, ticket).unwrap();
            let is_right = testkit::read(to, len).unwrap() == expected;
            assert!(is_right, "{sides:x?}, {} like {:?}", batch.count(), batch.piece(0));
        }
    }
}

fn shuffled(count: usize, seed: u64) -> Vec<u32> {
    let mut numbers: Vec<_> = (0..count as u32).collect();
    fastrand::Rng::with_seed(seed).shuffle(&mut numbers);
    numbers
}

pub(super) fn shuffled_pairs(count: usize) -> Vec<[u32; 2]> {
    shuffled(count, 3).into_iter().zip(shuffled(count, 4)).map(Into::into).collect()
}

pub(super) fn dense(len: u64) -> Grid {
    Grid { source: 0, destination: 0, source_stride: len, destination_stride: len, len }
}

fn two(allocator: Allocator) -> [u64; 2] {
    [(); 2].map(|()| allocator.allocate(BYTES).unwrap())
}

#[test]
#[ignore = "needs a GPU"]
fn pages_of_any_size_and_alignment() {
    let (device, _turn) = gpu();
    let (mut copier, memory) = (device.copier().unwrap(), two(Allocator::Middle));
    let most = MAX_INDEX_BYTES / 8;
    let shapes = [
        (1, most),
        (3, 999),
        (16, most),
        (17, 1025),
        (48, 5000),
        (256, 4099),
        (4096, 300),
        (4099, 77),
        (1 << 20, 3),
        (1_000_003, 1),
        (32, 1),
        (100, 64),
        (160, 65),
    ];
    for (len, count) in shapes {
        let pairs = shuffled_pairs(count);
        let spaced = Grid { source: 32, destination: 16, source_stride: len + 16, ..dense(len) };
        let odd = Grid { source: 5, destination: 2, destination_stride: len + 3, ..dense(len) };
        for (grid, skew) in [(dense(len), 0), (spaced, 0), (spaced, 8), (odd, 1)] {
            check(&mut *copier, Batch::Pages(grid, &pairs), memory, skew);
        }
    }
}

#[test]
#[ignore = "needs a GPU"]
fn one_piece_at_every_pair_of_alignments() {
    let (device, _turn) = gpu();
    let (mut copier, memory) = (device.copier().unwrap(), two(Allocator::Middle));
    for (source, skew) in (0..16).flat_map(|source| (0..16).map(move |skew| (source, skew))) {
        for len in [1, 15, 16, 37] {
            let piece = Piece { source, destination: 0, len };
            check(&mut *copier, Batch::Ranges(&[piece]), memory, skew);
        }
    }
}

/// Pieces that share no destination byte, in no order. One in a hundred may be long.
fn ranges(count: usize, short: u64, long: u64, alignment: u64) -> Vec<Piece> {
    let (mut random, mut end) = (fastrand::Rng::with_seed(count as u64), 0);
    let mut next = |_| {
        let longest = if random.u8(..100) == 0 { long } else { short };
        let [len, gap] = [random.u64(1..=longest), random.u64(..3)].map(|count| count * alignment);
        end += gap + len;
        Piece { source: random.u64(..4096) * alignment, destination: end - len, len }
    };
    let mut pieces: Vec<_> = (0..count).map(&mut next).collect();
    random.shuffle(&mut pieces);
    pieces
}

#[test]
#[ignore = "needs a GPU"]
fn ranges_of_mixed_sizes() {
    let (device, _turn) = gpu();
    let (mut copier, memory) = (device.copier().unwrap(), two(Allocator::Middle));
    let most = MAX_INDEX_BYTES / size_of::<Piece>();
    for (count, short, long, alignment) in [
        (2, 1 << 20, 9, 1),
        (most, 9, 2000, 1),
        (most, 2, 99, 16),
        (513, 1, 1, 1),
        (700, 300, 400_000, 1),
        (700, 99, 20_000, 16),
    ] {
        check(&mut *copier, Batch::Ranges(&ranges(count, short, long, alignment)), memory, 0);
    }
}

#[test]
#[ignore = "needs a GPU"]
fn every_kind_of_memory() {
    let (device, _turn) = gpu();
    let (mut copier, pinned) = (device.copier().unwrap(), testkit::allocate_pinned(BYTES).unwrap());
    let (pairs, pieces) = (shuffled_pairs(1200), ranges(3000, 999, 99_999, 1));
    for [first, second] in Allocator::ALL.map(two) {
        for memory in [[first, second], [first, pinned], [pinned, second]] {
            check(&mut *copier, Batch::Pages(dense(4096), &pairs), memory, 0);
            check(&mut *copier, Batch::Ranges(&pieces), memory, 3);
        }
    }
}

#[test]
#[ignore = "needs a GPU"]
fn offsets_and_lengths_beyond_4_gib() {
    const LEN: u64 = (4 << 30) + 4099;
    let (device, _turn) = gpu();
    let (mut copier, memory) = (device.copier().unwrap(), device.allocate(2 * LEN).unwrap());
    let whole = Piece { source: 0, destination: LEN, len: LEN };
    let halves =
        [Piece { len: 7, ..whole }, Piece { source: 7, destination: LEN + 7, len: LEN - 7 }];
    for (seed, batch) in [(1, Batch::single(whole)), (2, Batch::Ranges(&halves))] {
        let (tail, side) = (random_bytes(9000, seed), Side::Placed(memory.address()));
        cuda::write(0, memory.address() + LEN - 9000, &tail).unwrap();
        let ticket = launch(&mut *copier, batch, side, side);
        finish(&mut *copier, ticket).unwrap();
        assert!(testkit::read(memory.address() + 2 * LEN - 9000, 9000).unwrap() == tail);
    }
}

#[test]
#[ignore = "needs a GPU"]
fn queued_launches_keep_their_order_and_their_tables() {
    let (device, _turn) = gpu();
    let (mut copier, memory) = (device.copier().unwrap(), two(Allocator::Middle));
    let (mut model, mut ticket) = ([random_bytes(BYTES, 1), random_bytes(BYTES, 2)], 0);
    (0..2).for_each(|side| cuda::write(0, memory[side], &model[side]).unwrap());
    let pairs = shuffled_pairs(BYTES / 16);
    let mut random = fastrand::Rng::with_seed(5);
    let counts = (0..400)
        .map(|turn| random.usize(1..if turn % 100 < 20 { MAX_INDEX_BYTES / 8 } else { 99 }));
    let batches: Vec<_> =
        counts.enumerate().map(|(turn, count)| &pairs[turn * 300..][..count]).collect();
    for (turn, pairs) in batches.iter().enumerate() {
        let [from, to] = [turn % 2, 1 - turn % 2].map(|side| Side::Placed(memory[side]));
        ticket = launch(&mut *copier, Batch::Pages(dense(16), pairs), from, to);
    }
    assert_eq!(ticket, 400);
    finish(&mut *copier, ticket).unwrap();
    for pairs in batches {
        let [source, destination] = &mut model;
        for &[from, to] in pairs {
            destination[to as usize * 16..][..16]
                .copy_from_slice(&source[from as usize * 16..][..16]);
        }
        model.swap(0, 1);
    }
    (0..2).for_each(|side| assert!(testkit::read(memory[side], BYTES).unwrap() == model[side]));
}

#[test]
#[ignore = "needs a GPU"]
fn a_ticket_is_never_seen_before_its_bytes() {
    let (device, _turn) = gpu();
    let memory = device.allocate(STAGE_BYTES as u64).unwrap();
    let batch = Batch::single(Piece { source: 0, destination: 0, len: STAGE_BYTES as u64 });
    for _reuse in 0..2 {
        let mut copier = device.copier().unwrap();
        assert_eq!(copier.finished(), Ok(0));
        for round in 0..5000 {
            let stages = [(); 2].map(|()| copier.stage().unwrap());
            let [up, down] = stages.each_ref().map(|stage| stage.span.ptr);
            // SAFETY: The slot is leased, and no launch uses it yet.
            unsafe { up.write_bytes(round as u8, STAGE_BYTES) };
            launch(&mut *copier, batch, Side::Packed(up as u64), Side::Placed(memory.address()));
            let ticket = launch(
                &mut *copier,
                batch,
                Side::Placed(memory.address()),
                Side::Packed(down as u64),
            );
            finish(&mut *copier, ticket).unwrap();
            // SAFETY: The slot is leased, and its launch has finished.
            let arrived = unsafe { std::slice::from_raw_parts(down, STAGE_BYTES) };
            assert!(arrived.iter().rev().step_by(509).all(|&byte| byte == round as u8));
            stages.into_iter().for_each(|stage| copier.unstage(stage));
        }
        copier.flush_nic_writes().unwrap();
    }
}

#[test]
#[ignore = "needs a GPU"]
fn a_short_unordered_launch_never_finishes_before_a_long_one() {
    let (device, _turn) = gpu();
    let (mut copier, [from, to]) = (device.copier().unwrap(), two(Allocator::Middle));
    let pinned = testkit::allocate_pinned(BYTES).unwrap();
    for round in 0..100 {
        cuda::write(0, from, &vec![round; BYTES]).unwrap();
        let tickets = [(BYTES as u64, pinned), (16, to), (16, to + 16)].map(|(len, to)| {
            let batch = Batch::single(Piece { source: 0, destination: 0, len });
            assert!(copier.has_room(batch.index().len()));
            // SAFETY: There is room, and the piece is within both allocations.
            unsafe { copier.copy_unordered(batch, Side::Placed(from), Side::Placed(to)) }.unwrap()
        });
        finish(&mut *copier, tickets[2]).unwrap();
        // SAFETY: The memory is never freed, and its launch has finished.
        let arrived = unsafe { std::slice::from_raw_parts(pinned as *const u8, BYTES) };
        assert!(arrived.iter().rev().step_by(509).all(|&byte| byte == round));
        assert_eq!(copier.finished(), Ok(tickets[2]));
    }
}

/// The GPU never drains, while tables and sources change under addresses that it has read before.
#[test]
#[ignore = "needs a GPU"]
fn unordered_launches_see_what_the_host_wrote_last() {
    const ROUNDS: usize = 2000;
    const PAGES: usize = 1000;
    const ROUND_BYTES: usize = PAGES * 16;
    let (device, _turn) = gpu();
    let (mut copier, [busy, _]) = (device.copier().unwrap(), two(Allocator::Middle));
    let [from, far] = [ROUND_BYTES, BYTES].map(|len| testkit::allocate_pinned(len).unwrap());
    let to = device.allocate((ROUNDS * ROUND_BYTES) as u64).unwrap();
    let slow = Batch::single(Piece { source: 0, destination: 0, len: BYTES as u64 });
    let numbers = shuffled_pairs(PAGES);
    let rounds: Vec<_> = (0..ROUNDS)
        .map(|round| {
            let turned = |&[from, to]: &[u32; 2]| [(from + round as u32) % PAGES as u32, to];
            (
                random_bytes(ROUND_BYTES, round as u64),
                numbers.iter().map(turned).collect::<Vec<_>>(),
            )
        })
        .collect();
    let mut last = 0;
    for (round, (source, pairs)) in rounds.iter().enumerate() {
        let mut pairs = &pairs[..];
        let index = Span::at(pairs.as_ptr() as u64, size_of_val(pairs));
        let to = Side::Placed(to.address() + (round * ROUND_BYTES) as u64);
        eventually(|| copier.has_room(index.len));
        // SAFETY: There is room for each launch, and its pieces are within the allocations. The
        // last launch that read the source has finished.
        let ticket = unsafe {
            (from as *mut u8).copy_from(source.as_ptr(), ROUND_BYTES);
            if round % 2 == 0 {
                let table = copier.next_table(index.len);
                copy_pairs(index, table.ptr);
                pairs = std::slice::from_raw_parts(table.ptr.cast(), PAGES);
                if round % 1000 == 998 {
                    // A lent table stays where it is, though the ring has become empty.
                    finish(&mut *copier, last).unwrap();
                }
            }
            let ticket =
                copier.copy_unordered(Batch::Pages(dense(16), pairs), Side::Placed(from), to);
            eventually(|| copier.has_room(slow.index().len()));
            last = copier.copy_unordered(slow, Side::Placed(busy), Side::Placed(far)).unwrap();
            ticket
        };
        finish(&mut *copier, ticket.unwrap()).unwrap();
    }
    finish(&mut *copier, last).unwrap();
    let arrived = testkit::read(to.address(), ROUNDS * ROUND_BYTES).unwrap();
    for (arrived, (source, pairs)) in arrived.chunks(ROUND_BYTES).zip(&rounds) {
        for &[from, to] in pairs {
            assert_eq!(arrived[to as usize * 16..][..16], source[from as usize * 16..][..16]);
        }
    }
}

#[test]
#[ignore = "needs a GPU"]
fn reductions_match_the_reference_bit_for_bit() {
    let (device, _turn) = gpu();
    let (mut copier, [on_gpu, to]) = (device.copier().unwrap(), two(Allocator::Middle));
    let pinned = testkit::allocate_pinned(BYTES).unwrap();
    for (&element, &reduce) in Element::ALL
        .iter()
        .flat_map(|element| Reduce::ALL.iter().map(move |reduce| (element, reduce)))
    {
        let size = element.size();
        let cases = [
            (on_gpu, 0, 0, 200_003),
            (pinned, 1, 3, 70_001),
            (on_gpu, 7, 2, 33),
            (on_gpu, 2, 1, 1),
            (on_gpu, 1, 1, 0),
        ];
        for (from, source, destination, count) in cases {
            let [theirs, mut ours] =
                [1, 2].map(|seed| reference::awkward(element, count + 32, seed));
            cuda::write(0, from, &theirs).unwrap();
            cuda::write(0, to, &ours).unwrap();
            let [source, destination, len] = [source, destination, count].map(|count| count * size);
            assert!(copier.has_room(0));
            // SAFETY: Both ranges are whole elements within the allocations.
            let ticket = unsafe {
                copier.reduce(
                    (reduce, element),
                    from + source as u64,
                    to + destination as u64,
                    len as u64,
                )
            };
            finish(&mut *copier, ticket.unwrap()).unwrap();
            reference::combine(
                (reduce, element),
                &theirs[source..][..len],
                &mut ours[destination..][..len],
            );
            assert!(
                testkit::read(to, ours.len()).unwrap() == ours,
                "{reduce:?} of {count} {element:?}"
            );
        }
    }
}

#[test]
#[ignore = "needs a GPU"]
fn a_failed_kernel_fails_every_later_call() {
    in_own_process(&[], || {
        let (device, _turn) = gpu();
        let (mut copier, memory) = (device.copier().unwrap(), device.allocate(64).unwrap());
        let batch = Batch::single(Piece { source: 0, destination: 0, len: 64 });
        let (nowhere, good) = (Side::Placed(64), Side::Placed(memory.address()));
        let ticket = launch(&mut *copier, batch, nowhere, good);
        let fault = finish(&mut *copier, ticket).unwrap_err();
        assert_eq!(fault, Fault::Gpu { code: 700 });
        assert_eq!((copier.finished(), copier.flush_nic_writes()), (Err(fault), Err(fault)));
        // SAFETY: The piece is within the allocation.
        assert_eq!(unsafe { copier.copy(batch, good, good) }, Err(fault));
        assert!(device.allocate(1).unwrap_err().to_string().contains("illegal memory access"));
    });
}

/// The source is overwritten by a copy engine, which runs beside the kernels.
#[test]
#[ignore = "needs a GPU"]
fn a_copy_that_a_recall_meets_stores_nothing_newer_on_gpu() {
    const LEN: usize = 64 << 20;
    let (device, _turn) = gpu();
    let (own, peer) = table();
    let (peer, copier) = (std::sync::Arc::new(peer), &mut *device.copier().unwrap());
    let _pinned = device.pin_recalls(&peer).unwrap();
    let memory = [(); 2].map(|()| device.allocate(LEN as u64).unwrap());
    let [from, to] = memory.each_ref().map(|memory| memory.address());
    for (number, len) in [4096, 4099, 4096, 4099].into_iter().enumerate() {
        let pairs = shuffled_pairs(LEN / len as usize);
        let pieces: Vec<_> = pairs.iter().map(|&pair| dense(len).piece(pair)).collect();
        let batch =
            if number < 2 { Batch::Pages(dense(len), &pairs) } else { Batch::Ranges(&pieces) };
        let (old, copied) = (vec![1; LEN], batch.bytes() as usize);
        cuda::write(0, from, &old).unwrap();
        cuda::write(0, to, &vec![0; LEN]).unwrap();
        let source = Side::Exported(from, peer.of_stripe(1, number as u64));
        let start = |copier: &mut dyn Copier| launch(copier, batch, source, Side::Placed(to));
        let first = start(copier);
        finish(copier, first).unwrap();
        let last = (0..30).map(|_| start(copier)).max().unwrap();
        own.recall_stripe(1, number as u64);
        cuda::write(0, from, &[2; 1 << 16]).unwrap();
        let last = last.max(start(copier));
        finish(copier, last).unwrap();
        assert!(testkit::read(to, copied).unwrap() == old[..copied], "case {number}");
    }
}
