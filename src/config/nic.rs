//! Which NICs an engine uses, and where each one polls.

use std::{fmt, str::FromStr};

use super::choices::Idle;
use super::text::{Parsed, items, quote, read_as};
use crate::error::{Error, Result};

/// Some NICs, or the `shm` or `tcp` transport, and where they poll.
///
/// ```
/// use spinlane::{Idle, Nic};
///
/// let nearest = Nic::select("gpu:0")?.core(3);
/// let pair = Nic::select("mlx5_0,mlx5_1")?.cores([4, 5]).idle(Idle::Yield);
/// # Ok::<(), spinlane::Error>(())
/// ```
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Nic {
    pub(crate) selectors: Vec<Selector>,
    pub(crate) cores: Vec<usize>,
    pub(crate) idle: Option<Idle>,
    pub(crate) group: Option<String>,
}

/// One item of a selector list.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum Selector {
    Auto,
    Gpu(usize),
    Cpu(usize),
    Device { name: String, port: Option<u8> },
    Shm,
    Tcp,
}

impl Nic {
    /// Reads a selector, or several with commas between them.
    ///
    /// | Selector | Picks |
    /// |---|---|
    /// | `auto` | every usable active port; of more than eight, those beside GPUs |
    /// | `gpu:N`, `cuda:N` | the NICs nearest to this GPU, shared out among GPUs that tie |
    /// | `cpu:N` | the NICs on this NUMA node |
    /// | `nic:NAME`, `nic:NAME:PORT`, `NAME` | this device |
    /// | `shm`, `tcp` | no NIC: says where this transport polls |
    ///
    /// # Errors
    /// [`ErrorKind::Config`](crate::ErrorKind::Config) if the text is none of these. Whether the
    /// devices exist is checked when the engine starts.
    pub fn select(selector: &str) -> Result<Self> {
        read_as("a NIC selector", selector, Self::parse)
    }

    /// Polls on this core. NICs that name one core share a poller.
    #[must_use]
    pub fn core(self, core: usize) -> Self {
        self.cores([core])
    }

    /// Deals these cores out to the selected NICs in order, starting again if they run out.
    #[must_use]
    pub fn cores(mut self, cores: impl IntoIterator<Item = usize>) -> Self {
        // One too many is enough for the engine's start to refuse them.
        self.cores = cores.into_iter().take(super::text::MAX_CORES + 1).collect();
        self
    }

    /// Sets what the poller does when it finds no work.
    #[must_use]
    pub fn idle(mut self, idle: Idle) -> Self {
        self.idle = Some(idle);
        self
    }

    /// Pairs these NICs only with a peer's NICs of the same group. Letter case does not count.
    #[must_use]
    pub fn group(mut self, group: &str) -> Self {
        self.group = Some(group.trim().to_lowercase());
        self
    }

    pub(super) fn parse(text: &str) -> Parsed<Self> {
        let text = text.split(':').map(str::trim).collect::<Vec<_>>().join(":");
        let selectors = items(&text).map(Selector::parse).collect::<Parsed<Vec<_>>>()?;
        if selectors.is_empty() {
            return Err(format!("it is empty; {FORMS}"));
        }
        Ok(Self { selectors, cores: Vec::new(), idle: None, group: None })
    }
}

impl Default for Nic {
    /// The selector `auto`.
    fn default() -> Self {
        Self { selectors: vec![Selector::Auto], cores: Vec::new(), idle: None, group: None }
    }
}

impl FromStr for Nic {
    type Err = Error;

    fn from_str(selector: &str) -> Result<Self> {
        Self::select(selector)
    }
}

/// Prints the selector.
impl fmt::Display for Nic {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&self.selectors.iter().map(Selector::to_string).collect::<Vec<_>>().join(","))
    }
}

const FORMS: &str = "write auto, gpu:N, cpu:NUMA, nic:NAME[:PORT], a device's name, shm or tcp";

impl Selector {
    fn parse(item: &str) -> Parsed<Self> {
        let malformed = || format!("{} is no selector; {FORMS}", quote(item));
        let index = |text: &str| text.parse().map_err(|_| malformed());
        let device = |name: &str, port: Option<&str>| {
            // The kernel's limit on a device's name.
            let fits = (1..64).contains(&name.len());
            let plain = name.chars().all(|c| c.is_ascii_alphanumeric() || "_-.".contains(c));
            let port = port.map(|port| port.parse().ok().filter(|&port: &u8| port > 0));
            if !fits || !plain || port == Some(None) {
                return Err(malformed());
            }
            Ok(Self::Device { name: name.to_owned(), port: port.flatten() })
        };
        let parts: Vec<_> = item.split(':').collect();
        match (parts[0].to_ascii_lowercase().as_str(), &parts[1..]) {
            ("auto", []) => Ok(Self::Auto),
            ("shm", []) => Ok(Self::Shm),
            ("tcp", []) => Ok(Self::Tcp),
            ("gpu" | "cuda", [ordinal]) => index(ordinal).map(Self::Gpu),
            ("cpu", [node]) => index(node).map(Self::Cpu),
            ("nic", [name]) => device(name, None),
            ("nic", [name, port]) => device(name, Some(port)),
            ("auto" | "shm" | "tcp" | "gpu" | "cuda" | "cpu" | "nic", _) => Err(malformed()),
            (_, []) => device(parts[0], None),
            (_, [port]) => device(parts[0], Some(port)),
            _ => Err(malformed()),
        }
    }
}

impl fmt::Display for Selector {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Auto => f.write_str("auto"),
            Self::Gpu(ordinal) => write!(f, "gpu:{ordinal}"),
            Self::Cpu(node) => write!(f, "cpu:{node}"),
            Self::Device { name, port: None } => write!(f, "nic:{name}"),
            Self::Device { name, port: Some(port) } => write!(f, "nic:{name}:{port}"),
            Self::Shm => f.write_str("shm"),
            Self::Tcp => f.write_str("tcp"),
        }
    }
}
