//! Many peers, and many pages.

use std::collections::HashMap;
use std::net::SocketAddr;

use spinlane::{
    Descriptor, Drive, Message, Peer, Plan, Read, Receive, Rights, Scatter, Signal, Write,
};

use crate::count;
use crate::crowd::{accept_crowd, connect_crowd};
use crate::load::{BYTES, exchange, scattered};
use crate::support::{
    A_WHILE, Memory, PATIENCE, Partner, Setup, Side, TestPort, assert_same, contents, pair,
    pattern, verify,
};

everywhere! {
    eight_processes_all_to_all_verify_every_byte,
    idle_peers_wake_when_they_are_spoken_to,
    a_plan_of_a_million_pages_verifies,
}

const RANKS: usize = 8;

/// Runs `talk` with each child in turn as the other side.
fn with_each(side: &mut Side, others: &mut [Partner], mut talk: impl FnMut(&mut Side)) {
    talk(side);
    for other in others {
        std::mem::swap(&mut side.partner, other);
        talk(side);
        std::mem::swap(&mut side.partner, other);
    }
}

/// Every rank dials every other at the same time, so connections cross too.
fn all_to_all(side: &mut Side, addresses: &[SocketAddr], rounds: u32) {
    let own = side.engine.local_address().unwrap();
    let me = addresses.iter().position(|&address| address == own).unwrap();
    let peers: Vec<Peer> =
        addresses.iter().map(|address| side.engine.connect(address, PATIENCE).unwrap()).collect();
    let (source, target) = (side.region(RANKS * BYTES), side.region(RANKS * BYTES));
    let (pool, plan) = (side.pool(1, 1024), scattered(1));
    let slot = |rank: usize| (rank * BYTES) as u64..((rank + 1) * BYTES) as u64;

    for round in 0..u64::from(rounds) {
        let block =
            |from: usize, to: usize| pattern(round * 64 + (from * RANKS + to) as u64, BYTES);
        let (mut grants, mut remotes) = (Vec::new(), Vec::new());
        for (rank, peer) in peers.iter().enumerate() {
            source.write(slot(rank).start, &block(me, rank)).unwrap();
            let grant = peer.grant(target.slice(slot(rank)), Rights::WRITE).unwrap();
            side.port.run(Message::bytes(peer, &grant.descriptor().to_bytes()));
            grants.push(grant);
        }
        for peer in &peers {
            let buf = side.port.run(Receive::new(pool.take().unwrap()).from(peer)).buf.unwrap();
            let descriptor = Descriptor::from_bytes(buf.as_slice().unwrap()).unwrap();
            remotes.push(peer.import(&descriptor).unwrap());
        }
        let write =
            |rank| Write::plan(source.slice(slot(rank)), &remotes[rank], &plan).then_signal(0);
        let scatter = side.port.run(Scatter::new(&Vec::from_iter((0..RANKS).map(write))));
        assert_eq!(scatter.value, (RANKS * BYTES) as u64);
        side.port.run(Signal::wait(0, (round + 1) * RANKS as u64));
        let expected: Vec<_> = (0..RANKS).map(|rank| block(rank, me)).collect();
        assert_same(&contents(&target), &expected.concat());
    }
    assert_eq!(side.engine.peers().len(), RANKS);
}

fn eight_processes_all_to_all_verify_every_byte(setup: Setup) {
    let rounds = count(&setup, [5, 1, 50]);
    // An idle worker sleeps at once, so that eight of them share few cores.
    let setup = setup.set("idle", "sleep").set("spin", "0").set("grace", "40s");
    pair(
        &setup,
        |side| {
            let mut addresses = vec![side.engine.local_address().unwrap(), side.their_address];
            let mut others = Vec::new();
            while addresses.len() < RANKS {
                others.push(side.respawn().0);
                addresses.push(side.their_address);
            }
            with_each(side, &mut others, |side| side.tell(&addresses));
            all_to_all(side, &addresses, rounds);
            with_each(side, &mut others, |side| side.hear::<()>());
            side.partner.kill();
        },
        |side| {
            let addresses: Vec<SocketAddr> = side.hear();
            all_to_all(side, &addresses, rounds);
            side.tell(&());
            crate::peers::await_death(side);
        },
    );
}

fn idle_peers_wake_when_they_are_spoken_to(setup: Setup) {
    let size = count(&setup, [64, 6, 256]);
    pair(
        &setup,
        |side| {
            let crowd = accept_crowd(side, size);
            exchange(side);
            // Long enough for the worker to park their links.
            side.pause(3 * A_WHILE);
            side.barrier();
            let (pool, mut heard) = (side.pool(1, 4), HashMap::new());
            for _ in 0..size {
                let message = side.port.run(Receive::new(pool.take().unwrap()));
                heard.insert(message.peer.unwrap(), message.buf.unwrap().to_vec().unwrap());
            }
            side.pause(3 * A_WHILE);
            for peer in &crowd {
                side.port.run(Message::bytes(peer, &heard[&peer.id()]));
            }
            side.barrier();
        },
        |side| {
            let crowd = connect_crowd(side, size);
            exchange(side);
            side.barrier();
            let setup = Setup::new(side.setup.transport, Drive::Thread).depth(2);
            let mut waiting = Vec::new();
            for (number, (engine, peer)) in (0..size).zip(&crowd) {
                let (mut port, into) =
                    (TestPort::open(engine, &setup), Memory::Caller.region(engine, 4));
                let echo = port.start(Receive::new(&into).from(peer));
                port.run(Message::bytes(peer, &number.to_le_bytes()));
                waiting.push((number, port, echo, into));
            }
            for (number, mut port, echo, into) in waiting {
                port.succeed(echo);
                assert_eq!(contents(&into), number.to_le_bytes());
            }
            side.barrier();
        },
    );
}

/// Page `i` goes to page `7919 i`, modulo their count, which that prime does not divide.
pub fn shuffled_pages(pages: u32) -> [Vec<u32>; 2] {
    let scatter = |page| (u64::from(page) * 7919 % u64::from(pages)) as u32;
    [(0..pages).collect(), (0..pages).map(scatter).collect()]
}

/// The pages are scattered by a write, and gathered again by a read.
fn a_plan_of_a_million_pages_verifies(setup: Setup) {
    const PAGE_BYTES: usize = 16;
    let pages = count(&setup, [1_000_000, 100_000, 1_000_000]);
    let len = pages as usize * PAGE_BYTES;
    pair(
        &setup,
        |side| {
            let [from, to] = shuffled_pages(pages);
            let (source, back, remote) = (side.filled(len, 1), side.region(len), side.borrow());
            let there = Plan::pages(PAGE_BYTES as u64, &from, &to).unwrap();
            let written = side.port.run(Write::plan(&source, &remote, &there).then_signal(0));
            assert_eq!(written.value, len as u64);
            let back_again = Plan::pages(PAGE_BYTES as u64, &to, &from).unwrap();
            side.port.run(Read::plan(&remote, &back, &back_again));
            verify(&back, 1);
            side.barrier();
        },
        |side| {
            let ([_, to], mut expected) = (shuffled_pages(pages), vec![0; len]);
            for (page, to) in pattern(1, len).chunks(PAGE_BYTES).zip(to) {
                expected[to as usize * PAGE_BYTES..][..PAGE_BYTES].copy_from_slice(page);
            }
            let region = side.region(len);
            let _grant = side.lend(&region, Rights::READ | Rights::WRITE);
            side.port.run(Signal::wait(0, 1));
            assert_same(&contents(&region), &expected);
            side.barrier();
        },
    );
}
