//! Frames and slots, as arbitrary slots that arrive at a live session and its rail.
//!
//! The input is a script: slots from the peer, our own operations and revocations, and time.
//! Whatever it says, nothing panics, nothing outside a grant or an operation's memory is read or
//! written, and every operation completes once.

use std::collections::VecDeque;
use std::os::fd::BorrowedFd;
use std::sync::{Arc, Mutex};

use arrayvec::ArrayVec;
use zerocopy::IntoBytes;

use super::Input;
use crate::config::{Idle, Settings, Transport};
use crate::error::Fault;
use crate::gpu::fake::FakeCopier;
use crate::memory::batch::Grid;
use crate::memory::batch::Repeat;
use crate::memory::id::{Id, MAX_ENTRIES};
use crate::memory::span::Span;
use crate::memory::window::Window;
use crate::memory::{Pages, Place, Region, Rights, Spot};
use crate::peer::{Grant, Remote};
use crate::port::ops::{Atomic, Message, Read, Receive, Revoke, Write};
use crate::port::{Port, Token};
use crate::rail::RailSpec;
use crate::reduce::{Element, Reduce};
use crate::shared::Notice;
use crate::shared::Terms;
use crate::sync::lock;
use crate::testkit::arena::{Arena, GUARD, Lot, POISON, Watched};
use crate::testkit::stand::{self, Design, GPU, Stand};
use crate::transport::{Lane, Link, MIN_SLOT_BYTES};
use crate::wire::bulk::{Head, Job, Kind};
use crate::wire::descriptor::Descriptor;
use crate::wire::frame::{Frame, Update};

const GRANT_BYTES: u64 = 200;

/// What the script has put on its way to the link.
#[derive(Default)]
struct Wire {
    /// By lane: words, and how many bytes of them are the slot.
    slots: [VecDeque<(Vec<u64>, usize)>; 2],
    is_full: bool,
}

struct Scripted {
    wire: Arc<Mutex<Wire>>,
    vacant: [Vec<u64>; 2],
}

impl Link for Scripted {
    fn poll(&mut self) -> Result<bool, Fault> {
        Ok(false)
    }

    fn slot_bytes(&self, _: Lane) -> usize {
        MIN_SLOT_BYTES
    }

    fn vacant(&mut self, lane: Lane) -> Option<Span> {
        let slot = Span::at(self.vacant[lane as usize].as_mut_ptr() as u64, MIN_SLOT_BYTES);
        (!lock(&self.wire).is_full).then_some(slot)
    }

    fn publish(&mut self, lane: Lane, len: usize) {
        let slot = &self.vacant[lane as usize].as_bytes()[..len];
        let head = slot.get(..size_of::<Head>()).and_then(Head::decode);
        if let Some(head) = head.filter(|head| lane == Lane::Bulk && head.kind == Kind::Data) {
            let payload = &slot[head.payload_at as usize..];
            assert!(!payload.contains(&GUARD) && !payload.contains(&POISON), "it read too far");
        }
    }

    fn arrived(&mut self, lane: Lane) -> Option<Span> {
        let wire = lock(&self.wire);
        wire.slots[lane as usize].front().map(|(words, len)| Span::at(words.as_ptr() as u64, *len))
    }

    fn release(&mut self, lane: Lane) {
        lock(&self.wire).slots[lane as usize].pop_front();
    }

    fn flush(&mut self) -> Result<(), Fault> {
        Ok(())
    }

    fn is_flushed(&mut self) -> bool {
        true
    }

    fn arm(&mut self) -> bool {
        false
    }

    fn disarm(&mut self) {}

    fn wake_fds(&self) -> ArrayVec<(BorrowedFd<'_>, bool), 2> {
        ArrayVec::new()
    }
}

struct Script {
    port: Port,
    /// Each with the lot that closes when it completes, and whether it is a revocation.
    pending: Vec<(Token, (Lot, bool))>,
    grants: Vec<(Grant, Lot)>,
    /// Host memory, and then GPU memory if there is a GPU.
    regions: Vec<Region>,
    remote: Remote,
    stand: Stand,
    wire: Arc<Mutex<Wire>>,
    arena: Arc<Arena>,
    rails: u32,
    now_ns: u64,
    is_gone: bool,
}

