//! The inline port's fast path for messages, mixed at random with operations, on one thread.

use std::collections::BTreeMap;

use fastrand::Rng;

use super::*;
use crate::config::Drive;
use crate::shared::defects::{REACHED, SIMULATING};

const DEPTH: usize = 200;
const LONGEST_BYTES: usize = 5000;
const MESSAGES: usize = 6000;

fn inline(builder: Builder) -> Builder {
    builder.drive(Drive::Inline).set("inbox_bytes", "64KiB").unwrap()
}

struct Sender {
    port: Port,
    peer: Peer,
    pool: Pool,
    sent: Vec<Vec<u8>>,
    engine: Engine,
}

impl Sender {
    fn act(&mut self, random: &mut Rng) {
        let count = [0, 1, 1, 1, 2, 150][random.usize(..6)];
        let is_mixed = random.bool();
        for _ in 0..count.min(self.port.room()).min(MESSAGES - self.sent.len()) {
            let longest =
                if is_mixed { [8, 8, 24, 1024, LONGEST_BYTES][random.usize(..5)] } else { 16 };
            let bytes: Vec<_> = (0..random.usize(..=longest)).map(|_| random.u8(..)).collect();
            let message = if bytes.len() > Message::MAX_COPIED_BYTES {
                let mut buf = self.pool.take().unwrap();
                buf.fill(&bytes).unwrap();
                Message::new(&self.peer, buf)
            } else {
                Message::bytes(&self.peer, &bytes)
            };
            self.port.submit(message).unwrap();
            self.sent.push(bytes);
        }
        if random.bool() {
            self.port.drain().for_each(|done| done.result.unwrap());
        }
    }
}

struct Receiver {
    port: Port,
    peers: Vec<Peer>,
    /// Of buffers that some messages are too long for, and of buffers that none is.
    pools: [Pool; 2],
    posted: Vec<Token>,
    tags: u64,
    /// By peer, and then by the order of posting.
    messages: BTreeMap<PeerId, BTreeMap<u64, Vec<u8>>>,
}

impl Receiver {
    fn act(&mut self, random: &mut Rng) {
        match random.u8(..8) {
            0..3 => self.post(random),
            3 if !self.posted.is_empty() => {
                // Receives from a peer that has sent its last message would fill the port.
                for &token in self.posted.iter().skip(random.usize(..self.posted.len())) {
                    self.port.cancel(token).unwrap();
                }
            }
            4..7 if !self.posted.is_empty() => {
                let token = self.posted[if random.bool() { 0 } else { self.posted.len() - 1 }];
                let done = self.port.wait(token, Duration::from_nanos(random.u64(..2))).unwrap();
                done.into_iter().for_each(|done| self.record(done));
            }
            _ => {
                let ended: Vec<_> = self.port.drain().collect();
                for peer in &self.peers {
                    let is_its =
                        |done: &&Completion| done.result.is_ok() && done.peer == Some(peer.id());
                    assert!(ended.iter().filter(is_its).is_sorted_by_key(|done| done.tag));
                }
                ended.into_iter().for_each(|done| self.record(done));
            }
        }
    }

    fn post(&mut self, random: &mut Rng) {
        let peer = self.peers.get(random.usize(..=self.peers.len()));
        for _ in 0..[1, 1, 2, 40, 100][random.usize(..5)].min(self.port.room()) {
            self.tags += 1;
            let buf = self.pools[usize::from(random.u8(..50) > 0)].take().unwrap();
            let mut receive = Receive::new(buf).tag(self.tags);
            if let Some(peer) = peer {
                receive = receive.from(peer);
            }
            if random.u8(..200) == 0 {
                receive = receive.timeout(Duration::from_micros(50));
            }
            self.posted.push(self.port.submit(receive).unwrap());
        }
    }

