//! An open NIC, as every cold thread sees it.

use std::sync::Arc;

use super::chores::Chores;
use super::message::NicCard;
use crate::config::{Settings, parse_cores};
use crate::error::Result;
use crate::sys::verbs::provider::Device;
use crate::topology::{NicChoice, allowed_cores};
use crate::transport::verbs::VerbsNic;

/// How many links of one NIC are built at a time. An unreachable peer takes a worker for seconds.
const BUILDERS: usize = 16;

pub(crate) struct OpenNic {
    pub verbs: Arc<VerbsNic>,
    pub choice: NicChoice,
    /// The allowed cores on its NUMA node.
    pub cores: Vec<usize>,
    device: Arc<dyn Device>,
    /// They run on the NIC's NUMA node, so that the memory and queues of its links come from there.
    pub(super) builders: Arc<Chores>,
}

impl OpenNic {
    pub fn new(device: Arc<dyn Device>, choice: NicChoice, settings: &Settings) -> Result<Self> {
        let verbs = VerbsNic::on(device.clone(), choice.port, &settings.verbs)?;
        let cores = cores_near(&choice.name);
        verbs.stop_links_in_background(cores.clone())?;
        let builders = Chores::new("spinlane-link", BUILDERS, cores.clone());
        Ok(Self { verbs, choice, cores, device, builders })
    }

    /// With the port's address as it is now.
    pub(super) fn card(&self, settings: &Settings) -> NicCard {
        let gid = self.device.port(self.choice.port).ok().and_then(|port| {
            let index = settings.verbs.gid_index.or(port.chosen_gid)?;
            port.gids.iter().find(|gid| gid.index == index).map(|gid| gid.value)
        });
        NicCard { name: self.choice.name.clone(), group: self.choice.group.clone(), gid }
    }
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
