//! Modelled machines, for tests.

use std::fs;
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};

use super::claim::Claims;
use super::{GpuInfo, Layout, NicInfo, Topology, cores};
use crate::config::Builder;
use crate::error::Result;
use crate::sys::cuda::WriteOrdering;

/// A sysfs and procfs tree, and the devices that the drivers report.
pub(crate) struct Model {
    pub root: tempfile::TempDir,
    pub nics: Vec<NicInfo>,
    pub gpus: Vec<GpuInfo>,
}

impl Model {
    /// `physical` cores on each node. Their second threads are numbered after all the first.
    pub fn new(nodes: usize, physical: usize) -> Self {
        let model = Self { root: tempfile::tempdir().unwrap(), nics: vec![], gpus: vec![] };
        let total = nodes * physical;
        for core in 0..2 * total {
            let file = format!("sys/devices/system/cpu/cpu{core}/topology/thread_siblings_list");
            model.write(file, &format!("{},{}", core % total, core % total + total));
        }
        for node in 0..nodes {
            let (first, last) = (node * physical, (node + 1) * physical - 1);
            let cores = format!("{first}-{last},{}-{}", first + total, last + total);
            model.write(format!("sys/devices/system/node/node{node}/cpulist"), &cores);
        }
        model.write("sys/devices/system/cpu/online", &format!("0-{}", 2 * total - 1));
        model.allow("0-255");
        model
    }

    /// Two sockets. Each has one tree of two switches, and each switch two GPUs and two NICs.
    pub fn server() -> Self {
        let mut model = Self::new(2, 8);
        for index in 0..8 {
            let (node, switch) = (index / 4, 0x10 + index / 2);
            let above = format!(
                "pci0000:0{node}/0000:0{node}:01.0/0000:a{node}:00.0/0000:b{node}:{switch:x}.0/\
                 0000:{switch:x}:00.0"
            );
            model.gpu(&format!("{above}/0000:c0:0{index}.0/0000:2{index}:00.0"), node);
            model.nic(&format!("{above}/0000:c1:0{index}.0/0000:3{index}:00.0"), node);
        }
        model
    }

    /// Each GPU has a switch with one compute NIC. Each socket also has a storage card, whose two
    /// functions (1 and 2, and 7 and 8) are as fast.
    pub fn dgx_h100() -> Self {
        let mut model = Self::new(2, 8);
        for gpu in 0..8 {
            model.switch(gpu, 1);
            for function in (0..2).filter(|_| gpu % 4 == 0) {
                let card = format!("pci0000:f{gpu}/0000:f{gpu}:01.0/0000:e{gpu}:00.{function}");
                model.nic(&card, gpu / 4);
            }
        }
        model
    }

    /// An AWS p5: each GPU has a switch with four NICs of 100 Gb/s.
    pub fn p5() -> Self {
        let mut model = Self::new(2, 8);
        (0..8).for_each(|gpu| model.switch(gpu, 4));
        model.nics.iter_mut().for_each(|nic| nic.ports[0].rate_gbps = 100.0);
        model
    }

    /// No switch: each socket has two GPUs and, as long as they last, one NIC on its root ports.
    pub fn two_sockets(nics: i32) -> Self {
        let mut model = Self::new(2, 8);
        let slot =
            |node, slot| format!("pci0000:0{node}/0000:0{node}:0{slot}.0/0000:{slot}{node}:00.0");
        (0..4).for_each(|gpu| model.gpu(&slot(gpu / 2, 1 + gpu % 2), gpu / 2));
        (0..nics).for_each(|node| model.nic(&slot(node, 3), node));
        model
    }

    fn switch(&mut self, gpu: i32, nics: usize) {
        let switch = format!("pci0000:1{gpu}/0000:1{gpu}:01.0/0000:2{gpu}:00.0");
        let slot = |slot| format!("{switch}/0000:3{gpu}:0{slot}.0/0000:{:x}{gpu}:00.0", 4 + slot);
        self.gpu(&slot(0), gpu / 4);
        (1..=nics).for_each(|nic| self.nic(&slot(nic), gpu / 4));
    }

    /// Every device sits on the root bus, and none has a node.
    pub fn cloud(gpus: usize, nics: usize) -> Self {
        let mut model = Self::new(1, 4);
        (0..gpus).for_each(|index| model.gpu(&format!("pci0000:00/0000:00:1{index:x}.0"), -1));
        (0..nics).for_each(|index| model.nic(&format!("pci0000:00/0000:01:{index:02x}.0"), -1));
        model
    }

    pub fn write(&self, file: impl AsRef<Path>, text: &str) {
        let file = self.root.path().join(file);
        fs::create_dir_all(file.parent().unwrap()).unwrap();
        fs::write(file, format!("{text}\n")).unwrap();
    }

    pub fn allow(&self, cores: &str) {
        self.write("proc/self/task/1/status", &format!("Name:\ta\nCpus_allowed_list:\t{cores}"));
    }

    fn device(&self, path: &str, node: i32, link: String) -> PathBuf {
        let folder = self.root.path().join("sys/devices").join(path);
        self.write(folder.join("numa_node"), &node.to_string());
        self.write(folder.join("current_link_width"), "16");
        self.write(folder.join("max_link_speed"), "32.0 GT/s PCIe");
        self.write(folder.join("current_link_speed"), "32.0 GT/s PCIe");
        let link = self.root.path().join(link);
        fs::create_dir_all(link.parent().unwrap()).unwrap();
        symlink(&folder, link).unwrap();
        folder
    }

    pub fn nic(&mut self, path: &str, node: i32) {
        let name = format!("mlx5_{}", self.nics.len());
        self.device(path, node, format!("sys/class/infiniband/{name}/device"));
        self.nics.push(NicInfo::example(&name));
    }

    pub fn gpu(&mut self, path: &str, node: i32) {
        let address = path.rsplit('/').next().unwrap();
        let folder = self.device(path, node, format!("sys/bus/pci/devices/{address}"));
        self.write(folder.join("vendor"), "0x10de");
        self.write(folder.join("class"), "0x030200");
        self.write(folder.join("current_link_speed"), "2.5 GT/s PCIe");
        self.gpus.push(GpuInfo {
            ordinal: self.gpus.len() as u32,
            name: "GPU".into(),
            pci_address: address.into(),
            uuid: String::new(),
            memory_bytes: 80 << 30,
            dma_buf: true,
            gpudirect: true,
            write_ordering: WriteOrdering::None,
        });
    }

    /// As `CUDA_VISIBLE_DEVICES` does.
    pub fn show_gpus(&mut self, ordinals: &[usize]) {
        let shown = ordinals.iter().zip(0..);
        self.gpus =
            shown.map(|(&at, ordinal)| GpuInfo { ordinal, ..self.gpus[at].clone() }).collect();
    }

    pub fn topology(&self) -> Topology {
        let allowed = cores::of_threads(self.root.path()).into_iter().collect();
        Topology::read(
            [self.root.path(), &self.root.path().join("sys")],
            allowed,
            Ok(self.nics.clone()),
            Ok(self.gpus.clone()),
        )
    }

    /// Engines of one model see each other's claims if they are in one network namespace.
    pub fn layout_in(&self, network: &str, rank: usize, builder: Builder) -> Result<Layout> {
        let host = self.root.path().file_name().unwrap().display();
        let claims = Claims::new(&format!("spinlane-test/{host}/{network}"), rank);
        Layout::new(self.topology(), &builder.ignore_environment().settings()?, claims)
    }

    pub fn layout(&self, builder: Builder) -> Result<Layout> {
        self.layout_in("host", 0, builder)
    }
}