    fn record(&mut self, done: Completion) {
        self.posted.remove(self.posted.iter().position(|&token| token == done.token).unwrap());
        let bytes = done.buf.unwrap().to_vec().unwrap();
        match done.result {
            Ok(()) => {
                assert_eq!(done.value, bytes.len() as u64);
                self.messages.entry(done.peer.unwrap()).or_default().insert(done.tag, bytes);
            }
            Err(Fault::Cancelled | Fault::TimedOut | Fault::TooShort { .. }) => {}
            Err(fault) => panic!("a receive failed: {fault}"),
        }
    }
}

/// Every message arrives once, whole and in order, whatever `disturb` does now and then.
fn converse(seed: u64, server: Engine, clients: Vec<Engine>, disturb: impl Fn()) {
    let random = &mut Rng::with_seed(seed);
    let pool = |engine: &Engine, bytes| engine.pool(DEPTH, bytes, Place::Host).unwrap();
    let (mut senders, mut peers) = (Vec::new(), Vec::new());
    for engine in clients {
        let (peer, theirs) = join(&engine, &server);
        let (port, pool) = (engine.port(DEPTH).unwrap(), pool(&engine, LONGEST_BYTES));
        senders.push(Sender { port, peer, pool, sent: Vec::new(), engine });
        peers.push(theirs);
    }
    let mut receiver = Receiver {
        pools: [10, LONGEST_BYTES].map(|bytes| pool(&server, bytes)),
        port: server.port(DEPTH).unwrap(),
        peers,
        posted: Vec::new(),
        tags: 0,
        messages: BTreeMap::new(),
    };
    let start = Instant::now();
    while receiver.messages.values().map(BTreeMap::len).sum::<usize>() < senders.len() * MESSAGES {
        assert!(start.elapsed() < LONG, "messages are missing, with seed {seed}");
        senders.iter_mut().for_each(|sender| sender.act(random));
        let before = receiver.messages.values().map(BTreeMap::len).sum::<usize>();
        (0..random.usize(..8)).for_each(|_| receiver.act(random));
        if receiver.messages.values().map(BTreeMap::len).sum::<usize>() / 500 > before / 500 {
            disturb();
        }
    }
    for (sender, peer) in senders.iter_mut().zip(&receiver.peers) {
        let received = receiver.messages[&peer.id()].values();
        assert!(received.eq(&sender.sent), "messages differ, with seed {seed}");
        sender.port.drain().for_each(|done| done.result.unwrap());
        let bytes: u64 = sender.sent.iter().map(|bytes| bytes.len() as u64).sum();
        assert_eq!(sender.engine.metrics().peers[0].sent_bytes, bytes);
        let metrics = server.metrics().peers.into_iter().find(|it| it.id == u64::from(peer.id()));
        assert_eq!(metrics.unwrap().received_bytes, bytes);
    }
    drop(receiver.port);
    eventually("the buffers are back", || {
        receiver.pools.iter().all(|pool| pool.available() == DEPTH)
    });
}

#[test]
fn messages_keep_their_order_however_they_are_sent_and_received() {
    SIMULATING.set(Some(None));
    for (seed, transport) in
        (0..12).zip([Transport::Shm, Transport::Shm, Transport::Tcp].into_iter().cycle())
    {
        let engine = |builder| start(inline(builder).transport(transport));
        let clients = (0..=seed % 2).map(|_| engine(builder())).collect();
        converse(seed, engine(listening()), clients, || {});
    }
    let reached = REACHED.take();
    for part in ["lone message", "burst", "admitted receive"] {
        assert!(reached.contains(&part), "no seed reached `{part}`");
    }
}

#[test]
fn messages_keep_their_order_across_primaries() {
    for seed in 0..4 {
        let fabric = Fabric::new(&["a", "b"].map(|name| (name, FakeSpec::default())));
        let engine =
            |builder, nic| fabric.start(inline(builder).transport(Transport::Verbs), &[nic]);
        let (server, client) = (engine(listening(), "b"), engine(builder(), "a"));
        converse(seed, server, vec![client], || fabric.fake.break_pair("b"));
        assert_eq!(fabric.fake.take_violations(), []);
    }
}

