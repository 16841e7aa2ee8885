//! `spinlane doctor`: real transfers over every path of this machine, and the limits around them.

use serde::Serialize;
use spinlane::topology::{GpuInfo, NicPort, PortState, Topology};
use spinlane::{Nic, Path, Transport};

use crate::args::Options;
use crate::cache::Memory;
use crate::failure::{Failure, Outcome};
use crate::job::Job;
use crate::probe::{self, Probe};
use crate::report::{Report, print};
use crate::run::with_child;
use crate::setup::{Setup, refuse_addresses};

/// Below this limit on locked memory, a NIC cannot register a cache of a useful size.
const AMPLE_LOCKED_BYTES: u64 = 1 << 30;

const LOCKED_MEMORY_REMEDY: &str = "raise it with ulimit -l unlimited, LimitMEMLOCK=infinity in \
    systemd, or --ulimit memlock=-1 in Docker";
const NIC_REMEDY: &str = "load the NIC's driver and ib_uverbs, install rdma-core's providers, and \
    give a container /dev/infiniband; with no RDMA hardware, other hosts are reached over TCP";
const GPU_REMEDY: &str = "install NVIDIA's driver, give a container the GPU (--gpus in Docker), \
    and check CUDA_VISIBLE_DEVICES";
const GPUDIRECT_REMEDY: &str = "use NVIDIA's open kernel modules on Linux 5.12 or later for \
    dma-buf, or load nvidia-peermem; until then GPU memory takes the packed path";

#[derive(Clone, Copy, PartialEq, Serialize)]
#[serde(rename_all = "lowercase")]
enum Status {
    Ok,
    /// It works, and is likely to get in the way.
    Warning,
    /// This machine or these settings do not have it.
    Missing,
    /// It is there, and does not work.
    Broken,
}

#[derive(Serialize)]
struct Finding {
    check: String,
    status: Status,
    detail: String,
    remedy: Option<&'static str>,
}

struct Doctor<'a> {
    options: &'a Options,
    topology: Topology,
    /// The transports that the settings allow.
    allowed: Vec<Transport>,
    findings: Vec<Finding>,
}

pub fn run(options: &Options) -> Outcome<()> {
    refuse_addresses("doctor", options)?;
    let setup = Setup::new(options)?;
    let allowed = setup.values("transport")?.concat();
    let forbidden = setup.values("forbid")?.concat();
    let is_allowed = |transport: &Transport| {
        let name = transport.to_string();
        (allowed == "auto" || allowed.contains(&name)) && !forbidden.contains(&name)
    };
    let allowed = [Transport::Shm, Transport::Verbs, Transport::Tcp].into_iter().filter(is_allowed);
    let (allowed, topology) = (allowed.collect(), setup.builder()?.topology()?);
    let mut doctor = Doctor { options, topology, allowed, findings: Vec::new() };
    doctor.cores(&setup)?;
    doctor.locked_memory()?;
    doctor.host(&setup)?;
    let ports = doctor.nics(&setup)?;
    doctor.gpus(&setup, &ports)?;
    let broken = doctor.findings.iter().filter(|one| one.status == Status::Broken).count();
    if options.json {
        let report = Report::default().with("command", "doctor").with("findings", &doctor.findings);
        report.with("verified", broken == 0).print(true)?;
    }
    match broken {
        0 if options.json => Ok(()),
        0 => print("\nEverything that this machine has works."),
        _ => Err(Failure::new(format_args!("broken checks: {broken}")).reported()),
    }
}

impl Doctor<'_> {
    fn find(
        &mut self,
        check: &str,
        status: Status,
        detail: &str,
        remedy: Option<&'static str>,
    ) -> Outcome<()> {
        if !self.options.json {
            let word = match status {
                Status::Ok => "ok",
                Status::Warning => "warning",
                Status::Missing => "missing",
                Status::Broken => "BROKEN",
            };
            let remedy =
                remedy.map_or(String::new(), |remedy| format!("\n{:9}remedy: {remedy}", ""));
            print(format_args!("{word:9}{check}: {detail}{remedy}"))?;
        }
        self.findings.push(Finding { check: check.into(), status, detail: detail.into(), remedy });
        Ok(())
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

    fn locked_memory(&mut self) -> Outcome<()> {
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
            return self.find(check, Status::Warning, "the limit is unknown", Some("mount /proc"));
        };
        let Some(bytes) = limit.parse::<u64>().ok().filter(|_| !is_exempt) else {
            return self.find(check, Status::Ok, "no limit applies", None);
        };
        let detail = format!("the limit is {} KiB, and bounds what NICs can register", bytes >> 10);
        match bytes >= AMPLE_LOCKED_BYTES || self.topology.nics.is_empty() {
            true => self.find(check, Status::Ok, &detail, None),
            false => self.find(check, Status::Warning, &detail, Some(LOCKED_MEMORY_REMEDY)),
        }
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
        self.judge(check, Path::Local, attempt())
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
        let mut options = self.options.clone();
        options.transport = Some(transport.to_string());
        // An inline run would pin this thread, and with it every later process.
        options.drive = Some("thread".into());
        options.nic = vec![port.map_or(transport.to_string(), |port| format!("nic:{port}"))];
        options.peer_nic.clear();
        options.set.push(("require_gpudirect".into(), "false".into()));
        let job = Job::Probe(Probe { path: path.to_string() });
        let report =
            Setup::pair(&options).and_then(|pair| with_child(pair, &job, memories, None, None));
        let Some(why) = report.as_ref().ok().and_then(|report| report.get("refusal").as_str())
        else {
            return self.judge(check, path, report.map(|report| report.is_verified()));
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

    fn judge(&mut self, check: &str, path: Path, is_verified: Outcome<bool>) -> Outcome<()> {
        let (why, remedy) = match is_verified {
            Ok(true) => {
                let detail = format!("pages moved by the {path} path, and were verified");
                return self.find(check, Status::Ok, &detail, None);
            }
            Ok(false) => ("wrong bytes arrived".into(), None),
            Err(failure) => (failure.message, Some("see what `spinlane info` and dmesg say of it")),
        };
        let remedy = match path {
            Path::GpuDirect => Some(
                "PCI traffic between the NIC and the GPU may be blocked; turn ACS off on the \
                 switches between them, and put the IOMMU in passthrough mode (iommu=pt)",
            ),
            _ => remedy.or(Some("do not use this path, and report it as a bug")),
        };
        self.find(check, Status::Broken, &why, remedy)
    }
}
