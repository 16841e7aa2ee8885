//! The engine's log records, on their way to Python's `logging`.
//!
//! Any thread may add one. A Python thread passes them on as it leaves a blocking call, because no
//! thread of the engine may take the GIL.

use std::fmt::{self, Write};
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{LazyLock, OnceLock};
use std::thread::{self, ThreadId};
use std::time::{Duration, Instant};

use crossbeam_channel::{Receiver, Sender, bounded};
use pyo3::prelude::*;
use tracing::field::Field;
use tracing::span::{Attributes, Id, Record};
use tracing::{Event, Level, Metadata, Subscriber};

/// Later records are dropped until these have been passed on.
const MAX_WAITING: usize = 1024;

/// How long an exit waits for other threads' handlers. In a fork those threads never come back.
const EXIT_PATIENCE: Duration = Duration::from_secs(5);

type Line = (Level, String);

static WAITING: LazyLock<(Sender<Line>, Receiver<Line>)> = LazyLock::new(|| bounded(MAX_WAITING));

/// How many threads are passing records on.
static FLUSHING: AtomicUsize = AtomicUsize::new(0);

/// The thread that ends the interpreter, once it has begun to.
static EXITING: OnceLock<ThreadId> = OnceLock::new();

pub fn capture() {
    // It fails only if a Rust program that embeds Python has its own subscriber, which then stays.
    tracing::subscriber::set_global_default(Capture).ok();
}

pub fn flush(py: Python<'_>) {
    if WAITING.1.is_empty() || EXITING.get().is_some_and(|&id| id != thread::current().id()) {
        return;
    }
    // Relaxed, twice: the GIL orders every use of the count.
    FLUSHING.fetch_add(1, Ordering::Relaxed);
    pass_on(py);
    FLUSHING.fetch_sub(1, Ordering::Relaxed);
}

/// Leaves all further records to this thread, and waits for the others to finish with theirs.
///
/// Python ends a daemon thread that wants the GIL during its exit. If that thread is in a handler,
/// with our frames beneath it, the process aborts.
pub fn prepare_for_exit(py: Python<'_>) {
    EXITING.get_or_init(|| thread::current().id());
    let start = Instant::now();
    // Relaxed: see `flush`.
    while FLUSHING.load(Ordering::Relaxed) > 0 && start.elapsed() < EXIT_PATIENCE {
        py.detach(|| thread::sleep(Duration::from_millis(1)));
    }
}

fn pass_on(py: Python<'_>) {
    for (level, text) in WAITING.1.try_iter() {
        let method = match level {
            Level::ERROR => "error",
            Level::WARN => "warning",
            _ => "info",
        };
        let logger =
            py.import("logging").and_then(|module| module.call_method1("getLogger", ("spinlane",)));
        if let Err(error) = logger.and_then(|logger| logger.call_method1(method, (text,))) {
            error.write_unraisable(py, None);
        }
    }
}

struct Capture;

impl Subscriber for Capture {
    fn enabled(&self, metadata: &Metadata<'_>) -> bool {
        metadata.is_event() && *metadata.level() <= Level::INFO
    }

    fn event(&self, event: &Event<'_>) {
        let mut text = String::new();
        event.record(&mut |field: &Field, value: &dyn fmt::Debug| {
            match field.name() {
                "message" => write!(text, "{value:?}"),
                name => write!(text, "; {name}: {value:?}"),
            }
            .ok();
        });
        WAITING.0.try_send((*event.metadata().level(), text)).ok();
    }

    fn new_span(&self, _: &Attributes<'_>) -> Id {
        Id::from_u64(1)
    }

    fn record(&self, _: &Id, _: &Record<'_>) {}

    fn record_follows_from(&self, _: &Id, _: &Id) {}

    fn enter(&self, _: &Id) {}

    fn exit(&self, _: &Id) {}
}
