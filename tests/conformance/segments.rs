//! Regions of many segments.

use spinlane::{
    Atomic, Element, ErrorKind, Fault, LocalCopy, Message, Pages, Path, Plan, Read, Receive,
    Reduce, Region, Rejection, Rights, Scatter, Transport, Write,
};

use crate::suite::best_path;
use crate::support::{GUARD, Memory, PATIENCE, Side, assert_same, contents, fill, pattern};

suite! {
    on_any_memory: [
        pieces_straddle_segments_at_either_end,
        a_cache_is_a_tensor_for_each_layer,
        thousands_of_tiny_segments_are_one_transfer,
        a_message_lies_in_one_segment,
        a_region_grows_under_its_grants_and_closes_as_one,
        local_copies_and_reductions_cross_segments,
    ],
    on_engine_memory: [
        atomics_find_their_segment,
        a_revoked_grant_of_segments_takes_no_more,
    ],
}

/// A region whose segments are dealt out among a few allocations, backwards, with guards between.
struct Scattered {
    region: Region,
    allocations: Vec<Region>,
    /// The allocation, the offset in it and the length of each segment.
    places: Vec<(usize, usize, usize)>,
}

impl Scattered {
    /// It is full of [`GUARD`], and each segment starts at a multiple of 8.
    fn new(side: &Side, lengths: &[usize]) -> Self {
        let (mut ends, mut places) = ([8; 3], Vec::new());
        for (number, &len) in lengths.iter().enumerate().rev() {
            let end = &mut ends[number % 3];
            places.push((number % 3, *end, len));
            *end = (*end + len + 8).next_multiple_of(8);
        }
        places.reverse();
        let allocations = Vec::from(ends.map(|len| side.guarded(len)));
        let segment = |&(allocation, at, len): &(usize, usize, usize)| {
            (allocations[allocation].as_ptr().wrapping_add(at), len as u64)
        };
        let segments: Vec<_> = places.iter().map(segment).collect();
        // SAFETY: The allocations are the owner, and are reached only through regions.
        let region = unsafe { side.engine.register_segments(&segments, allocations.clone()) };
        Self { region: region.unwrap(), allocations, places }
    }

    /// Checks each segment where it really lies, and the guards around it.
    #[track_caller]
    fn assert_holds(&self, mut bytes: &[u8]) {
        let guards = |region: &Region| vec![GUARD; region.len() as usize];
        let mut expected: Vec<_> = self.allocations.iter().map(guards).collect();
        for &(allocation, at, len) in &self.places {
            expected[allocation][at..][..len].copy_from_slice(bytes.split_off(..len).unwrap());
        }
        assert!(bytes.is_empty());
        for (allocation, expected) in self.allocations.iter().zip(expected) {
            assert_same(&contents(allocation), &expected);
        }
    }
}

/// (source offset, destination offset, length)
type Piece = (u64, u64, u64);

/// Writes and reads the pieces between regions with segments of these lengths, under grants of
/// slices. Returns the paths of the write and the read.
fn move_both_ways(
    side: &mut Side,
    lengths: [&[usize]; 2],
    pieces: &[Piece],
    plan: &Plan,
) -> [Path; 2] {
    const GRANTED: u64 = 5;
    const START: u64 = 16;
    let with_lead = |lengths: &[usize]| match lengths {
        [alone] => vec![START as usize + alone],
        _ => [&[3, 0, START as usize - 3], lengths].concat(),
    };
    let [source, written, read] =
        [0, 1, 1].map(|end| Scattered::new(side, &with_lead(lengths[end])));
    // A source of the side's own kind can be mapped.
    let is_whole = lengths[0].len() == 1;
    let source = if is_whole { side.region(source.region.len() as usize) } else { source.region };
    // On a GPU this is one launch, where `Region::write` would wait for each segment.
    let bytes = side.engine.adopt(pattern(side.seed(plan.bytes()), source.len() as usize)).unwrap();
    LocalCopy::new(&bytes, &source).run().unwrap();
    let _grants = [
        side.lend(source.slice(GRANTED..), Rights::READ),
        side.lend(written.region.slice(GRANTED..), Rights::WRITE),
    ];
    let (readable, writable) = (side.borrow(), side.borrow());
    let write = Write::plan(source.slice(START..), &writable, plan).at(START - GRANTED);
    let read_back = Read::plan(&readable, read.region.slice(START..), plan).at(START - GRANTED);
    let tokens = [side.port.start(write), side.port.start(read_back)];
    let paths = tokens.map(|token| side.port.succeed(token).path.unwrap());

    let sent = pattern(side.their_seed(plan.bytes()), source.len() as usize);
    let mut expected = vec![GUARD; read.region.len() as usize];
    for &(from, to, len) in pieces {
        let [from, to] = [from, to].map(|offset| (START + offset) as usize);
        expected[to..][..len as usize].copy_from_slice(&sent[from..][..len as usize]);
    }
    read.assert_holds(&expected);
    side.barrier();
    written.assert_holds(&expected);
    paths
}

