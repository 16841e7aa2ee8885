//! A link over one pair of EFAs. Its worker owns it, and meets its mailbox once in each poll, and
//! in each flush that has something to post.

use std::collections::VecDeque;
use std::mem;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;

use arrayvec::ArrayVec;

use super::hub::Hub;
use super::mailbox::{Mailbox, Route};
use super::outbox::Outbox;
use super::packet::{Cells, READ, ReadQp, Token};
use super::queues::Queues;
use super::reads::Reads;
use crate::error::Fault;
use crate::memory::batch::{Batch, Piece};
use crate::memory::span::Span;
use crate::sys::os::event::EventFd;
use crate::sys::verbs::srd::{Destination, SrdRead};
use crate::sys::verbs::work::Segment;
use crate::transport::health::Health;
use crate::transport::{Direction, Keyed, Lane, Link, OneSided};

const READS: usize = READ as usize;

/// The slots of one lane that have arrived, and the credits for them.
struct Arrivals {
    cells: Cells,
    /// Oldest first. It has room for them all.
    slots: VecDeque<Span>,
    /// The cells that have been released, and those that the peer has been told of.
    released: u64,
    told: u64,
    /// So many are worth a note: half, or all that keep the peer from its next slot.
    due: u64,
}

impl Arrivals {
    fn new(cells: Cells) -> Self {
        let due = cells.count.div_ceil(2).min(cells.count - cells.of(cells.slot_bytes) + 1).into();
        let slots = VecDeque::with_capacity(cells.count as usize);
        Self { cells, slots, released: 0, told: 0, due }
    }

    fn is_due(&self) -> bool {
        self.released - self.told >= self.due
    }
}

/// What the peer's end has said of itself.
#[derive(Clone, Copy)]
pub(super) struct Peer {
    pub token: Token,
    /// By lane.
    pub cells: [u32; 2],
    pub slot_bytes: [u32; 2],
    pub max_read_bytes: u32,
    /// Where our reads go for now.
    pub read_qp: ReadQp,
    pub scratch: Keyed,
}

pub(super) struct SrdLink {
    /// Of its mailbox.
    index: usize,
    outboxes: [Outbox; 2],
    arrivals: [Arrivals; 2],
    reads: Reads,
    peer: Peer,
    handle: usize,
    health: Health,
    /// Whether something has happened since the last `poll`.
    has_news: bool,
    /// Whether a flush may have something to post.
    is_dirty: bool,
    is_armed: bool,
    /// Once it is shut: the generation of the QP for reads that has to go.
    shut_at: Option<u32>,
    doorbells: u64,
    bell: Arc<EventFd>,
    hub: Arc<Hub>,
}

impl SrdLink {
    /// It has room for nothing until it is connected.
    pub fn new(
        (hub, index): (Arc<Hub>, usize),
        outboxes: [Outbox; 2],
        reads: Reads,
        bell: Arc<EventFd>,
    ) -> Self {
        let (token, cells, slot_bytes, max_read_bytes, read_qp) = Default::default();
        let scratch = Keyed { address: 0, key: 0 };
        Self {
            index,
            arrivals: outboxes.each_ref().map(|outbox| Arrivals::new(outbox.cells)),
            outboxes,
            reads,
            peer: Peer { token, cells, slot_bytes, max_read_bytes, read_qp, scratch },
            handle: 0,
            health: Health::default(),
            has_news: false,
            is_dirty: false,
            is_armed: false,
            shut_at: None,
            doorbells: 0,
            bell,
            hub,
        }
    }

    pub fn hub(&self) -> &Hub {
        &self.hub
    }

    /// `told` is the QP for reads that the peer knows of.
    pub fn connect(&mut self, peer: Peer, route: Route, told: ReadQp) {
        for (outbox, slot_bytes) in self.outboxes.iter_mut().zip(peer.slot_bytes) {
            outbox.cells.slot_bytes = outbox.cells.slot_bytes.min(slot_bytes);
        }
        self.reads.max_piece_bytes = self.reads.max_piece_bytes.min(peer.max_read_bytes);
        (self.peer, self.handle) = (peer, route.messages.handle);
        self.with_queues(|link, queues| {
            let is_outdated = queues.read_qp() != told;
            let mailbox = queues.mailbox(link.index);
            (mailbox.route, mailbox.note.is_owed) = (Some(route), is_outdated);
            mailbox.learn(peer.read_qp);
            link.take_news(mailbox);
            queues.send_note(link.index);
        });
    }

    #[inline(always)]
    fn with_queues<T>(&mut self, act: impl FnOnce(&mut Self, &mut Queues) -> T) -> T {
        // SAFETY: The link keeps its hub, and `act` does not replace it.
        let hub = unsafe { &*Arc::as_ptr(&self.hub) };
        act(self, &mut hub.lock())
    }

    /// Takes the completions of all links, and then what has come for this one.
    #[inline(always)]
    fn reap(&mut self, queues: &mut Queues) {
        queues.reap();
        let mailbox = queues.mailbox(self.index);
        if mailbox.has_news {
            self.take_news(mailbox);
        }
    }

