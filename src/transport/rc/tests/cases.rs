//! What a link must do on any NIC.

use std::time::Duration;

use super::*;
use crate::sys::os::event::Epoll;

const REMOTE_ACCESS_ERROR: u32 = 10;

/// Calls `$each!` with the name of every case.
macro_rules! for_each_case {
    ($each:ident) => {
        $each! {
            slots_arrive_whole_and_in_order,
            a_slow_receiver_is_back_pressure,
            a_round_trip_costs_one_doorbell_each_way,
            pages_land_before_the_slot_behind_them,
            reads_are_named_only_once_they_need_their_source_no_more,
            ranges_of_any_length_move_both_ways,
            pages_of_any_grid_move_both_ways,
            neighbours_are_merged,
            flushed_slots_survive_their_sender,
            an_armed_link_is_woken,
            a_wake_up_that_is_ignored_does_not_cost_the_next,
            nothing_lands_once_the_target_is_quiet,
            nothing_is_read_once_the_target_is_quiet,
            an_idle_link_goes_quiet,
            missing_rights_are_the_first_cause,
            a_write_past_the_end_touches_nothing_outside
        }
    };
}
pub(super) use for_each_case;

pub fn slots_arrive_whole_and_in_order(mut rig: Rig) {
    const COUNT: u64 = 100;
    let slot = |link: &VerbsLink, lane, number: u64| {
        let longest = [8, 300, link.slot_bytes(lane)][number as usize % 3];
        let len = fastrand::Rng::with_seed(number).usize(1..=longest + longest / 8).min(longest);
        noise(number * 2 + lane as u64, len)
    };
    let (mut sent, mut taken) = ([[0; 2]; 2], [[0; 2]; 2]);
    while taken != [[COUNT; 2]; 2] {
        for (end, lane) in [0, 1].into_iter().flat_map(|end| LANES.map(|lane| (end, lane))) {
            let link = &mut rig.links[end];
            let (sent, taken) = (&mut sent[end][lane as usize], &mut taken[end][lane as usize]);
            for _ in 0..rig.random.u32(0..40).saturating_sub(10) {
                if *sent < COUNT && link.vacant(lane).is_some() {
                    assert!(send(link, lane, &slot(link, lane, *sent)));
                    *sent += 1;
                }
            }
            for _ in 0..rig.random.u32(0..6).pow(2) {
                let Some(bytes) = take(link, lane) else { break };
                assert!(bytes == slot(link, lane, *taken), "{lane:?} slot {taken} is wrong");
                *taken += 1;
            }
        }
        rig.pass();
    }
}

pub fn a_slow_receiver_is_back_pressure(mut rig: Rig) {
    for lane in LANES {
        for round in 0..3 {
            let mut sent = 0;
            rig.until(|links| links[0].vacant(lane).is_some());
            while rig.links[0].vacant(lane).is_some() {
                while send(&mut rig.links[0], lane, &[round, sent]) {
                    sent += 1;
                }
                rig.until(|links| links[0].is_flushed());
            }
            for number in 0..sent {
                rig.until(|links| links[1].arrived(lane).is_some());
                assert_eq!(take(&mut rig.links[1], lane).unwrap(), [round, number]);
                rig.links[1].flush().unwrap();
            }
            assert!(rig.links[1].arrived(lane).is_none());
        }
    }
}

pub fn a_round_trip_costs_one_doorbell_each_way(mut rig: Rig) {
    const TRIPS: u8 = 100;
    for number in 0..TRIPS {
        for end in [0, 1] {
            rig.until(|links| send(&mut links[end], Lane::Message, &[number]));
            rig.until(|links| take(&mut links[1 - end], Lane::Message) == Some(vec![number]));
            rig.pass();
        }
    }
    // A lane of one or two slots owes half of its credits after every message.
    let notes = |end| u64::from(rig.network.nic(end).settings.receive_depth <= 2);
    for end in [0, 1] {
        let trips = u64::from(TRIPS);
        assert!((trips..=trips * (1 + notes(end))).contains(&rig.links[end].doorbells()));
    }
}

pub fn pages_land_before_the_slot_behind_them(mut rig: Rig) {
    for (page_bytes, count) in [(4096, 40), (24, 700)] {
        let len = page_bytes * count;
        let (source, target) = (rig.area(0, len), rig.area(1, len));
        let pages = rig.shuffled_pages(count as u32);
        let batch = Batch::Pages(grid(page_bytes as u64), &pages);
        let wanted = expected(batch, &source, &target);
        rig.post(Direction::Write, batch, &source, &target);
        rig.signal();
        assert!(target.bytes() == wanted);
        rig.complete();
    }
}

