//! `bench rate`: messages a second, one way, with a window of them in flight.

use std::time::Instant;

use serde::{Deserialize, Serialize};

use super::mail::{Arrival, Batch, Mail};
use crate::args::Messages;
use crate::failure::{Outcome, within};
use crate::report::{Report, gb_per_s, progress};
use crate::side::{DEPTH, Side};

#[derive(Serialize, Deserialize)]
pub struct Rate {
    batch: Batch,
    window: u64,
}

impl Rate {
    pub fn new(messages: Messages, window: Option<u64>) -> Self {
        // The buffers are locked memory on verbs, of which a process usually gets 8 MiB.
        let window = window.unwrap_or(((2 << 20) / messages.size.max(1)).clamp(2, 128));
        Self { batch: Batch::new(messages, 1_000_000), window }
    }

    pub fn check(&self) -> Outcome<()> {
        self.batch.check()?;
        within("--window", self.window, 1, DEPTH as u64)
    }

    pub fn lead(&self, side: &mut Side) -> Outcome<Report> {
        let (Batch { size, iters }, window) = (self.batch, self.window as usize);
        let (bar, mut seconds) = (progress(4), 0.0);
        let mut mail = Mail::new(side, size, window, 0)?;
        for phase in self.batch.phases() {
            side.hear::<()>()?;
            let (start, mut numbers) = (Instant::now(), phase.numbers.clone());
            while !numbers.is_empty() || side.port.in_flight() > 0 {
                for number in numbers.by_ref().take(window - side.port.in_flight()) {
                    mail.send(side, &phase, number)?;
                }
                let before = side.port.in_flight();
                for done in side.port.drain() {
                    mail.sent(done)?;
                }
                if side.port.in_flight() == before {
                    mail.sent(side.finish_any()?)?;
                }
            }
            // The span ends when the follower has had the last message.
            side.hear::<()>()?;
            if phase.is_timed {
                seconds = start.elapsed().as_secs_f64();
            }
            bar.inc(1);
        }
        let report = side
            .report("rate", None)
            .with("size", size)
            .with("iters", iters)
            .with("window", window)
            .figure("msgs_per_s", iters as f64 / seconds)
            .figure("gb_per_s", gb_per_s(size, seconds / iters as f64));
        side.conclude(report)
    }

    pub fn follow(&self, side: &mut Side) -> Outcome<Report> {
        let window = self.window as usize;
        let mut mail = Mail::new(side, self.batch.size, 0, window)?;
        for phase in self.batch.phases() {
            side.tell(())?;
            let (mut numbers, mut is_right) = (phase.numbers.clone(), true);
            while !numbers.is_empty() || side.port.in_flight() > 0 {
                for number in numbers.by_ref().take(window - side.port.in_flight()) {
                    mail.post(side, number)?;
                }
                let before = side.port.in_flight();
                for done in side.port.drain() {
                    is_right &= mail.received(&phase, Arrival::of(done)?)?;
                }
                if side.port.in_flight() == before {
                    is_right &= mail.received(&phase, Arrival::of(side.finish_any()?)?)?;
                }
            }
            side.tell(())?;
            side.expect(is_right);
        }
        side.agree()
    }
}
