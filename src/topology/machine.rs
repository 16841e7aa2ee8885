//! The devices and cores of this machine.

use std::collections::BTreeMap;
use std::fmt;
use std::path::{Path, PathBuf};

use serde::Serialize;

use super::pci::{Distance, Place};
use super::{cores, list};
use crate::config::{Builder, CoreList, Filter, write_table};
use crate::error::Result;
use crate::sys::cuda::{self, GpuInfo};
use crate::sys::verbs::{self, NicInfo};

/// The NICs, GPUs and cores that this process can use. It prints as a GPU-by-NIC distance table.
///
/// ```
/// let topology = spinlane::topology::Topology::discover();
/// for port in topology.select(&spinlane::Nic::select("auto")?)? {
///     println!("{port}");
/// }
/// println!("{topology}");
/// # Ok::<(), spinlane::Error>(())
/// ```
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Topology {
    /// Every RDMA device, those that the engine cannot drive included, in order of name.
    pub nics: Vec<NicDevice>,
    /// Why `nics` is empty, if it is.
    pub no_nic: Option<String>,
    /// Every GPU that the CUDA driver shows to this process.
    pub gpus: Vec<GpuDevice>,
    /// Why `gpus` is empty, if it is.
    pub no_gpu: Option<String>,
    /// The NUMA nodes. A machine that reports none has the one node 0.
    pub numa_nodes: Vec<NumaNode>,
    /// The cores that this process may run on, in order.
    pub allowed_cores: Vec<usize>,
    /// How many cores' worth of time its control groups allow, if they set a limit.
    pub cpu_quota_cores: Option<f64>,
    /// The lowest sibling of each allowed core.
    #[serde(skip)]
    pub(super) physical: BTreeMap<usize, usize>,
    /// The GPUs that compete for this process's NICs, in order of address.
    #[serde(skip)]
    pub(super) rivals: Vec<Place>,
    /// Every GPU on the bus, which is known without CUDA.
    #[serde(skip)]
    pub(super) bus_gpus: Vec<Place>,
    #[serde(skip)]
    pub(super) filter: Filter,
}

/// An RDMA device and its place in the machine.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct NicDevice {
    /// What the device says about itself.
    #[serde(flatten)]
    pub info: NicInfo,
    /// Its PCI address. A software device has none.
    pub pci_address: Option<String>,
    /// Its NUMA node, if the machine says.
    pub numa_node: Option<usize>,
    #[serde(skip)]
    pub(super) place: Place,
}

/// A GPU and its place in the machine.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct GpuDevice {
    /// What the CUDA driver says about it.
    #[serde(flatten)]
    pub info: GpuInfo,
    /// Its NUMA node, if the machine says.
    pub numa_node: Option<usize>,
    #[serde(skip)]
    pub(super) place: Place,
}

/// A NUMA node.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct NumaNode {
    /// Its number, as in the selector `cpu:N`.
    pub number: usize,
    /// Those of its cores that this process may run on.
    pub allowed_cores: Vec<usize>,
}

impl Builder {
    /// As [`Topology::discover`], but its selectors keep to `verbs.filter`, as an engine's would.
    ///
    /// # Errors
    /// Those of [`Builder::configuration`].
    pub fn topology(&self) -> Result<Topology> {
        Ok(Topology { filter: self.settings()?.verbs.filter, ..Topology::discover() })
    }
}

impl Topology {
    /// Looks at this machine. A missing driver or device is no failure: the reason is kept.
    ///
    /// This initialises CUDA, which a process that is going to fork must not do.
    pub fn discover() -> Self {
        Self::of_this_machine(verbs::devices(), cuda::devices())
    }

    pub(super) fn of_this_machine(nics: Result<Vec<NicInfo>>, gpus: Result<Vec<GpuInfo>>) -> Self {
        // The devices are those that libibverbs has found there.
        let sysfs = std::env::var_os("SYSFS_PATH").map_or("/sys".into(), PathBuf::from);
        Self::read([Path::new("/"), &sysfs], cores::allowed_cores(), nics, gpus)
    }

    /// Places the devices by `sysfs`, and the cores by what is mounted below `root`.
    pub(super) fn read(
        [root, sysfs]: [&Path; 2],
        allowed_cores: Vec<usize>,
        nics: Result<Vec<NicInfo>>,
        gpus: Result<Vec<GpuInfo>>,
    ) -> Self {
        let (mut nics, no_nic) = found(nics, "this process sees no RDMA device");
        let (gpus, no_gpu) = found(gpus, "this process sees no GPU");
        nics.sort_by_cached_key(|nic| {
            let stem = nic.name.trim_end_matches(|c: char| c.is_ascii_digit());
            (stem.to_owned(), nic.name.len(), nic.name.clone())
        });
        let place_nic = |info: NicInfo| {
            let place = Place::of_nic(sysfs, &info.name);
            let pci_address = place.address().map(str::to_owned);
            NicDevice { info, pci_address, numa_node: place.numa_node, place }
        };
        let place_gpu = |info: GpuInfo| {
            let place = Place::of_gpu(sysfs, &info.pci_address);
            GpuDevice { info, numa_node: place.numa_node, place }
        };
        let nics: Vec<_> = nics.into_iter().map(place_nic).collect();
        let gpus: Vec<_> = gpus.into_iter().map(place_gpu).collect();
        let bus_gpus = Place::of_all_gpus(sysfs);
        let sees_all_nics = list(sysfs.join("class/infiniband")).count() <= nics.len();
        Self {
            rivals: rivals(&gpus, if sees_all_nics { &bus_gpus } else { &[] }),
            bus_gpus,
            filter: Filter::default(),
            physical: allowed_cores
                .iter()
                .map(|&core| (core, cores::physical(root, core)))
                .collect(),
            numa_nodes: numa_nodes(sysfs, &allowed_cores),
            cpu_quota_cores: cores::quota(root),
            nics,
            no_nic,
            gpus,
            no_gpu,
            allowed_cores,
        }
    }

