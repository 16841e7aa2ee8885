//! The two QPs of a NIC, and the mailbox of every link on them. The hub's lock owns it all.

use zerocopy::{FromZeros, IntoBytes};

use super::mailbox::Mailbox;
use super::packet::{HEADER_BYTES, Header, QKEY_CHECK, READ, RECEIVE, ReadQp, RequestId, Token};
use super::receives::Receives;
use crate::error::Fault;
use crate::memory::span::Span;
use crate::sys::copy::copy_shared;
use crate::sys::verbs::provider::Refused;
use crate::sys::verbs::srd::{Destination, SrdQueues, SrdRead, SrdSend, status};
use crate::sys::verbs::work::{Completion, Segment};

/// The most completions that one call takes.
const POLL_BATCH: usize = 32;

/// A QP, and the free places of its send queue.
pub(super) struct Qp {
    pub queues: Box<dyn SrdQueues>,
    pub free: u32,
}

pub(super) struct Queues {
    messages: Qp,
    /// There is none while it is replaced, or if the device cannot read.
    reads: Option<Qp>,
    read_depth: u32,
    /// The last that there was.
    read_qp: ReadQp,
    /// How many generations of it are known to be gone.
    destroyed: u32,
    is_condemned: bool,
    /// Once it is, every link has failed.
    is_broken: bool,
    is_armed: bool,
    /// Whether a note has found the send queue full.
    owes_notes: bool,
    receives: Receives,
    /// They are dropped after the QPs, whose requests name them.
    mailboxes: Vec<Option<Box<Mailbox>>>,
    free_indices: Vec<u32>,
    last_serial: u32,
    /// How many mailboxes have outlived their links.
    abandoned: usize,
    completions: Box<[Completion; POLL_BATCH]>,
}

/// Keeping links.
impl Queues {
    pub fn new(messages: Qp, reads: Option<(Qp, ReadQp)>) -> Self {
        let (reads, read_qp) = reads.unzip();
        Self {
            messages,
            read_depth: reads.as_ref().map_or(0, |qp| qp.free),
            reads,
            read_qp: read_qp.unwrap_or_default(),
            destroyed: 0,
            is_condemned: false,
            is_broken: false,
            is_armed: false,
            owes_notes: false,
            receives: Receives::new(),
            mailboxes: Vec::new(),
            free_indices: Vec::new(),
            last_serial: 0,
            abandoned: 0,
            completions: Box::new([Completion::default(); POLL_BATCH]),
        }
    }

    pub fn add(&mut self, mut mailbox: Box<Mailbox>) -> Token {
        let index = self.free_indices.pop().unwrap_or_else(|| {
            self.mailboxes.push(None);
            self.mailboxes.len() as u32 - 1
        });
        self.last_serial = self.last_serial.wrapping_add(1);
        mailbox.token = Token { index, serial: self.last_serial };
        if self.is_broken {
            mailbox.fail(Fault::LinkDown);
        }
        self.mailboxes[index as usize].insert(mailbox).token
    }

    #[inline(always)]
    pub fn mailbox(&mut self, index: usize) -> &mut Mailbox {
        self.mailboxes[index].as_mut().expect("a mailbox outlives its link and its requests")
    }

    fn each(&mut self) -> impl Iterator<Item = &mut Mailbox> {
        self.mailboxes.iter_mut().filter_map(Option::as_deref_mut)
    }

    /// Its link has gone.
    pub fn abandon(&mut self, index: usize) {
        self.mailbox(index).fail(Fault::LinkDown);
        self.mailbox(index).is_abandoned = true;
        self.abandoned += 1;
    }

    /// Takes out the mailboxes that neither a link nor a request needs.
    pub fn sweep(&mut self) -> Vec<Mailbox> {
        if self.abandoned == 0 {
            return Vec::new();
        }
        let is_over = |mailbox: &mut Box<Mailbox>| mailbox.is_abandoned && mailbox.is_idle();
        let over = self.mailboxes.iter_mut().filter_map(|place| Some(*place.take_if(is_over)?));
        let over = Vec::from_iter(over);
        self.free_indices.extend(over.iter().map(|mailbox| mailbox.token.index));
        self.abandoned -= over.len();
        over
    }

    /// How many receives there are, and how many the links could use.
    pub fn receives(&mut self) -> [u32; 2] {
        let wanted = self.each().filter(|it| it.fault.is_none()).map(|it| it.receives);
        let wanted = wanted.fold(0, u32::saturating_add);
        [self.receives.count(), wanted]
    }

    /// # Safety
    ///
    /// The buffers are for receives alone, and outlive this.
    pub unsafe fn add_receives(&mut self, buffers: impl Iterator<Item = Segment>) {
        // SAFETY: The caller's promise.
        unsafe { self.receives.add(buffers) };
        self.repost();
    }

