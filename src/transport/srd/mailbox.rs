//! What has come for one link, and what it has with the NIC. The hub's lock owns it.
//!
//! It outlives its link for as long as a request names its memory or its address handle.

use std::sync::Arc;

use super::flights::Flights;
use super::inbox::Inbox;
use super::packet::{
    HEADER_BYTES, Header, NOTE, QKEY_CHECK, READ, ReadQp, RequestId, Token, widen,
};
use crate::error::Fault;
use crate::memory::span::Span;
use crate::sys::os::event::EventFd;
use crate::sys::os::memory::Mapping;
use crate::sys::verbs::srd::{AddressHandle, Destination, SrdSend, status};
use crate::sys::verbs::work::{Completion, Segment};
use crate::transport::Registration;
use crate::wire::Broken;

/// The `ibv_wc_status` values that RC gives for the same failures.
const REMOTE_ACCESS_ERROR: u32 = 10;
const NO_ANSWER: u32 = 12;
const REMOTE_ABORT: u32 = 16;

/// The way to the peer's end.
pub(super) struct Route {
    pub messages: Destination,
    pub token: Token,
    pub _handle: Box<dyn AddressHandle>,
}

/// A request of which one at most is in flight.
#[derive(Clone, Copy, Default)]
pub(super) struct Single {
    pub is_owed: bool,
    pub is_in_flight: bool,
}

impl Single {
    /// Says whether to post it now.
    pub fn start(&mut self) -> bool {
        let is_due = self.is_owed && !self.is_in_flight;
        if is_due {
            *self = Self { is_owed: false, is_in_flight: true };
        }
        is_due
    }

    pub fn is_idle(self) -> bool {
        !self.is_owed && !self.is_in_flight
    }
}

pub(super) struct Mailbox {
    pub token: Token,
    pub route: Option<Route>,
    pub inboxes: [Inbox; 2],
    /// For each lane, and then for reads.
    pub flights: [Flights; 3],
    /// By lane, the cells that the peer has released.
    pub credits: [u64; 2],
    /// The latest that the peer has named.
    pub read_qp: ReadQp,
    pub note: Single,
    pub qkey_check: Single,
    /// What the next note takes along, for a probe.
    pub padding: Segment,
    /// Once there is one, nothing more is posted.
    pub fault: Option<Fault>,
    /// Whether something has happened since its link last looked.
    pub has_news: bool,
    pub is_armed: bool,
    pub is_abandoned: bool,
    /// The receives that its peer may use at a time.
    pub receives: u32,
    pub doorbells: u64,
    bell: Arc<EventFd>,
    /// All that its link sends from. It starts with a note's header.
    sent_from: (Registration, Mapping),
}

impl Mailbox {
    pub fn new(
        (inboxes, receives): ([Inbox; 2], u32),
        places: [usize; 3],
        bell: Arc<EventFd>,
        sent_from: (Registration, Mapping),
    ) -> Self {
        Self {
            token: Token::default(),
            route: None,
            inboxes,
            flights: places.map(Flights::new),
            credits: [0; 2],
            read_qp: ReadQp::default(),
            note: Single::default(),
            qkey_check: Single::default(),
            padding: Segment::default(),
            fault: None,
            has_news: false,
            is_armed: false,
            is_abandoned: false,
            receives,
            doorbells: 0,
            bell,
            sent_from,
        }
    }

    /// Wakes its link's worker, if that has asked for it.
    #[inline(always)]
    pub fn notify(&mut self) {
        self.has_news = true;
        if self.is_armed {
            self.ring();
        }
    }

    #[cold]
    fn ring(&mut self) {
        self.is_armed = false;
        self.bell.ring();
    }

    #[cold]
    pub fn fail(&mut self, fault: Fault) {
        if self.fault.is_none() {
            self.fault = Some(fault);
            self.notify();
        }
    }

