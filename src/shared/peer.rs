//! What every thread knows of one peer.

use std::ops::RangeInclusive;
use std::os::fd::OwnedFd;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, OnceLock, Weak};
use std::time::{Duration, Instant};

use super::counters::PeerCounters;
use super::engine::Shared;
use crate::config::{Settings, Transport};
use crate::error::Fault;
use crate::gpu::GpuImports;
use crate::memory::grants::Grantee;
use crate::memory::id::{Id, MAX_ENTRIES};
use crate::memory::keys::PeerKeys;
use crate::memory::ledger::Ledger;
use crate::memory::recall::{PeerRecalls, Recalls};
use crate::memory::region::EngineId;
use crate::memory::window::Windows;
use crate::sync::words::Words;
use crate::transport::Caps;

/// The most rails to one peer, counting those that are down and not yet drained.
pub(crate) const MAX_RAILS: usize = 32;

/// How long a call at a limit waits for the revocations of grants that were dropped before it. A
/// test must not depend on how soon a poller gets a core.
const CATCH_UP: Duration = Duration::from_secs(if cfg!(test) { 5 } else { 1 });

/// The smallest inbox that keeps messages moving: the credit that is held back leaves room for the
/// longest message that is never cut into chunks.
pub(crate) const MIN_INBOX_BYTES: u32 = 4096;

/// The limits that an engine states in the handshake, and that its peer keeps to.
#[derive(Clone, Copy, Debug, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
pub(crate) struct Terms {
    pub inbox_bytes: u32,
    pub max_grants: u32,
    pub max_regions: u32,
    pub signals: u32,
    /// On verbs, no link gives credit for more slots of the message lane.
    pub message_slots: u32,
}

impl Terms {
    pub fn of(settings: &Settings) -> Self {
        let narrow = |value: usize| u32::try_from(value).unwrap_or(u32::MAX);
        Self {
            inbox_bytes: narrow(settings.inbox_bytes) & !7,
            max_grants: narrow(settings.max_grants),
            max_regions: narrow(settings.max_regions),
            signals: narrow(settings.signals),
            message_slots: settings.verbs.receive_depth.max(1),
        }
    }

    /// Each value with its setting's name, and what a peer may state for it.
    pub fn ranges(&self) -> [(&'static str, usize, RangeInclusive<usize>); 4] {
        [
            ("inbox_bytes", self.inbox_bytes as usize, MIN_INBOX_BYTES as usize..=1 << 30),
            ("verbs.receive_depth", self.message_slots as usize, 1..=4096),
            ("max_grants", self.max_grants as usize, 0..=MAX_ENTRIES),
            ("max_regions", self.max_regions as usize, 0..=MAX_ENTRIES),
        ]
    }
}

/// What the handshake settled.
#[derive(Clone, Debug)]
pub(crate) struct Introduction {
    /// Its index is below `max_peers`.
    pub id: Id,
    /// The worker that owns the peer's operations.
    pub home: usize,
    pub transport: Transport,
    /// What its links can do.
    pub caps: Caps,
    /// This engine's instance, and the peer's.
    pub instances: ([u8; 16], [u8; 16]),
    /// Random, and the same at both ends. Descriptors work only on the connection they name.
    pub connection: u64,
    /// The peer's, and valid.
    pub terms: Terms,
    /// For people: the peer's address.
    pub name: String,
}

/// One peer. The tables are backed only where they are used.
#[derive(Debug)]
pub(crate) struct PeerState {
    pub engine: EngineId,
    pub shared: Weak<Shared>,
    pub id: Id,
    pub home: usize,
    /// Whose protocol its connection follows. Users see [`current_transport`](Self::current_transport).
    pub transport: Transport,
    /// Those of `transport`.
    pub caps: Caps,
    /// Whether a TCP link stands in for its verbs links. Relaxed: the links that follow that one
    /// come in commands, and until then nothing else can carry a stripe.
    is_on_tcp: AtomicBool,
    pub instances: ([u8; 16], [u8; 16]),
    pub connection: u64,
    pub terms: Terms,
    pub name: String,
    /// The first cause of its loss.
    pub lost: OnceLock<Fault>,
    /// Our grants to it.
    pub ledger: Ledger,
    /// On verbs, by index: the last of its grants that it has revoked.
    pub revoked: Words,
    /// On shm, written by the control thread: our regions, by id. A window with `READ` says that
    /// the peer has mapped the region, and `Window::REFUSED` that it cannot.
    pub exported: Windows,
    /// On shm, written by the control thread: its regions by its ids, each as mapped here with
    /// `READ`, or `Window::REFUSED`. A GPU window's place is a GPU whose kernels reach it.
    pub imported: Windows,
    pub gpu_imports: GpuImports,
    /// On shm: how we take back what it copies from. Without this nothing is exported to it.
    pub recalls: Option<Arc<Recalls>>,
    /// Until the control thread has sent it to the peer.
    pub recalls_fd: Mutex<Option<OwnedFd>>,
    /// How it takes back what we copy from. Without this nothing is imported.
    pub peer_recalls: OnceLock<Arc<PeerRecalls>>,
    /// On verbs: its keys that no descriptor holds.
    pub keys: PeerKeys,
    pub counters: PeerCounters,
}

impl PeerState {
    pub fn new(shared: &Arc<Shared>, introduction: Introduction) -> Self {
        Self::build(shared, introduction, true)
    }

