//! The tests that every software link passes.

use std::time::{Duration, Instant};

use crate::error::Fault;
use crate::memory::span::Span;
use crate::sys::os::event::Epoll;
use crate::transport::{Lane, Link, MIN_SLOT_BYTES};

/// Declares the tests for the links that `$pair` makes.
macro_rules! link_tests {
    ($pair:expr) => {
        link_tests!($pair; slots_arrive_whole_and_in_order, a_full_lane_pushes_back_and_spares_the_other,
            lent_slots_stay_in_place, a_sleeper_is_woken_by_a_slot_and_by_room,
            no_wake_up_is_lost_between_threads, the_last_slots_outlive_the_peer, a_shut_link_fails_both_sides);
    };
    ($pair:expr; $($name:ident),*) => {$(
        #[test]
        fn $name() {
            let (near, far) = $pair;
            $crate::transport::contract::$name(near, far);
        }
    )*};
}
pub(crate) use link_tests;

pub(crate) const LANES: [Lane; 2] = [Lane::Message, Lane::Bulk];

/// Far longer than anything takes: it only turns a hang into a failure.
const PATIENCE: Duration = Duration::from_secs(60);

pub(crate) fn until<T>(mut attempt: impl FnMut() -> Option<T>) -> T {
    let start = Instant::now();
    loop {
        if let Some(value) = attempt() {
            return value;
        }
        assert!(start.elapsed() < PATIENCE, "it never happened");
        std::thread::yield_now();
    }
}

fn write(slot: Span, bytes: &[u8]) {
    assert!(slot.ptr.cast::<u64>().is_aligned());
    // SAFETY: The slot is vacant, and `first` checks its length.
    unsafe { slot.first(bytes.len()).ptr.copy_from(bytes.as_ptr(), bytes.len()) };
}

pub(crate) fn read(slot: Span) -> Vec<u8> {
    assert!(slot.ptr.cast::<u64>().is_aligned());
    // SAFETY: The slot has arrived, and the peers of these tests leave it alone.
    unsafe { std::slice::from_raw_parts(slot.ptr, slot.len) }.to_vec()
}

pub(crate) fn send(link: &mut (impl Link + ?Sized), lane: Lane, bytes: &[u8]) -> bool {
    link.vacant(lane)
        .map(|slot| write(slot, bytes))
        .map(|()| link.publish(lane, bytes.len()))
        .is_some()
}

pub(crate) fn receive(link: &mut (impl Link + ?Sized), lane: Lane) -> Option<Vec<u8>> {
    let bytes = read(link.arrived(lane)?);
    link.release(lane);
    Some(bytes)
}

fn step(link: &mut impl Link) {
    link.poll().unwrap();
    link.flush().unwrap();
}

/// Publishes whole slots until the lane has stayed full for a while, and returns how many.
fn fill(link: &mut impl Link, lane: Lane) -> usize {
    let (bytes, mut count, mut refusals) = (vec![7; link.slot_bytes(lane)], 0, 0);
    while refusals < 3 {
        link.flush().unwrap();
        (count, refusals) =
            if send(link, lane, &bytes) { (count + 1, 0) } else { (count, refusals + 1) };
        assert!(count * bytes.len() < 1 << 30, "the lane has no bound");
    }
    count
}

struct Sleeper(Epoll);

impl Sleeper {
    fn new(link: &impl Link) -> Self {
        let epoll = Epoll::new().unwrap();
        link.wake_fds().into_iter().for_each(|(fd, room)| epoll.add(fd, 0, room).unwrap());
        epoll.wait(Some(Duration::ZERO), drop);
        Self(epoll)
    }

    fn wait(&self) {
        let (start, mut woken) = (Instant::now(), false);
        while !woken {
            assert!(start.elapsed() < PATIENCE, "a wake-up was lost");
            self.0.wait(Some(PATIENCE), |_| woken = true);
        }
    }

