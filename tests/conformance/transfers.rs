//! Reads and writes, contiguous and by plan, and the paths that they take.

use std::ptr::null_mut;

use rustix::mm::{MapFlags, ProtFlags, mmap_anonymous, munmap};
use spinlane::{
    Descriptor, Drive, Fault, Pages, Path, Plan, Read, Region, Rights, Scatter, Transport, Write,
};

use crate::suite::{assert_holds, best_path, large};
use crate::support::{GUARD, Memory, PATIENCE, Setup, Side, assert_same, both, pattern, verify};

suite! {
    on_any_memory: [
        contiguous_bytes_move_at_any_offset,
        pages_move_shuffled_strided_and_in_layers,
        ranges_move_tiny_and_huge,
        many_transfers_share_the_link,
        buffers_are_written_and_read,
        forbidden_paths_are_never_taken,
        a_scatter_is_one_token,
    ],
    on_engine_memory: [a_descriptor_travels_as_bytes_text_or_serde, read_only_memory_is_a_source],
}

const READ_WRITE: Rights = Rights::READ.union(Rights::WRITE);

/// (source offset, destination offset, length)
type Piece = (u64, u64, u64);

/// Writes and reads the pieces, by their plan if there is one. Each side of each starts `skew`
/// bytes past an aligned address, and everything around the destinations is guarded.
fn move_both_ways(side: &mut Side, pieces: &[Piece], plan: Option<&Plan>, skew: [u64; 2]) {
    let [from, to] = skew.map(|skew| 256 + skew);
    let reach = |end: fn(&Piece) -> u64| pieces.iter().map(end).max().unwrap_or(0);
    let (from_end, to_end) = (from + reach(|p| p.0 + p.2), to + reach(|p| p.1 + p.2));
    let bytes = pieces.iter().map(|piece| piece.2).sum::<u64>();
    let source = side.filled(from_end as usize, side.seed(bytes));
    let [written, read] = [(); 2].map(|()| side.guarded(to_end as usize + 256));
    let _grants = [
        side.lend(source.slice(128..), Rights::READ),
        side.lend(written.slice(128..to_end), Rights::WRITE),
    ];
    let (readable, writable) = (side.borrow(), side.borrow());
    let (out, into) = (source.slice(from..), read.slice(to..to_end));
    let (write, read_back) = match plan {
        Some(plan) => (Write::plan(out, &writable, plan), Read::plan(&readable, into, plan)),
        None => (Write::new(out, &writable), Read::new(&readable, into)),
    };
    let write = side.port.start(write.at(to - 128));
    let read_back = side.port.start(read_back.at(from - 128));

    let (ours, theirs) = (side.memory(), side.their_memory());
    let is_packed = side.setup.transport == Transport::Verbs
        && pieces.len() > 4
        && bytes / (pieces.len() as u64) < 512;
    for (token, best) in
        [(write, best_path(side, ours, theirs)), (read_back, best_path(side, theirs, ours))]
    {
        let done = side.port.succeed(token);
        let path = (bytes > 0).then_some(if is_packed { Path::Packed } else { best });
        assert_eq!((done.value, done.path, done.peer), (bytes, path, Some(side.peer.id())));
    }
    let sent = pattern(side.their_seed(bytes), from_end as usize);
    let part = |&(source, destination, len): &Piece| {
        (to + destination, &sent[(from + source) as usize..][..len as usize])
    };
    assert_holds(&read, pieces.iter().map(part));
    side.barrier();
    assert_holds(&written, pieces.iter().map(part));
    verify(&source, side.seed(bytes));
}

fn contiguous_bytes_move_at_any_offset(side: &mut Side) {
    let lengths = [0, 1, 61, 4096, 65_537, 256 << 10, large(side) as u64];
    let skews = [[0, 0], [1, 3], [7, 7], [0, 0], [8, 5], [16, 4], [3, 0]];
    for (len, skew) in lengths.into_iter().zip(skews) {
        move_both_ways(side, &[(0, 0, len)], None, skew);
    }
}

