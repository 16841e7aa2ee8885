//! Where a device sits in the PCI tree, and how far apart two devices are.

use std::fmt;
use std::path::{Path, PathBuf};

use serde::Serialize;

use super::{list, read};

/// How far apart two devices are. Nearer compares as less.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Distance {
    /// They hang on one PCI switch.
    SameSwitch,
    /// Several PCI bridges lie between them, but no CPU.
    SeveralBridges,
    /// Their traffic crosses the CPU, within one NUMA node.
    SameNode,
    /// Their traffic crosses the link between NUMA nodes.
    AcrossNodes,
    /// One of them has no PCI address, or no NUMA node where the other has one.
    Unknown,
}

impl fmt::Display for Distance {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::SameSwitch => "switch",
            Self::SeveralBridges => "bridges",
            Self::SameNode => "node",
            Self::AcrossNodes => "across",
            Self::Unknown => "unknown",
        })
    }
}

/// A device's place in the tree. The default stands for a device with no PCI address.
#[derive(Clone, Debug, Default, PartialEq)]
pub(super) struct Place {
    /// From the root port down to the device itself.
    hops: Vec<Hop>,
    pub numa_node: Option<usize>,
}

#[derive(Clone, Debug, PartialEq)]
struct Hop {
    address: String,
    link_gbps: f64,
}

impl Place {
    pub fn of_nic(sysfs: &Path, name: &str) -> Self {
        let device = sysfs.join("class/infiniband").join(name).join("device");
        Self::read(&device, "current_link_speed")
    }

    /// An idle GPU slows its link to save power, so what counts is the speed that it can reach.
    pub fn of_gpu(sysfs: &Path, address: &str) -> Self {
        Self::read(&sysfs.join("bus/pci/devices").join(address), "max_link_speed")
    }

    /// Every NVIDIA GPU on the bus, whether or not this process may use it.
    pub fn of_all_gpus(sysfs: &Path) -> Vec<Self> {
        let is_gpu = |device: &PathBuf| {
            read(device.join("vendor")).is_some_and(|vendor| vendor == "0x10de")
                && read(device.join("class")).is_some_and(|class| class.starts_with("0x03"))
        };
        let mut gpus = Vec::from_iter(list(sysfs.join("bus/pci/devices")).filter(is_gpu));
        gpus.sort();
        gpus.iter().map(|device| Self::read(device, "max_link_speed")).collect()
    }

    fn read(link: &Path, speed_file: &str) -> Self {
        let Ok(device) = link.canonicalize() else { return Self::default() };
        let mut place = Self::default();
        // A sub-function or a virtio device is a folder below the PCI function that carries it.
        for folder in device.ancestors() {
            let name = folder.file_name().and_then(|name| name.to_str());
            let Some(address) = name.filter(|name| is_address(name)) else { continue };
            if place.hops.is_empty() {
                place.numa_node = read(folder.join("numa_node")).and_then(|node| node.parse().ok());
            }
            let link_gbps = link_gbps(folder, speed_file).unwrap_or(f64::INFINITY);
            place.hops.insert(0, Hop { address: address.to_owned(), link_gbps });
        }
        place
    }

    pub fn address(&self) -> Option<&str> {
        self.hops.last().map(|hop| hop.address.as_str())
    }

    fn shared_hops(&self, other: &Self) -> usize {
        self.hops.iter().zip(&other.hops).take_while(|(a, b)| a.address == b.address).count()
    }

    pub fn distance(&self, other: &Self) -> Distance {
        let shared = self.shared_hops(other);
        let below = self.hops.len().max(other.hops.len()) - shared;
        match (self.numa_node, other.numa_node) {
            _ if self.hops.is_empty() || other.hops.is_empty() => Distance::Unknown,
            // Below one switch's upstream port lie a downstream port and the device.
            _ if shared > 0 && below <= 2 => Distance::SameSwitch,
            _ if shared > 0 => Distance::SeveralBridges,
            (here, there) if here == there => Distance::SameNode,
            (Some(_), Some(_)) => Distance::AcrossNodes,
            _ => Distance::Unknown,
        }
    }

    /// The slowest PCI link between two devices; infinite if none states its speed.
    pub fn slowest_link_gbps(&self, other: &Self) -> f64 {
        let shared = self.shared_hops(other);
        let path = self.hops[shared..].iter().chain(&other.hops[shared..]);
        path.map(|hop| hop.link_gbps).fold(f64::INFINITY, f64::min)
    }
}

/// Whether a name has the form `0000:3b:00.0`. Some hosts have longer domains.
fn is_address(name: &str) -> bool {
    let fields: Vec<_> = name.split([':', '.']).collect();
    matches!(fields[..], [domain, bus, slot, function]
        if domain.len() >= 4 && [bus.len(), slot.len(), function.len()] == [2, 2, 1])
        && fields.iter().all(|field| field.chars().all(|c| c.is_ascii_hexdigit()))
}

fn link_gbps(device: &Path, speed_file: &str) -> Option<f64> {
    let number = |file: &str| read(device.join(file))?.split(' ').next()?.parse::<f64>().ok();
    let (transfers, lanes) = (number(speed_file)?, number("current_link_width")?);
    let coding = if transfers < 8.0 { 8.0 / 10.0 } else { 128.0 / 130.0 };
    Some(transfers * lanes * coding).filter(|&gbps| gbps > 0.0)
}
