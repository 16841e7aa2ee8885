//! An engine with one peer, no thread and no clock. One test's thread owns it and steps its drivers.

use std::sync::Arc;

use super::arena::{ARENA_BYTES, Arena};
use crate::config::{Settings, Transport};
use crate::driver::Driver;
use crate::driver::hub::Hub;
use crate::driver::party::{Introduction, Party, Terms};
use crate::memory::id::Ids;
use crate::memory::keys::Keys;
use crate::memory::recall::PeerRecalls;
use crate::memory::region::{Keeper, Memory};
use crate::memory::segments::Segments;
use crate::memory::window::Spot;
use crate::memory::{Place, Region};
use crate::peer::{Closer, Peer};
use crate::poller::Pollers;
use crate::port::Port;
use crate::sync::lock;
use crate::transport::verbs::{Registration, Source, VerbsNic};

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
    pub nics: Vec<Arc<VerbsNic>>,
    pub drivers: usize,
    pub home: usize,
    pub may_sleep: bool,
}

pub(super) struct Stand {
    pub hub: Arc<Hub>,
    pub drivers: Vec<Driver>,
    pub party: Arc<Party>,
    pub peer: Peer,
    pub nics: Vec<Arc<VerbsNic>>,
    pollers: Arc<Pollers>,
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
    fn close(&self, _: &Party) {}
}

impl Stand {
    pub fn new(design: Design) -> Self {
        let Design { side, settings, peer_terms, transport, nics, drivers, home, may_sleep } =
            design;
        let (hub, drivers) = Hub::new(settings, nics.len(), &vec![may_sleep; drivers]).unwrap();
        let introduction = Introduction {
            id: Ids::new(1).take().unwrap(),
            home,
            transport,
            instances: ([side as u8; 16], [1 - side as u8; 16]),
            connection: 1,
            terms: peer_terms,
            name: format!("side {}", 1 - side),
        };
        let party = Arc::new(Party::new(&hub, introduction));
        hub.add_peer(&party).unwrap();
        Self {
            peer: Peer::new(Arc::clone(&party), Arc::clone(&hub), Arc::new(Unclosable)),
            pollers: Pollers::new(Arc::clone(&hub)),
            region_ids: Ids::new(hub.settings.max_regions),
            hub,
            drivers,
            party,
            nics,
        }
    }

    /// On shm: maps the table with which `lender` recalls its memory.
    pub fn borrow_from(&self, lender: &Self) {
        let fd = lock(&lender.party.recalls_fd).take().unwrap();
        let table = PeerRecalls::map(fd, lender.hub.settings.max_grants).unwrap();
        self.party.peer_recalls.set(Arc::new(table)).unwrap();
    }

    pub fn port(&self, depth: usize) -> Port {
        Port::new(&self.pollers, depth).unwrap()
    }

    /// All of an arena as one region. With `is_direct`, NICs reach it and a peer may borrow it.
    pub fn region(&mut self, arena: &Arc<Arena>, place: Place, is_direct: bool) -> Region {
        let nics = if is_direct { u64::MAX } else { 0 };
        Region::new(self.memory(arena, place, nics, &[0, ARENA_BYTES as u64]))
    }

    /// The arena from the first of these offsets to the last, with a segment between each two.
    /// `nics` has a bit for each NIC that takes it, and with any bit set a peer may borrow it.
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
            engine: self.hub.id,
            fork: self.hub.fork,
            id: self.region_ids.take().unwrap(),
            start: Spot { address: ranges[0].0, place },
            segments: Segments::new(&ranges).filter(|_| ranges.len() > 1),
            len: edges[edges.len() - 1] - edges[0],
            writable: true,
            lendable: nics != 0,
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
        // Queued commands and notices hold the hub's own mailboxes.
        self.drivers.clear();
        self.hub.discard();
    }
}