/// Plays a script against a new engine.
pub(super) fn play(input: &[u8]) {
    // The peer must not be able to forge what proves a stray read.
    let tame = |&byte: &u8| if byte == GUARD || byte == POISON { byte + 1 } else { byte };
    let input: Vec<u8> = input.iter().map(tame).collect();
    let mut input = Input(&input);
    let mut script = Script::new(input.byte());
    let unwritable = script.grants[1].1;
    while !input.0.is_empty() {
        script.act(&mut input);
    }
    script.step();
    let is_whole = script.arena.look(unwritable, |bytes| bytes.iter().all(|&byte| byte == 1));
    assert!(is_whole || !script.arena.is_open(unwritable), "a read-only grant was written");
    script.end();
}

/// On each transport, with a GPU and without: a message, a write and a read from the peer, a read
/// of ours with its answer, and a revocation.
pub(super) fn seeds() -> Vec<Vec<u8>> {
    let request = |kind| [4, kind, 1, 3, 0, 0, 0, 0, 0, 8, 8, 8, 1, 1, 14];
    let message = [6, 0, 1, 100, 2, 0, 0, 50, 14];
    let read = [6, 4, 1, 16, 14, 14, 4, 7, 0, 16, 14];
    let script = [&message[..], &request(0), &request(2), &request(3), &read, &[6, 9, 3, 0, 14]];
    let seeds = [0, 1, 2, 192, 193, 194].map(|choice| [&[choice], &script.concat()[..]].concat());
    // A finding: the rail breaks under two gathers, which then outlast the wait for them.
    let leak = vec![193, 6, 7, 1, 100, 14, 1, 1, 0, 14, 12, 35, 14];
    seeds.into_iter().chain([leak]).collect()
}

/// The id that a table gives first to this index.
fn first_id(index: u8) -> Id {
    Id(MAX_ENTRIES as u64 + u64::from(index))
}

impl Script {
    fn new(choice: u8) -> Self {
        let transport = [Transport::Tcp, Transport::Shm, Transport::Verbs][usize::from(choice) % 3];
        let settings = Settings { inbox_bytes: 4096, ..stand::settings() };
        let peer_terms = Terms { message_slots: 2, ..Terms::of(&settings) };
        let (nics, pollers, home, idle) = (Vec::new(), 1, 0, Idle::Spin);
        let design = Design { side: 0, settings, peer_terms, transport, nics, pollers, home, idle };
        let (mut stand, arena) = (Stand::new(design), Arena::new());
        let mut regions = vec![stand.region(&arena, Place::Host, true)];
        if choice >= 192 {
            stand.workers.add_copier(0, 0, Watched::new(FakeCopier::new(2), &arena, 0));
            regions.push(stand.region(&arena, GPU, true));
        }
        let filled = |side, place| {
            let lot = arena.lot(side, place, 0, GRANT_BYTES);
            arena.fill(lot, &[1; GRANT_BYTES as usize]);
            lot
        };
        let both = Rights::READ | Rights::WRITE;
        let last = regions.len() - 1;
        let grants = [(0, both), (0, Rights::READ), (0, Rights::ATOMIC), (last, both)];
        let grants = grants.map(|(region, rights)| {
            let lot = filled(0, regions[region].place());
            (stand.peer.grant(regions[region].slice(lot.range()), rights).unwrap(), lot)
        });
        if transport == Transport::Shm {
            stand.import_from(&stand);
        }
        for (index, region) in regions.iter().enumerate() {
            let place = region.place();
            let start = Spot { address: arena.address() + filled(1, place).start, place };
            let window = Window { start: start.into(), len: GRANT_BYTES, rights: Rights::READ };
            stand.state.imported.open(first_id(index as u8), window);
            stand.state.exported.open(region.memory().id, window);
        }
        let descriptor = Descriptor {
            issuer: stand.state.instances.1,
            len: 1 << 16,
            rights: Rights::all(),
            exportable: false,
            ..grants[0].0.descriptor().clone()
        };
        let mut script = Self {
            port: stand.port(80),
            pending: Vec::new(),
            grants: grants.into(),
            regions,
            remote: stand.peer.import(&descriptor).unwrap(),
            stand,
            wire: Arc::default(),
            arena,
            rails: 0,
            now_ns: 0,
            is_gone: false,
        };
        script.add_primary();
        if transport == Transport::Verbs {
            script.arrive(Lane::Message, Frame::Resume(0).encode().as_bytes());
            script.arrive(Lane::Message, Frame::Open(1).encode().as_bytes());
        }
        script
    }

