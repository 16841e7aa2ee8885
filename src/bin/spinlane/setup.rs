//! From the options to the settings of each process's engine, and the core of its calling thread.

use std::ffi::OsString;

use serde::{Deserialize, Serialize};
use spinlane::config::{Configuration, Origin, parse_cores};
use spinlane::{Builder, Drive, Engine, Nic};

use crate::args::Options;
use crate::failure::{Failure, Outcome};

/// The settings of one process.
#[derive(Clone, Serialize, Deserialize)]
pub struct Setup {
    file: Option<OsString>,
    /// For `Builder::set`, in order.
    assignments: Vec<(String, String)>,
    /// Where the calling thread runs when it does the work itself.
    pub caller_core: usize,
}

impl Setup {
    /// What the options say about this process.
    pub fn new(options: &Options) -> Outcome<Self> {
        Self::with_nics(options, &options.nic)?.set_list("core", &options.core).checked()
    }

    /// The setups of this process and of the one that it starts, on different cores.
    pub fn pair(options: &Options) -> Outcome<[Self; 2]> {
        let nics = if options.peer_nic.is_empty() { &options.nic } else { &options.peer_nic };
        // The cores that a file or the environment names are this process's.
        let theirs = Self::with_nics(options, nics)?.set("core", "auto");
        let theirs = theirs.set_list("core", &options.peer_core).checked()?;
        let ours = Self::new(options)?.place(&theirs.named_cores()?)?;
        let taken = [ours.named_cores()?, vec![ours.caller_core]].concat();
        Ok([ours.set("listen", "none"), theirs.place(&taken)?.set("listen", "127.0.0.1:0")])
    }

    /// The setup of a process whose peer is started by other means, perhaps on this host.
    pub fn alone(options: &Options) -> Outcome<Self> {
        if !options.peer_nic.is_empty() || !options.peer_core.is_empty() {
            return Err(Failure::usage(
                "--peer-nic and --peer-core are for a peer that this command starts; \
                 give the other side its own --nic and --core",
            ));
        }
        let setup = Self::new(options)?;
        Ok(match &options.listen {
            Some(address) => setup.place(&[core_apart_from(&[])])?.set("listen", address),
            None => setup.place(&[])?.set("listen", "none"),
        })
    }

    fn with_nics(options: &Options, nics: &[String]) -> Outcome<Self> {
        let file = options.config.clone().map(Into::into);
        let mut setup =
            Self { file, assignments: Vec::new(), caller_core: 0 }.set_list("nic", nics);
        setup.assignments.extend_from_slice(&options.set);
        for (key, value) in [("transport", &options.transport), ("drive", &options.drive)] {
            setup.assignments.extend(value.clone().map(|value| (key.to_owned(), value)));
        }
        let configuration = setup.configuration()?;
        let mut settings = configuration.settings().iter();
        let is_open = settings.any(|one| one.key == "transport" && one.origin == Origin::Default);
        for selector in options.nic.iter().chain(&options.peer_nic).filter(|_| is_open) {
            if Nic::select(selector)?.to_string().contains("nic:") {
                return Ok(setup.set("transport", "verbs"));
            }
        }
        Ok(setup)
    }

    pub fn set(mut self, key: &str, value: impl ToString) -> Self {
        self.assignments.push((key.to_owned(), value.to_string()));
        self
    }

    fn set_list(self, key: &str, items: &[String]) -> Self {
        if items.is_empty() { self } else { self.set(key, items.join(",")) }
    }

    /// Finds a wrong key, device or core before any process starts.
    fn checked(self) -> Outcome<Self> {
        self.builder()?.placement()?;
        Ok(self)
    }

    /// Chooses the caller's core: the first that is named, or else one apart from those taken.
    fn place(mut self, taken: &[usize]) -> Outcome<Self> {
        if let Some(&core) = self.named_cores()?.first() {
            self.caller_core = core;
            return Ok(self);
        }
        let core = core_apart_from(taken);
        self.caller_core = core;
        // Naming the core lets an inline engine spin, which it must not on the peer's core.
        let may_spin = self.drive()? == Drive::Inline && allowed_cores().len() > 1;
        Ok(if may_spin { self.set("core", core) } else { self })
    }

    pub fn builder(&self) -> Outcome<Builder> {
        let builder = self.file.iter().fold(Engine::builder(), Builder::config_file);
        Ok(self.assignments.iter().try_fold(builder, |all, (key, value)| all.set(key, value))?)
    }

    pub fn configuration(&self) -> Outcome<Configuration> {
        Ok(self.builder()?.configuration()?)
    }

    /// The values in force for a key. Those of NIC entries may come several times.
    pub fn values(&self, key: &str) -> Outcome<Vec<String>> {
        let configuration = self.configuration()?;
        let settings = configuration.settings().iter().filter(|one| one.key == key);
        Ok(settings.map(|one| one.value.clone()).collect())
    }

    pub fn drive(&self) -> Outcome<Drive> {
        Ok(self.values("drive")?.concat().parse()?)
    }

    /// Who writes the NICs' work requests.
    pub fn posting(&self) -> Outcome<&'static str> {
        Ok(if self.values("verbs.direct")? == ["true"] { "direct" } else { "verbs" })
    }

    pub fn named_cores(&self) -> Outcome<Vec<usize>> {
        let lists = [self.values("nic.core")?, self.values("core")?].concat();
        Ok(lists.iter().filter_map(|list| parse_cores(list).ok()).flatten().collect())
    }
}

/// The cores of the calling thread, which are the process's until it is pinned.
pub fn allowed_cores() -> Vec<usize> {
    core_affinity::get_core_ids().into_iter().flatten().map(|core| core.id).collect()
}

/// The first allowed core that is not taken, on a physical core of its own if there is one.
pub fn core_apart_from(taken: &[usize]) -> usize {
    let siblings = |core: &usize| {
        let file = format!("/sys/devices/system/cpu/cpu{core}/topology/thread_siblings_list");
        parse_cores(&std::fs::read_to_string(file).ok()?).ok()
    };
    let near: Vec<_> = taken.iter().filter_map(siblings).flatten().collect();
    let cores = allowed_cores().into_iter();
    cores.min_by_key(|core| (taken.contains(core), near.contains(core))).unwrap_or(0)
}

/// Refuses the options about a second process, for a command that has no use for them.
pub fn refuse_addresses(command: &str, options: &Options) -> Outcome<()> {
    if options.listen.is_none() && options.connect.is_none() {
        return Ok(());
    }
    Err(Failure::usage(format_args!(
        "{command} looks only at this machine; leave out --listen and --connect"
    )))
}
