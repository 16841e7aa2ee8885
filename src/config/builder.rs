//! What a program says about its engine.

use std::ffi::{OsStr, OsString};
use std::fmt::Display;
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;
use std::time::Duration;

use super::assignment::{Assignment, Origin};
use super::choices::{Drive, Idle, Transport};
use super::environment::Environment;
use super::keys::Key;
use super::merge::{Configuration, Merge};
use super::nic::Nic;
use super::settings::Settings;
use super::text::{CoreList, show_duration};
use super::{file, inherited};
use crate::error::Result;

/// The settings of an engine that has not started yet.
///
/// A value from the builder beats a `SPINLANE_*` variable, which beats the configuration file,
/// which beats what NCCL's and Mooncake's variables say of the fabric, which beats the default. So
/// whatever a program leaves unset, its operator can set. Values of the typed methods are checked
/// when the engine starts.
///
/// ```
/// use spinlane::{Builder, Nic, Transport};
///
/// let builder = Builder::default()
///     .nic(Nic::select("gpu:0")?.core(3))
///     .forbid(Transport::Tcp)
///     .set("verbs.traffic_class", "106")?;
/// println!("{}", builder.configuration()?);
/// # Ok::<(), spinlane::Error>(())
/// ```
#[derive(Clone, Debug, Default)]
#[must_use = "a builder does nothing until it is started"]
pub struct Builder {
    assignments: Vec<Assignment>,
    file: Option<PathBuf>,
    ignore_environment: bool,
}

impl Builder {
    /// Adds NICs, or says where `shm` or `tcp` polls. Without this, the selector is `auto`.
    pub fn nic(self, nic: Nic) -> Self {
        let own = [
            ("nic", Some(nic.to_string())),
            ("nic.core", (!nic.cores.is_empty()).then(|| CoreList(&nic.cores).to_string())),
            ("nic.idle", nic.idle.map(|idle| idle.to_string())),
            ("nic.group", nic.group),
        ];
        own.into_iter().fold(self, |builder, (key, value)| match value {
            Some(value) => builder.with(key, value),
            None => builder,
        })
    }

    /// Reaches peers over this transport and no other. [`Transport::Local`] is an error here and in
    /// [`forbid`](Self::forbid): [`Engine::myself`](crate::Engine::myself) always works.
    pub fn transport(self, transport: Transport) -> Self {
        self.with("transport", transport.to_string())
    }

    /// Never reaches a peer over this transport, whatever the environment or the file says.
    pub fn forbid(self, transport: Transport) -> Self {
        self.with("forbid", transport.to_string())
    }

    /// Sets which thread makes progress.
    pub fn drive(self, drive: Drive) -> Self {
        self.with("drive", drive.to_string())
    }

    /// Sets the idle policy of pollers whose [`Nic`] names none, and of the inline drive.
    pub fn idle(self, idle: Idle) -> Self {
        self.with("idle", idle.to_string())
    }

    /// Accepts peers at `host:port`. Beyond loopback this needs a secret, or [`Self::insecure`].
    pub fn listen(self, address: impl Display) -> Self {
        self.with("listen", address.to_string())
    }

    /// Sets the `host` or `host:port` by which peers know this engine, which may be the address of a
    /// NAT or a name that only they can resolve.
    ///
    /// Without [`listen`](Self::listen) the engine then listens by itself: with a secret on every
    /// interface, and with none at that host, for this user alone.
    pub fn advertise(self, address: impl Display) -> Self {
        self.with("advertise", address.to_string())
    }

    /// Sets the secret that peers must share: 1 to 4096 bytes, not counting line ends at its end.
    pub fn secret(self, secret: impl AsRef<[u8]>) -> Self {
        self.with("secret", OsStr::from_bytes(secret.as_ref()))
    }

    /// Reads the secret from this file when the engine starts.
    pub fn secret_file(self, path: impl Into<PathBuf>) -> Self {
        self.with("secret_file", path.into())
    }

