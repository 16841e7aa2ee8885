//! What an operator has already told NCCL and Mooncake about the fabric. It is the weakest source.

use std::ffi::OsString;

use super::assignment::{Assignment, Origin};
use super::keys::Key;

/// Each variable, its key, and what goes before its value to give it the same meaning here. A later
/// one beats an earlier one.
const VARIABLES: [(&str, &str, &str); 12] = [
    ("NCCL_IB_HCA", "verbs.filter", ""),
    ("NCCL_IB_GID_INDEX", "verbs.gid_index", ""),
    ("NCCL_IB_PKEY", "verbs.pkey", "index:"),
    ("NCCL_IB_PKEY_VALUE", "verbs.pkey", ""),
    ("NCCL_IB_SL", "verbs.service_level", ""),
    ("NCCL_IB_TC", "verbs.traffic_class", ""),
    ("MC_TE_FILTERS", "verbs.filter", "="),
    ("MC_GID_INDEX", "verbs.gid_index", ""),
    ("MC_PKEY_INDEX", "verbs.pkey", "index:"),
    ("MC_IB_SL", "verbs.service_level", ""),
    ("MC_IB_TC", "verbs.traffic_class", ""),
    ("MC_MTU", "verbs.mtu_bytes", ""),
];

/// The values by which those libraries are told to choose for themselves.
const UNSET: [&str; 3] = ["", "-1", "auto"];

/// In rising order of precedence.
pub(super) fn assignments(variables: &[(OsString, OsString)]) -> impl Iterator<Item = Assignment> {
    VARIABLES.into_iter().filter_map(|(variable, key, prefix)| {
        let value = variables.iter().find(|(name, _)| name == variable)?.1.to_string_lossy();
        let value = value.trim();
        UNSET.iter().all(|unset| !value.eq_ignore_ascii_case(unset)).then(|| Assignment {
            key: Key::find(key).expect("the variables name only keys of the table"),
            value: format!("{prefix}{value}").into(),
            origin: Origin::Environment { variable: variable.into() },
        })
    })
}

pub(super) fn is_inherited(origin: &Origin) -> bool {
    matches!(origin, Origin::Environment { variable }
        if VARIABLES.iter().any(|(name, ..)| name == variable))
}
