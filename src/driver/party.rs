//! What every thread knows of one peer.

use std::ops::RangeInclusive;
use std::os::fd::OwnedFd;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, OnceLock, Weak};

use super::counters::PeerCounters;
use super::hub::Hub;
use crate::config::{Settings, Transport};
use crate::error::Fault;
use crate::memory::id::{Id, MAX_ENTRIES};
use crate::memory::keys::PeerKeys;
use crate::memory::ledger::Ledger;
use crate::memory::recall::{PeerRecalls, Recalls};
use crate::memory::region::EngineId;
use crate::memory::window::Windows;
use crate::sync::words::Words;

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
    /// The driver that owns the peer's operations.
    pub home: usize,
    pub transport: Transport,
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
pub(crate) struct Party {
    pub engine: EngineId,
    pub(super) hub: Weak<Hub>,
    pub id: Id,
    pub home: usize,
    /// Whose protocol its session follows. Users see [`current_transport`](Self::current_transport).
    pub transport: Transport,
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
    pub lent: Windows,
    /// On shm, written by the control thread: its regions by its ids, each as mapped here with
    /// `READ`, or `Window::REFUSED`. A GPU window's place is a GPU whose kernels reach it.
    pub borrowed: Windows,
    /// On shm: how we take back what it copies from. Without this nothing is lent to it.
    pub recalls: Option<Arc<Recalls>>,
    /// Until the control thread has sent it to the peer.
    pub recalls_fd: Mutex<Option<OwnedFd>>,
    /// How it takes back what we copy from. Without this nothing is borrowed.
    pub peer_recalls: OnceLock<Arc<PeerRecalls>>,
    /// On verbs: its keys that no descriptor holds.
    pub keys: PeerKeys,
    pub counters: PeerCounters,
}

impl Party {
    pub fn new(hub: &Arc<Hub>, introduction: Introduction) -> Self {
        Self::build(hub, introduction, true)
    }

    /// Stands in for a lost peer of which nothing else is left.
    pub fn departed(hub: &Arc<Hub>, introduction: Introduction, cause: Fault) -> Self {
        let party = Self { lost: cause.into(), ..Self::build(hub, introduction, false) };
        party.ledger.close();
        party
    }

    fn build(hub: &Arc<Hub>, introduction: Introduction, has_tables: bool) -> Self {
        let Introduction { id, home, transport, instances, connection, terms, name } = introduction;
        let only_on =
            |wanted, entries: usize| if has_tables && transport == wanted { entries } else { 0 };
        let max_grants = only_on(transport, hub.settings.max_grants);
        let recalls = (has_tables && transport == Transport::Shm).then(|| Recalls::new(max_grants));
        let recalls = recalls.transpose().unwrap_or_else(|error| {
            tracing::warn!(peer = name, %error, "all our memory takes the packed path to this peer");
            None
        });
        let (recalls, fd) = recalls.map(|(table, fd)| (Arc::new(table), fd)).unzip();
        Self {
            engine: hub.id,
            hub: Arc::downgrade(hub),
            lost: OnceLock::new(),
            is_on_tcp: AtomicBool::new(false),
            ledger: Ledger::new(max_grants, recalls.clone()),
            recalls,
            recalls_fd: Mutex::new(fd),
            peer_recalls: OnceLock::new(),
            revoked: Words::new(only_on(Transport::Verbs, terms.max_grants as usize)),
            lent: Windows::new(only_on(Transport::Shm, hub.settings.max_regions)),
            borrowed: Windows::new(only_on(Transport::Shm, terms.max_regions as usize)),
            keys: PeerKeys::default(),
            counters: PeerCounters::default(),
            id,
            home,
            transport,
            instances,
            connection,
            terms,
            name,
        }
    }

    pub fn introduction(&self) -> Introduction {
        let Self { id, home, instances, connection, terms, .. } = *self;
        let transport = self.current_transport();
        Introduction { id, home, transport, instances, connection, terms, name: self.name.clone() }
    }

    #[inline]
    pub fn current_transport(&self) -> Transport {
        if self.is_on_tcp.load(Ordering::Relaxed) { Transport::Tcp } else { self.transport }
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