fn pages_move_shuffled_strided_and_in_layers(side: &mut Side) {
    let mut rng = fastrand::Rng::with_seed(7);
    let many = large(side) as u32 / 4096;
    // Page length, strides, pages, layers, and skew.
    for (len, strides, count, layers, skew) in [
        (4096, [4096, 4096], many, 1, [0, 0]),
        (256, [256, 256], 700, 3, [0, 0]),
        (1501, [1600, 2003], 20, 4, [1, 2]),
        (1, [3, 2], 3000, 1, [0, 1]),
        (300_000, [300_000, 300_016], 2, 1, [0, 0]),
        (4096, [4096, 4096], 0, 2, [0, 0]),
    ] {
        let [sources, destinations] = [(); 2].map(|()| {
            let mut pages: Vec<u32> = (0..count + 2).collect();
            rng.shuffle(&mut pages);
            pages.split_off(2)
        });
        let apart = strides.map(|stride| stride * u64::from(count + 3));
        let pages = Pages::new(len).strides(strides[0], strides[1]);
        let pages = pages.layers(layers, apart[0], apart[1]);
        let plan = pages.plan(&sources, &destinations).unwrap();
        let mut pieces = Vec::new();
        for layer in 0..u64::from(layers) {
            let at = |end: usize, page: u32| layer * apart[end] + u64::from(page) * strides[end];
            let pairs = sources.iter().zip(&destinations);
            pieces.extend(pairs.map(|(&from, &to)| (at(0, from), at(1, to), len)));
        }
        move_both_ways(side, &pieces, Some(&plan), skew);
        if layers == 4 {
            let middle = &pieces[count as usize..3 * count as usize];
            move_both_ways(side, middle, Some(&plan.layers(1..3).unwrap()), skew);
        }
    }
    let neighbours = Plan::pages(4096, &[3, 4, 5, 0, 1, 0], &[0, 1, 2, 3, 4, 6]).unwrap();
    let runs = [(3 * 4096, 0, 3 * 4096), (0, 3 * 4096, 2 * 4096), (0, 6 * 4096, 4096)];
    move_both_ways(side, &runs, Some(&neighbours), [0, 0]);
}

fn ranges_move_tiny_and_huge(side: &mut Side) {
    let mut rng = fastrand::Rng::with_seed(11);
    let tiny: Vec<_> = (0..1500).map(|_| rng.u64(0..40)).collect();
    let mixed = [1, 270_000, 0, 127, 128, 129, 65_536, 2, 131_073, 4095].to_vec();
    for lengths in [tiny, mixed] {
        let mut end = 0;
        let mut place = |len: u64| {
            end += len + rng.u64(1..9);
            (rng.u64(0..50_000), end - len, len)
        };
        let mut pieces: Vec<_> = lengths.into_iter().map(&mut place).collect();
        rng.shuffle(&mut pieces);
        let plan = Plan::ranges(pieces.iter().copied()).unwrap();
        move_both_ways(side, &pieces, Some(&plan), [5, 0]);
    }
}

fn many_transfers_share_the_link(side: &mut Side) {
    const LEN: u64 = 3001;
    let total = 100 * LEN as usize;
    let source = side.filled(total, side.seed(0));
    let (written, read) = (side.region(total), side.region(total));
    let _grants = [side.lend(&source, Rights::READ), side.lend(&written, Rights::WRITE)];
    let (readable, writable) = (side.borrow(), side.borrow());
    let mut tokens = Vec::new();
    for at in (0..total as u64).step_by(LEN as usize) {
        let write = Write::new(source.slice(at..at + LEN), &writable).at(at);
        tokens.push(side.port.start(write));
        tokens.push(side.port.start(Read::new(&readable, read.slice(at..at + LEN)).at(at)));
    }
    side.port.succeed_all(tokens);
    side.barrier();
    verify(&written, side.their_seed(0));
    verify(&read, side.their_seed(0));
}

