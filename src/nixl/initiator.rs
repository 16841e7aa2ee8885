//! The requests that run with one peer, and the grants that they use.
//!
//! A write that has failed may still land. So its request ends only once the target has replaced
//! the grant, or is lost. Other parts that meet that revocation start again under the new grant.

use std::collections::{HashMap, VecDeque};
use std::sync::Arc;

use super::failure::{Failure, Outcome, Status, abort_if_leaked};
use super::stream::{Note, Stream};
use super::target::Registry;
use super::transfer::{Key, Transfer};
use crate::{Completion, Descriptor, Fault, Peer, Port, Read, Remote, Token, Write};

/// The parts in flight. The rest wait their turn.
pub const WINDOW: usize = 224;

/// Names a request of one back end. It is the tag of its operations, and never 0.
pub type RequestId = u64;

/// One posting of a request.
pub struct Run {
    transfer: Arc<Transfer>,
    notification: Option<Vec<u8>>,
    /// Indices of parts, with the next one last.
    unissued: Vec<usize>,
    /// The index of each part in flight, and the number of the import that it uses.
    running: HashMap<Token, (usize, u64)>,
    /// The remote keys under whose earlier grants a write may still land.
    unsettled: Vec<Key>,
    failure: Option<Failure>,
}

impl Run {
    pub fn new(transfer: Arc<Transfer>, notification: Option<Vec<u8>>) -> Self {
        let unissued = (0..transfer.parts.len()).rev().collect();
        let (running, unsettled) = Default::default();
        Self { transfer, notification, unissued, running, unsettled, failure: None }
    }

    pub fn uses(&self, local: Key) -> bool {
        self.transfer.parts.iter().any(|part| part.local == local)
    }

    /// Whether it has an operation in flight, and so may touch local memory.
    pub fn is_busy(&self) -> bool {
        !self.running.is_empty()
    }

    fn fail(&mut self, failure: Failure, port: &mut Port) {
        if self.failure.is_none() {
            self.failure = Some(failure);
            self.running.keys().for_each(|&token| _ = port.cancel(token));
        }
    }
}

enum Import {
    /// With the requests that wait for the answer.
    Asked(Vec<RequestId>),
    /// With a number that no other import of this peer has.
    Granted(Remote, u64),
}

#[derive(Default)]
struct Imports(HashMap<Key, Import>);

impl Imports {
    /// Asks for a key unless it is known, and returns who waits for it if it is not granted.
    fn want(&mut self, key: Key, stream: &mut Stream) -> Option<&mut Vec<RequestId>> {
        let ask = || {
            stream.push(&Note::Ask(key));
            Import::Asked(Vec::new())
        };
        match self.0.entry(key).or_insert_with(ask) {
            Import::Asked(waiting) => Some(waiting),
            Import::Granted(..) => None,
        }
    }
}

#[derive(Default)]
pub struct Initiator {
    runs: HashMap<RequestId, Run>,
    imports: Imports,
    imported: u64,
    in_flight: usize,
    /// Those that may be able to end, and those that may have a part to issue.
    changed: Vec<RequestId>,
    ready: VecDeque<RequestId>,
}

impl Initiator {
    pub fn start(&mut self, id: RequestId, run: Run) {
        self.runs.insert(id, run);
        self.ready.push_back(id);
    }

    pub fn runs(&self) -> &HashMap<RequestId, Run> {
        &self.runs
    }

    /// Issues nothing more for a request. It ends with this failure, unless it has one already.
    pub fn stop(&mut self, id: RequestId, failure: Failure, port: &mut Port) {
        if let Some(run) = self.runs.get_mut(&id) {
            run.fail(failure, port);
            self.changed.push(id);
        }
    }

    pub fn forget(&mut self, key: Key) {
        if let Some(Import::Granted(..)) = self.imports.0.get(&key) {
            self.imports.0.remove(&key);
        }
    }

