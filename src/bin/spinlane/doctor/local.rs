//! The checks that need only this machine: real transfers over its paths, and the limits around them.

use spinlane::topology::{GpuInfo, NicInfo, NicPort, PortState, Topology};
use spinlane::{Nic, Path, Transport};

use super::findings::{
    BUG_REMEDY, EFA_REMEDY, Finding, Findings, GPUDIRECT_REMEDY, LOCKED_MEMORY_REMEDY, NIC_REMEDY,
    PCI_REMEDY, Status,
};
use crate::args::Options;
use crate::cache::Memory;
use crate::failure::Outcome;
use crate::job::Job;
use crate::probe::{self, Probe};
use crate::run::with_child;
use crate::setup::Setup;

/// Below this limit on locked memory, a NIC cannot register a cache of a useful size.
const AMPLE_LOCKED_BYTES: u64 = 1 << 30;

const MELLANOX_VENDOR_ID: u32 = 0x02c9;

/// The part numbers from Connect-IB and ConnectX-4 on. Those below them are mlx4's.
const FIRST_MLX5_PART_ID: u32 = 4113;

const GPU_REMEDY: &str = "install NVIDIA's driver, give a container the GPU (--gpus in Docker), \
    and check CUDA_VISIBLE_DEVICES";

pub struct Results {
    pub findings: Vec<Finding>,
    /// Those that the settings select, if they allow verbs.
    pub ports: Vec<NicPort>,
    pub has_ample_memory: bool,
}

struct Doctor<'a> {
    /// With the way of posting that is being tried.
    options: Options,
    topology: &'a Topology,
    /// The transports that the settings allow.
    allowed: Vec<Transport>,
    findings: Findings,
}

pub fn run(options: &Options, topology: &Topology) -> Outcome<Results> {
    let setup = Setup::new(options)?;
    let allowed = setup.values("transport")?.concat();
    let forbidden = setup.values("forbid")?.concat();
    let is_allowed = |transport: &Transport| {
        let name = transport.to_string();
        (allowed == "auto" || allowed.contains(&name)) && !forbidden.contains(&name)
    };
    let allowed = [Transport::Shm, Transport::Verbs, Transport::Tcp].into_iter().filter(is_allowed);
    let (allowed, findings) = (allowed.collect(), Findings::new(options.json));
    let mut doctor = Doctor { options: options.clone(), topology, allowed, findings };
    doctor.cores(&setup)?;
    let has_ample_memory = doctor.locked_memory()?;
    doctor.host(&setup)?;
    let mut ports = doctor.nics(&setup)?;
    doctor.gpus(&setup, &ports)?;
    ports.retain(|_| doctor.allowed.contains(&Transport::Verbs));
    Ok(Results { findings: doctor.findings.all, ports, has_ample_memory })
}

pub fn device<'a>(topology: &'a Topology, port: &NicPort) -> Option<&'a NicInfo> {
    topology.nics.iter().map(|nic| &nic.info).find(|nic| nic.name == port.name)
}

pub fn is_mlx5(nic: &NicInfo) -> bool {
    nic.vendor_id == MELLANOX_VENDOR_ID && nic.part_id >= FIRST_MLX5_PART_ID
}

