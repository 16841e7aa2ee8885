//! Applies the assignments of every source in order, and remembers where each value came from.

use std::collections::HashMap;
use std::fmt;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use serde::Serialize;

use super::assignment::{Assignment, Origin};
use super::keys::{KEYS, Key, Target};
use super::nic::Nic;
use super::settings::{Secret, Settings};
use super::text::{Parsed, show_duration, write_table};
use super::{file, inherited};
use crate::error::Result;

const MAX_VALUE_BYTES: usize = 4096;
const MAX_NIC_ENTRIES: usize = 64;

/// One key of a [`Configuration`].
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct Setting {
    /// The key, as [`Builder::set`](super::Builder::set) takes it.
    pub key: &'static str,
    /// The value, as that call takes it. A secret shows only as `(set)` or `(not set)`.
    pub value: String,
    /// Where the value came from.
    pub origin: Origin,
}

/// The settings in force, each with its origin. It prints as a table, and never holds the secret.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[serde(transparent)]
pub struct Configuration(Vec<Setting>);

impl Configuration {
    /// Every setting. The key `nic` comes once for each entry, followed by that entry's own keys.
    pub fn settings(&self) -> &[Setting] {
        &self.0
    }
}

impl fmt::Display for Configuration {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let row = |one: &Setting| vec![one.key.into(), one.value.clone(), one.origin.to_string()];
        write_table(f, &self.0.iter().map(row).collect::<Vec<_>>())
    }
}

/// The settings so far. Assignments must come in rising order of precedence.
#[derive(Default)]
pub(super) struct Merge {
    settings: Settings,
    /// By key, and by entry for the keys of a NIC.
    origins: HashMap<(&'static str, usize), Origin>,
    /// The last word on the secret. A file that a later source overrides is never opened.
    secret: Option<Assignment>,
}

impl Merge {
    pub fn apply(&mut self, assignment: &Assignment) -> Result<()> {
        let entry = self.read(assignment).map_err(|why| assignment.error(why))?;
        self.origins.insert((assignment.key.name, entry), assignment.origin.clone());
        Ok(())
    }

    /// Another library's variable never stops an engine: that library ignores a bad value too.
    pub fn inherit(&mut self, assignment: &Assignment) {
        if let Err(error) = self.apply(assignment) {
            self.settings.warnings.push(format!("{error}; it is ignored"));
        }
    }

    /// Returns the NIC entry that the assignment belongs to, or 0.
    fn read(&mut self, assignment: &Assignment) -> Parsed<usize> {
        let Assignment { key, value, origin } = assignment;
        if value.len() > MAX_VALUE_BYTES {
            return Err(format!("it is longer than {MAX_VALUE_BYTES} bytes"));
        }
        let text = || value.to_str().ok_or("it is not UTF-8");
        let own_nics = self.origin("nic", 0).rank() == origin.rank();
        let nics = &mut self.settings.nics;
        match key.target {
            Target::Field { read, .. } => {
                // What a source says of all pollers beats what a weaker one says of a single NIC.
                for nic in nics.iter_mut().filter(|_| !own_nics) {
                    match key.name {
                        "core" => nic.cores.clear(),
                        "idle" => nic.idle = None,
                        _ => {}
                    }
                }
                read(&mut self.settings, text()?).map(|()| 0)
            }
            Target::Nic => {
                if !own_nics {
                    nics.clear();
                }
                if nics.len() == MAX_NIC_ENTRIES {
                    return Err(format!("there are more than {MAX_NIC_ENTRIES} NIC entries"));
                }
                nics.push(Nic::parse(text()?)?);
                Ok(nics.len() - 1)
            }
            Target::NicField { read, .. } => {
                let nic = nics.last_mut().filter(|_| own_nics);
                read(nic.ok_or("the same source must set `nic` first")?, text()?)?;
                Ok(nics.len() - 1)
            }
            Target::Secret | Target::SecretFile => {
                let rival = self.secret.replace(assignment.clone());
                match rival.filter(|rival| rival.origin.rank() == origin.rank()) {
                    Some(rival) if rival.origin != Origin::Builder => Err(format!(
                        "{} gives `{}` too; keep one of them",
                        rival.origin, rival.key.name
                    )),
                    _ => Ok(0),
                }
            }
        }
    }

