//! An open NIC, as every cold thread sees it, and opening it again after a fatal event.

use std::sync::{Arc, Mutex};

use super::message::NicInfo;
use super::thread_pool::ThreadPool;
use crate::config::{Settings, parse_cores};
use crate::error::{Error, ErrorKind, Result};
use crate::sync::lock;
use crate::sys::verbs::provider::Device;
use crate::topology::{NicChoice, allowed_cores};
use crate::transport::{self, Address, Endpoint, Link, Nic};

/// How many links of one NIC are built at a time. An unreachable peer takes a worker for seconds.
const BUILDERS: usize = 16;

/// Opens a device by its name.
pub(crate) type Opener = Arc<dyn Fn(&str) -> Result<Arc<dyn Device>> + Send + Sync>;

/// What a builder hands back.
pub(super) enum Built {
    Endpoint(Box<dyn Endpoint>),
    Connected(Box<dyn Link>, Address),
    Probed(Box<dyn Link>),
}

pub(crate) struct OpenNic {
    pub choice: NicChoice,
    /// The allowed cores on its NUMA node.
    pub cores: Vec<usize>,
    open: Opener,
    current: Mutex<Current>,
    /// They run on the NIC's NUMA node, so that the memory and queues of its links come from there.
    pub(super) builders: Arc<ThreadPool>,
}

struct Current {
    verbs: Arc<dyn Nic>,
    /// From a fatal event until all memory is registered again, and peers have been told.
    has_failed: bool,
}

impl OpenNic {
    pub fn new(open: Opener, choice: NicChoice, settings: &Settings) -> Result<Self> {
        let cores = cores_near(&choice.name);
        let verbs = open_port(&open, &choice, settings, &cores)?;
        let builders = ThreadPool::new("spinlane-link", BUILDERS, cores.clone());
        let current = Mutex::new(Current { verbs, has_failed: false });
        Ok(Self { choice, cores, open, current, builders })
    }

    /// The device as it was last opened.
    pub fn verbs(&self) -> Arc<dyn Nic> {
        lock(&self.current).verbs.clone()
    }

    pub(super) fn endpoint(&self) -> Result<Box<dyn Endpoint>> {
        let current = lock(&self.current);
        if current.has_failed {
            let action = format_args!("make a link on {}", self.choice.name);
            return Err(Error::new(ErrorKind::Verbs, action, "it has failed, and is not back yet"));
        }
        let verbs = current.verbs.clone();
        drop(current);
        verbs.endpoint()
    }

    pub(super) fn open_again(&self, settings: &Settings) -> Result<Arc<dyn Nic>> {
        open_port(&self.open, &self.choice, settings, &self.cores)
    }

    pub(super) fn replace(&self, verbs: Arc<dyn Nic>) {
        lock(&self.current).verbs = verbs;
    }

    /// Returns what it was before.
    pub(super) fn set_failed(&self, has_failed: bool) -> bool {
        std::mem::replace(&mut lock(&self.current).has_failed, has_failed)
    }

    /// With the port's address as it is now.
    pub(super) fn info(&self) -> NicInfo {
        let NicChoice { name, group, costs, .. } = self.choice.clone();
        let verbs = self.verbs();
        NicInfo { name, group, costs, gid: verbs.gid(), caps: verbs.caps() }
    }
}

fn open_port(
    open: &Opener,
    choice: &NicChoice,
    settings: &Settings,
    cores: &[usize],
) -> Result<Arc<dyn Nic>> {
    let verbs = transport::open(open(&choice.name)?, choice.port, &settings.verbs)?;
    verbs.clone().start(cores.to_vec())?;
    Ok(verbs)
}

/// The allowed cores on a device's node, or all of them if that leaves none.
fn cores_near(name: &str) -> Vec<usize> {
    let text =
        std::fs::read_to_string(format!("/sys/class/infiniband/{name}/device/local_cpulist"));
    let mut near = text.ok().and_then(|text| parse_cores(text.trim()).ok()).unwrap_or_default();
    let allowed = allowed_cores();
    near.retain(|core| allowed.contains(core));
    if near.is_empty() { allowed } else { near }
}
