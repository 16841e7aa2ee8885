//! A harness for tests of two real processes. The test's own thread owns all of it.
//!
//! ```ignore
//! for setup in Setup::on_host() {
//!     pair(&setup, |side| { /* in this process */ }, |side| { /* in its child */ });
//! }
//! ```
//!
//! The child is this binary, running the same test again. So the code around [`pair`] runs in both
//! processes, and must make the same calls in the same order. One child serves all calls of a test,
//! each with new engines. Whatever depends on a half's outcome belongs inside that half.

#![allow(dead_code, unused_imports, reason = "each test binary uses a part of the harness")]

mod bytes;
mod process;
mod setup;
mod side;
mod threads;

use std::cell::{Cell, RefCell};
use std::sync::mpsc::{self, RecvTimeoutError};
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

pub use bytes::{GUARD, assert_same, contents, fill, pattern, verify};
pub use process::{Partner, is_child};
use serde::{Deserialize, Serialize};
pub use setup::{Memory, Setup, nic_info, nics};
pub use side::{Side, TestPort};
use spinlane::Transport;
pub use threads::{affinity, are_cold_threads_at_rest, two_cores};

/// How long anything that must happen may take, on a loaded machine or in an emulated one.
pub const PATIENCE: Duration = Duration::from_secs(40);

/// How long a test looks for something that must not happen.
pub const A_WHILE: Duration = Duration::from_millis(30);

/// A call of [`pair`] that takes longer ends the whole test binary.
const HANG: Duration = Duration::from_secs(240);

/// Tells a child which call of its test to join.
#[derive(Clone, Copy, Serialize, Deserialize)]
struct Order {
    call: u32,
    life: u32,
}

thread_local! {
    static CALLS: Cell<u32> = const { Cell::new(0) };
    /// The other process, between calls.
    static PARTNER: RefCell<Option<Partner>> = const { RefCell::new(None) };
    /// In a child, an order for a call that it has not reached.
    static PENDING: Cell<Option<Order>> = const { Cell::new(None) };
}

/// Connects two new engines, and runs `first` in this process and `second` in its child.
///
/// Each side stays up until both halves have returned, unless the child was killed. A panic in
/// either fails the test, and shows the child's output.
pub fn pair(setup: &Setup, first: impl FnOnce(&mut Side), second: impl FnOnce(&mut Side)) {
    let call = CALLS.replace(CALLS.get() + 1);
    if is_child() {
        let mut parent = PARTNER.take().unwrap_or_else(Partner::parent);
        let order = PENDING.take().unwrap_or_else(|| parent.receive_or_exit());
        if order.call == call {
            let mut side = Side::start(setup, order, parent);
            second(&mut side);
            parent = side.finish().expect("a child cannot kill its parent");
        } else {
            PENDING.set(Some(order));
        }
        return PARTNER.set(Some(parent));
    }
    let _alone = alone();
    let _watchdog = watchdog(format!("{setup:?}"));
    println!("{setup:?}");
    let child = PARTNER.take().unwrap_or_else(Partner::spawn);
    let mut side = Side::start(setup, Order { call, life: 0 }, child);
    first(&mut side);
    PARTNER.set(side.finish());
}

/// As [`pair`], with one body for both. [`Side::is_first`] tells them apart.
///
/// With [`Transport::Local`] there is one side, which is its own peer and hears what it tells.
pub fn both(setup: &Setup, body: impl Fn(&mut Side)) {
    if setup.transport != Transport::Local {
        pair(setup, &body, &body);
    } else if !is_child() {
        let _alone = alone();
        let _watchdog = watchdog(format!("{setup:?}"));
        println!("{setup:?}");
        body(&mut Side::mirrored(setup));
    }
}

/// Stands in for a call of [`both`] that only the parent knows to leave out.
pub fn skip(setup: &Setup) {
    CALLS.set(CALLS.get() + u32::from(setup.transport != Transport::Local));
}

/// Keeps the other tests of this binary from running, so that few threads spin at once.
///
/// [`pair`] takes it by itself.
pub fn alone() -> MutexGuard<'static, ()> {
    static TURN: Mutex<()> = Mutex::new(());
    TURN.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Asks until `is_so` holds, and fails the test if it never does.
#[track_caller]
pub fn eventually(what: &str, mut is_so: impl FnMut() -> bool) {
    let start = Instant::now();
    while !is_so() {
        assert!(start.elapsed() < PATIENCE, "waited in vain until {what}");
        std::thread::sleep(Duration::from_micros(200));
    }
}

/// Ends the process unless the result is dropped in time. Children end with it.
fn watchdog(what: String) -> mpsc::Sender<()> {
    use std::io::Write;
    // The full counts take far longer than that in the guest.
    let limit = if std::env::var_os("SPINLANE_TEST_FULL").is_some() { 15 * HANG } else { HANG };
    let (alive, watch) = mpsc::channel();
    std::thread::spawn(move || {
        if watch.recv_timeout(limit) == Err(RecvTimeoutError::Timeout) {
            // `eprintln!` would be captured, and lost.
            writeln!(std::io::stderr(), "the test hangs in {what}").ok();
            std::process::abort();
        }
    });
    alive
}