    fn take_news(&mut self, mailbox: &mut Mailbox) {
        (mailbox.has_news, self.has_news) = (false, true);
        self.reads.retired = mailbox.flights[READS].retire();
        self.is_dirty |= self.reads.retired < self.reads.made || mailbox.qkey_check.is_owed;
        for (lane, outbox) in self.outboxes.iter_mut().enumerate() {
            while let Some(slot) = mailbox.inboxes[lane].take() {
                self.arrivals[lane].slots.push_back(slot);
            }
            let (sent, credits) = (mailbox.flights[lane].retire(), mailbox.credits[lane]);
            if credits > outbox.published {
                mailbox.fail(Fault::Protocol);
            }
            outbox.limit = (sent + u64::from(outbox.cells.count))
                .min(credits + u64::from(self.peer.cells[lane]));
            self.is_dirty |= sent < outbox.published;
        }
        mailbox.fault.inspect(|&fault| self.health.fail(fault));
    }

    fn read_qp(&self) -> Destination {
        let ReadQp { number, qkey, .. } = self.peer.read_qp;
        Destination { handle: self.handle, number, qkey }
    }

    /// One cell from the peer's scratch memory to ours.
    fn scratch_read(&self) -> SrdRead {
        let (Keyed { address, key }, remote) = (self.hub.scratch.0.local(), self.peer.scratch);
        let len = self.hub.cell_bytes.min(self.reads.max_piece_bytes);
        let local = Segment { address, len, key };
        SrdRead { id: 0, local, remote_address: remote.address, remote_key: remote.key }
    }

    /// Posts whatever may go now.
    fn post_all(&mut self, queues: &mut Queues) {
        let (index, mailbox) = (self.index, queues.mailbox(self.index));
        let is_due = self.arrivals.iter().any(Arrivals::is_due);
        for (arrivals, inbox) in self.arrivals.iter_mut().zip(&mut mailbox.inboxes) {
            inbox.released = arrivals.released;
            arrivals.told = if is_due { arrivals.released } else { arrivals.told };
        }
        mailbox.note.is_owed |= is_due;
        // Those that went to the peer's last QP come back first, so that a refusal is of that one.
        if self.peer.read_qp != mailbox.read_qp && mailbox.flights[READS].in_flight() == 0 {
            self.peer.read_qp = mailbox.read_qp;
            mailbox.flights[READS].rewind();
        }
        let may_read = self.peer.read_qp == mailbox.read_qp;
        let (owes_note, owes_check) = (mailbox.note.is_owed, mailbox.qkey_check.is_owed);
        for (lane, outbox) in self.outboxes.iter().enumerate() {
            // SAFETY: The outbox's memory is the mailbox's.
            unsafe { queues.send(index, lane, &outbox.packets, outbox.published) };
        }
        if owes_check && may_read {
            // SAFETY: The memory is the hub's.
            unsafe { queues.check_qkey(index, self.read_qp(), self.scratch_read()) };
        }
        if may_read && self.reads.retired < self.reads.made {
            // SAFETY: The caller of `post` keeps the memory until then, or until the link is quiet.
            unsafe { queues.read(index, self.read_qp(), &self.reads.requests, self.reads.made) };
        }
        if owes_note {
            queues.send_note(index);
        }
        let (has_read_qp, mailbox) = (queues.has_read_qp(), queues.mailbox(index));
        let [messages, bulk, reads] = &mailbox.flights;
        self.is_dirty = mailbox.fault.is_none()
            && (messages.is_starved(self.outboxes[0].published)
                || bulk.is_starved(self.outboxes[1].published)
                || (has_read_qp
                    && (reads.is_starved(self.reads.made) || mailbox.qkey_check.is_owed)));
        self.doorbells = mailbox.doorbells;
        mailbox.fault.inspect(|&fault| self.health.fail(fault));
    }
}

impl Link for SrdLink {
    #[inline]
    fn poll(&mut self) -> Result<bool, Fault> {
        self.hub.set_polled(true);
        self.with_queues(Self::reap);
        self.health.or_fault(mem::take(&mut self.has_news))
    }

    fn slot_bytes(&self, lane: Lane) -> usize {
        self.outboxes[lane as usize].cells.slot_bytes as usize
    }

    #[inline]
    fn vacant(&mut self, lane: Lane) -> Option<Span> {
        self.outboxes[lane as usize].vacant()
    }

    #[inline]
    fn publish(&mut self, lane: Lane, len: usize) {
        let released = self.arrivals.each_mut().map(|arrivals| {
            arrivals.told = arrivals.released;
            arrivals.released as u32
        });
        self.outboxes[lane as usize].publish(len, self.peer.token, released);
        self.is_dirty = true;
    }

    #[inline]
    fn arrived(&mut self, lane: Lane) -> Option<Span> {
        self.arrivals[lane as usize].slots.front().copied()
    }

    #[inline]
    fn release(&mut self, lane: Lane) {
        let arrivals = &mut self.arrivals[lane as usize];
        if let Some(slot) = arrivals.slots.pop_front() {
            arrivals.released += u64::from(arrivals.cells.of(slot.len as u32));
            self.is_dirty |= arrivals.is_due();
        }
    }

