//! Where pollers run, how they idle, and an engine with several of them.

use std::time::Duration;

use spinlane::{
    Drive, Engine, Fault, Idle, Message, Nic, Read, Receive, Rejection, Rights, Signal, Transport,
    Write,
};

use crate::suite::next_message;
use crate::support::{
    Memory, PATIENCE, Setup, Side, TestPort, affinity, both, pair, two_cores, verify,
};

/// Shared memory and TCP, each with its own poller.
fn pinned_apart() -> Setup {
    Setup::new(Transport::Shm, Drive::Thread).tweak(|builder, _| {
        let entry = |name, core| Nic::select(name).unwrap().core(core).idle(Idle::Sleep);
        let [shm, tcp] = two_cores();
        builder.nic(entry("shm", shm)).nic(entry("tcp", tcp)).set("transport", "shm,tcp").unwrap()
    })
}

/// The name and the affinity of each of this process's pollers.
fn pollers() -> Vec<(String, Vec<usize>)> {
    let threads = std::fs::read_dir("/proc/self/task").unwrap().flatten().map(|task| task.path());
    let poller = |thread: std::path::PathBuf| {
        let name = std::fs::read_to_string(thread.join("comm")).ok()?;
        name.starts_with("spinlane-poll").then_some((name.trim().to_owned(), affinity(&thread)?))
    };
    let mut pollers: Vec<_> = threads.filter_map(poller).collect();
    pollers.sort();
    pollers
}

/// Other tests of this binary have engines too, so the child looks, where there is only one.
#[test]
fn pollers_are_named_and_pinned() {
    let look = |setup: Setup, check: fn(Vec<(String, Vec<usize>)>)| {
        let is_inline = setup.drive == Drive::Inline;
        let wait_and_check = |side: &mut Side| {
            // The kernel lists a thread for a moment after it has been joined.
            let count = side.engine.metrics().pollers.len() * usize::from(!is_inline);
            side.until("earlier pollers have gone", |_| pollers().len() <= count);
            check(pollers());
        };
        pair(&setup, |_| {}, wait_and_check);
    };
    look(Setup::new(Transport::Shm, Drive::Thread), |chosen| {
        assert!(
            matches!(&*chosen, [(name, cores)] if name == "spinlane-poll0" && cores.len() == 1)
        );
    });
    look(pinned_apart(), |named| {
        let mut cores = two_cores().map(|core| vec![core]).to_vec();
        cores.dedup();
        let names = (0..).map(|index| format!("spinlane-poll{index}"));
        assert_eq!(named, names.zip(cores).collect::<Vec<_>>());
    });
    look(Setup::new(Transport::Shm, Drive::Inline), |inline| assert_eq!(inline, []));
}

#[test]
#[ignore = "needs an RDMA device"]
fn a_nics_poller_is_pinned_on_verbs() {
    let core = two_cores()[0];
    let setup = Setup::new(Transport::Verbs, Drive::Thread).set("core", &core.to_string());
    let look = |_: &mut Side| assert_eq!(pollers(), [("spinlane-poll0".to_owned(), vec![core])]);
    pair(&setup.set("idle", "sleep"), |_| {}, look);
}

/// The first side has two pollers. The second has one, on a thread or inline.
#[test]
fn a_peer_has_a_link_for_each_poller_of_the_side_with_more() {
    const LEN: usize = 24 << 20;
    let links = 1 + usize::from(two_cores()[0] != two_cores()[1]);
    for setup in Setup::on_host() {
        let entry = Nic::select(&setup.transport.to_string()).unwrap();
        let entry = entry.cores(two_cores()).idle(Idle::Sleep);
        let is_inline = setup.drive == Drive::Inline;
        let setup = setup.tweak(move |builder, side| match side {
            0 => builder.nic(entry.clone()).drive(Drive::Thread),
            _ => builder,
        });
        both(&setup, |side| {
            let (source, target) = (side.filled(LEN, side.seed(0)), side.region(LEN));
            let _grant = side.lend(&target, Rights::READ | Rights::WRITE);
            let (remote, back) = (side.borrow(), side.region(LEN));
            side.port.run(Write::new(&source, &remote));
            side.port.run(Read::new(&remote, &back));
            side.barrier();
            verify(&target, side.their_seed(0));
            verify(&back, side.seed(0));
            let metrics = side.engine.metrics();
            assert_eq!(metrics.peers[0].links, links as u64, "inline: {is_inline}");
            side.barrier();
        });
    }
}

