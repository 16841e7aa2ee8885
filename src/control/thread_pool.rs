//! Cold work that may block for seconds, kept off the control thread so that heartbeats go on.
//!
//! Any thread may add a job. Its workers exist only while there is work.

use std::collections::VecDeque;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Arc, Condvar, Mutex, PoisonError};
use std::thread;
use std::time::Duration;

use crate::sync::lock;
use crate::sys::os::affinity;

type Job = Box<dyn FnOnce() + Send>;

pub(crate) struct ThreadPool {
    name: &'static str,
    max_workers: usize,
    cores: Vec<usize>,
    state: Mutex<State>,
    finished: Condvar,
}

#[derive(Default)]
struct State {
    queue: VecDeque<Job>,
    workers: usize,
}

impl ThreadPool {
    /// With one worker, jobs run in the order in which they were added.
    pub fn new(name: &'static str, max_workers: usize, cores: Vec<usize>) -> Arc<Self> {
        let (state, finished) = Default::default();
        Arc::new(Self { name, max_workers, cores, state, finished })
    }

    /// Where no thread can be had, the caller does the work.
    pub fn add(self: &Arc<Self>, job: impl FnOnce() + Send + 'static) {
        let mut state = lock(&self.state);
        state.queue.push_back(Box::new(job));
        if state.workers == self.max_workers {
            return;
        }
        state.workers += 1;
        drop(state);
        let pool = self.clone();
        let work = move || {
            affinity::spread(&pool.cores);
            pool.work();
        };
        if thread::Builder::new().name(self.name.into()).spawn(work).is_err() {
            self.work();
        }
    }

    /// Waits until no job is left, or the time is up.
    pub fn wait(&self, timeout: Duration) {
        let is_busy = |state: &mut State| state.workers > 0;
        let waited = self.finished.wait_timeout_while(lock(&self.state), timeout, is_busy);
        drop(waited.unwrap_or_else(PoisonError::into_inner));
    }

    fn work(&self) {
        while let Some(job) = self.next() {
            if catch_unwind(AssertUnwindSafe(job)).is_err() {
                tracing::error!(thread = self.name, "background work panicked");
            }
        }
    }

    fn next(&self) -> Option<Job> {
        let mut state = lock(&self.state);
        let job = state.queue.pop_front();
        if job.is_none() {
            state.workers -= 1;
            self.finished.notify_all();
        }
        job
    }
}