    #[inline]
    fn flush(&mut self) -> Result<(), Fault> {
        if self.is_dirty && self.health.is_good() {
            self.with_queues(Self::post_all);
        }
        self.health.or_fault(())
    }

    /// It never holds after a failure.
    fn is_flushed(&mut self) -> bool {
        self.with_queues(|link, queues| {
            link.reap(queues);
            link.post_all(queues);
            let mailbox = queues.mailbox(link.index);
            let mut lanes = mailbox.flights.iter_mut().zip(&link.outboxes);
            lanes.all(|(flights, outbox)| flights.retire() == outbox.published)
                && link.reads.retired == link.reads.made
                && mailbox.note.is_idle()
                // A device may drop the check, which is a refusal too.
                && !mailbox.qkey_check.is_owed
                && link.health.is_good()
        })
    }

    fn arm(&mut self) -> bool {
        self.hub.set_polled(false);
        self.with_queues(|link, queues| {
            link.post_all(queues);
            queues.arm();
            link.reap(queues);
            // Nothing announces room in a queue that other links have filled.
            link.is_armed = !link.has_news && !link.is_dirty;
            queues.mailbox(link.index).is_armed = link.is_armed;
            link.is_armed
        })
    }

    fn disarm(&mut self) {
        if mem::take(&mut self.is_armed)
            && !mem::take(&mut self.hub.lock().mailbox(self.index).is_armed)
        {
            self.bell.clear();
        }
    }

    fn wake_fds(&self) -> ArrayVec<(BorrowedFd<'_>, bool), 2> {
        [(self.bell.as_fd(), false)].into_iter().collect()
    }

    fn probe(&mut self) {
        self.with_queues(|link, queues| {
            queues.mailbox(link.index).note.is_owed = true;
            link.post_all(queues);
        });
    }

    /// It also makes sure of what stopping a link relies on: that the peer's device refuses a read
    /// with another qkey.
    fn probe_with_full_packets(&mut self) -> u32 {
        let (local, len) = (self.hub.scratch.0.local(), self.hub.cell_bytes);
        let read_bytes = self.scratch_read().local.len.into();
        if read_bytes > 0 {
            let piece = Piece { source: 0, destination: 0, len: read_bytes };
            self.reads.add(Batch::single(piece), [local, self.peer.scratch]);
        }
        self.with_queues(|link, queues| {
            let mailbox = queues.mailbox(link.index);
            mailbox.padding = Segment { address: local.address, len, key: local.key };
            mailbox.qkey_check.is_owed = read_bytes > 0;
        });
        self.probe();
        len
    }

    fn probe_advice(&self) -> Option<&'static str> {
        match self.health.or_fault(()) {
            Err(Fault::Denied) => Some(
                "the peer's EFA serves a read with a wrong qkey, so no memory could be taken back \
                 from a frozen peer; report this, with the instance type",
            ),
            Ok(()) | Err(Fault::Verbs { .. }) => Some(
                "EFA needs both instances in one availability zone, and in a security group with an \
                 inbound and an outbound rule that allow all traffic of that same group",
            ),
            Err(_) => None,
        }
    }

    fn shut(&mut self) {
        self.health.fail(Fault::LinkDown);
        if self.shut_at.is_none() && !self.hub.is_inherited() {
            self.shut_at = Some(self.with_queues(|link, queues| {
                queues.mailbox(link.index).fail(Fault::LinkDown);
                queues.condemn()
            }));
            self.hub.wake_thread();
        }
    }

    /// Sends may still be in flight, but only from memory that the mailbox keeps.
    fn is_quiet(&mut self) -> bool {
        self.shut_at.is_some_and(|generation| self.hub.is_quiet(generation))
    }

    fn doorbells(&self) -> u64 {
        self.doorbells
    }

    #[inline]
    fn one_sided(&mut self) -> Option<&mut dyn OneSided> {
        if self.reads.max_piece_bytes > 0 { Some(self) } else { None }
    }
}

impl OneSided for SrdLink {
    fn max_piece_bytes(&self) -> u64 {
        self.reads.max_piece_bytes.into()
    }

    unsafe fn post(
        &mut self,
        direction: Direction,
        batch: Batch<'_>,
        local: Keyed,
        remote: Keyed,
        _: bool,
    ) -> usize {
        assert_eq!(direction, Direction::Read, "its caps say that it cannot write");
        let count = if self.health.is_good() { self.reads.add(batch, [local, remote]) } else { 0 };
        self.is_dirty |= count > 0;
        count
    }

    fn name_posted(&mut self, id: u64) {
        self.reads.name(id);
    }

    #[inline]
    fn next_completed(&mut self) -> Option<u64> {
        self.reads.next_completed()
    }

    /// There are no writes for it to wait for.
    fn publish_fence(&mut self, len: usize) {
        self.publish(Lane::Bulk, len);
    }
}

impl Drop for SrdLink {
    fn drop(&mut self) {
        if !self.hub.is_inherited() {
            let _over = self.with_queues(|link, queues| {
                queues.abandon(link.index);
                queues.sweep()
            });
        }
    }
}
