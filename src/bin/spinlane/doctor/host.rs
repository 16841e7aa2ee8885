//! One host, as it stands in the report and as the other doctor needs to know it.

use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use spinlane::Nic;
use spinlane::topology::{GpuDevice, NicPort, Topology};

use super::findings::Finding;
use super::local;
use crate::args::Options;
use crate::failure::Outcome;
use crate::info;
use crate::setup::Setup;

#[derive(Serialize, Deserialize)]
pub struct Host {
    name: String,
    kernel: String,
    /// What `spinlane info --json` prints, which never has the secret.
    info: Value,
    pub findings: Vec<Finding>,
    /// Those that the settings select.
    pub ports: Vec<Port>,
    pub gpus: Vec<Gpu>,
    /// Whether NICs may register enough memory for a figure that means something.
    pub has_ample_memory: bool,
}

#[derive(Serialize, Deserialize)]
pub struct Port {
    pub name: String,
    pub rate_gbps: f64,
    pub mtu_bytes: u32,
    pub is_mlx5: bool,
    pub is_efa: bool,
    pub rdma_read: bool,
}

#[derive(Serialize, Deserialize)]
pub struct Gpu {
    pub ordinal: u32,
    /// The names of its ports.
    pub nearest: Vec<String>,
}

impl Host {
    /// Runs every check that needs only this host.
    pub fn examine(options: &Options) -> Outcome<Self> {
        let setup = Setup::new(options)?;
        let topology = setup.builder()?.topology()?;
        let local::Results { findings, ports, has_ample_memory } = local::run(options, &topology)?;
        let kernel = |name| {
            let text = std::fs::read_to_string(format!("/proc/sys/kernel/{name}"));
            text.unwrap_or_default().trim().to_owned()
        };
        let gpu = |GpuDevice { info, .. }: &GpuDevice| {
            let nearest = topology.select(&Nic::select(&format!("gpu:{}", info.ordinal))?)?;
            Ok(Gpu {
                ordinal: info.ordinal,
                nearest: nearest.iter().map(NicPort::to_string).collect(),
            })
        };
        let most_bytes = setup.values("verbs.mtu_bytes")?.concat().parse().unwrap_or(u32::MAX);
        Ok(Self {
            name: kernel("hostname"),
            kernel: kernel("osrelease"),
            info: info::report(&setup, &topology)?.into_value(),
            findings,
            ports: ports.iter().filter_map(|port| Port::new(&topology, port, most_bytes)).collect(),
            gpus: topology.gpus.iter().map(gpu).collect::<Outcome<_>>()?,
            has_ample_memory,
        })
    }

    pub fn without_findings(&self) -> Value {
        json!({"name": self.name, "kernel": self.kernel, "info": self.info})
    }
}

impl Port {
    fn new(topology: &Topology, port: &NicPort, most_mtu_bytes: u32) -> Option<Self> {
        let nic = local::device(topology, port)?;
        let info = nic.ports.iter().find(|info| info.number == port.port)?;
        Some(Self {
            name: port.to_string(),
            rate_gbps: info.rate_gbps,
            mtu_bytes: info.mtu_bytes.min(most_mtu_bytes),
            is_mlx5: local::is_mlx5(nic),
            is_efa: nic.is_efa(),
            rdma_read: nic.rdma_read,
        })
    }
}
