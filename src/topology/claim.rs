//! Chooses cores that no other engine of this host polls on.
//!
//! A claim is a name in the abstract socket namespace. It needs no file and no permission, and the
//! kernel frees it when its process dies. Claims are advice: an engine that gets none still starts.

use std::hash::{DefaultHasher, Hash, Hasher};
use std::net::Shutdown;
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixDatagram};

use super::cores;
use super::machine::Topology;
use crate::sys::os::fork::CloseOnFork;

/// How many engines may claim one core. Later rounds keep an overfull host evenly loaded.
const ROUNDS: usize = 8;
/// Where launchers put a process's number on its host.
const RANK_VARIABLES: [&str; 4] =
    ["LOCAL_RANK", "OMPI_COMM_WORLD_LOCAL_RANK", "MPI_LOCALRANKID", "SLURM_LOCALID"];

/// The cores that one engine holds, until this is dropped.
#[derive(Debug)]
pub(super) struct Claims {
    namespace: String,
    /// Where the search starts. Engines in different network namespaces cannot see each other's
    /// claims, so they start in different places.
    turn: usize,
    /// The core that the calling thread is pinned to, which is the last resort.
    callers_core: Option<usize>,
    /// Each with the core that it is for.
    held: Vec<(usize, CloseOnFork<UnixDatagram>)>,
    chosen: usize,
}

impl Claims {
    pub fn of_this_process() -> Self {
        let rank = RANK_VARIABLES.iter().find_map(|name| std::env::var(name).ok()?.parse().ok());
        let turn = rank.unwrap_or_else(|| {
            let mut hasher = DefaultHasher::new();
            std::fs::read_link("/proc/self/ns/net").ok().hash(&mut hasher);
            hasher.finish() as u16
        });
        let callers_core = <[usize; 1]>::try_from(cores::of_this_thread()).ok().map(|[core]| core);
        Self { callers_core, ..Self::new("spinlane", turn.into()) }
    }

    pub fn new(namespace: &str, turn: usize) -> Self {
        Self { namespace: namespace.into(), turn, callers_core: None, held: Vec::new(), chosen: 0 }
    }

    /// Keeps other engines' choices off a core that the user named.
    pub fn take(&mut self, topology: &Topology, core: usize) {
        self.claim_physical(topology, core);
        (0..ROUNDS).any(|round| self.claim_core(core, round));
    }

    pub fn release(&mut self, core: usize) {
        self.held.retain(|&(held, _)| held != core);
    }

    /// Chooses a core for one of this engine's `pollers`, on `node` if it can.
    pub fn choose(
        &mut self,
        topology: &Topology,
        node: Option<usize>,
        pollers: usize,
    ) -> Option<usize> {
        let is_near = |&core: &usize| topology.is_near(core, node);
        let (near, far): (Vec<_>, Vec<_>) =
            topology.allowed_cores.iter().copied().partition(is_near);
        let tiers = [near, far].map(|cores| self.in_turn(topology, cores, pollers));
        self.chosen += 1;
        for tier in &tiers {
            let whole = tier.iter().find(|&&core| {
                Some(core) != self.callers_core
                    && self.claim_physical(topology, core)
                    && self.claim_core(core, 0)
            });
            if let Some(&core) =
                whole.or_else(|| tier.iter().find(|&&core| self.claim_core(core, 0)))
            {
                return Some(core);
            }
        }
        let tier = tiers.iter().find(|tier| !tier.is_empty())?;
        let mut later = (1..ROUNDS).flat_map(|round| tier.iter().map(move |&core| (core, round)));
        let shared = later.find(|&(core, round)| self.claim_core(core, round));
        let by_process = tier[(std::process::id() as usize + self.chosen) % tier.len()];
        Some(shared.map_or(by_process, |(core, _)| core))
    }

    /// One core of each physical core comes first, from the top, since core 0 gets the most
    /// housekeeping.
    fn in_turn(&self, topology: &Topology, cores: Vec<usize>, pollers: usize) -> Vec<usize> {
        let mut seen = std::collections::HashSet::new();
        let (mut firsts, siblings): (Vec<_>, Vec<_>) =
            cores.into_iter().partition(|core| seen.insert(topology.physical.get(core)));
        firsts.reverse();
        let start = (self.turn * pollers).checked_rem(firsts.len()).unwrap_or(0);
        firsts.rotate_left(start);
        firsts.extend(siblings);
        firsts.sort_by_key(|&core| Some(core) == self.callers_core);
        firsts
    }

    fn claim_physical(&mut self, topology: &Topology, core: usize) -> bool {
        self.claim(core, &format!("physical/{}", topology.physical.get(&core).unwrap_or(&core)))
    }

    fn claim_core(&mut self, core: usize, round: usize) -> bool {
        self.claim(core, &format!("core/{core}/{round}"))
    }

    fn claim(&mut self, core: usize, name: &str) -> bool {
        let bound = SocketAddr::from_abstract_name(format!("{}/{name}", self.namespace))
            .and_then(|address| CloseOnFork::open(|| UnixDatagram::bind_addr(&address)));
        let Ok(socket) = bound else { return false };
        // Nothing reads the socket, so let nothing queue on it. The claim holds either way.
        let _ = socket.shutdown(Shutdown::Read);
        self.held.push((core, socket));
        true
    }
}
