//! `bench latency`: half the round trip of a message.
//!
//! Between an arrival and the next send each side does nothing else. It checks, posts receives and
//! reads the clock after the send, while it would be waiting anyway.

use quanta::Clock;
use serde::{Deserialize, Serialize};
use spinlane::Token;

use super::mail::{Arrival, Batch, Mail, Phase};
use crate::args::Messages;
use crate::failure::Outcome;
use crate::report::{Report, Times, progress};
use crate::side::Side;

#[derive(Serialize, Deserialize)]
pub struct Latency(Batch);

impl Latency {
    pub fn new(messages: Messages) -> Self {
        Self(Batch::new(messages, 100_000))
    }

    pub fn check(&self) -> Outcome<()> {
        self.0.check()
    }

    pub fn lead(&self, side: &mut Side) -> Outcome<Report> {
        let (bar, clock, mut times) = (progress(4), Clock::new(), Times::new());
        let mut mail = Mail::new(side, self.0.size, 1, 2)?;
        for phase in self.0.phases() {
            let mut receives = Receives::post(side, &mut mail, &phase)?;
            let (mut answer, mut laps) =
                (None, Laps::new(&clock, phase.is_timed.then_some(&mut times)));
            // A lap runs from just after one send to just after the next.
            for number in phase.numbers.clone() {
                let sent = send(side, &mut mail, &phase, number)?;
                laps.mark();
                if let Some(answer) = answer.take() {
                    receives.recycle(side, &mut mail, answer)?;
                }
                settle(side, &mut mail, sent)?;
                answer = Some(receives.wait(side, number)?);
            }
            laps.mark();
            laps.record();
            answer.map(|answer| receives.recycle(side, &mut mail, answer)).transpose()?;
            bar.inc(1);
        }
        let half = |quantile| times.quantile_us(quantile) / 2.0;
        let report = side
            .report("latency", None)
            .with("size", self.0.size)
            .with("iters", self.0.iters)
            .figure("p50_us", half(0.5))
            .figure("p99_us", half(0.99))
            .figure("p999_us", half(0.999));
        side.conclude(report)
    }

    pub fn follow(&self, side: &mut Side) -> Outcome<Report> {
        let mut mail = Mail::new(side, self.0.size, 1, 2)?;
        for phase in self.0.phases() {
            let mut receives = Receives::post(side, &mut mail, &phase)?;
            for number in phase.numbers.clone() {
                let question = receives.wait(side, number)?;
                let sent = send(side, &mut mail, &phase, number)?;
                receives.recycle(side, &mut mail, question)?;
                settle(side, &mut mail, sent)?;
            }
        }
        side.agree()
    }
}

/// The moments between laps, as readings of the CPU's counter where that is steady. The system's
/// clock, or working out each lap's time at once, would take longer than the wait.
struct Laps<'a> {
    clock: &'a Clock,
    marks: Vec<u64>,
    times: Option<&'a mut Times>,
}

impl<'a> Laps<'a> {
    fn new(clock: &'a Clock, times: Option<&'a mut Times>) -> Self {
        let mut marks = vec![clock.raw(); 1 << 14];
        marks.clear();
        Self { clock, marks, times }
    }

    #[inline(always)]
    fn mark(&mut self) {
        self.marks.push(self.clock.raw());
        if self.marks.len() == self.marks.capacity() {
            self.record();
        }
    }

    /// The lap that this happens in is not timed.
    #[cold]
    fn record(&mut self) {
        if let Some(times) = &mut self.times {
            self.marks.windows(2).for_each(|lap| times.record(self.clock.delta(lap[0], lap[1])));
        }
        self.marks.clear();
    }
}

/// Sends a message and polls once, so that an inline engine is sure to have put it on its way.
/// Returns the token unless the send has ended.
#[inline(always)]
fn send(side: &mut Side, mail: &mut Mail, phase: &Phase, number: u64) -> Outcome<Option<Token>> {
    let token = mail.send(side, phase, number)?;
    let Some(done) = side.port.poll(token)? else { return Ok(Some(token)) };
    mail.sent(done)?;
    Ok(None)
}

#[inline(always)]
fn settle(side: &mut Side, mail: &mut Mail, sent: Option<Token>) -> Outcome<()> {
    if let Some(token) = sent {
        mail.sent(side.wait(token)?)?;
    }
    Ok(())
}

/// Keeps the receives of the next two messages posted, and none beyond the phase.
struct Receives<'a> {
    phase: &'a Phase,
    /// By the parity of the message's number.
    tokens: [Token; 2],
}

impl<'a> Receives<'a> {
    fn post(side: &mut Side, mail: &mut Mail, phase: &'a Phase) -> Outcome<Self> {
        let first = phase.numbers.start;
        let mut receives = Self { phase, tokens: [mail.post(side, first)?; 2] };
        receives.post_one(side, mail, first + 1)?;
        Ok(receives)
    }

    #[inline(always)]
    fn post_one(&mut self, side: &mut Side, mail: &mut Mail, number: u64) -> Outcome<()> {
        if number < self.phase.numbers.end {
            self.tokens[number as usize % 2] = mail.post(side, number)?;
        }
        Ok(())
    }

    #[inline(always)]
    fn wait(&self, side: &mut Side, number: u64) -> Outcome<Arrival> {
        Arrival::of(side.wait(self.tokens[number as usize % 2])?)
    }

    /// Checks a message, and posts its buffer again.
    #[inline(always)]
    fn recycle(&mut self, side: &mut Side, mail: &mut Mail, done: Arrival) -> Outcome<()> {
        let number = done.number;
        side.expect(mail.received(self.phase, done)?);
        self.post_one(side, mail, number + 2)
    }
}
