//! The public view of a layout.

use std::fmt;

use serde::Serialize;

use super::layout::{Layout, PollerChoice, layout};
use super::select::NicPort;
use crate::config::{Builder, Idle, Transport, write_table};
use crate::error::Result;

/// Which poller serves what, and on which core. It prints as a table.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct Placement {
    /// The pollers. The inline drive has one, with no core.
    pub pollers: Vec<PollerPlacement>,
    /// Why no NIC is used, if none is.
    pub no_nic: Option<String>,
    /// What is likely to make this placement slow, each with its remedy.
    pub warnings: Vec<String>,
}

/// One poller of a [`Placement`].
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct PollerPlacement {
    /// Its thread's name.
    pub name: String,
    /// The core that it is pinned to.
    pub core: Option<usize>,
    /// Whether it starts, and gets a core, only once a transfer needs its NIC. The first link to
    /// each peer is then the first poller's, whatever its NIC.
    pub on_demand: bool,
    /// What it does when it finds no work.
    pub idle: Idle,
    /// The ports that it polls.
    pub nics: Vec<NicPort>,
    /// The transports that it serves.
    pub transports: Vec<Transport>,
}

impl Builder {
    /// The NICs and cores that an engine would take if it started now. Nothing is started or kept.
    ///
    /// Only a `gpu:` selector makes this initialise CUDA.
    ///
    /// # Errors
    /// Those of [`Builder::configuration`] and [`Topology::select`](crate::topology::Topology::select);
    /// [`ErrorKind::CoreNotAllowed`](crate::ErrorKind::CoreNotAllowed) for a core that this process
    /// may not run on; [`ErrorKind::NoDevice`](crate::ErrorKind::NoDevice) if verbs is the only
    /// transport and no NIC is usable.
    pub fn placement(&self) -> Result<Placement> {
        let settings = self.settings()?;
        Ok(layout(&settings)?.placement(&settings.transports))
    }
}

impl Layout {
    pub(crate) fn placement(&self, transports: &[Transport]) -> Placement {
        let poller = |(index, poller): (usize, &PollerChoice)| {
            let nics = self.nics.iter().filter(|nic| nic.poller == index);
            let nics: Vec<_> =
                nics.map(|nic| NicPort { name: nic.name.clone(), port: nic.port }).collect();
            let serves = |transport: &Transport| match transport {
                Transport::Shm => self.shm_pollers.contains(&index),
                Transport::Tcp => self.tcp_pollers.contains(&index),
                _ => {
                    !nics.is_empty()
                        || (index == 0 && self.pollers.iter().any(|it| it.is_on_demand))
                }
            };
            let transports = transports.iter().copied().filter(serves).collect();
            let PollerChoice { core, is_on_demand: on_demand, idle, name, .. } = poller.clone();
            PollerPlacement { name, core, on_demand, idle, nics, transports }
        };
        Placement {
            pollers: self.pollers.iter().enumerate().map(poller).collect(),
            no_nic: self.no_nic.clone(),
            warnings: self.warnings.clone(),
        }
    }
}

impl fmt::Display for Placement {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut rows = vec![["poller", "core", "idle", "serves"].map(String::from).to_vec()];
        for poller in &self.pollers {
            let other = |&transport: &Transport| match transport {
                Transport::Verbs => poller.nics.is_empty().then(|| "each peer's first link".into()),
                _ => Some(transport.to_string()),
            };
            let nics = poller.nics.iter().map(NicPort::to_string);
            let serves: Vec<_> = nics.chain(poller.transports.iter().filter_map(other)).collect();
            let core = poller
                .core
                .map_or(if poller.on_demand { "on demand" } else { "-" }.into(), |core| {
                    core.to_string()
                });
            rows.push(vec![poller.name.clone(), core, poller.idle.to_string(), serves.join(", ")]);
        }
        write_table(f, &rows)?;
        if let Some(why) = &self.no_nic {
            writeln!(f, "no NIC: {why}")?;
        }
        self.warnings.iter().try_for_each(|warning| writeln!(f, "warning: {warning}"))
    }
}
