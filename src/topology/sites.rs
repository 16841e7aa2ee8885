//! Where memory lies, as far as the choice of NICs goes, and what each NIC costs it.
//!
//! A *site* is a GPU or a NUMA node for which some of an engine's NICs are nearer than others. The
//! engine numbers its sites from 1. It tells each peer the costs, and a descriptor names its site.

use std::sync::OnceLock;

use serde::{Deserialize, Serialize};

use super::machine::Topology;
use super::pci::{Distance, Place};
use super::select::{Candidate, MAX_PORTS, NicPort, share};
pub(crate) use crate::memory::Site;
use crate::sys::{cuda, os};

/// Of memory to which every NIC is as near, or whose place is unknown.
pub(crate) const ANYWHERE: Site = 0;

/// A descriptor has six bits for one.
pub(crate) const MAX_SITES: usize = 63;

/// A host's memory is a little slower from the other socket, and a GPU's several times, even
/// through the CPU of its own. So where only one end of a link can be near, it is the GPU's.
const HOST_ACROSS_NODES: u8 = 3;

/// How many pages of host memory are asked for their node.
const SAMPLES: u64 = 16;

/// By site, from 1: what it costs to reach its memory through one NIC. The nearest cost 0.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Costs(pub Vec<u8>);

impl Costs {
    /// The memory is not even registered with the NIC.
    pub const OUT_OF_REACH: u8 = u8::MAX;

    #[inline]
    pub fn of(&self, site: Site) -> u8 {
        self.0.get(usize::from(site).wrapping_sub(1)).copied().unwrap_or(0)
    }
}

/// The sites of one engine. Any cold thread may use it.
#[derive(Clone, Debug, Default)]
pub(crate) struct Sites {
    /// By PCI address.
    gpus: Vec<(String, Site)>,
    nodes: Vec<(usize, Site)>,
    /// Those of the first memory that the engine had on a GPU, and on the host.
    first: [OnceLock<Site>; 2],
}

#[cfg(test)]
thread_local! {
    /// Memory that this thread registers counts as lying there.
    pub(crate) static PRETEND: std::cell::Cell<Option<Site>> = const { std::cell::Cell::new(None) };
}

impl Sites {
    /// With the costs of each of these NICs. It needs no CUDA, since sysfs shows every GPU.
    pub(super) fn find(topology: &Topology, nics: &[NicPort]) -> (Self, Vec<Costs>) {
        let working = topology.working();
        let port_of = |nic: &NicPort| working.iter().copied().find(|port| port.id() == *nic);
        let ports = Vec::from_iter(nics.iter().filter_map(port_of));
        let mut rows: Vec<Vec<u8>> = Vec::new();
        let mut number = |row: Vec<u8>| {
            if row.iter().all(|&cost| cost == row[0]) {
                return None;
            }
            let at = rows.iter().position(|known| *known == row).or_else(|| {
                (rows.len() < MAX_SITES).then(|| rows.push(row)).map(|()| rows.len() - 1)
            });
            at.map(|at| at as Site + 1)
        };
        // Fewer NICs than GPUs may be one rank's own.
        let rivals = if ports.len() < topology.bus_gpus.len() { &[] } else { &topology.rivals[..] };
        let gpu_site = |gpu: &Place| {
            Some((gpu.address()?.to_owned(), number(costs_of_gpu(&ports, gpu, rivals))?))
        };
        let gpus = topology.bus_gpus.iter().filter_map(gpu_site).collect();
        let node_site = |node: usize| {
            let is_far = |port: &Candidate<'_>| port.nic.numa_node.is_some_and(|own| own != node);
            let costs = ports.iter().map(|port| u8::from(is_far(port)) * HOST_ACROSS_NODES);
            Some((node, number(costs.collect())?))
        };
        let nodes = topology.numa_nodes.iter().map(|node| node.number).filter_map(node_site);
        let nodes = nodes.collect();
        let costs = |nic| Costs(rows.iter().map(|row: &Vec<u8>| row[nic]).collect());
        (Self { gpus, nodes, ..Self::default() }, (0..ports.len()).map(costs).collect())
    }

    pub fn are_none(&self) -> bool {
        self.gpus.is_empty() && self.nodes.is_empty()
    }

    pub fn of_gpu(&self, ordinal: u32) -> Site {
        if self.gpus.is_empty() {
            return ANYWHERE;
        }
        cuda::describe(ordinal).map_or(ANYWHERE, |gpu| self.at_address(&gpu.pci_address))
    }

    pub fn at_address(&self, pci_address: &str) -> Site {
        self.gpus.iter().find(|(at, _)| at == pci_address).map_or(ANYWHERE, |&(_, site)| site)
    }

    pub fn of_node(&self, node: usize) -> Site {
        self.nodes.iter().find(|&&(at, _)| at == node).map_or(ANYWHERE, |&(_, site)| site)
    }

    /// Of host memory that has pages. If they lie on several nodes, any NIC will do.
    pub fn of_host(&self, ranges: &[(u64, u64)]) -> Site {
        #[cfg(test)]
        if let Some(site) = PRETEND.get() {
            return site;
        }
        if self.nodes.is_empty() {
            return ANYWHERE;
        }
        let sample = |number: u64| {
            // Steps of the golden ratio fall in with no stride of interleaved pages.
            let fraction = u128::from(number.wrapping_mul(0x9e37_79b9_7f4a_7c15));
            let (address, len) = ranges[(ranges.len() as u64 * number / SAMPLES) as usize];
            os::numa::node_of(address + ((fraction * u128::from(len)) >> 64) as u64)
        };
        let node = sample(0).filter(|&node| (1..SAMPLES).all(|it| sample(it) == Some(node)));
        node.map_or(ANYWHERE, |node| self.of_node(node))
    }

    /// The engine has memory there.
    pub fn note(&self, site: Site, is_on_gpu: bool) {
        if site != ANYWHERE {
            self.first[usize::from(!is_on_gpu)].get_or_init(|| site);
        }
    }

    /// Where the first link to a new peer should be near to.
    pub fn home(&self) -> Site {
        self.first.iter().find_map(OnceLock::get).copied().unwrap_or(ANYWHERE)
    }
}

fn costs_of_gpu(ports: &[Candidate<'_>], gpu: &Place, rivals: &[Place]) -> Vec<u8> {
    let own = share(ports.to_vec(), gpu, rivals);
    let cost = |port: &Candidate<'_>| match gpu.distance(&port.nic.place) {
        _ if own.contains(port) => 0,
        Distance::SameSwitch => 1,
        Distance::SeveralBridges => 2,
        Distance::SameNode | Distance::Unknown => 4,
        Distance::AcrossNodes => 16,
    };
    let mut costs = Vec::from_iter(ports.iter().map(cost));
    // A registration takes time and room on its NIC, and so many are enough to fall back on.
    let first = costs.iter().position(|&cost| cost == 0).unwrap_or(0);
    let mut by_cost = Vec::from_iter(0..costs.len());
    by_cost.sort_by_key(|&nic| (costs[nic], nic ^ first));
    by_cost
        .into_iter()
        .skip(MAX_PORTS.max(own.len()))
        .for_each(|nic| costs[nic] = Costs::OUT_OF_REACH);
    costs
}
