//! What all links of one NIC share, for as long as there is any: two QPs behind a lock, and a thread.
//!
//! Links are made on cold threads, and after a failover a primary may belong to another NIC's
//! poller, so there has to be a lock. Otherwise only the NIC's poller wants it, and libefa takes one
//! of its own around the same calls. No command to the device is given under it.
//!
//! Whichever link polls takes the completions of all. The thread does so while none does, and so
//! wakes those that sleep. It also replaces the QP for reads.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::Duration;
use std::{io, thread};

use super::packet::{HEADER_BYTES, ReadQp};
use super::queues::{Qp, Queues};
use crate::error::{Error, ErrorKind, Result};
use crate::sync::lock;
use crate::sys::os::affinity;
use crate::sys::os::event::{Epoll, EventFd};
use crate::sys::os::memory::Mapping;
use crate::sys::verbs::srd::{SrdDevice, SrdShape};
use crate::sys::verbs::work::{Access, Segment};
use crate::transport::port::NicPort;
use crate::transport::{Registration, Source};

/// The most places of any queue. So many receives take 32 MiB.
const MAX_DEPTH: u32 = 4096;

/// The cookies of the two QPs.
const MESSAGES: usize = 0;
pub(super) const READS: usize = 1;

/// How long the thread sleeps while a link may wait for it with no event, and while none does.
const SHORT_NAP: Duration = Duration::from_millis(1);
const LONG_NAP: Duration = Duration::from_millis(100);

/// An open EFA.
pub(super) struct Efa {
    pub port: NicPort,
    pub device: Box<dyn SrdDevice>,
}

impl Efa {
    /// New host memory, and its registration, in the order in which they are dropped.
    pub fn allocate(&self, len: usize, access: Access) -> Result<(Registration, Mapping)> {
        let memory = Mapping::anonymous(len)?;
        let source = Source::Host { address: memory.span().ptr as u64, len: len as u64 };
        // SAFETY: The memory is reached only by pointer, and is dropped after its registration.
        Ok((unsafe { self.port.register_for(source, access) }?, memory))
    }

    pub fn can_read(&self) -> bool {
        self.device.limits().max_read_bytes > 0
    }

    /// A new QP whose wake descriptor is in that set, and its qkey.
    fn qp(&self, cookie: usize, epoll: &Epoll) -> Result<(Qp, u32)> {
        // A number is used again at once, so only this keeps an old request from a new QP.
        let random = || self.port.device.first_packet();
        let (qkey, limits) = ((random()? << 7 ^ random()?) & !(1 << 31), self.device.limits());
        let shape = SrdShape {
            cookie,
            port: self.port.port,
            qkey,
            send_depth: limits.send_depth.min(MAX_DEPTH),
            receive_depth: if cookie == READS { 1 } else { limits.receive_depth.min(MAX_DEPTH) },
            can_read: cookie == READS,
        };
        let queues = self.device.queues(&shape).map_err(|cause| {
            let action = format_args!("make a queue pair on {}", self.port.name());
            if cause.kind() != io::ErrorKind::OutOfMemory {
                return Error::new(ErrorKind::Verbs, action, cause);
            }
            let most = self.port.limits.max_queue_pairs;
            let cause = format_args!("{cause}; all processes share its {most} queue pairs");
            Error::new(ErrorKind::Limit, action, cause)
                .remedy("end some that use it, or give each process only its GPU's NICs")
        })?;
        queues.wake_fd().map(|fd| epoll.add(fd, 0, false)).transpose()?;
        Ok((Qp { queues, free: shape.send_depth }, qkey))
    }

    fn read_qp(&self, generation: u32, epoll: &Epoll) -> Result<(Qp, ReadQp)> {
        let (qp, qkey) = self.qp(READS, epoll)?;
        let number = qp.queues.number();
        Ok((qp, ReadQp { generation, number, qkey }))
    }
}

pub(super) struct Hub {
    /// It is dropped before the memory that its QPs reach.
    queues: Mutex<Queues>,
    /// The number and the qkey of the QP for messages.
    pub messages: (u32, u32),
    pub cell_bytes: u32,
    /// One cell of zeros, which probes send, read and read into.
    pub scratch: (Registration, Mapping),
    /// Its lock is held while they grow.
    receive_buffers: Mutex<Vec<(Registration, Mapping)>>,
    has_events: bool,
    /// Whether a link has polled since the thread last looked. Relaxed: only a hint.
    is_polled: AtomicBool,
    /// Whether the device would not destroy the QP for reads. Relaxed: a flag alone.
    is_stuck: AtomicBool,
    /// The thread sleeps on the set, which has the alarm and the QPs' wake descriptors.
    alarm: Arc<EventFd>,
    epoll: Arc<Epoll>,
    pub efa: Arc<Efa>,
}

impl Hub {
    /// With no cores it has no thread, and its owner calls [`tend`](Self::tend).
    pub fn new(efa: Arc<Efa>, cell_bytes: u32, cores: Option<Vec<usize>>) -> Result<Arc<Self>> {
        let (alarm, epoll) = (Arc::new(EventFd::new()?), Arc::new(Epoll::new()?));
        epoll.add(&*alarm, 0, false)?;
        let mut access = Access::LOCAL_WRITE;
        access.set(Access::REMOTE_READ, efa.can_read());
        let scratch = efa.allocate(cell_bytes as usize, access)?;
        let (messages, qkey) = efa.qp(MESSAGES, &epoll)?;
        let reads = efa.can_read().then(|| efa.read_qp(0, &epoll)).transpose()?;
        let hub = Arc::new(Self {
            messages: (messages.queues.number(), qkey),
            has_events: messages.queues.wake_fd().is_some(),
            queues: Mutex::new(Queues::new(messages, reads)),
            cell_bytes,
            scratch,
            receive_buffers: Mutex::default(),
            is_polled: AtomicBool::new(false),
            is_stuck: AtomicBool::new(false),
            alarm,
            epoll,
            efa,
        });
        cores.map(|cores| hub.start_thread(cores)).transpose()?;
        Ok(hub)
    }