    fn origin(&self, key: &'static str, entry: usize) -> Origin {
        self.origins.get(&(key, entry)).cloned().unwrap_or(Origin::Default)
    }

    /// Reads the secret, and checks the keys against each other.
    pub fn finish(mut self) -> Result<(Settings, Configuration)> {
        if let Some(given) = &self.secret {
            self.settings.secret = Some(secret(given).map_err(|why| given.error(why))?);
        }
        let Settings { transports, forbidden, .. } = &mut self.settings;
        transports.retain(|transport| !forbidden.contains(transport));
        if transports.is_empty() {
            let (allow, forbid) = (self.origin("transport", 0), self.origin("forbid", 0));
            let cause = format!("`forbid` ({forbid}) removes all of `transport` ({allow})");
            return Err(Origin::Builder.error(cause).remedy("leave at least one transport"));
        }
        let Settings { heartbeat, peer_timeout, .. } = self.settings;
        if heartbeat >= peer_timeout {
            let show =
                |key, time| format!("`{key}` ({}, {})", show_duration(time), self.origin(key, 0));
            let (beat, timeout) =
                (show("heartbeat", heartbeat), show("peer_timeout", peer_timeout));
            return Err(Origin::Builder
                .error(format!("{beat} is not shorter than {timeout}"))
                .remedy("let the timeout span several heartbeats"));
        }
        self.settings.verbs.is_gid_inherited =
            inherited::is_inherited(&self.origin("verbs.gid_index", 0));
        let configuration = self.configuration();
        Ok((self.settings, configuration))
    }

    fn configuration(&self) -> Configuration {
        let mut rows = Vec::new();
        let mut row = |key: &'static Key, value: String, origin| {
            rows.push(Setting { key: key.name, value, origin });
        };
        for key in KEYS {
            match (&key.target, &self.secret) {
                (Target::Field { show, .. }, _) => {
                    row(key, show(&self.settings), self.origin(key.name, 0));
                }
                (Target::Nic, _) if self.settings.nics.is_empty() => {
                    row(key, Nic::default().to_string(), Origin::Default);
                }
                (Target::Nic, _) => {
                    for (entry, nic) in self.settings.nics.iter().enumerate() {
                        row(key, nic.to_string(), self.origin(key.name, entry));
                        for own in KEYS {
                            if let Target::NicField { show, .. } = own.target
                                && let Some(value) = show(nic)
                            {
                                row(own, value, self.origin(own.name, entry));
                            }
                        }
                    }
                }
                (Target::Secret, None) => row(key, "(not set)".into(), Origin::Default),
                (Target::Secret, Some(given)) => row(key, "(set)".into(), given.origin.clone()),
                (Target::SecretFile, Some(given)) if !given.key.is_secret() => {
                    row(key, given.value.to_string_lossy().into(), given.origin.clone());
                }
                (Target::SecretFile | Target::NicField { .. }, _) => {}
            }
        }
        Configuration(rows)
    }
}

/// The same secret must come out of every source, whatever an editor or `echo` put around it.
fn secret(given: &Assignment) -> Parsed<Secret> {
    let mut bytes = if given.key.is_secret() {
        given.value.as_bytes().to_vec()
    } else {
        let folder = match &given.origin {
            Origin::File { path, .. } => path.parent(),
            _ => None,
        };
        let path = folder.unwrap_or(Path::new("")).join(&given.value);
        let bytes = file::read(&path, MAX_VALUE_BYTES)?;
        // Raw key material may look like UTF-16 by chance, but then it does not decode to ASCII.
        file::decode(&bytes).ok().filter(|text| text.is_ascii()).map_or_else(
            || bytes.strip_prefix("\u{feff}".as_bytes()).unwrap_or(&bytes).to_vec(),
            String::into_bytes,
        )
    };
    while bytes.pop_if(|last| b"\r\n".contains(last)).is_some() {}
    if bytes.is_empty() { Err("it is empty".into()) } else { Ok(Secret(bytes)) }
}
