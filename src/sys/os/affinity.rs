//! Letting a thread run on several cores.

use rustix::process::Pid;
use rustix::thread::{CpuSet, gettid, sched_setaffinity};

/// Lets the calling thread run on these cores, whatever it inherited. If the kernel refuses them
/// all, the thread stays where it may run now.
pub(crate) fn spread(cores: &[usize]) {
    ThreadId::current().spread(cores);
}

/// Names a thread to the kernel, for as long as the thread lives.
#[derive(Clone, Copy)]
pub(crate) struct ThreadId(Pid);

impl ThreadId {
    pub fn current() -> Self {
        Self(gettid())
    }

    /// As [`spread`], for this thread.
    pub fn spread(self, cores: &[usize]) {
        let mut set = CpuSet::new();
        cores.iter().filter(|&&core| core < CpuSet::MAX_CPU).for_each(|&core| set.set(core));
        let _ = sched_setaffinity(Some(self.0), &set);
    }
}
