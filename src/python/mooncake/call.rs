//! One transfer, as steps that never block. One thread at a time owns it, and needs no GIL.
//!
//! However it ends, it ends only once nothing uses its local memory any more.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::{Duration, Instant};

use pyo3::{PyErr, PyResult};

use super::batch::{Batch, Part};
use super::client::{Client, Validity};
use super::lookups::Lookups;
use super::table::{Row, Table};
use crate::gpu::Event;
use crate::python::errors::TimedOutError;
use crate::python::patience::{Patience, nap};
use crate::python::ports::{Flight, ThreadPort};
use crate::{Fault, Read, Rejection, Write};

/// The longest that a caller sleeps before it looks at the clock, its memory and Ctrl-C.
const SLICE: Duration = Duration::from_millis(10);

pub struct Call {
    pub batch: Batch,
    pub client: Arc<Client>,
    /// The peer, as the caller named it.
    pub target: String,
    validity: Validity,
    /// From when its time counts, and how much it has.
    start: Instant,
    pub limit: Duration,
    stage: Stage,
    /// Oldest first, each with its registration at the peer.
    flights: VecDeque<(Arc<Flight>, Row<()>)>,
    /// The peer's registrations that turned out to have ended.
    revoked: Option<Table<()>>,
}

enum Stage {
    Gated(Event),
    Ready,
    LookingUp(Lookups),
    /// With the parts that have not been submitted.
    Moving(VecDeque<Part>),
    /// Its flights have been cancelled.
    Failing(PyErr),
}

impl Call {
    pub fn new(
        batch: Batch,
        (client, target): (Arc<Client>, &str),
        began: Instant,
        limit: Duration,
    ) -> Self {
        Self {
            batch,
            client,
            target: target.to_owned(),
            validity: Validity { began, stale_before: None },
            start: began,
            limit,
            stage: Stage::Ready,
            flights: VecDeque::new(),
            revoked: None,
        }
    }

    /// Makes it, and its clock, start only once the GPU has passed this point.
    pub fn wait_for(&mut self, event: Event) {
        self.stage = Stage::Gated(event);
    }

    /// Runs it to its end on this thread.
    pub fn run(mut self, port: &ThreadPort, patience: &mut Patience) -> PyResult<()> {
        loop {
            if let Some(outcome) = self.advance(port, &mut true) {
                return outcome;
            }
            self.rest(SLICE);
            patience.hear_signals().unwrap_or_else(|error| self.fail(error));
        }
    }

    /// Gives the outcome, once. It clears `has_room` if the port is full, and then submits nothing.
    pub fn advance(&mut self, port: &ThreadPort, has_room: &mut bool) -> Option<PyResult<()>> {
        if !matches!(self.stage, Stage::Failing(_)) {
            match self.step(port, has_room) {
                Ok(true) => return Some(Ok(())),
                Ok(false) if self.start.elapsed() < self.limit => return None,
                Ok(false) => {
                    let text = format!("waited {:.1?} in vain for the transfer", self.limit);
                    self.fail(TimedOutError::new_err(text));
                }
                Err(error) => self.fail(error),
            }
        }
        while let Some((flight, _)) = self.flights.front() {
            if flight.poll()?.err() == Some(Fault::Leaked) {
                self.stage = Stage::Failing(self.batch.leak());
            }
            self.flights.pop_front();
        }
        match std::mem::replace(&mut self.stage, Stage::Ready) {
            Stage::Failing(error) => Some(Err(error)),
            _ => unreachable!("every other stage has returned"),
        }
    }

    fn fail(&mut self, error: PyErr) {
        self.flights.iter().for_each(|(flight, _)| flight.ask_to_cancel());
        self.stage = Stage::Failing(error);
    }

    /// Waits for at most `slice`, or until `advance` has something to do.
    pub fn rest(&mut self, slice: Duration) {
        if let Some((oldest, _)) = self.flights.front() {
            oldest.rest(self.start, slice);
            return;
        }
        let waited = match &mut self.stage {
            Stage::LookingUp(lookups) => lookups.wait(slice),
            _ => None,
        };
        if waited.is_none() {
            nap(self.validity.began, slice);
        }
    }

    /// Says whether every byte has moved.
    fn step(&mut self, port: &ThreadPort, has_room: &mut bool) -> PyResult<bool> {
        self.batch.check()?;
        loop {
            let mut split = || self.batch.split(&self.client.imports(), self.validity);
            self.stage = match &mut self.stage {
                Stage::Gated(event) => {
                    self.start = Instant::now();
                    if !event.is_done()? {
                        return self
                            .client
                            .peer
                            .fault()
                            .map_or(Ok(false), |fault| Err(fault.into()));
                    }
                    Stage::Ready
                }
                Stage::Ready if !*has_room => return Ok(false),
                Stage::Ready => match split()? {
                    Ok(parts) => Stage::Moving(parts.into()),
                    Err(_) => Stage::LookingUp(Lookups::new(
                        self.client.clone(),
                        &self.batch,
                        self.validity,
                    )),
                },
                Stage::LookingUp(lookups) => match lookups.advance(port)? {
                    true => Stage::Moving(split()??.into()),
                    false => return Ok(false),
                },
                Stage::Moving(_) => {
                    if !self.move_parts(port, has_room)? {
                        return Ok(false);
                    }
                    let Some(revoked) = self.revoked.take() else { return Ok(true) };
                    // The peer may have registered the memory anew before the call, and the news of
                    // that be on its way.
                    if self.validity.stale_before.replace(Instant::now()).is_some() {
                        return Err(Fault::Revoked.into());
                    }
                    self.batch.keep_within(&revoked);
                    Stage::Ready
                }
                Stage::Failing(_) => return Ok(false),
            };
        }
    }

    /// Collects the parts that have ended, submits as many as fit, and says whether all have ended.
    fn move_parts(&mut self, port: &ThreadPort, has_room: &mut bool) -> PyResult<bool> {
        let Stage::Moving(waiting) = &mut self.stage else { return Ok(false) };
        while let Some((flight, &Row { address, len, .. })) =
            self.flights.front().map(|(a, b)| (a, b))
            && let Some(outcome) = flight.outcome()
        {
            match outcome {
                Ok(done) => {
                    done.path.into_iter().for_each(|it| self.client.log_path(&self.target, it))
                }
                Err(Fault::Revoked) => {
                    self.revoked.get_or_insert_default().insert(Row { address, len, item: () });
                }
                Err(fault) => return Err(fault.into()),
            }
            self.flights.pop_front();
        }
        while *has_room && let Some(Part { claim, remote, plan }) = waiting.front() {
            let (region, &Row { address, len, ref item }) = (self.batch.region(*claim), remote);
            let submitted = port.submit(None, |port| match self.batch.is_write {
                true => port.submit(Write::plan(region, item, plan)),
                false => port.submit(Read::plan(item, region, plan)),
            });
            match submitted {
                Err(rejected) if rejected.reason == Rejection::Full => *has_room = false,
                submitted => {
                    self.flights.push_back((submitted?, Row { address, len, item: () }));
                    waiting.pop_front();
                }
            }
        }
        Ok(waiting.is_empty() && self.flights.is_empty())
    }
}