    pub fn take_answer(
        &mut self,
        (key, answer): (Key, Result<&[u8], &str>),
        peer: &Peer,
        port: &mut Port,
    ) {
        let refusal = |cause| Status::NotFound.because(format!("the agent refuses: {cause}"));
        let import = |bytes| Ok(peer.import(&Descriptor::from_bytes(bytes)?)?);
        let remote: Outcome<Remote> = answer.map_err(refusal).and_then(import);
        if let Some(Import::Asked(waiting)) = self.imports.0.remove(&key) {
            for id in waiting {
                let Some(run) = self.runs.get_mut(&id) else { continue };
                run.unsettled.retain(|&unsettled| unsettled != key);
                if let Err(failure) = &remote {
                    run.fail(failure.clone(), port);
                }
                self.changed.push(id);
                self.ready.push_back(id);
            }
        }
        self.imported += 1;
        self.imports.0.extend(remote.map(|remote| (key, Import::Granted(remote, self.imported))));
    }

    pub fn complete(&mut self, done: &Completion, port: &mut Port, stream: &mut Stream) {
        abort_if_leaked(done.result);
        self.in_flight -= 1;
        self.changed.push(done.tag);
        let run = self.runs.get_mut(&done.tag).expect("a run outlives its operations");
        let (index, used) = run.running.remove(&done.token).expect("a run lists its operations");
        let Err(fault) = done.result else { return };
        let (key, is_write) = (run.transfer.parts[index].remote, run.transfer.is_write);
        if fault == Fault::Revoked {
            run.unissued.push(index);
            self.ready.push_back(done.tag);
        } else {
            run.fail(fault.into(), port);
        }
        if is_write || fault == Fault::Revoked {
            if matches!(self.imports.0.get(&key), Some(&Import::Granted(_, it)) if it == used) {
                self.imports.0.remove(&key);
            }
            // With a newer grant, the one that it used is quiet already.
            if let Some(waiting) = self.imports.want(key, stream).filter(|_| is_write) {
                waiting.push(done.tag);
                run.unsettled.push(key);
            }
        }
    }

    /// Submits parts while there is room, the oldest request's first.
    pub fn issue(&mut self, registry: &Registry, port: &mut Port, stream: &mut Stream) {
        while self.in_flight < WINDOW
            && let Some(&id) = self.ready.front()
        {
            if self.issue_part(id, registry, port, stream).is_none() {
                self.ready.pop_front();
                self.changed.push(id);
            }
        }
    }

    /// `None` if the request has nothing that can start now.
    fn issue_part(
        &mut self,
        id: RequestId,
        registry: &Registry,
        port: &mut Port,
        stream: &mut Stream,
    ) -> Option<()> {
        let run = self.runs.get_mut(&id).filter(|run| run.failure.is_none())?;
        let index = *run.unissued.last()?;
        let part = &run.transfer.parts[index];
        let (remote, number) = match self.imports.0.get_mut(&part.remote) {
            Some(Import::Granted(remote, number)) => (&*remote, *number),
            Some(Import::Asked(waiting)) => {
                waiting.push(id);
                return None;
            }
            None => {
                // All at once, so that they share a round trip.
                for &index in run.unissued.iter().rev() {
                    self.imports.want(run.transfer.parts[index].remote, stream);
                }
                return Some(());
            }
        };
        let submit = |local| match run.transfer.is_write {
            true => port.submit(Write::plan(local, remote, &part.plan).tag(id)),
            false => port.submit(Read::plan(remote, local, &part.plan).tag(id)),
        };
        match registry.get(&part.local).map(submit) {
            Some(Ok(token)) => {
                run.running.insert(token, (index, number));
                run.unissued.pop();
                self.in_flight += 1;
            }
            Some(Err(rejected)) => run.fail(Status::InvalidParameter.because(rejected), port),
            None => run.fail(Status::NotFound.because("its memory is deregistered"), port),
        }
        Some(())
    }

    /// The next request that has ended and is quiet. A success has the notification to send.
    pub fn next_ended(&mut self) -> Option<(RequestId, Outcome<Option<Vec<u8>>>)> {
        let has_ended = |run: &Run| {
            let has_no_more = run.failure.is_some() || run.unissued.is_empty();
            has_no_more && run.running.is_empty() && run.unsettled.is_empty()
        };
        let mut changed = std::iter::from_fn(|| self.changed.pop());
        let id = changed.find(|id| self.runs.get(id).is_some_and(has_ended))?;
        let run = self.runs.remove(&id)?;
        Some((id, run.failure.map_or(Ok(run.notification), Err)))
    }
}
