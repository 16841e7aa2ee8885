//! loom models. Each holds as written, and fails with any one of its named orderings weakened.

use loom::sync::Arc;
use loom::thread;

use super::bell::Bell;
use super::biased::Biased;
use super::flags::Flags;
use super::shim::model::holds_and_needs;
use super::shim::{AtomicU64, Ordering};
use super::stack::Stack;
use super::table::Table;
use super::words::Words;
use super::{counted, handoff};

/// Stands for the bytes of a transfer: only the structure under test orders it.
#[derive(Clone)]
struct Payload(Arc<AtomicU64>);

impl Payload {
    fn pair() -> (Self, Self) {
        let payload = Self(Arc::new(AtomicU64::new(0)));
        (payload.clone(), payload)
    }

    fn write(&self) {
        self.0.store(1, Ordering::Relaxed);
    }

    fn is_written(&self) -> bool {
        self.0.load(Ordering::Relaxed) == 1
    }
}

/// A port with one slot submits twice, so that the ring's only entry is reused.
#[test]
fn loom_completions_arrive_whole_and_entries_are_reused_safely() {
    let sites = ["handoff give", "handoff take", "counted publish", "counted look"];
    holds_and_needs(&sites, || {
        let (mut submit, mut requests) = counted::channel::<u64>(1);
        let (mut giver, mut taker) = handoff::ring::<u64>(1);
        let worker = thread::spawn(move || {
            for _ in 0..2 {
                while requests.look().is_none() {
                    thread::yield_now();
                }
                let request = requests.take().expect("a counted entry is there");
                // SAFETY: The port took the last completion before it sent this request.
                unsafe { giver.give(request * 10) };
            }
        });
        for request in 1..=2 {
            submit.send(request).unwrap();
            submit.publish();
            let completion = loop {
                match taker.take() {
                    Some(completion) => break completion,
                    None => thread::yield_now(),
                }
            };
            assert_eq!(completion, request * 10);
        }
        worker.join().unwrap();
    });
}

/// The third entry finds the first one's mailbox free again, or goes through the channel.
#[test]
fn loom_entries_keep_their_order_through_mailboxes_and_channel() {
    holds_and_needs(&["mailbox free", "mailbox taken", "counted publish", "counted look"], || {
        let (mut sender, mut receiver) = counted::channel::<u64>(1);
        let taker = thread::spawn(move || {
            let mut taken = Vec::new();
            while taken.len() < 3 {
                match receiver.look() {
                    Some(_) => taken.extend(std::iter::from_fn(|| receiver.take())),
                    None => thread::yield_now(),
                }
            }
            taken
        });
        sender.send_at_once(1).unwrap();
        sender.send_at_once(2).unwrap();
        thread::yield_now();
        sender.send_at_once(3).unwrap();
        assert_eq!(taker.join().unwrap(), [1, 2, 3]);
    });
}

#[test]
fn loom_a_sleeper_sees_the_work_or_is_woken() {
    holds_and_needs(&["bell listen", "bell ring"], || {
        let bell = Arc::new(Bell::new());
        let (work, seen) = Payload::pair();
        let ringer = thread::spawn({
            let bell = Arc::clone(&bell);
            move || {
                work.write();
                bell.ring()
            }
        });
        bell.listen();
        let stays_awake = seen.is_written();
        let is_woken = ringer.join().unwrap();
        assert!(stays_awake || is_woken);
    });
}

#[test]
fn loom_a_table_entry_is_seen_whole_or_not_at_all() {
    let sites = ["table field store", "table stamp store", "table stamp load", "table field load"];
    holds_and_needs(&sites, || {
        let table = Arc::new(Table::new(1));
        table.open(0, 1, [1; 4]);
        let writer = thread::spawn({
            let table = Arc::clone(&table);
            move || table.open(0, 2, [2; 4])
        });
        for stamp in [1, 2] {
            assert!(table.get(0, stamp).is_none_or(|fields| fields == [stamp; 4]));
        }
        writer.join().unwrap();
    });
}

#[test]
fn loom_a_stack_hands_over_each_index_once() {
    holds_and_needs(&["stack push", "stack drain"], || {
        let stack = Arc::new(Stack::new(2));
        let pushers = [0, 1].map(|index| {
            let stack = Arc::clone(&stack);
            let (payload, seen) = Payload::pair();
            let pusher = thread::spawn(move || {
                payload.write();
                stack.push(index);
            });
            (pusher, seen)
        });
        // Without this, loom finds no order in which the first drain meets a push.
        while stack.is_empty() {
            thread::yield_now();
        }
        let mut counts = [0; 2];
        stack.drain(|index| {
            assert!(pushers[index].1.is_written());
            counts[index] += 1;
        });
        for (pusher, _) in pushers {
            pusher.join().unwrap();
        }
        stack.drain(|index| counts[index] += 1);
        assert_eq!(counts, [1, 1]);
    });
}

#[test]
fn loom_a_raised_word_follows_its_bytes() {
    holds_and_needs(&["words get", "words raise", "words bump"], || {
        let words = Arc::new(Words::new(2));
        let ((first, first_seen), (second, second_seen)) = (Payload::pair(), Payload::pair());
        let raiser = thread::spawn({
            let words = Arc::clone(&words);
            move || {
                first.write();
                words.raise(0, 5);
                second.write();
                words.bump(1);
            }
        });
        assert!(words.get(0) == 0 || first_seen.is_written());
        assert!(words.get(1) == 0 || second_seen.is_written());
        raiser.join().unwrap();
    });
}

/// loom's cell fails the model if the two threads' uses of the value are not ordered.
#[test]
fn loom_the_owner_and_a_guest_of_a_biased_lock_take_turns() {
    holds_and_needs(&["biased guest", "biased owner", "biased visit", "biased leave"], || {
        let lock = Biased::new(0);
        let mut owner = lock.claim().expect("it has no owner");
        owner.with(|count| *count += 1);
        let guest = thread::spawn(move || lock.visit(|count| *count += 1).is_some());
        (0..2).for_each(|_| owner.with(|count| *count += 1));
        let has_visited = guest.join().unwrap();
        assert_eq!(owner.with(|count| *count), 3 + i32::from(has_visited));
    });
}

#[test]
fn loom_a_raised_flag_is_taken_once_and_behind_what_it_is_about() {
    holds_and_needs(&["flags raise", "flags take"], || {
        let (flags, (ours, theirs)) = (Arc::new(Flags::new(128)), Payload::pair());
        flags.raise(1);
        let raiser = flags.clone();
        let raiser = thread::spawn(move || {
            theirs.write();
            raiser.raise(70);
        });
        let mut taken = Vec::new();
        let mut take = || {
            if flags.has_any() {
                flags.take(|index| {
                    assert!(index == 1 || ours.is_written());
                    taken.push(index);
                });
            }
        };
        take();
        raiser.join().unwrap();
        take();
        assert_eq!(taken, [1, 70]);
    });
}