    /// Sleeps between attempts, as a poller does.
    fn until<L: Link, T>(&self, link: &mut L, mut attempt: impl FnMut(&mut L) -> Option<T>) -> T {
        loop {
            step(link);
            if let Some(value) = attempt(link) {
                return value;
            }
            if link.arm() {
                self.wait();
            }
            link.disarm();
        }
    }
}

pub(crate) fn slots_arrive_whole_and_in_order(mut near: impl Link, mut far: impl Link) {
    let mut random = fastrand::Rng::with_seed(1);
    let mut noise = vec![0; 1 << 20];
    random.fill(&mut noise);
    for lane in LANES {
        let most = near.slot_bytes(lane);
        assert!(most >= MIN_SLOT_BYTES && most.is_multiple_of(8) && most == far.slot_bytes(lane));
        let (mut in_flight, mut moved) = (std::collections::VecDeque::new(), 0);
        until(|| {
            // Long bursts and long pauses, so that the lane is seen both full and empty.
            for _ in 0..random.usize(..200) {
                let Some(slot) = near.vacant(lane).filter(|_| moved < 600 * most) else { break };
                let lens = [1, 24, 25, 56, 57, random.usize(1..300), random.usize(1..=most), most];
                let bytes = &noise[random.usize(..most)..][..lens[random.usize(..lens.len())]];
                let head =
                    if random.bool() { bytes.len() } else { random.usize(..bytes.len().min(99)) };
                write(slot, &bytes[..head]);
                let body: Vec<_> = (bytes[head..].chunks(random.usize(1100..5000)))
                    .map(|part| Span::at(part.as_ptr() as u64, part.len()))
                    .collect();
                match body.is_empty() {
                    true => near.publish(lane, head),
                    // SAFETY: The spans are parts of `bytes`, which fits the slot.
                    false => unsafe { near.publish_with(lane, head, &body) },
                }
                in_flight.push_back(bytes);
                moved += bytes.len();
                if random.bool() {
                    step(&mut near);
                }
            }
            for _ in 0..random.usize(..150) {
                step(&mut near);
                step(&mut far);
                let Some(bytes) = receive(&mut far, lane) else { break };
                assert!(Some(&bytes[..]) == in_flight.pop_front(), "wrong bytes on {lane:?}");
            }
            (moved >= 600 * most && in_flight.is_empty()).then_some(())
        });
        assert!(far.arrived(lane).is_none());
    }
}

pub(crate) fn a_full_lane_pushes_back_and_spares_the_other(
    mut near: impl Link,
    mut far: impl Link,
) {
    for (full, other) in [(Lane::Bulk, Lane::Message), (Lane::Message, Lane::Bulk)] {
        let count = fill(&mut near, full);
        assert!(count > 1 && send(&mut near, other, b"past"));
        let mut next = |lane| {
            until(|| {
                step(&mut near);
                step(&mut far);
                receive(&mut far, lane)
            })
        };
        assert_eq!(next(other), b"past");
        (0..count).for_each(|_| assert_eq!(next(full).last(), Some(&7)));
        assert!(near.vacant(full).is_some());
    }
}

pub(crate) fn lent_slots_stay_in_place(mut near: impl Link, mut far: impl Link) {
    for lane in LANES {
        assert!(send(&mut near, lane, b"first"));
        let vacant = near.vacant(lane).unwrap();
        write(vacant, b"second");
        step(&mut near);
        let first = until(|| far.poll().ok().and_then(|_| far.arrived(lane)));
        assert_eq!(near.vacant(lane).unwrap().ptr, vacant.ptr);
        near.publish(lane, 6);
        step(&mut near);
        step(&mut far);
        assert_eq!((far.arrived(lane).unwrap().ptr, read(first)), (first.ptr, b"first".into()));
        far.release(lane);
        assert_eq!(until(|| far.poll().ok().and_then(|_| receive(&mut far, lane))), b"second");
    }
}

