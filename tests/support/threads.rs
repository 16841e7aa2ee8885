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
            Some((_, role)) if !role.starts_with("ctl") && !role.starts_with("stop") => false,
            _ => state.starts_with('S'),
        }
    })
}