fn buffers_are_written_and_read(side: &mut Side) {
    let (pool, target) = (side.pool(3, 3000), side.guarded(3000));
    let _grant = side.lend(&target, READ_WRITE);
    let remote = side.borrow();
    let _not_the_first_slot = pool.take().unwrap();
    let (mut out, mut into) = (pool.take().unwrap(), pool.take().unwrap());
    out.fill(&pattern(side.seed(0), 2500)).unwrap();
    let out = side.port.run(Write::new(out, &remote).at(9)).buf.unwrap();
    into.set_len(2500).unwrap();
    let into = side.port.run(Read::new(&remote, into).at(9)).buf.unwrap();
    assert_same(&into.to_vec().unwrap(), &out.to_vec().unwrap());
    side.barrier();
    assert_holds(&target, [(9, &*pattern(side.their_seed(0), 2500))]);
}

fn forbidden_paths_are_never_taken(side: &mut Side) {
    let source = side.filled(9000, side.seed(0));
    let sent = pattern(side.their_seed(0), 9000);
    let (ours, theirs) = (side.memory(), side.their_memory());
    let best = [best_path(side, ours, theirs), best_path(side, theirs, ours)];
    let direct: Vec<_> = Path::ALL.iter().copied().filter(|&path| path != Path::Packed).collect();
    for forbidden in [&direct, &[Path::Packed][..], Path::ALL] {
        let (written, read) = (side.guarded(9000), side.guarded(9000));
        let _grants = [side.lend(&source, Rights::READ), side.lend(&written, Rights::WRITE)];
        let (readable, writable) = (side.borrow(), side.borrow());
        let write = Write::new(&source, &writable);
        let write = side.port.attempt(forbidden.iter().copied().fold(write, Write::forbid));
        let read_back = Read::new(&readable, &read);
        let read_back = side.port.attempt(forbidden.iter().copied().fold(read_back, Read::forbid));
        let expected =
            best.map(|best| [best, Path::Packed].into_iter().find(|p| !forbidden.contains(p)));
        for (done, path) in [write, read_back].into_iter().zip(expected) {
            assert_eq!(done.path, path);
            assert_eq!(done.result, path.map(drop).ok_or(Fault::PathForbidden));
        }
        side.barrier();
        // Their write goes the way of our read.
        for region in [&written, &read] {
            assert_holds(region, expected[1].map(|_| (0, &*sent)));
        }
    }
}

fn a_scatter_is_one_token(side: &mut Side) {
    let (source, myself) = (side.filled(30_000, side.seed(0)), side.engine.myself().unwrap());
    let (theirs, own) = (side.guarded(30_000), side.guarded(30_000));
    let own_grant = myself.grant(&own, Rights::WRITE).unwrap();
    let _grant = side.lend(&theirs, Rights::WRITE);
    let (far, near) = (side.borrow(), myself.import(own_grant.descriptor()).unwrap());
    let plan = Plan::ranges([(0, 20_000, 5000), (100, 26_000, 7)]).unwrap();
    let writes = [
        Write::new(source.slice(..10_000), &far).at(1),
        Write::new(source.slice(3..903), &near).at(50),
        Write::plan(&source, &far, &plan),
    ];
    let done = side.port.run(Scatter::new(&writes).tag(5));
    assert_eq!((done.value, done.tag), (15_907, 5));
    assert_eq!(side.port.run(Scatter::new(&[])).value, 0);

    let hopeless = Path::ALL.iter().copied().fold(Write::new(&source, &far), Write::forbid);
    let writes = [hopeless, Write::new(source.slice(..4), &near)];
    let done = side.port.attempt(Scatter::new(&writes));
    assert_eq!((done.result, done.peer), (Err(Fault::PathForbidden), Some(side.peer.id())));
    side.barrier();
    let [ours, sent] = [side.seed(0), side.their_seed(0)].map(|seed| pattern(seed, 10_000));
    assert_holds(&own, [(50, &ours[3..903]), (0, &ours[..4])]);
    assert_holds(&theirs, [(1, &*sent), (20_000, &sent[..5000]), (26_000, &sent[100..107])]);
}

