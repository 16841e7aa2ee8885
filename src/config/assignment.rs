//! A value that a source gives to a key, and where it came from.

use std::ffi::OsString;
use std::fmt;
use std::path::PathBuf;

use serde::Serialize;

use super::keys::Key;
use super::text::quote;
use crate::error::{Error, ErrorKind};

/// Where a setting's value came from.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[serde(tag = "source", rename_all = "lowercase")]
#[non_exhaustive]
pub enum Origin {
    /// Nothing set it.
    Default,
    /// The configuration file.
    #[non_exhaustive]
    File {
        /// The file, as it was named.
        path: PathBuf,
        /// The line, counted from 1.
        line: usize,
    },
    /// An environment variable.
    #[non_exhaustive]
    Environment {
        /// The variable's name.
        variable: String,
    },
    /// The program, through its [`Builder`](super::Builder).
    Builder,
}

impl Origin {
    /// A source of higher rank wins.
    pub(super) fn rank(&self) -> u8 {
        match self {
            Self::Default => 0,
            Self::File { .. } => 1,
            Self::Environment { .. } => 2,
            Self::Builder => 3,
        }
    }

    /// An error about something that this source said.
    pub(super) fn error(&self, cause: impl fmt::Display) -> Error {
        match self {
            Self::File { .. } | Self::Environment { .. } => {
                Error::new(ErrorKind::Config, format!("use {self}"), cause)
            }
            Self::Default | Self::Builder => {
                Error::new(ErrorKind::Config, "configure the engine", cause)
            }
        }
    }
}

impl fmt::Display for Origin {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Default => f.write_str("default"),
            Self::File { path, line } => write!(f, "{}:{line}", path.display()),
            Self::Environment { variable } => f.write_str(variable),
            Self::Builder => f.write_str("builder"),
        }
    }
}

/// One value that one source gives to one key.
#[derive(Clone)]
pub(super) struct Assignment {
    pub key: &'static Key,
    /// Not always text: secrets and paths may hold any bytes.
    pub value: OsString,
    pub origin: Origin,
}

impl fmt::Debug for Assignment {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.key.is_secret() {
            return f.write_str("secret = ..");
        }
        write!(f, "{} = {:?}", self.key.name, self.value)
    }
}

impl Assignment {
    pub fn error(&self, why: impl fmt::Display) -> Error {
        let name = self.key.name;
        if self.key.is_secret() {
            return self.origin.error(format!("the {name} is not valid: {why}"));
        }
        let value = quote(&self.value.to_string_lossy());
        self.origin.error(format!("{value} is not valid for `{name}`: {why}"))
    }
}