    pub fn has_sleepers(&mut self) -> bool {
        self.each().any(|mailbox| mailbox.is_armed)
    }

    pub fn is_broken(&self) -> bool {
        self.is_broken
    }

    /// Fails every link. New ones get another hub.
    #[cold]
    pub fn fail_all(&mut self) {
        self.is_broken = true;
        self.each().for_each(|mailbox| mailbox.fail(Fault::LinkDown));
    }
}

/// Replacing the QP for reads.
impl Queues {
    pub fn read_qp(&self) -> ReadQp {
        self.read_qp
    }

    /// Asks for the present one to go, and returns its generation.
    pub fn condemn(&mut self) -> u32 {
        self.is_condemned = self.read_depth > 0;
        self.read_qp.generation
    }

    pub fn is_condemned(&self) -> bool {
        self.is_condemned
    }

    pub fn is_gone(&self, generation: u32) -> bool {
        self.read_depth == 0 || generation < self.destroyed
    }

    pub fn take_read_qp(&mut self) -> Option<Qp> {
        self.reads.take()
    }

    /// The one that was taken has been destroyed, and its requests with it.
    pub fn note_destroyed(&mut self) {
        self.destroyed = self.read_qp.generation + 1;
        for mailbox in self.each() {
            mailbox.flights[READ as usize].rewind();
            mailbox.qkey_check.is_owed |= std::mem::take(&mut mailbox.qkey_check.is_in_flight);
        }
    }

    /// Only the links that work hear of it.
    pub fn set_read_qp(&mut self, qp: Qp, read_qp: ReadQp) {
        (self.reads, self.read_qp) = (Some(qp), read_qp);
        (self.is_condemned, self.is_armed) = (false, false);
        for mailbox in self.each() {
            mailbox.note.is_owed = true;
            mailbox.notify();
        }
        self.send_notes();
    }

    pub fn has_read_qp(&self) -> bool {
        self.reads.is_some()
    }
}

/// Posting. A link's ring has `made` requests, of which these post as many as may go now.
impl Queues {
    /// # Safety
    ///
    /// The packets name only memory of their link's mailbox.
    #[inline]
    pub unsafe fn send(&mut self, index: usize, lane: usize, packets: &[SrdSend], made: u64) {
        let Some(mailbox) = self.mailboxes[index].as_deref_mut() else { return };
        let Some(to) = mailbox.route.as_ref().map(|route| route.messages) else { return };
        let flights = &mut mailbox.flights[lane];
        if flights.is_refused() && flights.in_flight() == 0 {
            flights.rewind();
        }
        // SAFETY: The mailbox has the handle and the memory, and outlives its requests.
        post(&mut self.messages, mailbox, (lane, made), |qp, at| unsafe {
            qp.send(to, &packets[at])
        });
    }

    /// # Safety
    ///
    /// The reads' memory stays valid until they have succeeded, or their QP is gone.
    #[inline]
    pub unsafe fn read(&mut self, index: usize, from: Destination, reads: &[SrdRead], made: u64) {
        if let (Some(qp), Some(mailbox)) = (&mut self.reads, &mut self.mailboxes[index]) {
            // SAFETY: The mailbox has the handle, and the caller vouches for the memory.
            post(qp, mailbox, (READ as usize, made), |qp, at| unsafe { qp.read(from, &reads[at]) });
        }
    }

    /// Posts a read with another qkey than the peer's, if that is owed.
    ///
    /// # Safety
    ///
    /// Its memory outlives this.
    #[cold]
    pub unsafe fn check_qkey(&mut self, index: usize, mut from: Destination, mut read: SrdRead) {
        (from.qkey, read.id) = (from.qkey ^ 1 << 30, RequestId::of(index as u32, QKEY_CHECK, 0));
        if let (Some(qp @ Qp { free: 1.., .. }), Some(mailbox)) =
            (&mut self.reads, &mut self.mailboxes[index])
            && mailbox.qkey_check.start()
        {
            // SAFETY: The mailbox has the handle, and the caller vouches for the memory.
            match unsafe { qp.queues.read(from, &[read]) } {
                Ok(()) => qp.free -= 1,
                Err(Refused { errno }) => {
                    mailbox.qkey_check.is_in_flight = false;
                    mailbox.fail(Fault::Os { errno });
                }
            }
        }
    }

    /// Posts a link's note, if that is owed.
    pub fn send_note(&mut self, index: usize) {
        let Some(mailbox) = self.mailboxes[index].as_deref_mut() else { return };
        if self.messages.free == 0 {
            self.owes_notes = true;
        } else if let Some((to, note)) = mailbox.next_note(self.read_qp) {
            // SAFETY: The mailbox has the handle and the header, and the hub any padding.
            match unsafe { self.messages.queues.send(to, &[note]) } {
                Ok(()) => self.messages.free -= 1,
                Err(Refused { errno }) => {
                    mailbox.note.is_in_flight = false;
                    mailbox.fail(Fault::Os { errno });
                }
            }
        }
    }

