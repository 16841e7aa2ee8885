//! Sends and receives.

use spinlane::{Element, Fault, LocalCopy, Message, Receive, Reduce, Rejection, Transport};

use crate::suite::{assert_holds, large, next_message, say};
use crate::support::{A_WHILE, Memory, Side, assert_same, contents, pattern};

suite! {
    on_any_memory: [
        every_length_arrives_at_a_waiting_receive,
        every_length_waits_for_a_late_receive,
        a_short_buffer_faults_and_the_message_stays,
        buffers_circulate_through_their_pool,
        a_receive_reduces_as_it_arrives,
    ],
    on_engine_memory: [
        copied_messages_of_every_length_keep_their_order,
        a_full_inbox_holds_the_sender_back,
        receives_match_in_posting_order,
    ],
    between_processes: [a_named_receive_passes_over_other_peers],
}

/// Around the limits of a copied message, a frame, a slot, a pass and a staging slot.
fn lengths(side: &Side) -> Vec<u64> {
    let edges = [8, 16, 1024, 4096, 16 << 10, 64 << 10].into_iter();
    let around = edges.flat_map(|edge| [edge - 8, edge - 1, edge, edge + 1]);
    around.chain([1, large(side) as u64, 0, 128 << 10, (256 << 10) + 1, 3]).collect()
}

fn every_length_arrives_at_a_waiting_receive(side: &mut Side) {
    every_length(side, true);
}

fn every_length_waits_for_a_late_receive(side: &mut Side) {
    every_length(side, false);
}

/// Message `n` starts at offset `n`, and its receive has room to spare.
fn every_length(side: &mut Side, receives_come_first: bool) {
    const GAP: u64 = 13;
    let lengths = lengths(side);
    let source = side.filled(large(side) + lengths.len(), side.seed(0));
    let mut end = GAP;
    let mut place = |len: &u64| {
        end += len + GAP;
        end - len - GAP
    };
    let offsets: Vec<_> = lengths.iter().map(&mut place).collect();
    let destination = side.guarded(end as usize);
    let send = |side: &mut Side| -> Vec<_> {
        let slices = (0..).zip(&lengths).map(|(n, len)| source.slice(n..n + len));
        slices.map(|slice| side.port.start(Message::new(&side.peer, slice))).collect()
    };
    let receive = |side: &mut Side| -> Vec<_> {
        let slices = offsets.iter().zip(&lengths).map(|(&at, n)| destination.slice(at..at + n + 5));
        slices.map(|slice| side.port.start(Receive::new(slice).from(&side.peer))).collect()
    };
    let early = if receives_come_first { receive(side) } else { send(side) };
    side.barrier();
    side.pause(A_WHILE);
    let late = if receives_come_first { send(side) } else { receive(side) };
    for (token, &len) in early.into_iter().chain(late).zip(lengths.iter().cycle()) {
        let done = side.port.succeed(token);
        assert_eq!((done.value, done.peer), (len, Some(side.peer.id())));
    }
    let sent = pattern(side.their_seed(0), source.len() as usize);
    let parts = lengths.iter().enumerate().map(|(n, &len)| &sent[n..][..len as usize]);
    assert_holds(&destination, offsets.into_iter().zip(parts));
}

fn copied_messages_of_every_length_keep_their_order(side: &mut Side) {
    let pool = side.pool(64, 1024);
    let [ours, theirs] = [side.seed(0), side.their_seed(0)].map(|seed| pattern(seed, 2048));
    let lengths: Vec<_> = (0..=Message::MAX_COPIED_BYTES).collect();
    for burst in lengths.chunks(64) {
        let sends: Vec<_> = burst.iter().map(|&len| say(side, &ours[len..][..len])).collect();
        let receive = |_| side.port.start(Receive::new(pool.take().unwrap()));
        let receives: Vec<_> = burst.iter().map(receive).collect();
        for (token, &len) in receives.into_iter().zip(burst) {
            let buf = side.port.succeed(token).buf.unwrap();
            assert_same(buf.as_slice().unwrap(), &theirs[len..][..len]);
        }
        side.port.succeed_all(sends);
    }
}

fn a_full_inbox_holds_the_sender_back(side: &mut Side) {
    const LEN: u64 = 6000;
    let count = side.setup.depth as u64 - 1;
    let source = side.filled((count * LEN) as usize, side.seed(0));
    let destination = side.region(source.len() as usize);
    let part = |n: u64| n * LEN..(n + 1) * LEN;
    let send = |n| side.port.start(Message::new(&side.peer, source.slice(part(n))));
    let sends: Vec<_> = (0..count).map(send).collect();
    side.port.assert_pending(*sends.last().unwrap());

    let first = side.port.start(Receive::new(destination.slice(part(0))));
    let pool = side.pool(1, 8);
    let rejected = side.port.submit(Message::new(&side.peer, pool.take().unwrap())).unwrap_err();
    assert_eq!((rejected.reason, side.port.room()), (Rejection::Full, 0));
    assert!(rejected.buf.is_some() && pool.available() == 0);
    side.barrier();

    side.port.succeed(first);
    for n in 1..count {
        side.port.run(Receive::new(destination.slice(part(n))));
    }
    side.port.succeed_all(sends);
    crate::support::verify(&destination, side.their_seed(0));
}