    /// Whether the NIC has none of its requests.
    pub fn is_idle(&self) -> bool {
        self.flights.iter().all(|flights| flights.in_flight() == 0)
            && !self.note.is_in_flight
            && !self.qkey_check.is_in_flight
    }

    pub fn learn(&mut self, read_qp: ReadQp) {
        if read_qp.generation >= self.read_qp.generation {
            self.read_qp = read_qp;
        }
    }

    /// # Safety
    ///
    /// The payload is readable.
    #[inline]
    pub unsafe fn take_packet(&mut self, header: Header, payload: Span) {
        // A failed send may be reported ahead of packets that came before it.
        if matches!(self.fault, Some(Fault::Protocol | Fault::LinkDown)) {
            return;
        }
        for (credits, released) in self.credits.iter_mut().zip(header.released) {
            *credits = widen(released, *credits).unwrap_or(*credits);
        }
        let taken = match self.inboxes.get_mut(header.kind as usize) {
            // SAFETY: The caller's promise.
            Some(inbox) => unsafe { inbox.put(header.words, payload) },
            None if header.kind == NOTE => {
                self.learn(ReadQp::from_words(header.words));
                Ok(())
            }
            None => Err(Broken),
        };
        taken.unwrap_or_else(|Broken| self.fail(Fault::Protocol));
        self.notify();
    }

    /// The note to post now, if there is one.
    pub fn next_note(&mut self, own: ReadQp) -> Option<(Destination, SrdSend)> {
        let route = self.route.as_ref().filter(|_| self.fault.is_none())?;
        self.note.start().then_some(())?;
        let released = self.inboxes.each_ref().map(|inbox| inbox.released as u32);
        let header = Header { token: route.token, released, kind: NOTE, words: own.to_words() };
        let memory = self.sent_from.0.local();
        // SAFETY: The memory starts with this header, and the last note has ended.
        unsafe { (memory.address as *mut Header).write(header) };
        let header = Segment { address: memory.address, len: HEADER_BYTES, key: memory.key };
        let segments = [header, std::mem::take(&mut self.padding)];
        Some((route.messages, SrdSend { id: RequestId::of(self.token.index, NOTE, 0), segments }))
    }

    #[inline(always)]
    pub fn complete(&mut self, id: RequestId, completion: &Completion) {
        match self.flights.get_mut(id.kind() as usize) {
            Some(flights) if completion.status == Completion::SUCCESS => {
                flights.succeed(id.place())
            }
            _ => self.complete_rarely(id.kind(), completion),
        }
        self.notify();
    }

    #[inline(never)]
    fn complete_rarely(&mut self, kind: u32, completion: &Completion) {
        let vendor = (completion.status != Completion::SUCCESS).then_some(completion.vendor_error);
        match kind {
            NOTE => self.note.is_in_flight = false,
            QKEY_CHECK => self.qkey_check.is_in_flight = false,
            _ => self.flights[kind as usize].refuse(),
        }
        let status = match (kind, vendor) {
            (QKEY_CHECK, None) => return self.fail(Fault::Denied),
            // Either end is replacing its QP for reads.
            (READ, Some(status::REMOTE_BAD_QP | status::REMOTE_ABORT | status::FLUSHED)) => return,
            (NOTE, Some(status::REMOTE_NOT_READY)) => return self.note.is_owed = true,
            (QKEY_CHECK, _) | (_, None) | (..READ, Some(status::REMOTE_NOT_READY)) => return,
            (_, Some(status::UNRESPONSIVE | status::UNREACHABLE)) => NO_ANSWER,
            (_, Some(status::REMOTE_BAD_ADDRESS)) => REMOTE_ACCESS_ERROR,
            // The peer's end has gone, or is going.
            (_, Some(status::REMOTE_ABORT..=status::UNKNOWN_PEER)) => REMOTE_ABORT,
            _ => completion.status,
        };
        self.fail(Fault::Verbs { status, vendor: completion.vendor_error });
    }
}
