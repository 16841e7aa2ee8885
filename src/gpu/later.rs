//! Releases memory once the GPU lets us, on a thread that runs only while something waits.

use std::sync::Mutex;
use std::thread;
use std::time::Duration;

use super::words;
use crate::sync::lock;
use crate::sys::cuda::{Context, Current};

/// Says whether it is done.
type Job = Box<dyn FnMut() -> bool + Send>;

const FIRST_PAUSE: Duration = Duration::from_millis(1);
const LONGEST_PAUSE: Duration = Duration::from_millis(100);

/// The jobs that the thread has not taken yet, and whether it runs.
static INBOX: Mutex<(Vec<Job>, bool)> = Mutex::new((Vec::new(), false));

/// Calls `job` from time to time until it returns `true`, and then drops it.
pub(super) fn retry(job: impl FnMut() -> bool + Send + 'static) {
    let (jobs, is_running) = &mut *lock(&INBOX);
    jobs.push(Box::new(job));
    if !*is_running {
        // Without a thread the job stays, and the next call tries again.
        *is_running = thread::Builder::new().name("spinlane-gpu".into()).spawn(run).is_ok();
    }
}

/// Makes a call that frees memory and waits for every stream: now, or once no latch holds one.
pub(super) fn free(context: &'static Context, call: impl Fn(&Current) + Send + 'static) {
    if !try_free(context, &call) {
        retry(move || try_free(context, &call));
    }
}

/// One attempt at [`free`], which says whether it is done.
pub(super) fn try_free(context: &Context, call: impl Fn(&Current)) -> bool {
    // With no context, as in a forked child, there is nothing of ours to free.
    context.enter().map_or(true, |cuda| words::unless_held(|| call(&cuda)))
}

fn run() {
    let (mut waiting, mut pause) = (Vec::<Job>::new(), FIRST_PAUSE);
    loop {
        thread::sleep(pause);
        {
            let (jobs, is_running) = &mut *lock(&INBOX);
            pause = if jobs.is_empty() { LONGEST_PAUSE.min(2 * pause) } else { FIRST_PAUSE };
            waiting.append(jobs);
            if waiting.is_empty() {
                *is_running = false;
                return;
            }
        }
        for done in waiting.extract_if(.., |job| job()) {
            // It may own the caller's values, whose panic must not drop the jobs that still wait.
            let _ = std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| drop(done)));
        }
    }
}
