//! The `SPINLANE_*` variables.

use std::ffi::OsString;
use std::path::PathBuf;

use super::assignment::{Assignment, Origin};
use super::keys::{KEYS, Key};
use super::text::nearest;
use crate::error::Result;

const PREFIX: &str = "SPINLANE_";
const FILE_VARIABLE: &str = "SPINLANE_CONFIG";

#[derive(Default)]
pub(super) struct Environment {
    /// The configuration file that it names.
    pub file: Option<PathBuf>,
    pub assignments: Vec<Assignment>,
}

impl Environment {
    /// A variable with an empty value counts as unset, as templates and shells often leave them.
    pub fn read(variables: impl IntoIterator<Item = (OsString, OsString)>) -> Result<Self> {
        let mut ours: Vec<_> = variables
            .into_iter()
            .filter_map(|(name, value)| Some((name.into_string().ok()?, value)))
            .map(|(name, value)| (name.to_ascii_uppercase(), name, value))
            .filter(|(upper, _, value)| upper.starts_with(PREFIX) && !value.is_empty())
            .collect();
        ours.sort();
        let mut found = Self::default();
        for (upper, variable, value) in ours {
            let origin = Origin::Environment { variable };
            let name = &upper[PREFIX.len()..];
            if upper == FILE_VARIABLE {
                found.file = Some(value.into());
            } else if let Some(key) = Key::find(name) {
                if let Some(rival) = found.assignments.iter().find(|one| one.key.name == key.name) {
                    let cause = format!("{} sets `{}` too", rival.origin, key.name);
                    return Err(origin.error(cause).remedy("unset one of them"));
                }
                found.assignments.push(Assignment { key, value, origin });
            } else if !is_reserved(name) {
                let mut names: Vec<_> = KEYS.iter().map(variable_of).collect();
                names.push(FILE_VARIABLE.into());
                let tails = names.iter().map(|known| &known[PREFIX.len()..]);
                let guess = nearest(name, tails).unwrap_or_default();
                let cause = format!("there is no such variable; the nearest is {PREFIX}{guess}");
                return Err(origin.error(cause));
            }
        }
        // `nic` must come before the keys that belong to it, however it was spelled.
        found.assignments.sort_by_key(|one| one.key.name);
        Ok(found)
    }
}

fn variable_of(key: &Key) -> String {
    format!("{PREFIX}{}", key.name.replace('.', "_").to_ascii_uppercase())
}

/// Names that are not ours to judge: those of tests, that of the drop-in's metrics, and those that
/// Kubernetes gives to every pod for a service called `spinlane` or `spinlane-something`.
fn is_reserved(name: &str) -> bool {
    name.starts_with("TEST_")
        || name == "METRICS"
        || name.ends_with("SERVICE_HOST")
        || name.split('_').any(|word| word == "PORT")
}