    fn start_thread(self: &Arc<Self>, cores: Vec<usize>) -> Result<()> {
        let (hub, epoll, alarm) = (Arc::downgrade(self), self.epoll.clone(), self.alarm.clone());
        let serve = move || {
            // The hub's last ring would go with the descriptor.
            let _alarm = alarm;
            affinity::spread(&cores);
            let mut is_woken = false;
            while let Some(nap) = hub.upgrade().map(|hub| hub.tend(std::mem::take(&mut is_woken))) {
                epoll.wait(Some(nap), |_| is_woken = true);
            }
        };
        let thread = thread::Builder::new().name("spinlane-srd".into()).spawn(serve);
        thread.map(drop).map_err(|cause| Error::os("start a NIC's thread", cause))
    }

    /// In a forked child the lock may be held for ever, and the queues are the parent's.
    pub fn is_inherited(&self) -> bool {
        self.efa.port.device.is_inherited()
    }

    #[inline(always)]
    pub fn lock(&self) -> MutexGuard<'_, Queues> {
        lock(&self.queues)
    }

    #[inline(always)]
    pub fn set_polled(&self, is_polled: bool) {
        self.is_polled.store(is_polled, Ordering::Relaxed);
    }

    pub fn wake_thread(&self) {
        self.alarm.ring();
    }

    /// Whether no device touches memory through this generation of the QP for reads again.
    pub fn is_quiet(&self, generation: u32) -> bool {
        self.lock().is_gone(generation)
            || (self.is_stuck.load(Ordering::Relaxed) && self.efa.port.is_replaced())
    }

    /// Posts as many receives as the links can use, or as the queue holds.
    pub fn add_receives(&self) -> Result<()> {
        let mut buffers = lock(&self.receive_buffers);
        let [count, wanted] = self.lock().receives();
        let most = self.efa.device.limits().receive_depth.min(MAX_DEPTH);
        let (more, len) = (wanted.min(most).saturating_sub(count), HEADER_BYTES + self.cell_bytes);
        if more > 0 {
            let stride = len.next_multiple_of(64) as usize;
            let made = self.efa.allocate(more as usize * stride, Access::LOCAL_WRITE)?;
            let start = made.0.local();
            buffers.push(made);
            let addresses = (start.address..).step_by(stride).take(more as usize);
            let segments = addresses.map(|address| Segment { address, len, key: start.key });
            // SAFETY: The buffers are new, and are dropped after the queues.
            unsafe { self.lock().add_receives(segments) };
        }
        Ok(())
    }

    /// One turn of the thread. Returns how long it may sleep.
    pub fn tend(&self, is_woken: bool) -> Duration {
        if is_woken {
            self.alarm.clear();
        }
        self.replace_read_qp();
        let is_polled = self.is_polled.swap(false, Ordering::Relaxed);
        let mut queues = self.lock();
        if is_woken {
            queues.clear();
        }
        match is_polled {
            // Events for a link that is being polled would only keep this thread busy.
            true if is_woken => queues.reap(),
            true => {}
            false => queues.arm(),
        }
        let is_urgent = queues.is_condemned() && queues.has_read_qp();
        let is_needed = !self.has_events || (is_polled && queues.has_sleepers());
        let _over = queues.sweep();
        drop(queues);
        match (is_urgent, is_needed) {
            (true, _) => Duration::ZERO,
            (false, true) => SHORT_NAP,
            (false, false) => LONG_NAP,
        }
    }

    fn replace_read_qp(&self) {
        let queues = self.lock();
        if !queues.is_condemned() || self.is_stuck.load(Ordering::Relaxed) {
            return;
        }
        let (generation, is_broken) = (queues.read_qp().generation + 1, queues.is_broken());
        drop(queues);
        let make = || (!is_broken).then(|| self.efa.read_qp(generation, &self.epoll));
        // The new one comes first, so that no other process takes the place, and reads pause less.
        let spare = make().and_then(Result::ok);
        let old = self.lock().take_read_qp();
        let is_first_try = old.is_some();
        // Its descriptor may serve the next one.
        old.iter().filter_map(|old| old.queues.wake_fd()).for_each(|fd| self.epoll.remove(fd));
        if let Some(Err(cause)) = old.map(|old| old.queues.destroy()) {
            tracing::warn!(nic = self.efa.port.name(), %cause, "cannot destroy a queue pair");
            self.is_stuck.store(true, Ordering::Relaxed);
            return self.lock().fail_all();
        }
        self.lock().note_destroyed();
        match spare.map(Ok).or_else(make) {
            Some(Ok((qp, read_qp))) => self.lock().set_read_qp(qp, read_qp),
            // It stays condemned, so every turn tries again. A new link would need one just as much.
            Some(Err(error)) if is_first_try => {
                tracing::warn!(%error, "transfers on this NIC wait for a new queue pair");
            }
            _ => {}
        }
    }
}

impl Drop for Hub {
    fn drop(&mut self) {
        if !self.is_inherited() {
            self.wake_thread();
        }
    }
}
