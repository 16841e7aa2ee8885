//! The cores that this process may use, its CPU quota, and pinning.

use std::collections::BTreeSet;
use std::path::Path;
use std::sync::OnceLock;

use super::{list, read};
use crate::config::{CoreList, parse_cores};
use crate::error::{Error, ErrorKind, Result};

/// The size of the C library's mask. core_affinity panics beyond it.
const PINNABLE_CORES: usize = 1024;

/// The allowed cores before the first thread was pinned, which may have been the only thread.
static BEFORE_PINNING: OnceLock<Vec<usize>> = OnceLock::new();

/// Pins the calling thread to one core, such as a port's thread beside its poller.
///
/// Engines that start later may still use all the cores that the process had before. Threads and
/// processes that the pinned thread starts inherit its one core, so start them first.
///
/// # Errors
/// [`ErrorKind::CoreNotAllowed`] if the process may not run on this core.
pub fn pin_current_thread(core: usize) -> Result<()> {
    let allowed = allowed_cores();
    let action = "pin a thread";
    check(action, core, &allowed)?;
    BEFORE_PINNING.get_or_init(|| allowed);
    if core_affinity::set_for_current(core_affinity::CoreId { id: core }) {
        return Ok(());
    }
    let cause = std::io::Error::last_os_error();
    Err(Error::new(ErrorKind::CoreNotAllowed, format!("{action} to core {core}"), cause)
        .remedy("check that the core is online and still in this process's cpuset"))
}

pub(super) fn check(action: &str, core: usize, allowed: &[usize]) -> Result<()> {
    if allowed.contains(&core) {
        return Ok(());
    }
    let cause = format!("this process may run only on cores {}", CoreList(allowed));
    Err(Error::new(ErrorKind::CoreNotAllowed, format!("{action} to core {core}"), cause)
        .remedy("name one of those, or widen the set with taskset, or --cpuset-cpus in Docker"))
}

/// The cores of the process, in order. Linux keeps a mask for each thread, so this is their union.
pub(crate) fn allowed_cores() -> Vec<usize> {
    let mut cores = of_threads(Path::new("/"));
    cores.extend(of_this_thread());
    cores.extend(BEFORE_PINNING.get().into_iter().flatten());
    cores.into_iter().filter(|&core| core < PINNABLE_CORES).collect()
}

pub(super) fn of_this_thread() -> Vec<usize> {
    core_affinity::get_core_ids().into_iter().flatten().map(|core| core.id).collect()
}

pub(super) fn of_threads(root: &Path) -> BTreeSet<usize> {
    let mask = |thread: std::path::PathBuf| {
        let status = read(thread.join("status"))?;
        parse_cores(status.lines().find_map(|line| line.strip_prefix("Cpus_allowed_list:"))?).ok()
    };
    // A mask also names cores that could be plugged in later.
    let online = read_list(root.join("sys/devices/system/cpu/online"));
    let mut cores = BTreeSet::new();
    for mask in list(root.join("proc/self/task")).filter_map(mask) {
        cores.extend(mask.into_iter().filter(|core| online.is_empty() || online.contains(core)));
        // A server has thousands of threads, and the first usually tells all.
        if !online.is_empty() && cores.len() == online.len() {
            break;
        }
    }
    cores
}

/// A list of cores in sysfs. It is empty if the file is.
pub(super) fn read_list(file: impl AsRef<Path>) -> Vec<usize> {
    read(file).and_then(|text| parse_cores(&text).ok()).unwrap_or_default()
}

/// The lowest core that shares its physical core with this one.
pub(super) fn physical(root: &Path, core: usize) -> usize {
    let file = format!("sys/devices/system/cpu/cpu{core}/topology/thread_siblings_list");
    read_list(root.join(file)).into_iter().min().unwrap_or(core)
}

/// The tightest CPU quota of the control groups around this process, in cores.
pub(super) fn quota(root: &Path) -> Option<f64> {
    let groups = read(root.join("proc/self/cgroup"))?;
    let mut quotas = Vec::new();
    for line in groups.lines() {
        let Some((controllers, path)) = line.split_once(':').and_then(|(_, at)| at.split_once(':'))
        else {
            continue;
        };
        if controllers.is_empty() || controllers.split(',').any(|name| name == "cpu") {
            let mount = root.join("sys/fs/cgroup").join(controllers);
            // A container mounts its own group at the top, where the walk ends.
            let ancestors = Path::new(path.trim_start_matches('/')).ancestors();
            quotas.extend(ancestors.filter_map(|group| quota_of(&mount.join(group))));
        }
    }
    quotas.into_iter().min_by(f64::total_cmp)
}

fn quota_of(group: &Path) -> Option<f64> {
    let v1 = || {
        let [quota, period] =
            ["quota", "period"].map(|n| read(group.join(format!("cpu.cfs_{n}_us"))));
        Some(format!("{} {}", quota?, period?))
    };
    let text = read(group.join("cpu.max")).or_else(v1)?;
    let (quota, period) = text.split_once(' ')?;
    // No limit reads `max` in version 2 and -1 in version 1.
    let (quota, period) = (quota.parse::<u64>().ok()?, period.parse::<u64>().ok()?);
    (period > 0).then(|| quota as f64 / period as f64)
}
