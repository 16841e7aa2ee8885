//! A bounded channel whose receiver never waits for a sender.
//!
//! crossbeam's `try_recv` spins while a sender is descheduled in mid-send. So the one sender
//! publishes a count after sending, and the receiver takes only counted entries. Polling an empty
//! channel is then one load, of a line that nothing else writes.
//!
//! A crossbeam send first waits for the line of its slot, which the receiver wrote last. So two
//! *mailboxes* stand beside the channel. An entry goes through one if the receiver keeps up, and the
//! sender fetches the other's lines while it would be waiting anyway.

use std::mem::MaybeUninit;
use std::sync::Arc;

use crossbeam_utils::CachePadded;

use super::shim::{AtomicU64, Ordering, UnsafeCell, ordering};
use crate::sys::copy::{LINE_BYTES, prefetch, prefetch_to_write};

struct Shared<T> {
    /// The count of pokes above that of entries.
    counts: CachePadded<AtomicU64>,
    mailboxes: [CachePadded<Mailbox<T>>; 2],
}

#[repr(C)]
struct Mailbox<T> {
    /// [`EMPTY`], or how many entries were sent before this one.
    position: AtomicU64,
    entry: UnsafeCell<MaybeUninit<T>>,
}

const EMPTY: u64 = u64::MAX;

// SAFETY: The position hands the entry to the one receiver, and the mailbox back to the one sender.
unsafe impl<T: Send> Sync for Mailbox<T> {}

impl<T> Shared<T> {
    /// The mailbox for the entry that follows this many.
    #[inline(always)]
    fn mailbox(&self, position: u32) -> &Mailbox<T> {
        &self.mailboxes[position as usize % 2]
    }
}

impl<T> Mailbox<T> {
    #[inline(always)]
    fn each_line(&self, fetch: impl Fn(*const u8)) {
        let first = std::ptr::from_ref(self).cast::<u8>();
        (0..size_of::<Self>()).step_by(LINE_BYTES).for_each(|at| fetch(first.wrapping_add(at)));
    }
}

/// A channel with room for `capacity` entries, at least 1.
pub(crate) fn channel<T>(capacity: usize) -> (Sender<T>, Receiver<T>) {
    let (entries_in, entries_out) = crossbeam_channel::bounded(capacity);
    let mailbox = |_| {
        let entry = UnsafeCell::new(MaybeUninit::uninit());
        CachePadded::new(Mailbox { position: AtomicU64::new(EMPTY), entry })
    };
    let counts = CachePadded::new(AtomicU64::new(0));
    let shared = Arc::new(Shared { counts, mailboxes: [0, 1].map(mailbox) });
    let sender = Sender { entries: entries_in, shared: Arc::clone(&shared), sent: 0, pokes: 0 };
    (sender, Receiver { entries: entries_out, shared, counted: 0, taken: 0 })
}

pub(crate) struct Sender<T> {
    entries: crossbeam_channel::Sender<T>,
    shared: Arc<Shared<T>>,
    sent: u32,
    pokes: u32,
}

impl<T> Sender<T> {
    /// Adds an entry, which the receiver sees after the next `publish`.
    #[inline]
    pub fn send(&mut self, entry: T) -> Result<(), T> {
        self.entries.try_send(entry).map_err(crossbeam_channel::TrySendError::into_inner)?;
        self.sent = self.sent.wrapping_add(1);
        Ok(())
    }

    /// Sends and publishes, through a mailbox if it is free. An entry left there is never dropped.
    #[inline(always)]
    pub fn send_at_once(&mut self, entry: T) -> Result<(), T> {
        let mailbox = self.shared.mailbox(self.sent);
        // Acquire: pairs with the Release in `take`, after which the entry may be overwritten.
        if mailbox.position.load(ordering("mailbox free", Ordering::Acquire)) != EMPTY {
            return self.send(entry).map(|()| self.publish());
        }
        // SAFETY: The receiver touches an entry only once its position has been counted.
        mailbox.entry.with_mut(|cell| unsafe { cell.write(MaybeUninit::new(entry)) });
        // Relaxed: `publish` orders it.
        mailbox.position.store(self.sent.into(), Ordering::Relaxed);
        self.sent = self.sent.wrapping_add(1);
        self.publish();
        self.shared.mailbox(self.sent).each_line(prefetch_to_write);
        Ok(())
    }

    #[inline]
    pub fn publish(&mut self) {
        let word = u64::from(self.pokes) << 32 | u64::from(self.sent);
        // Release: pairs with the Acquire in `look`, for the entries and for what a poke is about.
        self.shared.counts.store(word, ordering("counted publish", Ordering::Release));
    }

    /// Tells the receiver of something outside the channel. It needs no room.
    pub fn poke(&mut self) {
        self.pokes = self.pokes.wrapping_add(1);
        self.publish();
    }

    pub fn len(&self) -> usize {
        self.entries.len()
    }
}

pub(crate) struct Receiver<T> {
    entries: crossbeam_channel::Receiver<T>,
    shared: Arc<Shared<T>>,
    counted: u64,
    taken: u32,
}

/// What [`Receiver::look`] found.
#[derive(Clone, Copy, Debug)]
pub(crate) struct News {
    pub poked: bool,
}

impl<T> Receiver<T> {
    /// Whether `look` would find something.
    #[inline]
    pub fn has_news(&self) -> bool {
        // Relaxed: only a hint.
        self.shared.counts.load(Ordering::Relaxed) != self.counted
    }

    /// Starts to load the next entry, if it is in a mailbox.
    #[inline]
    pub fn expect(&self) {
        self.shared.mailbox(self.taken).each_line(prefetch);
    }

    /// Reads the count. After `Some`, the caller takes entries until there are none.
    #[inline]
    pub fn look(&mut self) -> Option<News> {
        // Acquire: pairs with the Release in `publish`.
        let word = self.shared.counts.load(ordering("counted look", Ordering::Acquire));
        let before = std::mem::replace(&mut self.counted, word);
        (word != before).then_some(News { poked: word >> 32 != before >> 32 })
    }

    /// The next of the entries that the last `look` counted.
    #[inline]
    pub fn take(&mut self) -> Option<T> {
        if self.taken == self.counted as u32 {
            return None;
        }
        let (mailbox, position) = (self.shared.mailbox(self.taken), self.taken);
        self.taken = position.wrapping_add(1);
        // Relaxed: `look` has ordered the position of a counted entry, and no other is equal.
        if mailbox.position.load(Ordering::Relaxed) != u64::from(position) {
            return self.entries.try_recv().ok();
        }
        // SAFETY: The sender wrote it before it was counted, and leaves it alone until the store.
        let entry = mailbox.entry.with(|cell| unsafe { cell.read().assume_init() });
        // Release: pairs with the Acquire in `send_at_once`.
        mailbox.position.store(EMPTY, ordering("mailbox taken", Ordering::Release));
        Some(entry)
    }
}