    fn add_primary(&mut self) {
        self.wire = Arc::default();
        self.rails += 1;
        let vacant = [0, 1].map(|_| vec![0; MIN_SLOT_BYTES / 8]);
        let link = Box::new(Scripted { wire: Arc::clone(&self.wire), vacant });
        let spec = RailSpec { id: self.rails, link, nics: None, worker: None };
        self.stand.workers.add_rail(&self.stand.state, spec).unwrap();
    }

    fn arrive(&mut self, lane: Lane, bytes: &[u8]) {
        let len = bytes.len().min(MIN_SLOT_BYTES);
        let mut words = vec![0; len.div_ceil(8)];
        words.as_mut_bytes()[..len].copy_from_slice(&bytes[..len]);
        if len > 0 {
            lock(&self.wire).slots[lane as usize].push_back((words, len));
        }
    }

    fn act(&mut self, input: &mut Input<'_>) {
        match input.byte() % 16 {
            0 => self.arrive(Lane::Message, input.bytes()),
            1 => self.arrive(Lane::Bulk, input.bytes()),
            2 | 3 => self.arrive(Lane::Message, &frames(input)),
            4 | 5 => self.arrive(Lane::Bulk, &slot(input)),
            6..=9 => self.submit(input),
            10 => {
                let token = self.pending.get(usize::from(input.byte())).map(|&(token, _)| token);
                token.into_iter().for_each(|token| self.port.cancel(token).unwrap());
            }
            11 => lock(&self.wire).is_full ^= true,
            12 => self.now_ns += 1 << (input.byte() % 36),
            13 => self.stand.workers.rail_drained(&self.stand.state, self.rails),
            _ => self.step(),
        }
    }

    fn submit(&mut self, input: &mut Input<'_>) {
        let (choice, options) = (input.byte(), input.byte());
        let region = &self.regions[usize::from(options) % self.regions.len()];
        let lot = self.arena.lot(0, region.place(), 0, u64::from(input.byte()) << (options >> 6));
        let (local, peer, remote) = (region.slice(lot.range()), &self.stand.peer, &self.remote);
        let plan = Pages::new(lot.len / 8).layers(2, lot.len / 2, lot.len / 2);
        let plan = plan.plan(&[3, 1], &[0, 2]).unwrap();
        let (port, mut closes) = (&mut self.port, (lot, false));
        let submitted = match choice % 10 {
            0 => port.submit(Receive::new(local)),
            1 => port.submit(Receive::new(local).from(peer)),
            2 => port.submit(Receive::new(local).reduce(Reduce::Sum, Element::U32)),
            3 => port.submit(Message::new(peer, local)),
            4 => port.submit(Read::new(remote, local)),
            5 => port.submit(Read::plan(remote, local, &plan).then_send(b"read")),
            6 => port.submit(Write::new(local, remote)),
            7 => port.submit(Write::plan(local, remote, &plan).then_signal(1)),
            8 => port.submit(Atomic::fetch_add(remote, 0, 1)),
            _ => {
                let (grant, lot) = &self.grants[usize::from(options) % self.grants.len()];
                closes = (*lot, true);
                port.submit(Revoke::new(grant))
            }
        };
        self.pending.extend(submitted.ok().map(|token| (token, closes)));
    }

    fn step(&mut self) {
        self.now_ns += 1000;
        self.stand.workers.flush();
        self.stand.pollers[0].worker.step(self.now_ns);
        for done in self.port.drain() {
            let place = self.pending.iter().position(|&(token, _)| token == done.token);
            let (_, (lot, is_revocation)) = self.pending.remove(place.expect("it ended twice"));
            // A script can let more time pass than a kernel is waited for.
            if done.result.is_ok() || !(is_revocation || done.result == Err(Fault::Leaked)) {
                self.arena.close(lot);
            }
        }
        while let Ok(notice) = self.stand.workers.notices.try_recv() {
            let Stand { workers, state, .. } = &self.stand;
            match notice {
                Notice::PeerFailed { cause, .. } => workers.lose_peer(state, cause),
                Notice::RailDown { rail, .. } if state.lost.get().is_none() => {
                    workers.rail_drained(state, rail);
                    self.add_primary();
                }
                Notice::ImportOnGpu { region, gpu, .. } => {
                    state.gpu_imports.open(gpu, region, Window::REFUSED);
                    state.attend();
                }
                Notice::PeerQuiet { .. } => state.ledger.close(),
                Notice::PeerGone { .. } => self.is_gone = true,
                _ => {}
            }
        }
    }