#[test]
fn a_new_primary_takes_up_a_slot_that_was_read_in_part() {
    let fabric = Fabric::new(&["a", "b"].map(|name| (name, FakeSpec::default())));
    let engine = |builder, nic| fabric.start(inline(builder).transport(Transport::Verbs), &[nic]);
    let (server, client) = (engine(listening(), "b"), engine(builder(), "a"));
    let (ours, theirs) = join(&client, &server);
    run(&mut client.port(1).unwrap(), Signal::raise(&ours, 0)).unwrap();
    let (mut sender, mut port) = (client.port(256).unwrap(), server.port(40).unwrap());
    let pool = server.pool(40, 1, Place::Host).unwrap();
    (0..240).for_each(|n| _ = sender.submit(Message::bytes(&ours, &[n])).unwrap());
    let (mut received, mut is_broken) = (Vec::new(), false);
    eventually("all have arrived", || {
        // Time for the slot to arrive, and then for the receiver to be told that its link is dead.
        for _ in 0..20 {
            sender.drain().for_each(|done| done.result.unwrap());
            thread::sleep(Duration::from_millis(1));
        }
        for _ in 0..port.room() {
            port.submit(Receive::new(pool.take().unwrap()).from(&theirs)).unwrap();
        }
        received.extend(
            port.drain()
                .map(|done| done.into_result().unwrap().buf.unwrap().as_slice().unwrap()[0]),
        );
        if received.len() > 1 && !std::mem::replace(&mut is_broken, true) {
            fabric.fake.break_pair("a");
        }
        received.len() >= 240
    });
    assert!(received.into_iter().eq(0..240));
}

#[test]
fn a_pause_between_polls_does_not_count_against_a_message_that_arrives_after_it() {
    const DEADLINE: Duration = Duration::from_secs(4);
    let server = start(inline(listening()).set("inbox_bytes", "1MiB").unwrap().deadline(DEADLINE));
    let client = start(inline(builder()));
    let (ours, theirs) = join(&client, &server);
    let [from, into] = [&client, &server].map(|it| it.allocate(1 << 20, Place::Host).unwrap());
    let [mut sender, mut port] = [&client, &server].map(|engine| engine.port(1).unwrap());
    assert!(port.next(Duration::from_millis(1)).is_none());
    port.drain().for_each(drop);
    thread::sleep(DEADLINE + Duration::from_millis(50));
    sender.submit(Message::new(&ours, &from)).unwrap();
    sender.drain().for_each(drop);
    let token = port.submit(Receive::new(&into).from(&theirs)).unwrap();
    eventually("it has ended", || {
        let done = port.wait(token, Duration::from_nanos(1)).unwrap();
        sender.drain().for_each(drop);
        done.map(|done| done.result.unwrap()).is_some()
    });
}

#[test]
fn waiting_receives_end_with_their_peer_or_their_engine() {
    for is_shut_down in [false, true] {
        let (server, client) = (start(inline(listening())), start(builder()));
        let (ours, theirs) = join(&client, &server);
        let (pool, mut port) = (server.pool(3, 8, Place::Host).unwrap(), server.port(4).unwrap());
        port.drain().for_each(drop);
        let post = |_| port.submit(Receive::new(pool.take().unwrap()).from(&theirs)).unwrap();
        let [first, rest @ ..] = [(); 3].map(post);
        run(&mut client.port(1).unwrap(), Message::bytes(&ours, b"last")).unwrap();
        assert_eq!(port.finish(first).unwrap().buf.unwrap().as_slice().unwrap(), b"last");
        if is_shut_down {
            server.shutdown()
        } else {
            ours.close()
        }
        let fault = if is_shut_down { Fault::Shutdown } else { Fault::PeerClosed };
        for token in rest {
            assert_eq!(port.wait(token, LONG).unwrap().unwrap().result, Err(fault));
        }
        assert_eq!(pool.available(), 3);
    }
}
