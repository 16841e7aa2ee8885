//! One agent's back end. Any thread may call it.
//!
//! A caller submits and polls for itself, under the lock. The back end's thread sleeps until the
//! engine has news, and then does the same for all: it answers peers, and carries on the requests
//! that nobody polls. No wait holds the lock, and none needs Python to end it.

#![allow(unsafe_code)]

use std::hash::{BuildHasher, RandomState};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Condvar, Mutex, MutexGuard, Weak};
use std::time::{Duration, Instant};

use super::agent::Agent;
use super::dial::{self, ConnectionInfo};
use super::failure::{Outcome, Status, abort_if_leaked};
use super::initiator::RequestId;
use super::transfer::{Group, Key, Piece, Transfer};
use crate::{Builder, Drive, Engine, Notifier};

/// How often a wait looks for what is no news of the engine's, such as a deadline.
const TICK: Duration = Duration::from_millis(500);

/// How long loading an agent waits for the connection. NIXL holds up all other calls meanwhile.
const LOAD_TIMEOUT: Duration = Duration::from_millis(500);

/// How long a close waits for notifications to leave.
const FLUSH_TIMEOUT: Duration = Duration::from_secs(1);

const POISONED: &str = "the NIXL back end has panicked, and cannot tell which memory is quiet";

static BACKENDS: Mutex<Vec<Weak<Backend>>> = Mutex::new(Vec::new());

pub struct Backend {
    engine: Engine,
    notifier: Notifier,
    agent: Mutex<Agent>,
    /// Rung by the thread after each of its turns.
    changed: Condvar,
    is_closed: AtomicBool,
    process: u32,
    pub connection_info: Vec<u8>,
}

/// Stops every engine before the interpreter takes its memory away.
pub fn close_all() {
    // A forked child may find it locked for ever.
    let Ok(backends) = BACKENDS.try_lock() else { return };
    backends.iter().filter_map(Weak::upgrade).for_each(|backend| backend.close());
}

impl Backend {
    pub fn start(name: &[u8], builder: Builder) -> Outcome<Arc<Self>> {
        let engine = dial::listening(builder)?.drive(Drive::Thread).start()?;
        let process = std::process::id();
        // A forked child has its parent's random keys.
        let instance = RandomState::new().hash_one((process, Instant::now()));
        let info = ConnectionInfo::new(&engine, instance);
        tracing::info!("NIXL agent {} listens at {}", name.escape_ascii(), info.address);
        let backend = Arc::new(Self {
            notifier: engine.notifier()?,
            agent: Mutex::new(Agent::new(&engine, name.into(), instance)?),
            engine,
            changed: Condvar::new(),
            is_closed: AtomicBool::new(false),
            process,
            connection_info: postcard::to_stdvec(&info).expect("a string has a known length"),
        });
        let (thread, served) = (std::thread::Builder::new(), backend.clone());
        let spawned = thread.name("spinlane-nixl".into()).spawn(move || served.serve());
        spawned.map_err(|error| Status::Backend.because(format!("no thread starts: {error}")))?;
        let mut backends = BACKENDS.lock().expect(POISONED);
        backends.retain(|backend| backend.strong_count() > 0);
        backends.push(Arc::downgrade(&backend));
        Ok(backend)
    }

    fn serve(&self) {
        loop {
            self.notifier.wait(TICK);
            self.notifier.clear();
            // Acquire: pairs with `close`, so the last turn finds every operation ended.
            let is_last = self.is_closed.load(Ordering::Acquire);
            self.agent().advance(&self.engine);
            self.changed.notify_all();
            if is_last {
                return;
            }
        }
    }

    /// Whether this is a forked child, in which the lock may be held for ever.
    pub fn is_inherited(&self) -> bool {
        self.process != std::process::id()
    }

    /// On return nothing touches the agent's memory any more, and every request fails.
    pub fn close(&self) {
        if !self.is_inherited() {
            self.wait(FLUSH_TIMEOUT, |agent| agent.is_flushed().then_some(()));
            self.engine.shutdown();
            // Release: see `serve`.
            self.is_closed.store(true, Ordering::Release);
            self.notifier.notify();
        }
    }

    pub fn agent(&self) -> MutexGuard<'_, Agent> {
        self.agent.lock().expect(POISONED)
    }

    fn wait<T>(
        &self,
        timeout: Duration,
        mut look: impl FnMut(&mut Agent) -> Option<T>,
    ) -> Option<T> {
        let (start, mut agent) = (Instant::now(), self.agent());
        loop {
            let (found, left) = (look(&mut agent), timeout.saturating_sub(start.elapsed()));
            if found.is_some() || left.is_zero() {
                return found;
            }
            agent = self.changed.wait_timeout(agent, left.min(TICK)).expect(POISONED).0;
            agent.advance(&self.engine);
        }
    }

    /// It ends within `peer_timeout`, since a peer either answers or is lost.
    fn wait_until_quiet(&self, mut is_quiet: impl FnMut(&mut Agent) -> bool) {
        self.wait(Duration::MAX, |agent| is_quiet(agent).then_some(()));
    }

    /// # Safety
    ///
    /// The memory stays valid until it has been deregistered, or the back end closed.
    pub unsafe fn register(&self, address: u64, len: u64) -> Outcome<Key> {
        // SAFETY: The caller vouches for the memory, and both of those wait until it is quiet.
        let mut regions = unsafe { self.engine.register_each(&[(address as *mut u8, len)], ()) }?;
        Ok(self.agent().register(address, regions.remove(0)))
    }

    /// Returns once neither a peer nor a request can touch the memory.
    pub fn deregister(&self, key: Key) -> Outcome {
        let region = self.agent().withdraw(key)?;
        self.wait_until_quiet(|agent| agent.stop_users(key));
        abort_if_leaked(region.close(Duration::MAX));
        self.agent().forget_grants(key);
        // A request that had nothing in flight ends in the thread's next turn.
        self.notifier.notify();
        Ok(())
    }

    /// Starts to connect. It fails only if that does so at once.
    pub fn load_agent(&self, name: &[u8], info: &[u8]) -> Outcome {
        let bad = |_| Status::InvalidParameter.because("its metadata is not spinlane's");
        let info = postcard::from_bytes(info).map_err(bad)?;
        self.remove_agent(name);
        self.agent().add_route(name, info);
        self.agent().advance(&self.engine);
        let outcome = self.wait(LOAD_TIMEOUT, |agent| agent.route(name)).unwrap_or(Ok(()));
        outcome.inspect_err(|_| self.remove_agent(name))
    }

    pub fn connect(&self, name: &[u8]) -> Outcome {
        self.wait(Duration::MAX, |agent| agent.route(name)).unwrap_or(Ok(()))
    }

    /// Returns once the requests with it are quiet: NIXL fails them without asking.
    pub fn remove_agent(&self, name: &[u8]) {
        self.wait_until_quiet(|agent| agent.remove_route(name));
    }

    /// Makes a request of two lists of equal length, with no lock held over their pieces.
    pub fn prepare(&self, name: &[u8], is_write: bool, lists: [&[Piece]; 2]) -> Outcome<RequestId> {
        let part = |group: &Group| {
            let [local, remote] = group.keys.map(|key| self.agent().start_of(key));
            group.part(lists, [local?, remote?], is_write)
        };
        let parts = Group::all(lists[0], lists[1]).iter().map(part).collect::<Outcome<_>>()?;
        Ok(self.agent().prepare(name, Transfer { is_write, parts }))
    }

    /// Returns once the request can touch no memory, at either end.
    pub fn release(&self, id: RequestId) {
        self.wait_until_quiet(|agent| agent.release(id));
    }
}
