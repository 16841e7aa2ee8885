//! An engine with one peer, no thread and no clock. One test's thread owns it and steps its pollers.

use std::sync::Arc;

use super::arena::{ARENA_BYTES, Arena};
use crate::config::{Idle, Settings, Transport};
use crate::memory::id::Ids;
use crate::memory::keys::Keys;
use crate::memory::recall::PeerRecalls;
use crate::memory::region::{Keeper, Memory};
use crate::memory::segments::Segments;
use crate::memory::{Place, Region, Spot};
use crate::peer::{Closer, Peer};
use crate::port::Port;
use crate::shared::{Introduction, PeerState, Terms};
use crate::sync::lock;
use crate::transport::{Caps, Nic, Registration, Source, rc};
use crate::worker::Poller;
use crate::worker::Pollers;
use crate::worker::Workers;

/// The one GPU of a stand.
pub(super) const GPU: Place = Place::Gpu(0);

/// Small tables, so that a stand is quick to make.
pub(super) fn settings() -> Settings {
    Settings { max_peers: 1, max_grants: 8, max_regions: 8, signals: 256, ..Settings::default() }
}

/// How a stand is built.
pub(super) struct Design {
    /// 0 or 1.
    pub side: usize,
    pub settings: Settings,
    pub peer_terms: Terms,
    pub transport: Transport,
    pub nics: Vec<Arc<dyn Nic>>,
    pub pollers: usize,
    pub home: usize,
    pub idle: Idle,
}

pub(super) struct Stand {
    pub workers: Arc<Workers>,
    pub pollers: Vec<Poller>,
    pub state: Arc<PeerState>,
    pub peer: Peer,
    pub nics: Vec<Arc<dyn Nic>>,
    threads: Arc<Pollers>,
    region_ids: Ids,
}

/// What a memory holds on to, in the order in which it lets go.
struct Kept {
    _registrations: Vec<Registration>,
    _arena: Arc<Arena>,
}

impl Keeper for Kept {}

struct Unclosable;

impl Closer for Unclosable {
    fn close(&self, _: &PeerState) {}
}

impl Stand {
    pub fn new(design: Design) -> Self {
        let Design { side, settings, peer_terms, transport, nics, pollers, home, idle } = design;
        let (may_sleep, spin) = (vec![idle == Idle::Sleep; pollers], settings.spin);
        let (workers, made) = Workers::new(settings, nics.len(), &may_sleep).unwrap();
        let pollers = made.into_iter().map(|worker| Poller::new(worker, idle, spin)).collect();
        let caps = match transport {
            Transport::Verbs if nics.is_empty() => Caps::of_nics(&[rc::CAPS]),
            Transport::Verbs => Caps::of_nics(&Vec::from_iter(nics.iter().map(|nic| nic.caps()))),
            Transport::Shm => Caps::MAPPED,
            _ => Caps::SLOTS,
        };
        let introduction = Introduction {
            id: Ids::new(1).take().unwrap(),
            home,
            transport,
            caps,
            instances: ([side as u8; 16], [1 - side as u8; 16]),
            connection: 1,
            terms: peer_terms,
            name: format!("side {}", 1 - side),
        };
        let state = Arc::new(PeerState::new(&workers.shared, introduction));
        workers.add_peer(&state).unwrap();
        Self {
            peer: Peer::new(Arc::clone(&state), Arc::clone(&workers), Arc::new(Unclosable)),
            threads: Pollers::new(Arc::clone(&workers), workers.wakers.len()),
            region_ids: Ids::new(workers.settings.max_regions),
            workers,
            pollers,
            state,
            nics,
        }
    }

    /// On shm: maps the table with which `exporter` recalls its memory.
    pub fn import_from(&self, exporter: &Self) {
        let fd = lock(&exporter.state.recalls_fd).take().unwrap();
        let table = PeerRecalls::map(fd, exporter.workers.settings.max_grants).unwrap();
        self.state.peer_recalls.set(Arc::new(table)).unwrap();
    }

    pub fn port(&self, depth: usize) -> Port {
        Port::new(&self.threads, depth).unwrap()
    }

    /// All of an arena as one region. With `is_direct`, NICs reach it and a peer may import it.
    pub fn region(&mut self, arena: &Arc<Arena>, place: Place, is_direct: bool) -> Region {
        let nics = if is_direct { u64::MAX } else { 0 };
        Region::new(self.memory(arena, place, nics, &[0, ARENA_BYTES as u64]))
    }

    /// The arena from the first of these offsets to the last, with a segment between each two.
    /// `nics` has a bit for each NIC that takes it, and with any bit set a peer may import it.
    pub fn memory(
        &mut self,
        arena: &Arc<Arena>,
        place: Place,
        nics: u64,
        edges: &[u64],
    ) -> Arc<Memory> {
        let range = |two: &[u64]| (arena.address() + two[0], two[1] - two[0]);
        let ranges: Vec<_> = edges.windows(2).map(range).collect();
        let [lkeys, rkeys] = [(); 2].map(|()| Keys::new(self.nics.len(), ranges.len()));
        let mut registrations = Vec::new();
        for (index, nic) in self.nics.iter().enumerate().filter(|(index, _)| nics & 1 << index != 0)
        {
            let register = |&(address, len)| {
                // SAFETY: The memory's keeper holds the arena for longer than the registration.
                unsafe { nic.register(Source::Host { address, len }, true, true) }.unwrap()
            };
            let made: Vec<_> = ranges.iter().map(register).collect();
            lkeys.set(index, made.iter().map(|each| each.local().key));
            rkeys.set(index, made.iter().map(|each| each.remote().key));
            registrations.extend(made);
        }
        Arc::new(Memory {
            engine: self.workers.id,
            fork: self.workers.fork,
            id: self.region_ids.take().unwrap(),
            start: Spot { address: ranges[0].0, place },
            site: crate::topology::ANYWHERE,
            segments: Segments::new(&ranges).filter(|_| ranges.len() > 1),
            mrs: None,
            len: edges[edges.len() - 1] - edges[0],
            writable: true,
            exportable: nics != 0,
            lkeys,
            rkeys,
            refusal: None,
            grants: Default::default(),
            keeper: Box::new(Kept { _registrations: registrations, _arena: Arc::clone(arena) }),
        })
    }
}

impl Drop for Stand {
    fn drop(&mut self) {
        // Queued commands and notices hold the engine's own wakers.
        self.pollers.clear();
        self.workers.discard();
    }
}
