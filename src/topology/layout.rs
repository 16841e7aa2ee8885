//! From settings to the NICs that an engine opens and the pollers that serve them.

use std::collections::HashSet;

use super::claim::Claims;
use super::cores;
use super::machine::Topology;
use super::select::NicPort;
use super::sites::{Costs, Sites};
use crate::config::{Drive, Idle, Nic, Selector, Settings, Transport};
use crate::error::{Error, ErrorKind, Result};
use crate::memory::recall::MAX_LINKS;
use crate::sys::{cuda, verbs};

/// How many pollers a rank is taken to start on demand, to keep ranks that cannot see each other's
/// claims apart.
const POLLERS_PER_RANK: usize = 4;

/// What an engine opens and starts. Keep it while the pollers run: it holds their cores against
/// other engines of the host.
#[derive(Debug)]
pub(crate) struct Layout {
    pub nics: Vec<NicChoice>,
    pub sites: Sites,
    /// Never empty. Those that start on demand come last.
    pub pollers: Vec<PollerChoice>,
    /// Never empty, and with none twice.
    pub shm_pollers: Vec<usize>,
    pub tcp_pollers: Vec<usize>,
    /// Why `nics` is empty, if it is.
    pub no_nic: Option<String>,
    pub(super) warnings: Vec<String>,
    claims: Claims,
    topology: Topology,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(crate) struct NicChoice {
    pub name: String,
    pub port: u8,
    pub group: Option<String>,
    pub poller: usize,
    /// The user gave this device's name, so failing to open it is an error.
    pub named: bool,
    pub node: Option<usize>,
    pub costs: Costs,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct PollerChoice {
    /// Absent for the inline drive, and until a poller that starts on demand has.
    pub core: Option<usize>,
    /// It starts with its NIC's first link that is not a primary.
    pub is_on_demand: bool,
    pub idle: Idle,
    /// The thread's name, within Linux's 15 bytes.
    pub name: String,
    /// Whether it can be a peer's home. Those that cannot come last.
    pub is_home: bool,
}

/// Lays an engine out on this machine. Only a `gpu:` selector makes it initialise CUDA.
pub(crate) fn layout(settings: &Settings) -> Result<Layout> {
    let any =
        |test: fn(&Selector) -> bool| settings.nics.iter().flat_map(|nic| &nic.selectors).any(test);
    let needs_nics = settings.transports.contains(&Transport::Verbs)
        || any(|selector| matches!(selector, Selector::Device { .. }));
    let needs_gpus = any(|selector| matches!(selector, Selector::Gpu(_)));
    let topology = Topology::of_this_machine(
        if needs_nics { verbs::devices() } else { Ok(Vec::new()) },
        if needs_gpus { cuda::devices() } else { Ok(Vec::new()) },
    );
    let layout = Layout::new(topology, settings, Claims::of_this_process())?;
    for warning in &layout.warnings {
        tracing::warn!("{warning}");
    }
    Ok(layout)
}

/// Something that needs a poller, and what the settings ask for it.
#[derive(Clone)]
struct Wish {
    subject: Subject,
    core: Option<usize>,
    idle: Option<Idle>,
    group: Option<String>,
    node: Option<usize>,
    named: bool,
}

#[derive(Clone, PartialEq)]
enum Subject {
    Nic(NicPort),
    /// With which of its pollers this is.
    Transport(Transport, usize),
    /// A selector that picked nothing. Its core serves if there is no other poller.
    Nothing,
}

impl Layout {
    pub(super) fn new(mut topology: Topology, settings: &Settings, claims: Claims) -> Result<Self> {
        topology.filter = settings.verbs.filter.clone();
        for &core in settings.nics.iter().flat_map(|nic| &nic.cores).chain(&settings.cores) {
            cores::check("pin a poller", core, &topology.allowed_cores)?;
        }
        let mut wishes = wishes(&topology, settings)?;
        let ports = Vec::from_iter(wishes.iter().filter_map(Wish::port).cloned());
        let (sites, costs) =
            Sites::find(&topology, if settings.verbs.nearest { &ports } else { &[] });
        let is_on_demand = !sites.are_none()
            && settings.drive == Drive::Thread
            && wishes.iter().all(|wish| wish.port().is_none() || wish.core.is_none());
        if is_on_demand {
            // The first poller has every primary, so a rank that uses one NIC needs no other.
            wishes.sort_by_key(|wish| wish.port().is_some());
            let any_nic = wishes[wishes.len() - 1].clone();
            wishes.insert(0, Wish { subject: Subject::Nothing, node: None, ..any_nic });
        }
        let mut layout = Self {
            nics: Vec::new(),
            sites,
            pollers: Vec::new(),
            shm_pollers: Vec::new(),
            tcp_pollers: Vec::new(),
            no_nic: ports.is_empty().then(|| why_no_nic(&topology, settings)).transpose()?,
            warnings: settings.warnings.clone(),
            claims,
            topology,
        };
        let (mut pollers, mut costs) = (Vec::new(), costs.into_iter());
        for wish in wishes {
            let poller = join(&mut pollers, &wish, settings.drive)?;
            let Wish { group, named, node, .. } = wish;
            match wish.subject {
                Subject::Nic(NicPort { name, port }) => {
                    let costs = costs.next().unwrap_or_default();
                    layout.nics.push(NicChoice { name, port, group, poller, named, node, costs });
                }
                Subject::Transport(Transport::Shm, _) => layout.shm_pollers.push(poller),
                Subject::Transport(..) => layout.tcp_pollers.push(poller),
                Subject::Nothing => {}
            }
        }
        for (name, own) in [("shm", &mut layout.shm_pollers), ("tcp", &mut layout.tcp_pollers)] {
            let mut seen = HashSet::new();
            own.retain(|&poller| seen.insert(poller));
            own.extend(seen.is_empty().then_some(0));
            if own.len() > MAX_LINKS {
                let cause =
                    format!("{name} has {} cores, and takes at most {MAX_LINKS}", own.len());
                return Err(conflict(cause).remedy("give its entry fewer"));
            }
        }
        layout.place(settings, &pollers, is_on_demand);
        Ok(layout)
    }

    /// Gives a poller a core on the node of this NIC, unless it has one there.
    pub fn place_near(&mut self, poller: usize, nic: usize) -> &PollerChoice {
        let (core, node) = (&mut self.pollers[poller].core, self.nics[nic].node);
        if core.is_none_or(|core| !self.topology.is_near(core, node)) {
            core.iter().for_each(|&core| self.claims.release(core));
            *core = self.claims.choose(&self.topology, node, POLLERS_PER_RANK);
        }
        &self.pollers[poller]
    }

    fn place(&mut self, settings: &Settings, pollers: &[Wish], nics_are_on_demand: bool) {
        let (topology, pinned) = (&self.topology, settings.drive == Drive::Thread);
        for core in pollers.iter().filter_map(|wish| wish.core).filter(|_| pinned) {
            self.claims.take(topology, core);
        }
        let count = if nics_are_on_demand { POLLERS_PER_RANK } else { pollers.len() };
        for (index, wish) in pollers.iter().enumerate() {
            let usual = if wish.core.is_some() { Idle::Spin } else { Idle::Sleep };
            let is_on_demand = nics_are_on_demand && wish.port().is_some();
            let choose = || self.claims.choose(topology, wish.node, count);
            self.pollers.push(PollerChoice {
                core: if pinned && !is_on_demand { wish.core.or_else(choose) } else { None },
                is_on_demand,
                idle: wish.idle.or(settings.idle).unwrap_or(usual),
                name: format!("spinlane-poll{index}"),
                is_home: !wish.is_spare() && !is_on_demand,
            });
        }
        let spinners =
            self.pollers.iter().filter(|it| it.idle != Idle::Sleep && !it.is_on_demand).count();
        let quota = topology.cpu_quota_cores.map(|cores| ("CPU quota", cores));
        let allowed = ("allowed set", topology.allowed_cores.len() as f64);
        for (limit, cores) in quota.into_iter().chain([allowed]) {
            if spinners as f64 > cores {
                self.warnings.push(format!(
                    "the pollers that never sleep ({spinners}) outnumber the cores of the {limit} \
                     ({cores}); let NICs share a core, or set idle = \"sleep\""
                ));
            }
        }
    }
}

fn why_no_nic(topology: &Topology, settings: &Settings) -> Result<String> {
    match settings.transports[..] {
        [Transport::Verbs] => {
            Err(Error::new(ErrorKind::NoDevice, "use the verbs transport", topology.why_none())
                .remedy("the transport `auto` needs no NIC"))
        }
        ref allowed if allowed.contains(&Transport::Verbs) => Ok(topology.why_none()),
        _ => Ok("the settings leave out the verbs transport".into()),
    }
}

/// Everything that needs a poller, once each and never none, in the order of the settings.
fn wishes(topology: &Topology, settings: &Settings) -> Result<Vec<Wish>> {
    // Saying where shm or tcp polls does not turn the NICs off.
    let mut selectors = settings.nics.iter().flat_map(|nic| &nic.selectors);
    let auto = selectors.all(|one| matches!(one, Selector::Shm | Selector::Tcp)).then(Nic::default);
    let mut wishes: Vec<Wish> = Vec::new();
    for nic in settings.nics.iter().chain(&auto) {
        for wish in wishes_of(topology, settings, nic)? {
            match wishes.iter_mut().find(|known| known.subject == wish.subject) {
                None => wishes.push(wish),
                // An entry that names a device refines one that merely picks it.
                Some(known) if wish.named && !known.named => *known = wish,
                Some(known) if wish.named && known.differs_from(&wish) => {
                    let cause = format!("two entries give {} different settings", wish.subject);
                    return Err(conflict(cause).remedy("keep one of them"));
                }
                Some(_) => {}
            }
        }
    }
    if wishes.len() > 1 {
        wishes.retain(|wish| wish.subject != Subject::Nothing);
    }
    let unplaced: Vec<_> = wishes.iter().filter(|wish| wish.core.is_none()).cloned().collect();
    wishes.extend(spares(&unplaced, &settings.cores));
    wishes.sort_by_key(Wish::is_spare);
    let unplaced = wishes.iter_mut().filter(|wish| wish.core.is_none());
    unplaced.zip(settings.cores.iter().cycle()).for_each(|(wish, &core)| wish.core = Some(core));
    Ok(wishes)
}

/// At least one wish for each selector of an entry.
fn wishes_of(topology: &Topology, settings: &Settings, nic: &Nic) -> Result<Vec<Wish>> {
    let allows = |transport| settings.transports.contains(&transport);
    let mut wishes = Vec::new();
    for selector in &nic.selectors {
        let mut subjects = match selector {
            Selector::Shm if allows(Transport::Shm) => {
                vec![(Subject::Transport(Transport::Shm, 0), None)]
            }
            Selector::Tcp if allows(Transport::Tcp) => {
                vec![(Subject::Transport(Transport::Tcp, 0), None)]
            }
            // A NIC that is not going to be used may be down, but a wrong name is still wrong.
            Selector::Device { name, .. } if !allows(Transport::Verbs) => {
                topology.device(selector, name).map(|_| Vec::new())?
            }
            _ => {
                let ports =
                    topology.pick(selector)?.into_iter().filter(|_| allows(Transport::Verbs));
                ports.map(|port| (Subject::Nic(port.id()), port.nic.numa_node)).collect()
            }
        };
        let named = !subjects.is_empty()
            && matches!(selector, Selector::Device { .. } | Selector::Shm | Selector::Tcp);
        let home = match *selector {
            Selector::Gpu(ordinal) => topology.gpu(ordinal)?.numa_node,
            Selector::Cpu(node) => Some(node),
            _ => None,
        };
        if subjects.is_empty() {
            subjects.push((Subject::Nothing, None));
        }
        for (subject, node) in subjects {
            let core = nic.cores.iter().cycle().nth(wishes.len()).copied();
            let (idle, group, node) = (nic.idle, nic.group.clone(), node.or(home));
            wishes.push(Wish { subject, core, idle, group, node, named });
        }
    }
    wishes.extend(spares(&wishes, &nic.cores));
    Ok(wishes)
}

/// A NIC has one poller. Shared memory and TCP get more, on the cores that these wishes leave over.
fn spares(wishes: &[Wish], cores: &[usize]) -> Vec<Wish> {
    let mut spares = Vec::new();
    for wish in wishes {
        let Subject::Transport(transport, _) = wish.subject else { continue };
        spares.extend((1..).zip(cores.iter().skip(wishes.len())).map(|(index, &core)| Wish {
            subject: Subject::Transport(transport, index),
            core: Some(core),
            ..wish.clone()
        }));
    }
    spares
}

/// Finds or adds the poller that serves a wish.
fn join(pollers: &mut Vec<Wish>, wish: &Wish, drive: Drive) -> Result<usize> {
    let shared =
        |poller: &Wish| drive == Drive::Inline || (wish.core.is_some() && wish.core == poller.core);
    let Some(index) = pollers.iter().position(shared) else {
        pollers.push(wish.clone());
        return Ok(pollers.len() - 1);
    };
    let poller = &mut pollers[index];
    if let (Drive::Thread, Some(theirs), Some(ours)) = (drive, poller.idle, wish.idle)
        && theirs != ours
    {
        let (first, second) = (&poller.subject, &wish.subject);
        let cause = format!("{first} and {second} share a core, but `idle` is {theirs} and {ours}");
        return Err(conflict(cause).remedy("give them one policy, or a core each"));
    }
    poller.idle = poller.idle.or(wish.idle);
    Ok(index)
}

fn conflict(cause: String) -> Error {
    Error::new(ErrorKind::Config, "place the pollers", cause)
}

impl Wish {
    fn is_spare(&self) -> bool {
        matches!(self.subject, Subject::Transport(_, 1..))
    }

    fn port(&self) -> Option<&NicPort> {
        if let Subject::Nic(port) = &self.subject { Some(port) } else { None }
    }

    fn differs_from(&self, other: &Self) -> bool {
        (self.core, self.idle, &self.group) != (other.core, other.idle, &other.group)
    }
}

impl std::fmt::Display for Subject {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match self {
            Self::Nic(port) => port.fmt(f),
            Self::Transport(transport, _) => transport.fmt(f),
            Self::Nothing => f.write_str("no NIC"),
        }
    }
}
