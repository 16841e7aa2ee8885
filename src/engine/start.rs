//! Starting an engine's threads. It runs on the caller's thread.

use std::sync::{Arc, Mutex};

use super::Engine;
use crate::config::{Builder, Settings, Transport};
use crate::control::{ControlHandle, ControlThread, Homes, OpenNic, Opener};

use crate::error::{Error, ErrorKind, Result};
use crate::memory::keys::MAX_NICS;
use crate::sys::verbs;
use crate::topology::{self, Layout};
use crate::worker::Pollers;

impl Builder {
    /// Opens the NICs, starts the pollers and the control thread, and listens if asked to.
    ///
    /// # Errors
    ///
    /// If a setting is not valid, a core is outside the allowed set, a NIC that was named cannot be
    /// opened, or the address cannot be listened at. Also if that address is beyond loopback, and
    /// there is neither a [secret](Self::secret) nor the [opt-out](Self::insecure).
    pub fn start(self) -> Result<Engine> {
        let settings = self.settings()?;
        let layout = topology::layout(&settings)?;
        Engine::start(settings, layout, Arc::new(verbs::open))
    }
}

impl Engine {
    pub(super) fn start(settings: Settings, mut layout: Layout, open: Opener) -> Result<Self> {
        let (nics, no_nic) = open_nics(&settings, &layout, open)?;
        if nics.len() > MAX_NICS {
            let cause = format!("it has {} NICs, and may have {MAX_NICS}", nics.len());
            return Err(
                Error::new(ErrorKind::Limit, "start an engine", cause).remedy("select fewer")
            );
        }
        layout.nics = nics.iter().map(|nic| nic.choice.clone()).collect();
        let sites = layout.sites.clone();
        let homes = Homes { shm: layout.shm_pollers.clone(), tcp: layout.tcp_pollers.clone() };
        let pollers = Pollers::start(settings, layout)?;
        let start_control = || {
            let control = ControlHandle::new(pollers.workers.clone(), nics, sites)?;
            let thread = ControlThread::start(control.clone(), pollers.clone(), homes, no_nic)?;
            Result::<_>::Ok((control, thread.binding.clone(), thread))
        };
        let (control, binding, thread) = start_control().inspect_err(|_| pollers.stop())?;
        let running = Mutex::new(Some(thread));
        Ok(Self { control, pollers, binding, running })
    }
}

/// Also says why there is none, if so. A NIC that a selector merely picked may be left out,
/// unless direct posting was asked for.
fn open_nics(settings: &Settings, layout: &Layout, open: Opener) -> Result<(Vec<OpenNic>, String)> {
    let (mut nics, mut failure) = (Vec::new(), None);
    for choice in &layout.nics {
        match OpenNic::new(open.clone(), choice.clone(), settings) {
            Ok(nic) => nics.push(nic),
            Err(error) if choice.named || settings.verbs.direct => return Err(error),
            Err(error) => {
                tracing::warn!(%error, "leaving a NIC out");
                failure = Some(error);
            }
        }
    }
    match failure {
        Some(error) if nics.is_empty() && settings.transports == [Transport::Verbs] => Err(error),
        Some(error) => Ok((nics, error.to_string())),
        None => Ok((nics, layout.no_nic.clone().unwrap_or_default())),
    }
}
