//! Turns the engine's log events into records for Python's `logging`. Any thread may log.

use std::fmt::{self, Write};
use std::time::SystemTime;

use tracing::field::Field;
use tracing::span::{Attributes, Id, Record};
use tracing::{Event, Level, Metadata, Subscriber};

use super::background::Background;

pub fn capture() {
    // It fails only if a Rust program that embeds Python has its own subscriber, which then stays.
    tracing::subscriber::set_global_default(Capture).ok();
}

struct Capture;

impl Subscriber for Capture {
    fn enabled(&self, metadata: &Metadata<'_>) -> bool {
        metadata.is_event() && *metadata.level() <= Level::INFO
    }

    fn event(&self, event: &Event<'_>) {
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

    fn new_span(&self, _: &Attributes<'_>) -> Id {
        Id::from_u64(1)
    }

    fn record(&self, _: &Id, _: &Record<'_>) {}

    fn record_follows_from(&self, _: &Id, _: &Id) {}

    fn enter(&self, _: &Id) {}

    fn exit(&self, _: &Id) {}
}
