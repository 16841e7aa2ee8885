//! What the other threads of this process are doing, as the kernel tells it.

use std::fs;

/// Whether the engines have only their lasting threads, and whether all threads but the
/// pollers and the caller sleep. One that only waits for a core still has work to do.
pub fn are_cold_threads_at_rest() -> bool {
    let own = fs::read_link("/proc/thread-self").unwrap();
    let threads = fs::read_dir("/proc/self/task").unwrap().flatten();
    threads.filter(|thread| !own.ends_with(thread.file_name())).all(|thread| {
        let stat = fs::read_to_string(thread.path().join("stat")).unwrap_or_default();
        let Some((head, state)) = stat.rsplit_once(") ") else { return false };
        match head.split_once("(spinlane-") {
            Some((_, role)) if role.starts_with("poll") => true,
            Some((_, role)) if !["ctl", "stop", "srd"].iter().any(|it| role.starts_with(it)) => {
                false
            }
            _ => state.starts_with('S'),
        }
    })
}

/// The cores that the thread with this folder of /proc may run on, unless it has gone.
pub fn affinity(thread: &std::path::Path) -> Option<Vec<usize>> {
    let status = std::fs::read_to_string(thread.join("status")).ok()?;
    let list = status.lines().find_map(|line| line.strip_prefix("Cpus_allowed_list:"));
    Some(spinlane::config::parse_cores(list.unwrap().trim()).unwrap())
}

/// The last allowed core and the first, which are one on a machine that has no more.
pub fn two_cores() -> [usize; 2] {
    let allowed = affinity("/proc/self".as_ref()).unwrap();
    [allowed[allowed.len() - 1], allowed[0]]
}
