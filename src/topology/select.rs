//! From a selector to the ports that it picks.

use std::fmt;

use serde::Serialize;

use super::machine::{GpuDevice, NicDevice, Topology};
use super::pci::{Distance, Place};
use crate::config::{Nic, Selector, nearest};
use crate::error::{Error, ErrorKind, Result};
use crate::memory::keys::MAX_NICS;
use crate::sys::verbs::{PortInfo, PortState};

/// The most ports that a selector picks, unless it names them or they lie beside GPUs.
pub(super) const MAX_PORTS: usize = 8;

/// One port of one NIC. It prints as `mlx5_0:1`.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize)]
#[non_exhaustive]
pub struct NicPort {
    /// The device's name.
    pub name: String,
    /// The port's number, counted from 1.
    pub port: u8,
}

impl fmt::Display for NicPort {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&format!("{}:{}", self.name, self.port))
    }
}

#[derive(Clone, Copy)]
pub(super) struct Candidate<'a> {
    pub nic: &'a NicDevice,
    port: &'a PortInfo,
}

impl PartialEq for Candidate<'_> {
    fn eq(&self, other: &Self) -> bool {
        std::ptr::eq(self.port, other.port)
    }
}

impl Candidate<'_> {
    pub fn id(&self) -> NicPort {
        NicPort { name: self.nic.info.name.clone(), port: self.port.number }
    }

    /// The slowest link from the wire to `end`, negated and rounded so that less is better.
    fn slowness(&self, end: &Place) -> i64 {
        let rate = Some(self.port.rate_gbps).filter(|&rate| rate > 0.0).unwrap_or(1.0);
        -(rate.min(self.nic.place.slowest_link_gbps(end)).round() as i64)
    }

    /// Less is nearer.
    pub fn remoteness(&self, gpu: &Place) -> (Distance, i64) {
        (gpu.distance(&self.nic.place), self.slowness(gpu))
    }
}

impl Topology {
    /// The ports that a selector picks here. `shm` and `tcp` pick none, and so do `auto`, `gpu:N`
    /// and `cpu:N` where no port is usable.
    ///
    /// # Errors
    /// [`ErrorKind::NoDevice`] if a named device, port, GPU or NUMA node is not there, or a named
    /// device has no active port; [`ErrorKind::Unsupported`] if the engine cannot drive it.
    pub fn select(&self, nic: &Nic) -> Result<Vec<NicPort>> {
        let mut ports = Vec::new();
        for selector in &nic.selectors {
            for port in self.pick(selector)?.iter().map(Candidate::id) {
                if !ports.contains(&port) {
                    ports.push(port);
                }
            }
        }
        Ok(ports)
    }

    pub(super) fn pick(&self, selector: &Selector) -> Result<Vec<Candidate<'_>>> {
        let ports = match *selector {
            Selector::Shm | Selector::Tcp => Vec::new(),
            Selector::Device { ref name, port } => return self.named(selector, name, port),
            Selector::Auto => self.usable(),
            Selector::Gpu(ordinal) => share(self.usable(), &self.gpu(ordinal)?.place, &self.rivals),
            Selector::Cpu(node) => {
                self.check_node(node)?;
                best(self.usable(), |port| port.nic.numa_node != Some(node))
            }
        };
        Ok(self.thin(ports))
    }

    /// Of many ports, keeps those beside GPUs: the others are for storage and management, whatever
    /// their speed. Where there are none such, it keeps the fastest.
    fn thin<'a>(&self, mut ports: Vec<Candidate<'a>>) -> Vec<Candidate<'a>> {
        if ports.len() <= MAX_PORTS {
            return ports;
        }
        let beside = |gpu: &Place| {
            let mut nearest = best(ports.clone(), |port| port.remoteness(gpu));
            nearest.retain(|port| gpu.distance(&port.nic.place) < Distance::SameNode);
            nearest
        };
        let beside = Vec::from_iter(self.bus_gpus.iter().flat_map(beside));
        ports.retain(|port| beside.is_empty() || beside.contains(port));
        // A virtual machine may hide the PCI tree, and still give each GPU several NICs.
        let most = match self.bus_gpus.len() {
            gpus if gpus > 0 && (!beside.is_empty() || ports.len() >= 2 * gpus) => MAX_NICS,
            _ => MAX_PORTS,
        };
        while ports.len() > most {
            let slowest = (0..ports.len()).max_by_key(|&at| ports[at].slowness(&Place::default()));
            ports.remove(slowest.unwrap_or_default());
        }
        ports
    }

    fn usable(&self) -> Vec<Candidate<'_>> {
        let mut ports = self.working();
        ports.retain(|one| self.filter.admits(&one.nic.info.name, one.port.number));
        ports
    }

    /// Whatever the filter says.
    pub(super) fn working(&self) -> Vec<Candidate<'_>> {
        let ports = self.nics.iter().flat_map(ports_of);
        ports.filter(|port| obstacle(port).is_none()).collect()
    }

    /// Why no port is usable.
    pub(super) fn why_none(&self) -> String {
        let working = Vec::from_iter(self.working().iter().map(|port| port.id().to_string()));
        if !working.is_empty() && self.usable().is_empty() {
            return format!(
                "verbs.filter is {} (NCCL_IB_HCA and MC_TE_FILTERS set it too), which leaves out {}",
                self.filter,
                working.join(", ")
            );
        }
        let obstacles = || {
            let all: Vec<_> = self.nics.iter().map(|nic| why_not(nic, ports_of(nic))).collect();
            all.join("; ")
        };
        self.no_nic.clone().unwrap_or_else(obstacles)
    }

    pub(super) fn gpu(&self, ordinal: usize) -> Result<&GpuDevice> {
        self.gpus.iter().find(|gpu| gpu.info.ordinal as usize == ordinal).ok_or_else(|| {
            let cause = self.no_gpu.clone().unwrap_or_else(|| {
                let last = self.gpus.len().saturating_sub(1);
                format!(
                    "the last GPU that this process sees is gpu:{last}; check CUDA_VISIBLE_DEVICES"
                )
            });
            missing(&Selector::Gpu(ordinal), cause)
        })
    }

    fn check_node(&self, node: usize) -> Result<()> {
        if self.numa_nodes.iter().any(|known| known.number == node) {
            return Ok(());
        }
        let nodes: Vec<_> = self.numa_nodes.iter().map(|node| node.number.to_string()).collect();
        let cause = format!("this machine's NUMA nodes are {}", nodes.join(", "));
        Err(missing(&Selector::Cpu(node), cause))
    }

    pub(super) fn device(&self, selector: &Selector, name: &str) -> Result<&NicDevice> {
        let exact = self.nics.iter().find(|nic| nic.info.name == name);
        let loose = || self.nics.iter().find(|nic| nic.info.name.eq_ignore_ascii_case(name));
        exact.or_else(loose).ok_or_else(|| {
            let names: Vec<_> = self.nics.iter().map(|nic| nic.info.name.as_str()).collect();
            let on_interface = self.nics.iter().find(|nic| {
                let mut gids = nic.info.ports.iter().flat_map(|port| &port.gids);
                gids.any(|gid| gid.netdev.as_deref() == Some(name))
            });
            let words = ["auto", "shm", "tcp"].into_iter();
            let slips = words.filter(|word| strsim::osa_distance(&name.to_lowercase(), word) == 1);
            let guess = on_interface
                .map(|nic| nic.info.name.as_str())
                .or_else(|| nearest(name, names.iter().copied().chain(slips)));
            let guess = guess.map(|guess| format!(", and the nearest is `{guess}`"));
            let known = self.no_nic.clone().unwrap_or(format!("there are {}", names.join(", ")));
            let cause = format!("there is no such device{}; {known}", guess.unwrap_or_default());
            missing(selector, cause)
        })
    }

    fn named(
        &self,
        selector: &Selector,
        name: &str,
        port: Option<u8>,
    ) -> Result<Vec<Candidate<'_>>> {
        let nic = self.device(selector, name)?;
        if let Some(why) = &nic.info.unsupported {
            return Err(Error::new(ErrorKind::Unsupported, format!("select {selector}"), why));
        }
        let wanted = || ports_of(nic).filter(|one| port.is_none_or(|port| port == one.port.number));
        let usable: Vec<_> = wanted().filter(|port| obstacle(port).is_none()).collect();
        if wanted().next().is_none() {
            Err(missing(selector, format!("the device's last port is {}", nic.info.ports.len())))
        } else if usable.is_empty() {
            Err(missing(selector, why_not(nic, wanted())))
        } else {
            Ok(usable)
        }
    }
}

