//! All that goes on with one peer. It has a port of its own, so a frozen peer holds up no other.

use std::collections::VecDeque;
use std::sync::Arc;

use super::failure::{Failure, Outcome, Status};
use super::initiator::{self, Initiator, RequestId, Run};
use super::stream::{self, Note, Stream};
use super::target::{Registry, Target};
use super::transfer::Key;
use crate::{Engine, Error, ErrorKind, Fault, Path, Peer, Port, Result};

/// The name of an agent. NIXL allows any bytes.
pub type Name = Arc<[u8]>;

/// What channels have for their agent.
#[derive(Default)]
pub struct News {
    /// Each with its sender.
    pub notifications: Vec<(Name, Vec<u8>)>,
    pub ended: Vec<(RequestId, Outcome)>,
}

pub struct Channel {
    peer: Peer,
    port: Port,
    stream: Stream,
    initiator: Initiator,
    target: Target,
    /// The other agent's name and instance, once it has said them.
    other: Option<(Name, u64)>,
    /// Requests that end when the stream has been sent up to the end of their notification.
    notifying: VecDeque<(u64, RequestId)>,
    /// The paths that have been logged.
    paths: Vec<Path>,
    /// Why the connection is ending.
    failure: Option<Failure>,
    is_over: bool,
}

impl Channel {
    pub fn open(engine: &Engine, peer: &Peer, hello: &Note<'_>) -> Result<Self> {
        let port = engine.port(initiator::WINDOW + 2 * stream::WINDOW)?;
        let (peer, mut stream) = (peer.clone(), Stream::new(engine, peer.clone())?);
        stream.push(hello);
        let (initiator, target, other, notifying, paths, failure, is_over) = Default::default();
        Ok(Self {
            peer,
            port,
            stream,
            initiator,
            target,
            other,
            notifying,
            paths,
            failure,
            is_over,
        })
    }

    pub fn instance(&self) -> Option<u64> {
        self.other.as_ref().map(|&(_, instance)| instance)
    }

    /// Why it takes no more work, if it does not.
    pub fn failure(&self) -> Option<Failure> {
        let lost = || self.peer.fault().map(|fault| Status::RemoteDisconnect.because(fault));
        self.failure.clone().or_else(lost)
    }

    /// Whether the connection has ended, and all of its requests with it.
    pub fn is_over(&self) -> bool {
        self.is_over
    }

    pub fn is_flushed(&self) -> bool {
        self.failure.is_some() || self.stream.is_flushed()
    }

    pub fn start(&mut self, id: RequestId, run: Run) {
        self.initiator.start(id, run);
    }

    pub fn notify(&mut self, notification: &[u8]) {
        self.stream.push(&Note::Notification(notification));
    }

    pub fn stop(&mut self, id: RequestId, cause: &str) {
        self.initiator.stop(id, Status::Cancelled.because(cause), &mut self.port);
    }

    /// Whether a request may still touch memory, at either end.
    pub fn runs(&self, id: RequestId) -> bool {
        self.initiator.runs().contains_key(&id)
    }

    /// Stops the requests that use a registration, and says whether they have let go of it.
    pub fn stop_users(&mut self, local: Key) -> bool {
        let users = self.initiator.runs().iter().filter(|(_, run)| run.uses(local));
        let users = Vec::from_iter(users.map(|(&id, run)| (id, run.is_busy())));
        users.iter().for_each(|&(id, _)| self.stop(id, "its memory was deregistered"));
        users.iter().all(|&(_, is_busy)| !is_busy)
    }

    pub fn forget_grant(&mut self, key: Key) {
        self.target.forget(key);
    }

    pub fn forget_import(&mut self, key: Key) {
        self.initiator.forget(key);
    }

    /// Does all that can be done without waiting.
    pub fn advance(&mut self, registry: &Registry, news: &mut News) {
        self.collect();
        self.read(news);
        if self.failure.is_none() {
            self.target.answer(&self.peer, registry, &mut self.stream);
            self.initiator.issue(registry, &mut self.port, &mut self.stream);
        }
        while let Some((id, outcome)) = self.initiator.next_ended() {
            match outcome {
                Ok(Some(notification)) => {
                    let end = self.stream.push(&Note::Notification(&notification));
                    self.notifying.push_back((end, id));
                }
                Ok(None) => news.ended.push((id, Ok(()))),
                Err(failure) => news.ended.push((id, Err(self.failure().unwrap_or(failure)))),
            }
        }
        if self.failure.is_none()
            && let Err(error) = self.stream.submit(&mut self.port)
        {
            self.fail(error);
        }
        let sent = self.notifying.partition_point(|&(end, _)| self.stream.has_sent(end));
        news.ended.extend(self.notifying.drain(..sent).map(|(_, id)| (id, Ok(()))));
        if let Some(failure) = &self.failure
            && self.port.in_flight() == 0
            && self.peer.fault().is_some()
        {
            self.is_over = true;
            let notifying = self.notifying.drain(..).map(|(_, id)| id);
            let left = notifying.chain(self.initiator.runs().keys().copied());
            news.ended.extend(left.map(|id| (id, Err(failure.clone()))));
        }
    }

    fn collect(&mut self) {
        for done in Vec::from_iter(self.port.drain()) {
            if done.tag == Stream::TAG {
                if let Err(error) = self.stream.complete(done) {
                    self.fail(error);
                }
                continue;
            }
            if let Some(path) = done.path.filter(|path| !self.paths.contains(path)) {
                self.paths.push(path);
                let (name, transport, path) =
                    (self.peer.name(), self.peer.transport(), path.name());
                tracing::info!("transfers with {name} use transport {transport}, path {path}");
            }
            self.initiator.complete(&done, &mut self.port, &mut self.stream);
        }
    }

    fn read(&mut self, news: &mut News) {
        let mut is_in_order = true;
        let is_known = self.stream.read(|note| match (note, &self.other) {
            (Note::Hello { agent, instance }, None) => self.other = Some((agent.into(), instance)),
            (Note::Hello { .. }, _) | (_, None) => is_in_order = false,
            (Note::Notification(bytes), Some((name, _))) => {
                news.notifications.push((name.clone(), bytes.into()));
            }
            (Note::Ask(key), _) => self.target.ask(key),
            (Note::Answer(key, answer), _) => {
                self.initiator.take_answer((key, answer), &self.peer, &mut self.port);
            }
        });
        if !is_known || !is_in_order {
            self.end("it sent what no NIXL back end sends");
        }
    }

    /// The stream has failed.
    fn fail(&mut self, error: Error) {
        match error.kind() {
            ErrorKind::Closed | ErrorKind::Fault(Fault::Shutdown) => {
                self.failure = Some(Status::Backend.because(error));
            }
            _ => self.end(error),
        }
    }

    fn end(&mut self, cause: impl std::fmt::Display) {
        if self.failure.is_none() {
            self.failure = Some(Status::RemoteDisconnect.because(&cause));
            dismiss(&self.peer, cause);
        }
    }
}

/// Ends a connection from another thread, since that waits for the peer.
pub fn dismiss(peer: &Peer, cause: impl std::fmt::Display) {
    if peer.fault().is_none() {
        tracing::warn!("closing the connection to {}: {cause}", peer.name());
        let (thread, moved) = (std::thread::Builder::new(), peer.clone());
        if thread.name("spinlane-close".into()).spawn(move || moved.close()).is_err() {
            peer.close();
        }
    }
}
