//! NIXL's status codes, each failure with the cause that goes to the log. Plain data.

use std::fmt::Display;

use crate::{Error, ErrorKind, Fault};

/// The values of `nixl_status_t` that the back end returns.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(i32)]
pub enum Status {
    InProgress = 1,
    Success = 0,
    NotPosted = -1,
    InvalidParameter = -2,
    Backend = -3,
    NotFound = -4,
    /// Callers then give the agent up, so it is only for a connection that has ended.
    RemoteDisconnect = -10,
    Cancelled = -11,
}

#[derive(Clone, Debug)]
pub struct Failure {
    pub status: Status,
    pub cause: String,
}

pub type Outcome<T = ()> = Result<T, Failure>;

impl Status {
    pub fn because(self, cause: impl Display) -> Failure {
        Failure { status: self, cause: cause.to_string() }
    }
}

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        match error.kind() {
            ErrorKind::InvalidInput | ErrorKind::Config => Status::InvalidParameter,
            _ => Status::Backend,
        }
        .because(error)
    }
}

impl From<Fault> for Failure {
    fn from(fault: Fault) -> Self {
        match fault {
            Fault::PeerClosed | Fault::PeerSilent | Fault::Protocol | Fault::Os { .. } => {
                Status::RemoteDisconnect
            }
            _ => Status::Backend,
        }
        .because(fault)
    }
}

/// NIXL ignores a refusal to release a request or to deregister memory, and its caller goes on to
/// reuse the bytes. So the only way to refuse is to end the process.
pub fn abort_if_leaked<T>(result: Result<T, Fault>) {
    if let Err(fault @ Fault::Leaked) = result {
        eprintln!("spinlane ends this process, as NIXL has no other way to say this: {fault}");
        std::process::abort();
    }
}