fn missing(selector: &Selector, cause: String) -> Error {
    Error::new(ErrorKind::NoDevice, format!("select {selector}"), cause)
}

fn ports_of(nic: &NicDevice) -> impl Iterator<Item = Candidate<'_>> {
    nic.info.ports.iter().map(move |port| Candidate { nic, port })
}

/// What keeps a port from use, with the remedy.
fn obstacle(candidate: &Candidate<'_>) -> Option<String> {
    let Candidate { nic, port } = candidate;
    nic.info.unsupported.clone().or_else(|| match port.state {
        PortState::Active if port.chosen_gid.is_some() => None,
        PortState::Active => Some("has no GID (give its network interface an address)".into()),
        PortState::Down => Some("is down (check the cable and the network interface)".into()),
        state => Some(format!("is in state {state} (check that a subnet manager runs)")),
    })
}

fn why_not<'a>(nic: &NicDevice, ports: impl Iterator<Item = Candidate<'a>>) -> String {
    if let Some(why) = &nic.info.unsupported {
        return format!("{}: {why}", nic.info.name);
    }
    let reasons = ports.filter_map(|port| Some(format!("{} {}", port.id(), obstacle(&port)?)));
    reasons.collect::<Vec<_>>().join("; ")
}

/// The ports nearest to a GPU, shared out among the rivals that have the same ones, and as near.
pub(super) fn share<'a>(
    ports: Vec<Candidate<'a>>,
    gpu: &Place,
    rivals: &[Place],
) -> Vec<Candidate<'a>> {
    let nearest = |gpu: &Place| {
        let nearest = best(ports.clone(), |port| port.remoteness(gpu));
        (nearest.first().map(|port| gpu.distance(&port.nic.place)), nearest)
    };
    let own = nearest(gpu);
    let tied: Vec<_> = rivals.iter().filter(|rival| nearest(rival) == own).collect();
    // A GPU that sysfs does not show has no turn that other processes would agree on.
    let turn = tied.iter().position(|it| it.address().is_some() && it.address() == gpu.address());
    let (_, ports) = own;
    let Some(turn) = turn.filter(|_| !ports.is_empty()) else { return ports };
    let [start, end] = [turn, turn + 1].map(|turn| turn * ports.len() / tied.len());
    ports[start..end.max(start + 1)].to_vec()
}

/// Keeps the ports that tie for the least key.
fn best<'a, K: Ord>(
    mut ports: Vec<Candidate<'a>>,
    key: impl Fn(&Candidate<'a>) -> K,
) -> Vec<Candidate<'a>> {
    let least = ports.iter().map(&key).min();
    ports.retain(|port| Some(key(port)) == least);
    ports
}