    #[cold]
    fn send_notes(&mut self) {
        self.owes_notes = false;
        for index in 0..self.mailboxes.len() {
            if self.mailboxes[index].as_ref().is_some_and(|mailbox| mailbox.note.is_owed) {
                self.send_note(index);
            }
        }
    }
}

#[inline(always)]
fn post(
    qp: &mut Qp,
    mailbox: &mut Mailbox,
    (ring, made): (usize, u64),
    post: impl Fn(&mut dyn SrdQueues, std::ops::Range<usize>) -> Result<(), Refused>,
) {
    while mailbox.fault.is_none()
        && let Some(places) = mailbox.flights[ring].take(made, qp.free)
    {
        match post(&mut *qp.queues, places.clone()) {
            Ok(()) => {
                qp.free -= places.len() as u32;
                mailbox.doorbells += 1;
            }
            Err(Refused { errno }) => {
                mailbox.flights[ring].drop_taken(places);
                mailbox.fail(Fault::Os { errno });
            }
        }
    }
}

/// Completions.
impl Queues {
    /// Takes all that there are to their mailboxes.
    #[inline]
    pub fn reap(&mut self) {
        while !self.is_broken && self.reap_messages() == POLL_BATCH {}
        while self.reads.as_ref().is_some_and(|qp| qp.free < self.read_depth)
            && self.reap_reads() == POLL_BATCH
        {}
    }

    #[inline]
    fn reap_messages(&mut self) -> usize {
        let count = self.messages.queues.poll(&mut *self.completions);
        match count {
            Some(0) => {}
            Some(count) => self.take_messages(count),
            None => self.fail_all(),
        }
        count.unwrap_or(0)
    }

    fn take_messages(&mut self, count: usize) {
        self.is_armed = false;
        for at in 0..count {
            let completion = self.completions[at];
            let (id, is_good) =
                (RequestId(completion.id), completion.status == Completion::SUCCESS);
            if !is_good && (id.kind() == RECEIVE || completion.vendor_error == status::FLUSHED) {
                return self.fail_all();
            }
            if id.kind() == RECEIVE {
                let packet = self.receives.take(id.place(), completion.len);
                self.take_packet(packet);
                continue;
            }
            self.messages.free += 1;
            let mailbox = self.mailbox(id.link());
            mailbox.complete(id, &completion);
            if mailbox.note.is_owed {
                self.send_note(id.link());
            }
        }
        self.repost();
        if self.owes_notes {
            self.send_notes();
        }
    }

    /// One for a link that has gone is dropped.
    #[inline]
    fn take_packet(&mut self, packet: Span) {
        let (mut header, header_bytes) = (Header::new_zeroed(), HEADER_BYTES as usize);
        if packet.len < header_bytes {
            return;
        }
        // SAFETY: The packet is in a receive buffer, and as long as a header.
        unsafe { copy_shared(packet.ptr, header.as_mut_bytes().as_mut_ptr(), header_bytes) };
        if let Some(Some(mailbox)) = self.mailboxes.get_mut(header.token.index as usize)
            && mailbox.token == header.token
        {
            // SAFETY: As above.
            unsafe { mailbox.take_packet(header, packet.skip(header_bytes)) };
        }
    }

    fn repost(&mut self) {
        if self.receives.repost(&mut *self.messages.queues).is_err() {
            self.fail_all();
        }
    }

    fn reap_reads(&mut self) -> usize {
        let Some(qp) = &mut self.reads else { return 0 };
        let count = qp.queues.poll(&mut *self.completions);
        self.is_condemned |= count.is_none();
        let count = count.unwrap_or(0);
        qp.free += count as u32;
        self.is_armed &= count == 0;
        for completion in &self.completions[..count] {
            let id = RequestId(completion.id);
            // One link's bad request may have put the QP in the error state.
            if completion.status == Completion::FLUSHED {
                self.is_condemned = true;
            }
            if let Some(mailbox) = &mut self.mailboxes[id.link()] {
                mailbox.complete(id, completion);
            }
        }
        count
    }

    fn qps(&mut self) -> impl Iterator<Item = &mut Qp> {
        std::iter::once(&mut self.messages).chain(&mut self.reads)
    }

    /// Takes all completions, and has the next one ring its QP's wake descriptor.
    pub fn arm(&mut self) {
        while !self.is_armed && !self.is_broken {
            if self.qps().any(|qp| qp.queues.arm().is_err()) {
                self.fail_all();
            }
            // A poll that finds something tells the device so, which may take the request back.
            self.is_armed = true;
            self.reap();
        }
        self.reap();
    }

    /// Clears the wake descriptors.
    pub fn clear(&mut self) {
        self.qps().for_each(|qp| qp.queues.clear());
        self.is_armed = false;
    }
}