    /// Any core is near to a device whose node is unknown.
    pub(super) fn is_near(&self, core: usize, node: Option<usize>) -> bool {
        let node = self.numa_nodes.iter().find(|known| Some(known.number) == node);
        node.is_none_or(|node| node.allowed_cores.contains(&core))
    }

    /// How far this GPU is from this NIC.
    pub fn distance(&self, gpu: &GpuDevice, nic: &NicDevice) -> Distance {
        gpu.place.distance(&nic.place)
    }
}

fn found<T>(devices: Result<Vec<T>>, when_empty: &str) -> (Vec<T>, Option<String>) {
    match devices {
        Ok(devices) if devices.is_empty() => (devices, Some(when_empty.to_owned())),
        Ok(devices) => (devices, None),
        Err(error) => (Vec::new(), Some(error.to_string())),
    }
}

/// A rank that sees one GPU but all NICs shares them with the ranks of the GPUs that it does not
/// see. One that was given only some NICs has them to itself.
fn rivals(seen: &[GpuDevice], on_bus: &[Place]) -> Vec<Place> {
    let mut rivals: Vec<_> = seen.iter().map(|gpu| gpu.place.clone()).collect();
    let is_hidden = |other: &&Place| seen.iter().all(|gpu| gpu.place.address() != other.address());
    rivals.extend(on_bus.iter().filter(is_hidden).cloned());
    rivals.sort_by(|a, b| a.address().cmp(&b.address()));
    rivals
}

fn numa_nodes(sysfs: &Path, allowed: &[usize]) -> Vec<NumaNode> {
    let node = |folder: PathBuf| {
        let number = folder.file_name()?.to_str()?.strip_prefix("node")?.parse().ok()?;
        let mut allowed_cores = cores::read_list(folder.join("cpulist"));
        allowed_cores.retain(|core| allowed.contains(core));
        Some(NumaNode { number, allowed_cores })
    };
    let mut nodes: Vec<_> = list(sysfs.join("devices/system/node")).filter_map(node).collect();
    nodes.sort_by_key(|node| node.number);
    if nodes.is_empty() {
        nodes.push(NumaNode { number: 0, allowed_cores: allowed.to_vec() });
    }
    nodes
}

impl fmt::Display for Topology {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let node = |node: Option<usize>| node.map_or("-".into(), |node| node.to_string());
        let row = |first: [String; 2], cell: &dyn Fn(&NicDevice) -> String| {
            first.into_iter().chain(self.nics.iter().map(cell)).collect::<Vec<_>>()
        };
        let mut rows = vec![row([String::new(), "NUMA".into()], &|nic| nic.info.name.clone())];
        if !self.nics.is_empty() {
            rows.push(row(["NUMA".into(), String::new()], &|nic| node(nic.numa_node)));
        }
        for gpu in &self.gpus {
            let first = [format!("gpu:{}", gpu.info.ordinal), node(gpu.numa_node)];
            rows.push(row(first, &|nic| self.distance(gpu, nic).to_string()));
        }
        if rows.len() > 1 {
            write_table(f, &rows)?;
        }
        if !self.nics.is_empty() && !self.gpus.is_empty() {
            writeln!(f, "switch: one PCI switch; bridges: several PCI bridges, no CPU;")?;
            writeln!(f, "node: through the CPU of one NUMA node; across: between NUMA nodes")?;
        }
        for (what, why) in [("NIC", &self.no_nic), ("GPU", &self.no_gpu)] {
            if let Some(why) = why {
                writeln!(f, "no {what}: {why}")?;
            }
        }
        write!(f, "allowed cores: {}", CoreList(&self.allowed_cores))?;
        for node in self.numa_nodes.iter().filter(|_| self.numa_nodes.len() > 1) {
            if !node.allowed_cores.is_empty() {
                write!(f, "; on node {}: {}", node.number, CoreList(&node.allowed_cores))?;
            }
        }
        match self.cpu_quota_cores {
            Some(cores) => writeln!(f, "; CPU quota: {cores:.2} cores"),
            None => writeln!(f),
        }
    }
}