pub(crate) fn a_sleeper_is_woken_by_a_slot_and_by_room(mut near: impl Link, mut far: impl Link) {
    let sleeper = Sleeper::new(&near);
    for lane in LANES {
        assert!(near.arm());
        let doorbells = far.doorbells();
        assert!(send(&mut far, lane, b"one") && send(&mut far, lane, b"two"));
        far.flush().unwrap();
        assert_eq!(far.doorbells(), doorbells + 1);
        sleeper.wait();
        near.disarm();
        assert!(!near.arm(), "it would sleep on a slot that it has not seen");
        near.disarm();
        for expected in [b"one", b"two"] {
            assert_eq!(sleeper.until(&mut near, |near| receive(near, lane)), expected);
        }
    }
    for lane in LANES {
        let count = fill(&mut near, lane);
        std::thread::scope(|scope| {
            scope.spawn(|| {
                let sleeper = Sleeper::new(&far);
                (0..2 * count)
                    .for_each(|_| drop(sleeper.until(&mut far, |far| receive(far, lane))));
                assert!(send(&mut far, lane, b"done"));
                far.flush().unwrap();
            });
            let bytes = vec![7; near.slot_bytes(lane)];
            (0..count).for_each(|_| {
                sleeper.until(&mut near, |near| send(near, lane, &bytes).then_some(()))
            });
            assert_eq!(sleeper.until(&mut near, |near| receive(near, lane)), b"done");
        });
    }
}

pub(crate) fn no_wake_up_is_lost_between_threads(mut near: impl Link, mut far: impl Link) {
    // Streams of every length, after each of which the receiver goes to sleep.
    let streams = (0..400u32).map(|round| (round, LANES[round as usize % 2], 1 + round * 7 % 300));
    std::thread::scope(|scope| {
        scope.spawn(|| {
            let sleeper = Sleeper::new(&far);
            for (round, lane, count) in streams.clone() {
                for index in 0..count {
                    let bytes = sleeper.until(&mut far, |far| receive(far, lane));
                    assert_eq!(bytes, index.to_le_bytes());
                }
                assert!(send(&mut far, Lane::Message, &round.to_le_bytes()));
                far.flush().unwrap();
            }
        });
        let sleeper = Sleeper::new(&near);
        for (round, lane, count) in streams.clone() {
            for index in 0..count {
                sleeper
                    .until(&mut near, |near| send(near, lane, &index.to_le_bytes()).then_some(()));
            }
            let answer = sleeper.until(&mut near, |near| receive(near, Lane::Message));
            assert_eq!(answer, round.to_le_bytes());
        }
    });
}

pub(crate) fn the_last_slots_outlive_the_peer(mut near: impl Link, mut far: impl Link) {
    let sleeper = Sleeper::new(&near);
    assert!(near.arm());
    assert!(LANES.iter().all(|&lane| send(&mut far, lane, b"last")));
    until(|| far.flush().ok().filter(|()| far.is_flushed()));
    drop(far);
    sleeper.wait();
    near.disarm();
    assert_eq!(receive_or_fail(&mut near, Lane::Message), Ok(b"last".into()));
    assert_eq!(until(|| near.poll().err()), Fault::PeerClosed);
    assert_eq!(receive(&mut near, Lane::Bulk).unwrap(), b"last");
    assert!(LANES.iter().all(|&lane| near.arrived(lane).is_none() && near.vacant(lane).is_none()));
    assert_eq!((near.flush(), near.arm()), (Err(Fault::PeerClosed), false));
}

pub(crate) fn a_shut_link_fails_both_sides(mut near: impl Link, mut far: impl Link) {
    let sleeper = Sleeper::new(&far);
    assert!(far.arm());
    near.shut();
    assert!(near.is_quiet() && near.vacant(Lane::Message).is_none());
    assert_eq!(near.poll(), Err(Fault::LinkDown));
    sleeper.wait();
    far.disarm();
    assert_eq!(until(|| far.poll().err()), Fault::PeerClosed);
}

/// The next slot, or the failure that comes instead.
pub(crate) fn receive_or_fail(link: &mut impl Link, lane: Lane) -> Result<Vec<u8>, Fault> {
    until(|| {
        let failure = link.poll().err();
        receive(link, lane).map(Ok).or(failure.map(Err))
    })
}
