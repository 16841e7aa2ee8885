//! Which holds of latches an operation must not wait behind, because they wait for it.
//!
//! An operation follows a stream, and a latch makes a stream wait for an operation. So each latch
//! keeps a book of its holds, and of the operations that will release them: the nth for the nth.
//! All of it is used only under the GIL, so a fork never finds a lock taken.

use std::collections::VecDeque;
use std::sync::{Arc, Mutex, Weak};

use super::living::Living;
use super::mutex::lock;
use super::runtime::Runtime;
use crate::gpu::{Event, Latch, Stream};

/// The books of the latches that have held a stream.
static BOOKS: Mutex<Living<Book>> = Mutex::new(Living::new());

/// What an operation waits for before it releases its latch.
pub enum Awaits {
    OwnWork,
    Signal(Weak<Runtime>, u32),
    Message(Weak<Runtime>),
}

/// What an operation or a grant may bring about, and so which waits it may end.
#[derive(Clone, Copy)]
pub enum Brings<'a> {
    Nothing,
    /// The peer may be an engine of this process.
    To {
        peer: &'a crate::Peer,
        signal: Option<u32>,
        has_message: bool,
    },
    /// A grant: the peer's write under it may end with any signal or message.
    Arrivals(&'a Arc<Runtime>),
}

impl Brings<'_> {
    /// With `None`, the hold's operation has not been submitted yet.
    fn may_end(self, awaits: Option<&Awaits>) -> bool {
        let (waiter, number) = match awaits {
            None => return matches!(self, Self::Arrivals(_)),
            Some(Awaits::OwnWork) => return false,
            Some(Awaits::Signal(waiter, number)) => (waiter, Some(*number)),
            Some(Awaits::Message(waiter)) => (waiter, None),
        };
        match self {
            Self::Nothing => false,
            Self::Arrivals(runtime) => std::ptr::eq(waiter.as_ptr(), Arc::as_ptr(runtime)),
            Self::To { peer, signal, has_message } => {
                let is_waiter = |waiter: Arc<Runtime>| {
                    waiter.engine().is_ok_and(|engine| engine.is_other_end_of(peer))
                };
                number.map_or(has_message, |number| signal == Some(number))
                    && waiter.upgrade().is_some_and(is_waiter)
            }
        }
    }
}

pub struct Book {
    pub latch: Latch,
    pages: Mutex<Pages>,
}

/// Each list is the end of a sequence, as far as that has not been released.
#[derive(Default)]
struct Pages {
    holds: Tail<Stream>,
    operations: Tail<Awaits>,
    /// A graph has a hold of it. Replays cannot be seen, so any hold may then be in any stream.
    is_captured: bool,
}

struct Tail<T> {
    last: VecDeque<T>,
    count: u64,
}

impl<T> Default for Tail<T> {
    fn default() -> Self {
        Self { last: VecDeque::new(), count: 0 }
    }
}

impl<T> Tail<T> {
    fn push(&mut self, item: T, releases: u64) {
        self.last.push_back(item);
        self.count += 1;
        let surplus = (self.last.len() as u64).saturating_sub(self.count.saturating_sub(releases));
        self.last.drain(..surplus as usize);
    }

    /// The first is number 1.
    fn get(&self, nth: u64) -> Option<&T> {
        self.last.get((self.last.len() as u64 + nth).checked_sub(self.count + 1)? as usize)
    }
}

impl Pages {
    fn holds(&self, nth: u64, stream: Stream) -> bool {
        self.is_captured || self.holds.get(nth) == Some(&stream)
    }
}

impl Book {
    pub fn new(latch: Latch) -> Arc<Self> {
        Arc::new(Self { latch, pages: Mutex::default() })
    }

    pub fn add_hold(self: &Arc<Self>, stream: Stream, is_captured: bool) {
        let mut pages = lock(&self.pages);
        if pages.holds.count == 0 && !pages.is_captured {
            lock(&BOOKS).add(self);
        }
        match is_captured {
            true => pages.is_captured = true,
            false => pages.holds.push(stream, self.latch.releases()),
        }
    }

    pub fn add_operation(&self, awaits: Awaits) {
        lock(&self.pages).operations.push(awaits, self.latch.releases());
    }

    /// The first hold in `stream` that may wait for what is brought.
    fn first_ended_by(&self, brings: Brings<'_>, stream: Stream) -> Option<u64> {
        let pages = lock(&self.pages);
        let last = pages.holds.count.max(pages.operations.count + 1);
        let mut pending = self.latch.releases() + 1..=last;
        pending.find(|&nth| pages.holds(nth, stream) && brings.may_end(pages.operations.get(nth)))
    }
}

/// The point after the work that is in `stream` now, or at the first hold there that waits for an
/// operation which releases `own` and brings this about.
pub fn point_in(stream: Stream, own: Option<&Book>, brings: Brings<'_>) -> crate::Result<Event> {
    let own_hold = own.and_then(|book| {
        let pages = lock(&book.pages);
        let nth = pages.operations.count + 1;
        pages.holds(nth, stream).then(|| (book.latch.clone(), nth))
    });
    let books = match brings {
        Brings::Nothing | Brings::To { signal: None, has_message: false, .. } => Vec::new(),
        _ => lock(&BOOKS).all(),
    };
    let hold_of =
        |book: &Arc<Book>| Some((book.latch.clone(), book.first_ended_by(brings, stream)?));
    Event::record_or_hold(stream, books.iter().filter_map(hold_of).chain(own_hold))
}
