//! Turns the engine's log events into records for Python's `logging`. Any thread may log.

use std::fmt::{self, Write};
use std::time::SystemTime;

use tracing::field::Field;
use tracing::level_filters::LevelFilter;
use tracing::{Event, Level};
use tracing_subscriber::layer::{Context, Layer, SubscriberExt};
use tracing_subscriber::{Registry, registry};

use super::background::Background;

pub fn capture() {
    // It fails only if a Rust program that embeds Python has its own subscriber, which then stays.
    tracing::subscriber::set_global_default(registry().with(Capture).with(LevelFilter::INFO)).ok();
}

struct Capture;

impl Layer<Registry> for Capture {
    fn on_event(&self, event: &Event<'_>, _: Context<'_, Registry>) {
        let Some(background) = Background::current() else { return };
        let time = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_secs_f64();
        let mut text = String::new();
        event.record(&mut |field: &Field, value: &dyn fmt::Debug| {
            match field.name() {
                "message" => write!(text, "{value:?}"),
                name => write!(text, "; {name}: {value:?}"),
            }
            .ok();
        });
        let level = match *event.metadata().level() {
            Level::ERROR => 40,
            Level::WARN => 30,
            _ => 20,
        };
        background.log((level, text, time));
    }
}