fn a_descriptor_travels_as_bytes_text_or_serde(side: &mut Side) {
    let source = side.filled(100, side.seed(0));
    let grant = side.peer.grant(&source, Rights::READ).unwrap();
    let ours = grant.descriptor();
    side.tell(&(ours.to_bytes(), ours.to_string(), serde_json::to_string(ours).unwrap()));
    let (bytes, text, json): (Vec<u8>, String, String) = side.hear();
    let from_json = serde_json::from_str(&json).unwrap();
    for theirs in [Descriptor::from_bytes(&bytes).unwrap(), text.parse().unwrap(), from_json] {
        let (remote, into) = (side.peer.import(&theirs).unwrap(), side.region(100));
        assert_eq!((remote.len(), remote.rights()), (100, Rights::READ));
        assert_eq!(remote.peer(), side.peer.id());
        side.port.run(Read::new(&remote, &into));
        verify(&into, side.their_seed(0));
    }
    side.barrier();
}

fn read_only_memory_is_a_source(side: &mut Side) {
    static TEXT: [u8; 5000] = [7; 5000];
    // SAFETY: A static lives for ever, and nothing writes it.
    let source = unsafe { side.engine.register_read_only(TEXT.as_ptr(), 5000, ()) }.unwrap();
    let target = side.guarded(10_001);
    let _grants = [side.lend(&source, Rights::READ), side.lend(&target, Rights::WRITE)];
    let (readable, writable) = (side.borrow(), side.borrow());
    side.port.run(Write::new(&source, &writable));
    side.port.run(Read::new(&readable, target.slice(5001..)));
    side.barrier();
    assert_holds(&target, [(0, &TEXT[..]), (5001, &TEXT[..])]);
}

/// Within one process, no kernel reaches the host's own memory and no IPC handle can be opened.
#[test]
#[ignore = "needs a GPU"]
fn what_one_process_cannot_copy_directly_is_packed_on_gpu() {
    let setup = Setup::new(Transport::Local, Drive::Thread).memory(Memory::Gpu, Memory::Gpu);
    both(&setup, |side| {
        let other = setup.builder(1).start().unwrap();
        let back = other.connect(side.their_address, PATIENCE).unwrap();
        let forth = side.engine.accept(PATIENCE).unwrap();
        let len = large(side);
        let (source, into) = (side.filled(len, 1), side.region(len));
        let on_host = (Memory::Caller.region(&side.engine, len), &side.peer, &side.peer);
        for (far, owner, user) in [on_host, (Memory::Gpu.region(&other, len), &back, &forth)] {
            let grant = owner.grant(&far, READ_WRITE).unwrap();
            let remote = user.import(grant.descriptor()).unwrap();
            into.write(0, &vec![0; len]).unwrap();
            assert_eq!(side.port.run(Write::new(&source, &remote)).path, Some(Path::Packed));
            assert_eq!(side.port.run(Read::new(&remote, &into)).path, Some(Path::Packed));
            [&far, &into].into_iter().for_each(|region| verify(region, 1));
        }
    });
}

const FOUR_GIB: u64 = 1 << 32;
const END_BYTES: usize = 2 << 20;

/// Unmaps its range when it is dropped.
struct Mapped(usize, usize);

impl Drop for Mapped {
    fn drop(&mut self) {
        // SAFETY: The range is this value's alone.
        unsafe { munmap(self.0 as *mut _, self.1) }.unwrap();
    }
}

