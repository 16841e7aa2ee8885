//! What `doctor` finds, and the remedies that several of its checks share.

use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

use crate::failure::Outcome;
use crate::report::{print, printable};

pub const LOCKED_MEMORY_REMEDY: &str = "raise it with ulimit -l unlimited, LimitMEMLOCK=infinity \
    in systemd, or --ulimit memlock=-1 in Docker";
pub const NIC_REMEDY: &str = "load the NIC's driver and ib_uverbs, install rdma-core's providers, \
    and give a container /dev/infiniband; with no RDMA hardware, other hosts are reached over TCP";
pub const GPUDIRECT_REMEDY: &str = "use NVIDIA's open kernel modules on Linux 5.12 or later for \
    dma-buf, or load nvidia-peermem; until then GPU memory takes the packed path";
pub const PCI_REMEDY: &str = "PCI traffic between the NIC and the GPU may be blocked; turn ACS off \
    on the switches between them, and put the IOMMU in passthrough mode (iommu=pt)";
pub const EFA_REMEDY: &str = crate::info::EFA_NOTE;
pub const BUG_REMEDY: &str = "do not use this path, and report it as a bug";

#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Status {
    Ok,
    /// It works, and is likely to get in the way.
    Warning,
    /// This machine or these settings do not have it.
    Missing,
    /// It is there, and does not work.
    Broken,
}

#[derive(Serialize, Deserialize)]
pub struct Finding {
    check: String,
    status: Status,
    detail: String,
    remedy: Option<String>,
    #[serde(flatten)]
    pub figures: Map<String, Value>,
}

pub struct Findings {
    pub all: Vec<Finding>,
    /// Otherwise each is printed as it comes.
    is_quiet: bool,
}

impl Findings {
    pub fn new(is_quiet: bool) -> Self {
        Self { all: Vec::new(), is_quiet }
    }

    pub fn heading(&self, text: &str) -> Outcome<()> {
        if self.is_quiet { Ok(()) } else { print(format_args!("\n{}", printable(text))) }
    }

    pub fn add(
        &mut self,
        check: &str,
        status: Status,
        detail: &str,
        remedy: Option<&str>,
    ) -> Outcome<()> {
        let (check, detail, remedy) = (check.into(), detail.into(), remedy.map(Into::into));
        let finding = Finding { check, status, detail, remedy, figures: Map::new() };
        self.show(&finding)?;
        self.all.push(finding);
        Ok(())
    }

    /// It may be the other host's.
    pub fn show(&self, Finding { check, status, detail, remedy, .. }: &Finding) -> Outcome<()> {
        if self.is_quiet {
            return Ok(());
        }
        let word = match status {
            Status::Ok => "ok",
            Status::Warning => "warning",
            Status::Missing => "missing",
            Status::Broken => "BROKEN",
        };
        print(printable(&format!("{word:9}{check}: {detail}")))?;
        remedy.iter().try_for_each(|remedy| print(printable(&format!("{:9}remedy: {remedy}", ""))))
    }
}

pub fn count_broken(findings: &[Finding]) -> usize {
    findings.iter().filter(|one| one.status == Status::Broken).count()
}