pub fn reads_are_named_only_once_they_need_their_source_no_more(mut rig: Rig) {
    let (local, remote) = (rig.area(0, 64 << 10), rig.area(1, 64 << 10));
    let pages = rig.shuffled_pages(64);
    let wanted = expected(Batch::Pages(grid(1024), &pages), &remote, &local);
    let parts = Vec::from_iter(pages.chunks(rig.random.usize(1..=64)));
    for (id, part) in (0..).zip(&parts) {
        rig.post(Direction::Read, Batch::Pages(grid(1024), part), &local, &remote);
        rig.links[0].name_posted(id);
    }
    let mut left = parts.len();
    rig.until(|links| {
        while let Some(id) = links[0].next_completed() {
            for &[source, _] in parts[id as usize] {
                write(remote.memory.span().skip(1024 * source as usize), &[0xee; 1024]);
            }
            left -= 1;
        }
        left == 0
    });
    assert!(local.bytes() == wanted && remote.bytes() == [0xee; 64 << 10]);
}

pub fn ranges_of_any_length_move_both_ways(mut rig: Rig) {
    let longest = rig.links[0].max_piece_bytes().min(300_000);
    let (mut source, mut destination) = (0, 0);
    let mut pieces = Vec::new();
    for index in 0..40 {
        let len = if index == 20 { longest } else { rig.random.u64(1..=[70, 5000][index % 2]) };
        let len = len.min(longest);
        source += rig.random.u64(0..2) * 3;
        destination += rig.random.u64(0..2) * 5;
        pieces.push(Piece { source, destination, len });
        (source, destination) = (source + len, destination + len);
    }
    let (batch, len) = (Batch::Ranges(&pieces), source.max(destination) as usize + 9);
    let (local, remote) = (rig.area(0, len), rig.area(1, len));

    let wanted = expected(batch, &remote, &local);
    rig.post(Direction::Read, batch, &local, &remote);
    rig.complete();
    assert!(local.bytes() == wanted);

    let wanted = expected(batch, &local, &remote);
    rig.post(Direction::Write, batch, &local, &remote);
    rig.complete();
    rig.signal();
    assert!(remote.bytes() == wanted);
}

pub fn pages_of_any_grid_move_both_ways(mut rig: Rig) {
    let (local, remote) = (rig.area(0, 16 << 10), rig.area(1, 16 << 10));
    for [source_stride, destination_stride] in [[100, 100], [100, 130], [170, 100]] {
        let grid =
            Grid { source: 7, destination: 300, source_stride, destination_stride, len: 100 };
        // Runs of neighbours, and lone pages between them.
        let mut pages: Vec<_> = (0..80).map(|page| [page, page + 3]).collect();
        pages.retain(|_| rig.random.u8(0..3) > 0);
        let batch = Batch::Pages(grid, &pages);
        for (direction, from, to) in
            [(Direction::Read, &remote, &local), (Direction::Write, &local, &remote)]
        {
            let wanted = expected(batch, from, to);
            rig.post(direction, batch, &local, &remote);
            rig.signal();
            rig.complete();
            assert!(to.bytes() == wanted);
        }
    }
}

pub fn neighbours_are_merged(mut rig: Rig) {
    let (source, target) = (rig.area(0, 4096), rig.area(1, 4096));
    let pages: Vec<_> = (0..64).map(|page| [page, (page + 32) % 64]).collect();
    let batch = Batch::Pages(grid(64), &pages);
    let wanted = expected(batch, &source, &target);
    rig.post(Direction::Write, batch, &source, &target);
    assert_eq!(rig.links[0].requests()[0], 2);
    rig.signal();
    rig.complete();
    assert!(target.bytes() == wanted);
}

pub fn flushed_slots_survive_their_sender(mut rig: Rig) {
    rig.links[0].probe();
    rig.until(|links| links[0].is_flushed());
    for lane in LANES {
        assert!(send(&mut rig.links[0], lane, b"last words"));
    }
    rig.links[0].flush().unwrap();
    // The receiver's CPU takes no part.
    while !rig.links[0].is_flushed() {
        rig.network.tick();
    }
    let [sender, mut receiver] = rig.links;
    drop(sender);
    for lane in LANES {
        while receiver.arrived(lane).is_none() {
            rig.network.tick();
            receiver.poll().unwrap();
        }
        assert_eq!(take(&mut receiver, lane).unwrap(), b"last words");
    }
}

pub fn an_armed_link_is_woken(mut rig: Rig) {
    const COUNT: u8 = 80;
    let sets = [0, 1].map(|end| {
        let set = Epoll::new().unwrap();
        rig.links[end].wake_fds().iter().for_each(|&(fd, room)| set.add(fd, 0, room).unwrap());
        set
    });
    // Each end works only while awake, so one lost wake-up, for a slot or for room, stops both.
    let (mut sent, mut taken, mut is_asleep) = (0, 0, [false; 2]);
    while taken < COUNT {
        rig.network.tick();
        let end = rig.random.usize(0..2);
        let link = &mut rig.links[end];
        sets[end].wait(Some(Duration::ZERO), |_| is_asleep[end] = false);
        if is_asleep[end] {
            continue;
        }
        link.disarm();
        link.poll().unwrap();
        while end == 0 && sent < COUNT && send(link, Lane::Message, &[sent; 400]) {
            sent += 1;
        }
        while let Some(bytes) = take(link, Lane::Message) {
            assert_eq!(bytes, [taken; 400]);
            taken += 1;
        }
        link.flush().unwrap();
        is_asleep[end] = link.arm();
    }
}

