//! Rounds of mixed traffic in which every byte, message, signal and update is accounted for.

use spinlane::{Atomic, Message, Plan, Pool, Read, Receive, Region, Remote, Rights, Signal, Write};

use crate::load::{BYTES, scattered};
use crate::support::{Side, assert_same, contents, pattern};

/// What one round holds: writes with a signal and a trailing message, and as many of each of
/// messages, bare signals and updates.
const WRITES: u64 = 4;
const SMALL: u64 = 8;
const LONGEST_MESSAGE_BYTES: usize = 20_000;
const TRAILING_SIGNAL: u32 = 1;
const BARE_SIGNAL: u32 = 2;
const SLOT_BYTES: u64 = BYTES as u64;
/// In the receiver's region the slots of the writes are followed by one to read, and by a word.
const READ_AT: u64 = WRITES * SLOT_BYTES;
const WORD_AT: u64 = READ_AT + SLOT_BYTES;

/// The first byte of a message.
const TRAILER: u8 = 0;
const ORDERED: u8 = 1;
const LAST: u8 = 2;

fn slot_pattern(round: u64, slot: u64) -> Vec<u8> {
    pattern(round * (WRITES + 1) + slot, BYTES)
}

/// Message `number` of a stream. Some are sent whole, and some in chunks.
fn ordered(number: u64) -> Vec<u8> {
    let longest = if number.is_multiple_of(4) { LONGEST_MESSAGE_BYTES } else { 200 };
    let len = fastrand::Rng::with_seed(number).usize(..longest - 9);
    [&[ORDERED][..], &number.to_le_bytes(), &pattern(number, len)].concat()
}

/// The side that starts everything. The other side calls [`receive_traffic`].
pub struct Sender {
    source: Region,
    into: Region,
    remote: Remote,
    plan: Plan,
    pool: Pool,
    rounds: u64,
}

impl Sender {
    pub fn start(side: &mut Side) -> Self {
        let (source, into) = (side.region(READ_AT as usize), side.region(BYTES));
        let pool = side.pool(SMALL as usize + 1, LONGEST_MESSAGE_BYTES);
        Self { source, into, remote: side.borrow(), plan: scattered(1), pool, rounds: 0 }
    }

    /// Every token must succeed, and the receiver must find the round whole.
    pub fn round(&mut self, side: &mut Side) {
        let Self { source, into, remote, plan, pool, rounds: round } = &*self;
        let mut tokens = Vec::new();
        for slot in 0..WRITES {
            let at = slot * SLOT_BYTES;
            source.write(at, &slot_pattern(*round, slot)).unwrap();
            let trailer = [&[TRAILER, slot as u8][..], &round.to_le_bytes()].concat();
            let write = Write::plan(source.slice(at..), remote, plan).at(at);
            tokens.push(side.port.start(write.then_signal(TRAILING_SIGNAL).then_send(&trailer)));
        }
        tokens.push(side.port.start(Read::plan(remote, into, plan).at(READ_AT)));
        let (numbers, mut updates) = (round * SMALL..(round + 1) * SMALL, Vec::new());
        for number in numbers.clone() {
            let mut buf = pool.take().unwrap();
            buf.fill(&ordered(number)).unwrap();
            tokens.push(side.port.start(Message::new(&side.peer, buf)));
            tokens.push(side.port.start(Signal::raise(&side.peer, BARE_SIGNAL)));
            updates.push(side.port.start(Atomic::fetch_add(remote, WORD_AT, 1)));
        }
        tokens.into_iter().for_each(|token| drop(side.port.succeed(token)));
        let mut found = Vec::from_iter(updates.iter().map(|&token| side.port.succeed(token).value));
        found.sort_unstable();
        assert_eq!(found, Vec::from_iter(numbers));
        assert_same(&contents(into), &slot_pattern(*round, WRITES));

        side.port.run(Message::bytes(&side.peer, &[LAST, 0]));
        assert_eq!(receive(side, pool), round.to_le_bytes());
        self.rounds += 1;
    }

    /// Returns how many rounds there were.
    pub fn finish(self, side: &mut Side) -> u64 {
        side.port.run(Message::bytes(&side.peer, &[LAST, 1]));
        assert_eq!(side.hear::<u64>(), self.rounds);
        self.rounds
    }
}

fn receive(side: &mut Side, pool: &Pool) -> Vec<u8> {
    let receive = Receive::new(pool.take().unwrap()).from(&side.peer);
    side.port.run(receive).buf.unwrap().to_vec().unwrap()
}

/// Checks the rounds of a [`Sender`] until it finishes.
pub fn receive_traffic(side: &mut Side) {
    let (region, pool) = (side.region(WORD_AT as usize + 8), side.pool(1, LONGEST_MESSAGE_BYTES));
    let signals = [(TRAILING_SIGNAL, WRITES), (BARE_SIGNAL, SMALL)];
    let before = signals.map(|(number, _)| side.engine.signal(number));
    region.write(READ_AT, &slot_pattern(0, WRITES)).unwrap();
    let _grant = side.lend(&region, Rights::READ | Rights::WRITE | Rights::ATOMIC);

    let (mut round, mut messages, mut landed) = (0u64, 0, Vec::new());
    let mut slot_bytes = vec![0; BYTES];
    loop {
        let message = receive(side, &pool);
        match message[..] {
            [TRAILER, slot, ref number @ ..] => {
                assert_eq!(number, round.to_le_bytes());
                region.read(u64::from(slot) * SLOT_BYTES, &mut slot_bytes).unwrap();
                assert_same(&slot_bytes, &slot_pattern(round, slot.into()));
                landed.push(u64::from(slot));
            }
            [ORDERED, ..] => {
                assert_same(&message, &ordered(messages));
                messages += 1;
            }
            [LAST, 0] => {
                round += 1;
                landed.sort_unstable();
                assert_eq!(std::mem::take(&mut landed), Vec::from_iter(0..WRITES));
                assert_eq!(messages, round * SMALL);
                for ((number, each), before) in signals.into_iter().zip(before) {
                    side.port.run(Signal::wait(number, before + round * each));
                    assert_eq!(side.engine.signal(number), before + round * each);
                }
                region.write(READ_AT, &slot_pattern(round, WRITES)).unwrap();
                side.port.run(Message::bytes(&side.peer, &(round - 1).to_le_bytes()));
            }
            [LAST, 1] => return side.tell(&round),
            _ => panic!("a message that was never sent: {message:?}"),
        }
    }
}
