//! libibverbs, and the seam that lets the verbs transport run on a fake NIC as well.

#![cfg_attr(
    not(any(feature = "verbs", feature = "verbs-dlopen")),
    allow(dead_code, reason = "with no provider, nothing reads what the transport asks of one")
)]

#[cfg(any(test, feature = "testkit"))]
#[cfg_attr(not(test), allow(dead_code, reason = "only the unit tests use all of it"))]
pub(crate) mod fake;
#[cfg(any(feature = "verbs", feature = "verbs-dlopen"))]
mod ibv;
mod info;
pub(crate) mod mlx5;
pub(crate) mod provider;
pub(crate) mod srd;
pub(crate) mod work;

#[cfg(not(any(feature = "verbs", feature = "verbs-dlopen")))]
mod ibv {
    use std::sync::Arc;

    use super::NicInfo;
    use super::provider::Device;
    use crate::error::{Error, ErrorKind, Result};

    fn absent(action: &str) -> Error {
        Error::new(ErrorKind::Unsupported, action, "this build has no RDMA support")
            .remedy("build it with the feature `verbs` or `verbs-dlopen`")
    }

    pub(crate) fn devices() -> Result<Vec<NicInfo>> {
        Err(absent("list RDMA devices"))
    }

    pub(crate) fn open(name: &str) -> Result<Arc<dyn Device>> {
        Err(absent(&format!("open {name}")))
    }
}

pub(crate) use ibv::{devices, open};
pub(crate) use info::NicLimits;
pub use info::{GidInfo, GidKind, LinkLayer, NicInfo, PortInfo, PortState};