    /// Stands in for a lost peer of which nothing else is left.
    pub fn departed(shared: &Arc<Shared>, introduction: Introduction, cause: Fault) -> Self {
        let peer = Self { lost: cause.into(), ..Self::build(shared, introduction, false) };
        peer.ledger.close();
        peer
    }

    fn build(shared: &Arc<Shared>, introduction: Introduction, has_tables: bool) -> Self {
        let Introduction { id, home, transport, caps, instances, connection, terms, name } =
            introduction;
        let only_if =
            |is_used: bool, entries: usize| if has_tables && is_used { entries } else { 0 };
        let max_grants = only_if(true, shared.settings.max_grants);
        let recalls = (has_tables && caps.can_map).then(|| Recalls::new(max_grants));
        let recalls = recalls.transpose().unwrap_or_else(|error| {
            tracing::warn!(peer = name, %error, "all our memory takes the packed path to this peer");
            None
        });
        let (recalls, fd) = recalls.map(|(table, fd)| (Arc::new(table), fd)).unzip();
        Self {
            engine: shared.id,
            shared: Arc::downgrade(shared),
            lost: OnceLock::new(),
            is_on_tcp: AtomicBool::new(false),
            ledger: Ledger::new(max_grants, recalls.clone(), caps.writes_by_reading()),
            recalls,
            recalls_fd: Mutex::new(fd),
            peer_recalls: OnceLock::new(),
            revoked: Words::new(only_if(caps.has_rdma(), terms.max_grants as usize)),
            exported: Windows::new(only_if(caps.can_map, shared.settings.max_regions)),
            imported: Windows::new(only_if(caps.can_map, terms.max_regions as usize)),
            gpu_imports: GpuImports::new(
                only_if(caps.can_map, shared.settings.max_regions),
                only_if(caps.can_map, terms.max_regions as usize),
            ),
            keys: PeerKeys::default(),
            counters: PeerCounters::default(),
            id,
            home,
            transport,
            caps,
            instances,
            connection,
            terms,
            name,
        }
    }

    pub fn introduction(&self) -> Introduction {
        let Self { id, home, instances, connection, terms, .. } = *self;
        let (transport, caps) = (self.current_transport(), self.current_caps());
        Introduction {
            id,
            home,
            transport,
            caps,
            instances,
            connection,
            terms,
            name: self.name.clone(),
        }
    }

    #[inline]
    pub fn current_transport(&self) -> Transport {
        if self.is_on_tcp.load(Ordering::Relaxed) { Transport::Tcp } else { self.transport }
    }

    #[inline]
    pub fn current_caps(&self) -> Caps {
        if self.is_on_tcp.load(Ordering::Relaxed) { Caps::SLOTS } else { self.caps }
    }

    /// Makes its connection look again, after a change to what is exported, imported or granted.
    pub fn attend(&self) {
        self.shared.upgrade().inspect(|shared| shared.wakers[self.home].attend(self.id.index()));
    }

    pub fn set_on_tcp(&self, is_on_tcp: bool) {
        self.is_on_tcp.store(is_on_tcp, Ordering::Relaxed);
    }

    /// Whether the peer has told us that it revoked this grant of its own.
    #[inline]
    pub fn has_revoked(&self, grant: Id) -> bool {
        self.revoked.get(grant.index()) >= grant.0
    }
}

/// Limits count only what the caller holds, so a call that meets one does this and tries again.
pub(crate) fn catch_up<'a>(shared: &Shared, peers: impl IntoIterator<Item = &'a Arc<PeerState>>) {
    let start = Instant::now();
    for ledger in peers.into_iter().map(|peer| &peer.ledger) {
        ledger.catch_up(|grant| {
            let left = CATCH_UP.saturating_sub(start.elapsed());
            shared.wait_until(left, || ledger.is_quiet(grant) != Ok(false))
        });
        while ledger.is_releasing() && start.elapsed() < CATCH_UP {
            std::thread::yield_now();
        }
    }
}

/// What an engine shares outlives its workers, and they close every ledger as they go.
impl Grantee for PeerState {
    fn is_quiet(&self, grant: Id) -> Result<bool, Fault> {
        self.ledger.is_quiet(grant)
    }

    fn release(&self, grant: Id) {
        if self.ledger.is_quiet(grant) == Ok(false) {
            self.ledger.expect_release();
            self.revoke(grant);
        }
        self.ledger.collect();
    }

    fn revoke(&self, grant: Id) {
        if self.ledger.revoke_urgently(grant) {
            self.attend();
        }
    }

    fn wait_until_quiet(&self, grant: Id, timeout: Duration) -> Result<(), Fault> {
        if let Some(shared) = self.shared.upgrade() {
            // An engine that has leaked keeps even the connections that no worker came to see.
            let has_leaked = || shared.stopped.get() == Some(&Fault::Leaked);
            shared.wait_until(timeout, || self.ledger.is_quiet(grant) != Ok(false) || has_leaked());
            if has_leaked() {
                return Err(Fault::Leaked);
            }
        }
        self.ledger.is_quiet(grant)?.then_some(()).ok_or(Fault::TimedOut)
    }
}
