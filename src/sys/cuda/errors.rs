//! The errors and faults that are made from the driver's codes.

use std::ffi::CStr;
use std::fmt;

use super::api::{self, Code};
use crate::error::{Error, ErrorKind, Fault};

impl Code {
    /// The error of a cold call that failed with this code.
    pub fn error(self, action: impl fmt::Display) -> Error {
        let (kind, remedy) = match self {
            Self::NOT_BUILT => (ErrorKind::Unsupported, "build with the `cuda` feature"),
            Self::NO_DRIVER | Self(api::STUB_LIBRARY) => {
                (ErrorKind::NoDevice, "install the NVIDIA driver, or pass --gpus all in Docker")
            }
            Self::OLD_DRIVER => (ErrorKind::Unsupported, "install NVIDIA driver 525 or later"),
            Self::FORKED => (ErrorKind::Closed, "start the process with spawn instead of fork"),
            Self(api::NO_DEVICE | api::INVALID_DEVICE) => {
                (ErrorKind::NoDevice, "check CUDA_VISIBLE_DEVICES, and see `spinlane info`")
            }
            Self(api::OUT_OF_MEMORY) => return Error::new(ErrorKind::OutOfMemory, action, self),
            Self(api::NOT_SUPPORTED) => return Error::new(ErrorKind::Unsupported, action, self),
            Self(_) => return Error::new(ErrorKind::Gpu, action, self),
        };
        Error::new(kind, action, self).remedy(remedy)
    }
}

impl fmt::Display for Code {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match *self {
            Self::NOT_BUILT => f.write_str("this build has no GPU support"),
            Self::NO_DRIVER => f.write_str("the CUDA driver (libcuda.so.1) was not found"),
            Self::OLD_DRIVER => f.write_str("the CUDA driver is older than CUDA 12"),
            Self::FORKED => f.write_str("CUDA belongs to the process that forked this one"),
            Self(code) => {
                let mut text = std::ptr::null();
                // SAFETY: On success the driver points `text` at a static C string.
                let text = unsafe {
                    api::cuGetErrorString(code, &mut text).map(|()| CStr::from_ptr(text))
                };
                let text = text.unwrap_or(c"unknown error").to_string_lossy();
                write!(f, "{text} (CUDA error {code})")
            }
        }
    }
}

impl From<Code> for Fault {
    fn from(Code(code): Code) -> Self {
        Self::Gpu { code }
    }
}