/// A link stays armed when its poller wakes for another reason, so a wake-up can come while the
/// poller is at work, with no `disarm` behind it.
pub fn a_wake_up_that_is_ignored_does_not_cost_the_next(mut rig: Rig) {
    let set = Epoll::new().unwrap();
    rig.links[1].wake_fds().iter().for_each(|&(fd, room)| set.add(fd, 0, room).unwrap());
    for _ in 0..3 {
        rig.until(|links| links[1].arm());
        rig.until(|links| send(&mut links[0], Lane::Message, b"wake up"));
        rig.links[0].flush().unwrap();
        let mut is_woken = false;
        while !is_woken {
            rig.network.tick();
            set.wait(Some(Duration::ZERO), |_| is_woken = true);
        }
        rig.until(|links| take(&mut links[1], Lane::Message).is_some());
    }
}

pub fn nothing_lands_once_the_target_is_quiet(mut rig: Rig) {
    const LEN: usize = 256 << 10;
    let (source, target) = (rig.area(0, LEN), rig.area(1, LEN));
    let pages = rig.shuffled_pages(128);
    let batch = Batch::Pages(grid(2048), &pages);
    for _ in 0..rig.random.u32(1..4) {
        rig.post(Direction::Write, batch, &source, &target);
    }
    rig.links[0].flush().unwrap();
    rig.quieten(1);
    target.fill(&[0xca; LEN]);

    while rig.links[0].poll().is_ok()
        && post(&mut rig.links[0], Direction::Write, batch, &source, &target) == 0
    {
        rig.network.tick();
    }
    assert!(matches!(rig.fault(0), Fault::Verbs { .. }));
    assert!(rig.links[0].requests()[1] < rig.links[0].requests()[0]);
    rig.quieten(0);
    assert!(target.bytes() == [0xca; LEN]);
}

pub fn nothing_is_read_once_the_target_is_quiet(mut rig: Rig) {
    const LEN: usize = 256 << 10;
    let (local, remote) = (rig.area(0, LEN), rig.area(1, LEN));
    let pages = rig.shuffled_pages(128);
    let batch = Batch::Pages(grid(2048), &pages);
    rig.post(Direction::Read, batch, &local, &remote);
    rig.links[0].flush().unwrap();
    rig.quieten(1);
    remote.fill(&[0xca; LEN]);

    while rig.links[0].flush().and(rig.links[0].poll()).is_ok() {
        post(&mut rig.links[0], Direction::Read, batch, &local, &remote);
        rig.network.tick();
    }
    rig.quieten(0);
    assert!(local.bytes().chunks(64).all(|part| part != [0xca; 64]));
}

pub fn an_idle_link_goes_quiet(mut rig: Rig) {
    // With every bulk slot taken, that pair has no receive left to flush.
    while send(&mut rig.links[0], Lane::Bulk, b"kept") {}
    rig.until(|links| links[0].is_flushed() && links[1].arrived(Lane::Bulk).is_some());
    assert!(!rig.links[1].is_quiet());
    for end in [1, 0, 1] {
        rig.quieten(end);
        assert_eq!(rig.links[end].poll(), Err(Fault::LinkDown));
    }
    assert_eq!(take(&mut rig.links[1], Lane::Bulk).unwrap(), b"kept");
}

pub fn missing_rights_are_the_first_cause(mut rig: Rig) {
    let source = rig.area(0, 4096);
    let target = Area::new(rig.network.nic(1), 4096, false, true);
    rig.post(Direction::Read, whole(2048), &source, &target);
    rig.complete();
    source.fill(&[1; 4096]);
    let before = rig.links[0].requests()[0];
    for _ in 0..2 {
        post(&mut rig.links[0], Direction::Write, whole(2048), &source, &target);
    }
    let fault = rig.fault(0);
    assert!(matches!(fault, Fault::Verbs { status: REMOTE_ACCESS_ERROR, .. }), "{fault}");
    assert_eq!(post(&mut rig.links[0], Direction::Write, whole(8), &source, &target), 0);
    rig.quieten(0);
    assert_eq!((rig.links[0].poll(), rig.links[0].flush()), (Err(fault), Err(fault)));
    assert_eq!(rig.links[0].requests()[1], before);
    assert!(!rig.links[0].is_flushed());
    rig.quieten(1);
    assert!(target.bytes() == [0; 4096]);
}

pub fn a_write_past_the_end_touches_nothing_outside(mut rig: Rig) {
    let source = rig.area(0, 4096);
    let memory = Mapping::anonymous(4096).unwrap();
    // SAFETY: The memory is dropped after its registration, and reached only by pointer.
    let half = unsafe { rig.network.nic(1).register(host(memory.span().first(2000)), true, true) };
    let target = Area { registration: half.unwrap(), memory };
    post(&mut rig.links[0], Direction::Write, whole(2001), &source, &target);
    assert!(matches!(rig.fault(0), Fault::Verbs { status: REMOTE_ACCESS_ERROR, .. }));
    rig.quieten(0);
    rig.quieten(1);
    assert!(target.bytes()[2000..] == [0; 2096]);
}