    /// With no secret, lets in anyone who can reach the engine.
    pub fn insecure(self, insecure: bool) -> Self {
        self.with("insecure", insecure.to_string())
    }

    /// Sets how long a started operation may go without progress.
    pub fn deadline(self, deadline: Duration) -> Self {
        self.with("deadline", show_duration(deadline))
    }

    /// Sets how long a peer has to confirm a revocation before it is shut out.
    pub fn grace(self, grace: Duration) -> Self {
        self.with("grace", show_duration(grace))
    }

    /// Sets the time between heartbeats. It must be shorter than the peer timeout.
    pub fn heartbeat(self, interval: Duration) -> Self {
        self.with("heartbeat", show_duration(interval))
    }

    /// Sets how long a peer may stay silent before it counts as lost.
    pub fn peer_timeout(self, timeout: Duration) -> Self {
        self.with("peer_timeout", show_duration(timeout))
    }

    /// Makes registering GPU memory fail unless some NIC reaches it directly.
    pub fn require_gpudirect(self, require: bool) -> Self {
        self.with("require_gpudirect", require.to_string())
    }

    /// Reads this TOML file when the engine starts, in place of one that `SPINLANE_CONFIG` names.
    pub fn config_file(mut self, path: impl Into<PathBuf>) -> Self {
        self.file = Some(path.into());
        self
    }

    /// Reads no `SPINLANE_*` variable, and none of NCCL's or Mooncake's.
    pub fn ignore_environment(mut self) -> Self {
        self.ignore_environment = true;
        self
    }

    /// Sets any key from text, as the file or the environment would.
    ///
    /// The key `nic` adds an entry, and `nic.core`, `nic.idle` and `nic.group` belong to the entry
    /// that was added last. [`Self::configuration`] lists the keys.
    ///
    /// # Errors
    /// [`ErrorKind::Config`](crate::ErrorKind::Config) for an unknown key or a bad value, with the
    /// nearest valid name.
    pub fn set(self, key: &str, value: &str) -> Result<Self> {
        let key = Key::find(key).ok_or_else(|| Origin::Builder.error(Key::unknown(key)))?;
        let builder = self.with(key.name, value);
        let mut trial = Merge::default();
        builder.assignments.iter().try_for_each(|assignment| trial.apply(assignment))?;
        Ok(builder)
    }

    /// The settings that an engine would start with now, each with its origin.
    ///
    /// # Errors
    /// [`ErrorKind::Config`](crate::ErrorKind::Config) if a file cannot be read, or a key is
    /// unknown, has a bad value or contradicts another.
    pub fn configuration(&self) -> Result<Configuration> {
        Ok(self.merge(std::env::vars_os())?.1)
    }

    /// Merges the builder, the environment and the file.
    pub(crate) fn settings(&self) -> Result<Settings> {
        Ok(self.merge(std::env::vars_os())?.0)
    }

    pub(super) fn merge(
        &self,
        variables: impl IntoIterator<Item = (OsString, OsString)>,
    ) -> Result<(Settings, Configuration)> {
        let variables = Vec::from_iter(variables.into_iter().filter(|_| !self.ignore_environment));
        let mut merge = Merge::default();
        inherited::assignments(&variables).for_each(|assignment| merge.inherit(&assignment));
        let environment = Environment::read(variables)?;
        let path = self.file.as_deref().or(environment.file.as_deref());
        let from_file = path.map(file::load).transpose()?.unwrap_or_default();
        for assignment in from_file.iter().chain(&environment.assignments).chain(&self.assignments)
        {
            merge.apply(assignment)?;
        }
        merge.finish()
    }

    fn with(mut self, key: &'static str, value: impl Into<OsString>) -> Self {
        let key = Key::find(key).expect("the builder names only keys of the table");
        self.assignments.push(Assignment { key, value: value.into(), origin: Origin::Builder });
        self
    }
}