/// Over 4 GiB of addresses, of which only what is touched is backed. A NIC would pin them all, which
/// Soft-RoCE cannot do in its guest, so verbs has no such case.
fn sparse(side: &Side) -> Region {
    let (len, access) = (FOUR_GIB as usize + END_BYTES, ProtFlags::READ | ProtFlags::WRITE);
    let flags = MapFlags::PRIVATE | MapFlags::NORESERVE;
    // SAFETY: The mapping is new, and the region owns all of it.
    unsafe {
        let start = mmap_anonymous(null_mut(), len, access, flags).unwrap();
        side.engine.register(start.cast(), len as u64, Mapped(start as usize, len)).unwrap()
    }
}

/// The first side's region passes 4 GiB. It is the source and the destination of both sides' reads
/// and writes, and an offset cut to 32 bits would land in its guarded start.
fn beyond_four_gib(side: &mut Side, huge: impl Fn(&Side) -> Region) {
    const LEN: u64 = 8192;
    const WINDOW: usize = 16 * LEN as usize;
    let region = if side.is_first() { huge(side) } else { side.region(WINDOW) };
    let (near, far) = if side.is_first() { (FOUR_GIB - LEN, 0) } else { (0, FOUR_GIB - LEN) };
    region.write(0, &[GUARD; WINDOW]).unwrap();
    region.write(near, &[GUARD; WINDOW]).unwrap();
    region.write(near, &pattern(side.seed(0), 2 * LEN as usize)).unwrap();
    let _grant = side.lend(&region, READ_WRITE);
    let remote = side.borrow();
    let at = |base: u64, page: u64| base + page * LEN;
    let page = |base: u64, page: u64| (base / LEN + page) as u32;
    let ranges = Plan::ranges([(at(near, 1), at(far, 6), LEN)]).unwrap();
    let pages = Plan::pages(LEN, &[page(far, 1)], &[page(near, 11)]).unwrap();
    let tokens = [
        side.port.start(Write::new(region.slice(near..at(near, 2)), &remote).at(at(far, 3) + 1)),
        side.port.start(Write::plan(&region, &remote, &ranges)),
        side.port.start(Read::new(&remote, region.slice(at(near, 8)..at(near, 10))).at(far)),
        side.port.start(Read::plan(&remote, &region, &pages)),
    ];
    side.port.succeed_all(tokens);
    side.barrier();

    let [ours, sent] = [side.seed(0), side.their_seed(0)].map(|s| pattern(s, 2 * LEN as usize));
    let (mut found, mut expected) = (vec![0; WINDOW], vec![GUARD; WINDOW]);
    if side.is_first() {
        region.read(0, &mut found).unwrap();
        assert_same(&found, &expected);
    }
    let second = &sent[LEN as usize..];
    let parts = [
        (0, &*ours),
        (3 * LEN + 1, &sent),
        (6 * LEN, second),
        (8 * LEN, &sent),
        (11 * LEN, second),
    ];
    for (at, bytes) in parts {
        expected[at as usize..][..bytes.len()].copy_from_slice(bytes);
    }
    region.read(near, &mut found).unwrap();
    assert_same(&found, &expected);
}

#[test]
fn offsets_pass_four_gib() {
    for setup in Setup::on_host() {
        both(&setup, |side| beyond_four_gib(side, sparse));
    }
}

/// Engine memory is never sparse, so on the host too it is left to a machine that has a GPU.
#[test]
#[ignore = "needs a GPU"]
fn offsets_pass_four_gib_on_gpu() {
    for transport in [Transport::Shm, Transport::Tcp] {
        for memory in [Memory::Gpu, Memory::Engine] {
            let setup = Setup::new(transport, Drive::Thread).memory(memory, memory);
            let huge = |side: &Side| side.region(FOUR_GIB as usize + END_BYTES);
            both(&setup, |side| beyond_four_gib(side, huge));
        }
    }
}