/// The paths of a write and a read of large pieces.
fn best_paths(side: &Side, is_source_whole: bool) -> [Path; 2] {
    let source =
        |memory| if memory == Memory::Engine && !is_source_whole { Memory::Caller } else { memory };
    let (ours, theirs) = (side.memory(), side.their_memory());
    [best_path(side, source(ours), theirs), best_path(side, source(theirs), ours)]
}

fn pieces_straddle_segments_at_either_end(side: &mut Side) {
    const BYTES: usize = 700_000;
    let mut rng = fastrand::Rng::with_seed(3);
    let mut cut = || {
        let mut edges: Vec<_> = (0..12).map(|_| rng.usize(..BYTES)).chain([0, BYTES]).collect();
        edges.extend([edges[0], edges[1] + 1]);
        edges.sort_unstable();
        edges.windows(2).map(|two| two[1] - two[0]).collect::<Vec<_>>()
    };
    let (first, second) = (cut(), cut());
    let whole = [(0, 0, BYTES as u64)];
    let ranges = [(300_001, 7, 399_999), (0, 400_006, 1), (11, 450_000, 250_000)];
    let (from, to): (Vec<u32>, Vec<u32>) = (0..140).map(|n| (n * 37 % 140, n * 53 % 140)).unzip();
    let page = |(&from, &to): (&u32, &u32)| (u64::from(from) * 5000, u64::from(to) * 5000, 5000);
    let pages: Vec<_> = from.iter().zip(&to).map(page).collect();
    for lengths in [[&first[..], &second], [&[BYTES], &second], [&first, &[BYTES]]] {
        for (pieces, plan) in [
            (&whole[..], Plan::ranges(whole)),
            (&ranges, Plan::ranges(ranges)),
            (&pages, Plan::pages(5000, &from, &to)),
        ] {
            // Soft-RoCE is slow, so there only the first pair takes every plan.
            let is_first = lengths.iter().all(|end| end.len() > 1);
            if side.setup.transport == Transport::Verbs && !is_first && pieces.len() != 3 {
                continue;
            }
            let paths = move_both_ways(side, lengths, pieces, &plan.unwrap());
            assert_eq!(paths, best_paths(side, lengths[0].len() == 1));
        }
    }
}

fn a_cache_is_a_tensor_for_each_layer(side: &mut Side) {
    const PAGE: u64 = 2048;
    let (from, to) = ([2, 0], [0, 3]);
    let plan = Pages::new(PAGE).layers(160, 3 * PAGE, 4 * PAGE).plan(&from, &to).unwrap();
    let page = |layer: u64, at: usize| {
        ((3 * layer + u64::from(from[at])) * PAGE, (4 * layer + u64::from(to[at])) * PAGE, PAGE)
    };
    let pieces: Vec<_> = (0..160).flat_map(|layer| [page(layer, 0), page(layer, 1)]).collect();
    let lengths = [3, 4].map(|pages| [pages * PAGE as usize; 160]);
    let paths = move_both_ways(side, [&lengths[0], &lengths[1]], &pieces, &plan);
    assert_eq!(paths, best_paths(side, false));
}

/// More than one launch takes, and than one control message holds.
fn thousands_of_tiny_segments_are_one_transfer(side: &mut Side) {
    // Each locks a page, and a registration is slow on Soft-RoCE.
    let count = if side.setup.transport == Transport::Verbs { 90 } else { 12_000 };
    let lengths = [[1, 5, 18], [20, 2, 2]].map(|three| three.repeat(count / 3));
    let whole = [(0, 0, count as u64 * 8)];
    move_both_ways(side, [&lengths[0], &lengths[1]], &whole, &Plan::ranges(whole).unwrap());
}

fn a_message_lies_in_one_segment(side: &mut Side) {
    let [from, into] = [(); 2].map(|()| Scattered::new(side, &[100, 3000, 50]));
    fill(&from.region, side.seed(1));
    let refusals = [
        side.port.submit(Message::new(&side.peer, from.region.slice(99..101))),
        side.port.submit(Receive::new(&into.region)),
    ];
    assert_eq!(refusals.map(|it| it.unwrap_err().reason), [Rejection::SpansSegments; 2]);
    for range in [100..3100, 3150..3150] {
        let sent = side.port.start(Message::new(&side.peer, from.region.slice(range.clone())));
        let taken = side.port.run(Receive::new(into.region.slice(range.clone())).from(&side.peer));
        assert_eq!(taken.value, range.end - range.start);
        side.port.succeed(sent);
    }
    let sent = pattern(side.their_seed(1), 3100);
    into.assert_holds(&[&[GUARD; 100], &sent[100..], &[GUARD; 50]].concat());
}