    fn end(mut self) {
        let Stand { workers, state, .. } = &self.stand;
        workers.lose_peer(state, Fault::PeerClosed);
        workers.forget_peer(state);
        self.pending.iter().for_each(|&(token, _)| self.port.cancel(token).unwrap());
        let has_ended = (0..10_000).any(|_| {
            self.now_ns += 1_000_000;
            self.step();
            self.is_gone && self.pending.is_empty()
        });
        assert!(has_ended, "{} operations never ended", self.pending.len());
        assert_eq!(self.arena.leased_stages(), 0);
        self.arena.check_canaries();
    }
}

/// A slot of frames that are well formed, whether or not they make sense.
fn frames(input: &mut Input<'_>) -> Vec<u8> {
    let mut slot = Vec::new();
    for _ in 0..=input.byte() % 4 {
        let (kind, number) = (input.byte(), input.number());
        let frame = match kind % 13 {
            0 => Frame::Whole(number as usize % 1025),
            1 => Frame::Begin(number),
            2 => Frame::Chunk(number as usize % 2041),
            3 => Frame::Abandon,
            4 => Frame::Credit(number as u32),
            5 => Frame::Signal(number as u32, first_id(input.byte())),
            6 => Frame::Atomic(Update {
                grant: first_id(input.byte()),
                offset: number,
                operand: input.number(),
                expected: (kind > 127).then(|| input.number()),
            }),
            7 => Frame::Answer(Ok(number)),
            8 => Frame::Revoke(first_id(number as u8)),
            9 => Frame::Drain(number),
            10 => Frame::Confirm(number),
            11 => Frame::Open(number as u32),
            _ => Frame::Resume(number),
        };
        slot.extend(frame.encode().as_bytes());
        slot.resize(slot.len() + frame.payload_bytes().next_multiple_of(8), 2);
    }
    slot
}

/// A slot whose parts are in their places.
fn slot(input: &mut Input<'_>) -> Vec<u8> {
    use Kind::{Ack, Data, DataExported, Fence, Freed, Get, Pull, Put, PutExported, Refused};
    let choice = input.byte();
    let kind = [Put, Put, Pull, Get, Fence, Ack, Refused, Data][usize::from(choice % 8)];
    let kind = match (kind, choice >> 6) {
        (Put, 3) => PutExported,
        (Data, 3) => DataExported,
        (Ack, 3) => Freed,
        _ => kind,
    };
    let mut head = Head::new(kind, (input.byte() % 5).into());
    [head.ranges, head.lazy, head.streaming] = [8, 16, 32].map(|bit| choice & bit != 0);
    let mut rest = Vec::new();
    let payload_bytes = if kind == Fence {
        for _ in 0..head.count {
            let (grant, region) = (first_id(input.byte()), first_id(input.byte()));
            rest.extend(
                crate::wire::bulk::Fence { grant, region, export: input.number() }.as_bytes(),
            );
        }
        0
    } else if matches!(kind, Put | PutExported | DataExported | Pull | Get) {
        let (grant, region) = (first_id(input.byte()), first_id(input.byte()));
        let [offset, region_offset, source, destination, source_stride, destination_stride, len] =
            std::array::from_fn(|_| input.number());
        let grid = Grid { source, destination, source_stride, destination_stride, len };
        let more = u64::from(kind == Pull && choice >= 192);
        let repeat = Repeat { more, strides: [source_stride, destination_stride] };
        let job = Job { grant, offset, region, region_offset, stripe: offset, grid, repeat };
        let word = |_| match head.ranges {
            true => input.number(),
            false => input.number() << 32 | u64::from(input.byte()),
        };
        let index: Vec<u64> = (0..head.index_bytes() / 8).map(word).collect();
        rest = [job.as_bytes(), index.as_bytes()].concat();
        job.batch(&head, &index).filter(|_| kind == Put).map_or(0, |(_, reach)| reach.bytes)
    } else {
        input.number()
    };
    head.payload_at = (size_of::<Head>() + rest.len()) as u32;
    [head.as_bytes(), &rest, &vec![3; payload_bytes.min(MIN_SLOT_BYTES as u64) as usize]].concat()
}