fn receives_match_in_posting_order(side: &mut Side) {
    let destination = side.guarded(8);
    let receive = |at: u64| {
        let receive = Receive::new(destination.slice(at..=at)).tag(at);
        side.port.start(if at.is_multiple_of(3) { receive.from(&side.peer) } else { receive })
    };
    let receives: Vec<_> = (0..8).map(receive).collect();
    side.barrier();
    let sends: Vec<_> = (0..8).map(|byte| say(side, &[byte])).collect();
    for (token, tag) in receives.into_iter().zip(0..) {
        let done = side.port.succeed(token);
        assert_eq!((done.tag, done.peer), (tag, Some(side.peer.id())));
    }
    side.port.succeed_all(sends);
    assert_eq!(contents(&destination), [0, 1, 2, 3, 4, 5, 6, 7]);
}

fn a_named_receive_passes_over_other_peers(side: &mut Side) {
    let (myself, scratch) = (side.engine.myself().unwrap(), side.region(8));
    assert_eq!(myself.transport(), Transport::Local);
    side.port.run(Message::bytes(&myself, b"own"));
    side.barrier();
    side.port.run(Message::bytes(&side.peer, b"other"));
    assert_eq!(next_message(side, &scratch), b"other");
    let done = side.port.run(Receive::new(&scratch));
    assert_eq!((done.value, done.peer), (3, Some(myself.id())));
}

fn a_short_buffer_faults_and_the_message_stays(side: &mut Side) {
    let source = side.filled(70_000, side.seed(0));
    for needed in [1, 1024, 70_000] {
        let destination = side.guarded(needed as usize + 2);
        let send = side.port.start(Message::new(&side.peer, source.slice(..needed)));
        for _ in 0..2 {
            let done = side.port.attempt(Receive::new(destination.slice(1..needed)));
            let Err(Fault::TooShort { needed: reported, .. }) = done.result else {
                panic!("{done:?}")
            };
            assert_eq!(reported, needed);
            assert_eq!(done.peer, Some(side.peer.id()));
        }
        assert_holds(&destination, []);
        side.port.run(Receive::new(destination.slice(1..=needed)));
        assert_holds(&destination, [(1, &*pattern(side.their_seed(0), needed as usize))]);
        side.port.succeed(send);
    }
}

fn buffers_circulate_through_their_pool(side: &mut Side) {
    let pool = side.pool(2, 5001);
    assert_eq!(pool.place(), side.region(1).place());
    for (n, len) in (0..).zip([5001, 0, 1, 1025, 5000]) {
        let (mut out, mut into) = (pool.take().unwrap(), pool.take().unwrap());
        assert_eq!(pool.take().unwrap_err(), Rejection::PoolEmpty);
        assert_eq!(out.as_slice().is_none(), side.memory().is_on_gpu());
        out.fill(&pattern(side.seed(n), len)).unwrap();
        into.set_len(0).unwrap();
        let address = out.as_ptr();
        let send = side.port.start(Message::new(&side.peer, out));
        let received = side.port.run(Receive::new(into)).buf.unwrap();
        assert_same(&received.to_vec().unwrap(), &pattern(side.their_seed(n), len));
        assert_eq!(pool.available(), 0);
        assert_eq!(side.port.succeed(send).buf.unwrap().as_ptr(), address);
        assert_eq!(pool.available(), 1);
    }
}

/// The local reduction on the host has its own test against a reference, so here it is the oracle.
fn a_receive_reduces_as_it_arrives(side: &mut Side) {
    const LONG: u64 = 280_008;
    let each = Reduce::ALL.iter().flat_map(|&how| Element::ALL.iter().map(move |&of| (how, of)));
    let short = each.zip([0, 127, 1].into_iter().cycle());
    let mut jobs: Vec<_> =
        short.map(|(job, more)| (job, (3 + more) * 8 + job.1.size() as u64)).collect();
    jobs.extend([((Reduce::Sum, Element::U64), LONG), ((Reduce::Max, Element::F32), 0)]);
    let total = jobs.iter().map(|(_, len)| len + 24).sum::<u64>() as usize;
    let (source, sum) = (side.filled(LONG as usize + 1, side.seed(0)), side.filled(total, 9));
    let [theirs, expected] =
        [(side.their_seed(0), LONG as usize + 1), (9, total)].map(|(seed, len)| {
            let region = Memory::Engine.region(&side.engine, len);
            region.write(0, &pattern(seed, len + 1)[usize::from(seed != 9)..][..len]).unwrap();
            region
        });
    let (mut tokens, mut at) = (Vec::new(), 8);
    for ((how, of), len) in jobs {
        tokens.push(side.port.start(Message::new(&side.peer, source.slice(1..=len))));
        tokens.push(side.port.start(Receive::new(sum.slice(at..at + len)).reduce(how, of)));
        LocalCopy::reduce(theirs.slice(..len), expected.slice(at..at + len), how, of)
            .run()
            .unwrap();
        at = (at + len + 8).next_multiple_of(8);
    }
    side.port.succeed_all(tokens);
    assert_same(&contents(&sum), &contents(&expected));

    side.port.run(Message::bytes(&side.peer, &[1, 2, 3]));
    let ragged = Receive::new(&sum).reduce(Reduce::Sum, Element::U32);
    assert_eq!(side.port.attempt(ragged).result, Err(Fault::Misaligned));
    sum.write(0, &[10, 20, 255, 40]).unwrap();
    side.port.run(Receive::new(&sum).reduce(Reduce::Sum, Element::U8));
    assert_eq!(contents(&sum)[..4], [11, 22, 2, 40]);
}