impl Doctor<'_> {
    fn find(
        &mut self,
        check: &str,
        status: Status,
        detail: &str,
        remedy: Option<&str>,
    ) -> Outcome<()> {
        self.findings.add(check, status, detail, remedy)
    }

    fn cores(&mut self, setup: &Setup) -> Outcome<()> {
        let placement = setup.builder()?.placement()?;
        let pollers = placement.pollers.iter().filter(|poller| !poller.on_demand).count();
        let cores = self.topology.allowed_cores.len();
        let detail = format!("{cores} allowed, of which pollers take {pollers}");
        match cores > pollers {
            true => self.find("cores", Status::Ok, &detail, None)?,
            false => {
                let remedy = "allow more with taskset or --cpuset-cpus, or use the inline drive";
                self.find("cores", Status::Warning, &detail, Some(remedy))?;
            }
        }
        match self.topology.cpu_quota_cores {
            None => self.find("CPU quota", Status::Ok, "none", None)?,
            Some(quota) => {
                let is_enough = quota >= (pollers + 1) as f64;
                let status = if is_enough { Status::Ok } else { Status::Warning };
                let remedy = "raise it (--cpus in Docker) to a core for each poller and one more, \
                    or the kernel stops them for milliseconds at a time";
                let detail = format!("{quota:.2} cores");
                self.find("CPU quota", status, &detail, (!is_enough).then_some(remedy))?;
            }
        }
        let warn = |warning: &String| self.find("pollers", Status::Warning, warning, None);
        placement.warnings.iter().try_for_each(warn)
    }

    /// Says whether it is ample.
    fn locked_memory(&mut self) -> Outcome<bool> {
        let field = |file, name| {
            let text = std::fs::read_to_string(file).ok()?;
            let line = text.lines().find_map(|line| line.strip_prefix(name))?;
            line.split_whitespace().next().map(str::to_owned)
        };
        const CAP_IPC_LOCK: u64 = 1 << 14;
        let capabilities = field("/proc/self/status", "CapEff:");
        let capabilities = capabilities.and_then(|bits| u64::from_str_radix(&bits, 16).ok());
        // A capability within a user namespace does not lift the limit.
        let is_outermost = std::fs::read_to_string("/proc/self/uid_map")
            .is_ok_and(|map| map.split_whitespace().eq(["0", "0", "4294967295"]));
        let is_exempt = is_outermost && capabilities.is_some_and(|bits| bits & CAP_IPC_LOCK != 0);
        let check = "locked memory";
        let Some(limit) = field("/proc/self/limits", "Max locked memory") else {
            return self
                .find(check, Status::Warning, "the limit is unknown", Some("mount /proc"))
                .map(|()| false);
        };
        let Some(bytes) = limit.parse::<u64>().ok().filter(|_| !is_exempt) else {
            return self.find(check, Status::Ok, "no limit applies", None).map(|()| true);
        };
        let detail = format!("the limit is {} KiB, and bounds what NICs can register", bytes >> 10);
        match bytes >= AMPLE_LOCKED_BYTES || self.topology.nics.is_empty() {
            true => self.find(check, Status::Ok, &detail, None)?,
            false => self.find(check, Status::Warning, &detail, Some(LOCKED_MEMORY_REMEDY))?,
        }
        Ok(bytes >= AMPLE_LOCKED_BYTES)
    }

    fn host(&mut self, setup: &Setup) -> Outcome<()> {
        self.locally("local, host", setup, Memory::Engine)?;
        let (engine, caller) = ([Memory::Engine; 2], [Memory::Caller; 2]);
        self.probe("shm, engine memory", (Transport::Shm, None), engine, Path::Mapped)?;
        self.probe("shm, caller's memory", (Transport::Shm, None), caller, Path::Packed)?;
        self.probe("tcp, host", (Transport::Tcp, None), caller, Path::Packed)
    }

    /// Returns the ports that the settings select.
    fn nics(&mut self, setup: &Setup) -> Outcome<Vec<NicPort>> {
        if let Some(why) = self.topology.no_nic.clone() {
            self.find("verbs", Status::Missing, &why, Some(NIC_REMEDY))?;
        }
        for nic in self.topology.nics.clone().into_iter().map(|nic| nic.info) {
            if let Some(why) = &nic.unsupported {
                let remedy = "use another NIC, or TCP over this one";
                self.find(&format!("verbs, {}", nic.name), Status::Missing, why, Some(remedy))?;
                continue;
            }
            for port in &nic.ports {
                let (why, remedy) = match port.state {
                    PortState::Active if port.chosen_gid.is_some() => continue,
                    PortState::Active => ("it has no GID", "give its network interface an address"),
                    PortState::Down => {
                        ("it is down", "check its cable, and bring its interface up")
                    }
                    _ => ("it is not active yet", "start a subnet manager, such as opensm"),
                };
                let check = format!("verbs, {}:{}", nic.name, port.number);
                self.find(&check, Status::Missing, why, Some(remedy))?;
            }
        }
        let ports = self.topology.select(&Nic::select(&setup.values("nic")?.join(","))?)?;
        for port in &ports {
            for path in [Path::Rdma, Path::Packed] {
                let check = format!("verbs, {port}, {path}");
                self.probe(&check, (Transport::Verbs, Some(port)), [Memory::Caller; 2], path)?;
            }
            if device(self.topology, port).is_some_and(is_mlx5) && setup.posting()? != "direct" {
                let check = format!("verbs, {port}, rdma, direct");
                self.options.set.push(("verbs.direct".into(), "true".into()));
                self.probe(
                    &check,
                    (Transport::Verbs, Some(port)),
                    [Memory::Caller; 2],
                    Path::Rdma,
                )?;
                self.options.set.pop();
            }
        }
        Ok(ports)
    }

    fn gpus(&mut self, setup: &Setup, ports: &[NicPort]) -> Outcome<()> {
        if let Some(why) = self.topology.no_gpu.clone() {
            self.find("GPU", Status::Missing, &why, Some(GPU_REMEDY))?;
            let remedy = "get a GPU and an RDMA NIC, as above";
            self.find("GPUDirect", Status::Missing, "there is no GPU", Some(remedy))?;
        }
        for GpuInfo { ordinal, .. } in self.topology.gpus.clone().into_iter().map(|gpu| gpu.info) {
            let (name, gpu) = (format!("gpu:{ordinal}"), Memory::Gpu(ordinal));
            self.locally(&format!("local, {name}"), setup, gpu)?;
            let (shm, tcp) = ((Transport::Shm, None), (Transport::Tcp, None));
            self.probe(&format!("shm, {name}"), shm, [gpu; 2], Path::CudaIpc)?;
            self.probe(&format!("shm, {name} and host"), shm, [gpu, Memory::Engine], Path::Packed)?;
            self.probe(&format!("tcp, {name}"), tcp, [gpu; 2], Path::Packed)?;
            let mut nearest = self.topology.select(&Nic::select(&name)?)?;
            nearest.retain(|port| ports.contains(port));
            let Some(port) = nearest.first().or(ports.first()) else {
                let check = format!("GPUDirect, {name}");
                self.find(&check, Status::Missing, "there is no usable NIC", Some(NIC_REMEDY))?;
                continue;
            };
            let verbs = (Transport::Verbs, Some(port));
            self.probe(&format!("GPUDirect, {name}, {port}"), verbs, [gpu; 2], Path::GpuDirect)?;
            self.probe(&format!("verbs, {name}, {port}"), verbs, [gpu; 2], Path::Packed)?;
        }
        Ok(())
    }

    fn locally(&mut self, check: &str, setup: &Setup, memory: Memory) -> Outcome<()> {
        let setup = setup.clone().set("listen", "none").set("require_gpudirect", false);
        let attempt = || probe::locally(&setup.builder()?.start()?, memory);
        self.judge(check, (Path::Local, false), attempt())
    }

    /// Tries one path between this process and another, both on the same port if it needs one.
    fn probe(
        &mut self,
        check: &str,
        (transport, port): (Transport, Option<&NicPort>),
        memories: [Memory; 2],
        path: Path,
    ) -> Outcome<()> {
        if !self.allowed.contains(&transport) {
            let remedy = "leave out --transport and --nic, or change `transport` and `forbid`";
            return self.find(check, Status::Missing, "the settings rule it out", Some(remedy));
        }
        let nic = port.and_then(|port| device(self.topology, port));
        if path != Path::Packed && nic.is_some_and(|nic| !nic.rdma_read) {
            let remedy =
                "use an instance type that has it; until then transfers take the packed path";
            return self.find(check, Status::Missing, "the device has no RDMA READ", Some(remedy));
        }
        let mut options = self.options.clone();
        options.transport = Some(transport.to_string());
        // An inline run would pin this thread, and with it every later process.
        options.drive = Some("thread".into());
        options.nic = vec![port.map_or(transport.to_string(), |port| format!("nic:{port}"))];
        options.peer_nic.clear();
        options.set.push(("require_gpudirect".into(), "false".into()));
        let job = Job::Probe(Probe { path: path.to_string(), timed: None });
        let report =
            Setup::pair(&options).and_then(|pair| with_child(pair, &job, memories, None, None));
        let Some(why) = report.as_ref().ok().and_then(|report| report.get("refusal").as_str())
        else {
            let is_efa = nic.is_some_and(NicInfo::is_efa);
            return self.judge(check, (path, is_efa), report.map(|report| report.is_verified()));
        };
        let (cause, remedy) = match path {
            Path::GpuDirect => ("the NIC refused GPU memory", GPUDIRECT_REMEDY),
            Path::Rdma => ("the NIC refused the memory", LOCKED_MEMORY_REMEDY),
            Path::CudaIpc => (
                "one process cannot open the other's GPU memory",
                "let both see the GPU and share their PID and IPC namespaces; until then GPU \
                 memory takes the packed path",
            ),
            _ => ("the engine does not offer this path", "check that memfd and mmap are allowed"),
        };
        let is_about_nic = transport == Transport::Verbs && !why.is_empty();
        self.find(check, Status::Missing, if is_about_nic { why } else { cause }, Some(remedy))
    }

    fn judge(
        &mut self,
        check: &str,
        (path, is_efa): (Path, bool),
        is_verified: Outcome<bool>,
    ) -> Outcome<()> {
        let (why, remedy) = match is_verified {
            Ok(true) => {
                let detail = format!("pages moved by the {path} path, and were verified");
                return self.find(check, Status::Ok, &detail, None);
            }
            Ok(false) => ("wrong bytes arrived".into(), None),
            Err(failure) if is_efa && failure.message.contains("no pair of NICs") => {
                return self.find(check, Status::Broken, &failure.message, Some(EFA_REMEDY));
            }
            Err(failure) => (failure.message, Some("see what `spinlane info` and dmesg say of it")),
        };
        let remedy = match path {
            Path::GpuDirect => Some(PCI_REMEDY),
            _ => remedy.or(Some(BUG_REMEDY)),
        };
        self.find(check, Status::Broken, &why, remedy)
    }
}
