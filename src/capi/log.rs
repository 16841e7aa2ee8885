//! Hands the library's `tracing` events to a C function, on whichever thread emits them.

use std::ffi::{c_char, c_void};
use std::fmt::{self, Write};
use std::time::SystemTime;

use tracing::field::Field;
use tracing::level_filters::LevelFilter;
use tracing::subscriber::set_global_default;
use tracing::{Event, Level, Metadata};
use tracing_subscriber::layer::{Context, Layer, SubscriberExt};
use tracing_subscriber::{Registry, registry};

use super::failure::{call, invalid};
use super::status::*;

/// A panic on one of the engine's threads.
pub const SPINLANE_LOG_ERROR: u32 = 1;
/// Something that an operator should put right.
pub const SPINLANE_LOG_WARN: u32 = 2;
/// Peers that come and go, and links that come up.
pub const SPINLANE_LOG_INFO: u32 = 3;
/// Steps that failed before another worked.
pub const SPINLANE_LOG_DEBUG: u32 = 4;

/// Given one event as it happens, as text that is good until it returns and that ends with `time=`
/// and the seconds since 1970. Any thread may call it, and several at once.
/// It must not throw, or call spinlane.
pub type spinlane_logger =
    Option<unsafe extern "C" fn(context: *mut c_void, level: u32, text: *const c_char)>;

struct Forwarder {
    logger: unsafe extern "C" fn(*mut c_void, u32, *const c_char),
    context: *mut c_void,
}

// SAFETY: The header tells the caller that any thread may call the function.
unsafe impl Send for Forwarder {}
// SAFETY: And that several may at once.
unsafe impl Sync for Forwarder {}

fn level_of(metadata: &Metadata<'_>) -> u32 {
    match *metadata.level() {
        Level::ERROR => SPINLANE_LOG_ERROR,
        Level::WARN => SPINLANE_LOG_WARN,
        Level::INFO => SPINLANE_LOG_INFO,
        _ => SPINLANE_LOG_DEBUG,
    }
}

impl Layer<Registry> for Forwarder {
    fn on_event(&self, event: &Event<'_>, _: Context<'_, Registry>) {
        let (mut message, mut fields) = (String::new(), String::new());
        event.record(&mut |field: &Field, value: &dyn fmt::Debug| {
            // Writing to a string cannot fail.
            match field.name() {
                "message" => write!(message, "{value:?}").ok(),
                name => write!(fields, " {name}={value:?}").ok(),
            };
        });
        let time = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default();
        let text =
            format!("{message}{fields} time={}.{:06}\0", time.as_secs(), time.subsec_micros());
        // SAFETY: The caller gave the two together, for the life of the process.
        unsafe { (self.logger)(self.context, level_of(event.metadata()), text.as_ptr().cast()) }
    }
}

/// From now on gives `logger` the events of all engines, up to this `SPINLANE_LOG_*`. A process can
/// do so once. Without it the library logs nothing.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn spinlane_set_logger(
    max_level: u32,
    logger: spinlane_logger,
    context: *mut c_void,
) -> spinlane_status {
    call(|| {
        let logger = logger.ok_or_else(|| invalid("the logger is null"))?;
        let filter = match max_level {
            SPINLANE_LOG_ERROR => LevelFilter::ERROR,
            SPINLANE_LOG_WARN => LevelFilter::WARN,
            SPINLANE_LOG_INFO => LevelFilter::INFO,
            SPINLANE_LOG_DEBUG => LevelFilter::TRACE,
            _ => return Err(invalid(format_args!("{max_level} is no SPINLANE_LOG_*"))),
        };
        set_global_default(registry().with(Forwarder { logger, context }).with(filter))
            .map_err(|_| invalid("this process has a logger already"))
    })
}