fn a_region_grows_under_its_grants_and_closes_as_one(side: &mut Side) {
    let (first, more) = (Scattered::new(side, &[9000, 5000]), Scattered::new(side, &[7000, 3000]));
    let (segments, owner) = (Vec::from_iter(more.region.segments()), more.allocations.clone());
    // SAFETY: The allocations are the owner.
    let old = unsafe {
        let segments = Vec::from_iter(first.region.segments());
        side.engine.register_segments(&segments, first.allocations.clone()).unwrap()
    };
    let _early = side.lend(&old, Rights::WRITE);
    let early = side.borrow();
    // SAFETY: As above.
    let grown = unsafe { side.engine.grow(&old, &segments, owner) }.unwrap();
    assert_eq!((old.len(), grown.len()), (14_000, 24_000));
    drop(old);
    let _late = side.lend(&grown, Rights::READ | Rights::WRITE);
    let late = side.borrow();

    let (from, back) = (side.filled(24_000, side.seed(1)), side.region(24_000));
    side.port.run(Write::new(from.slice(..10_000), &early));
    side.port.run(Write::new(from.slice(10_000..), &late).at(10_000));
    side.port.run(Read::new(&late, &back));
    assert_same(&contents(&back), &contents(&from));
    side.barrier();
    side.until("it is closed", |_| grown.close(PATIENCE / 40_000).is_ok());
    side.barrier();
    for remote in [&early, &late] {
        let refused = side.port.attempt(Write::new(from.slice(10_000..), remote));
        assert_eq!(refused.result, Err(Fault::Revoked));
    }
    side.barrier();
    let sent = pattern(side.their_seed(1), 24_000);
    first.assert_holds(&sent[..14_000]);
    more.assert_holds(&sent[14_000..]);
}

fn local_copies_and_reductions_cross_segments(side: &mut Side) {
    let (from, to) = (Scattered::new(side, &[40, 8, 952]), Scattered::new(side, &[500, 4, 496]));
    let (host, mut bytes) = (side.engine.adopt(pattern(1, 1000)).unwrap(), pattern(1, 1000));
    LocalCopy::new(&host, &from.region).run().unwrap();
    from.assert_holds(&bytes);
    assert_same(&contents(&from.region), &bytes);
    let swap = Plan::ranges([(0, 700, 300), (300, 0, 700)]).unwrap();
    LocalCopy::plan(&from.region, &to.region, &swap).run().unwrap();
    bytes.rotate_left(300);
    to.assert_holds(&bytes);

    let sum =
        |from: &Region, element| LocalCopy::reduce(from, &to.region, Reduce::Sum, element).run();
    let first = pattern(1, 1000);
    for source in [&from.region, &host] {
        sum(source, Element::U8).unwrap();
        bytes.iter_mut().zip(&first).for_each(|(byte, more)| *byte = byte.wrapping_add(*more));
    }
    sum(&to.region, Element::U32).unwrap();
    for word in bytes.as_chunks_mut().0 {
        *word = u32::from_le_bytes(*word).wrapping_mul(2).to_le_bytes();
    }
    // An edge cuts the element at 496.
    let refusal = sum(&from.region, Element::U64).unwrap_err();
    assert_eq!(refusal.kind(), ErrorKind::Rejected(Rejection::Misaligned));
    let refusal = LocalCopy::new(to.region.slice(..600), to.region.slice(400..)).run().unwrap_err();
    assert!(refusal.to_string().contains("overlaps"), "{refusal}");
    to.assert_holds(&bytes);
}

fn atomics_find_their_segment(side: &mut Side) {
    let (words, odd) = (Scattered::new(side, &[16, 8, 24]), Scattered::new(side, &[12, 12]));
    let refusal = side.peer.grant(&odd.region, Rights::ATOMIC).unwrap_err();
    assert_eq!(refusal.kind(), ErrorKind::Rejected(Rejection::Misaligned));
    words.region.write(0, &[0; 48]).unwrap();
    let _grant = side.lend(words.region.slice(8..), Rights::ATOMIC);
    let remote = side.borrow();
    for word in 0..5 {
        assert_eq!(side.port.run(Atomic::fetch_add(&remote, 8 * word, word + 1)).value, 0);
    }
    side.barrier();
    words.assert_holds([0, 1, 2, 3, 4, 5].map(u64::to_le_bytes).as_flattened());
}

fn a_revoked_grant_of_segments_takes_no_more(side: &mut Side) {
    let [from, cache] = [(); 2].map(|()| Scattered::new(side, &[5000; 8]));
    fill(&from.region, side.seed(1));
    // The first is never used, so the peer has no table when it meets the revocation.
    for is_used in [false, true] {
        let grant = side.lend(cache.region.slice(2500..32_500), Rights::WRITE);
        let remote = side.borrow();
        let half = |at: u64| Write::new(from.region.slice(at..at + 15_000), &remote).at(at);
        let beyond = side.port.submit(half(15_001)).unwrap_err();
        assert_eq!(beyond.reason, Rejection::RemoteRange);
        if is_used {
            assert_eq!(side.port.run(Scatter::new(&[half(0), half(15_000)])).value, 30_000);
        }
        side.barrier();
        side.until("it is quiet", |_| grant.revoke(PATIENCE / 40_000).is_ok());
        side.barrier();
        let late = side.port.attempt(Write::new(from.region.slice(10_000..), &remote));
        assert_eq!(late.result, Err(Fault::Revoked));
        side.barrier();
    }
    let sent = pattern(side.their_seed(1), 30_000);
    cache.assert_holds(&[&[GUARD; 2500][..], &sent, &[GUARD; 7500]].concat());
}