/// The child has a second engine, which reaches the parent over TCP.
#[test]
fn a_receive_from_any_peer_spans_pollers() {
    const COUNT: u32 = 1000;
    let send = |side: &mut Side| {
        let tcp = Setup::new(Transport::Tcp, Drive::Thread);
        let engine: Engine = tcp.builder(1).start().unwrap();
        let peer = engine.connect(side.their_address, PATIENCE).unwrap();
        let mut port = TestPort::open(&engine, &tcp);
        for n in 0..COUNT {
            let over_tcp = port.start(Message::bytes(&peer, &n.to_le_bytes()));
            side.port.run(Message::bytes(&side.peer, &n.to_le_bytes()));
            port.succeed(over_tcp);
        }
        port.run(Signal::raise(&peer, 0));
        side.barrier();
    };
    let receive = |side: &mut Side| {
        let over_tcp = side.engine.accept(PATIENCE).unwrap();
        assert_eq!(over_tcp.transport(), Transport::Tcp);
        let (pool, signal) = (side.pool(8, 4), side.port.start(Signal::wait(0, 1)));
        let (mut posted, mut next) = (std::collections::VecDeque::new(), [0, 0]);
        for turn in 0u32.. {
            while let Ok(buf) = pool.take() {
                match side.port.submit(Receive::new(buf)) {
                    Ok(token) => posted.push_back(token),
                    // One poller is behind with the receives that the other has ended.
                    Err(rejected) => assert_eq!(rejected.reason, Rejection::Full),
                }
            }
            if turn.is_multiple_of(3) || next == [COUNT; 2] {
                posted.iter().for_each(|&token| side.port.cancel(token).unwrap());
            }
            let done = side.port.end(posted.pop_front().unwrap());
            if done.result == Err(Fault::Cancelled) {
                if next == [COUNT; 2] {
                    break;
                }
                continue;
            }
            let done = done.into_result().unwrap();
            let from = usize::from(done.peer == Some(over_tcp.id()));
            assert_eq!(done.buf.unwrap().as_slice().unwrap(), next[from].to_le_bytes());
            next[from] += 1;
        }
        for token in posted {
            assert_eq!(side.port.end(token).result, Err(Fault::Cancelled));
        }
        side.port.succeed(signal);
        side.barrier();
    };
    pair(&pinned_apart(), receive, send);
}

/// One operation at a time, after pauses of every length around the moment of falling asleep. No
/// other traffic and no timer could make up for a lost wake-up.
fn ping_pong(side: &mut Side, rounds: u64) {
    let (source, target) = (side.filled(3000, side.seed(0)), side.region(3000));
    let _grant = side.lend(&target, Rights::READ | Rights::WRITE);
    let (remote, scratch) = (side.borrow(), side.region(3000));
    for round in 0..rounds {
        let is_ours = side.is_first() == round.is_multiple_of(2);
        if is_ours {
            std::thread::sleep(Duration::from_micros(round * 7 % 400));
        }
        match (round / 2 % 3, is_ours) {
            (0, true) => _ = side.port.run(Message::bytes(&side.peer, b"ping")),
            (0, false) => assert_eq!(next_message(side, &scratch), b"ping"),
            (1, true) => _ = side.port.run(Write::new(&source, &remote).then_signal(0)),
            (_, true) => _ = side.port.run(Read::new(&remote, &scratch).then_signal(1)),
            (kind, false) => _ = side.port.run(Signal::wait(kind as u32 - 1, round / 6 + 1)),
        }
    }
    verify(&target, side.their_seed(0));
    side.barrier();
}

fn idle_policies(transport: Transport, rounds: u64) {
    for setup in Setup::drives(transport) {
        let setup = setup.memory(Memory::Engine, Memory::Caller);
        for spin in ["0", "100us"] {
            both(&setup.clone().set("idle", "sleep").set("spin", spin), |side| {
                ping_pong(side, rounds);
                side.until("the poller has slept", |side| {
                    side.port.next(Duration::from_millis(1));
                    side.engine.metrics().pollers[0].sleeps > 0
                });
            });
        }
        for idle in ["yield", "spin"] {
            both(&setup.clone().set("idle", idle), |side| {
                ping_pong(side, 12);
                assert_eq!(side.engine.metrics().pollers[0].sleeps, 0);
            });
        }
    }
}

#[test]
fn no_idle_policy_loses_a_wake_up() {
    idle_policies(Transport::Shm, 300);
    idle_policies(Transport::Tcp, 300);
}

#[test]
#[ignore = "needs an RDMA device"]
fn no_idle_policy_loses_a_wake_up_on_verbs() {
    idle_policies(Transport::Verbs, 60);
}
