//! A back end's memory, remote agents and requests. Its lock owns them, and nothing here waits.

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::sync::Arc;
use std::time::Duration;

use super::channel::{Channel, Name, News, dismiss};
use super::dial::{ConnectionInfo, Dial};
use super::failure::{Failure, Outcome, Status};
use super::initiator::{RequestId, Run};
use super::stream::Note;
use super::target::Registry;
use super::transfer::{Key, Transfer};
use crate::{Engine, PeerEvent, PeerId, Region, Result};

/// The way to an agent whose metadata is loaded.
///
/// A lost one stays lost until that is loaded anew. Notifications may have gone missing, and vLLM
/// takes one that was accepted as proof that its lease on the other agent's blocks was renewed.
enum Route {
    Dialling(Dial, Vec<Job>),
    Up(PeerId),
    Lost(Failure),
}

enum Job {
    Post(RequestId, Run),
    Notify(Vec<u8>),
}

#[derive(Clone)]
enum Stage {
    Idle(Outcome),
    AwaitsRoute,
    Running(PeerId),
}

struct Request {
    agent: Name,
    transfer: Arc<Transfer>,
    stage: Stage,
}

pub struct Agent {
    name: Name,
    instance: u64,
    /// The last key or request id. They count up from the instance, which is random.
    last_id: u64,
    registry: Registry,
    /// The owner and the address of every registration that a descriptor may name.
    starts: HashMap<Key, (Name, u64)>,
    routes: HashMap<Name, Route>,
    channels: HashMap<PeerId, Channel>,
    requests: HashMap<RequestId, Request>,
    news: News,
}

fn unknown(what: &str) -> Failure {
    Status::NotFound.because(format!("{what} is not known, or no longer"))
}

impl Agent {
    pub fn new(engine: &Engine, name: Name, instance: u64) -> Result<Self> {
        let routes = HashMap::from([(name.clone(), Route::Up(engine.myself()?.id()))]);
        let (registry, starts, channels, requests, news) = Default::default();
        let last_id = instance >> 1;
        let mut agent =
            Self { name, instance, last_id, registry, starts, routes, channels, requests, news };
        agent.open_channels(engine);
        Ok(agent)
    }

    fn next_id(&mut self) -> u64 {
        self.last_id += 1;
        self.last_id
    }

    /// Does all that can be done without waiting.
    pub fn advance(&mut self, engine: &Engine) {
        let events = std::iter::from_fn(|| engine.next_event(Duration::ZERO));
        if events.filter(|event| matches!(event, PeerEvent::Up { .. })).count() > 0 {
            self.open_channels(engine);
        }
        self.advance_channels();
        let is_dialling = |route: &Route| matches!(route, Route::Dialling(..));
        let dialling = self.routes.iter().filter(|(_, route)| is_dialling(route));
        for name in Vec::from_iter(dialling.map(|(name, _)| name.clone())) {
            self.advance_dial(engine, name);
        }
    }

    fn open_channels(&mut self, engine: &Engine) {
        let hello = Note::Hello { agent: &self.name, instance: self.instance };
        for peer in engine.peers() {
            if let Entry::Vacant(place) = self.channels.entry(peer.id()) {
                match Channel::open(engine, &peer, &hello) {
                    Ok(channel) => _ = place.insert(channel),
                    Err(error) => dismiss(&peer, error),
                }
            }
        }
    }

    fn advance_dial(&mut self, engine: &Engine, name: Name) {
        let Some(Route::Dialling(dial, jobs)) = self.routes.get_mut(&name) else { return };
        let route = match dial.poll(engine, &self.channels) {
            Ok(None) => return,
            Ok(Some(peer)) => Route::Up(peer),
            Err(failure) => Route::Lost(Status::RemoteDisconnect.because(failure.cause)),
        };
        let jobs = std::mem::take(jobs);
        self.routes.insert(name.clone(), route);
        let failures = jobs.into_iter().filter_map(|job| self.submit(&name, job).err());
        if let Some(Failure { cause, .. }) = failures.last() {
            tracing::error!("cannot reach the agent {}: {cause}", name.escape_ascii());
        }
    }

    fn advance_channel(&mut self, peer: PeerId) {
        if let Some(channel) = self.channels.get_mut(&peer) {
            channel.advance(&self.registry, &mut self.news);
            if channel.is_over() {
                self.drop_ended_channels();
            }
            self.record_outcomes();
        }
    }

    fn advance_channels(&mut self) {
        self.channels.values_mut().for_each(|it| it.advance(&self.registry, &mut self.news));
        self.drop_ended_channels();
        self.record_outcomes();
    }

    fn record_outcomes(&mut self) {
        for (id, outcome) in self.news.ended.drain(..) {
            self.requests.entry(id).and_modify(|request| request.stage = Stage::Idle(outcome));
        }
    }

    fn drop_ended_channels(&mut self) {
        for (peer, channel) in self.channels.extract_if(|_, channel| channel.is_over()) {
            let is_cut = |route: &&mut Route| matches!(route, Route::Up(id) if *id == peer);
            let cut = self.routes.values_mut().filter(is_cut);
            cut.zip(channel.failure()).for_each(|(route, failure)| *route = Route::Lost(failure));
        }
    }

    /// Whether every notification has left, or never will.
    pub fn is_flushed(&self) -> bool {
        let has_jobs = |route: &Route| matches!(route, Route::Dialling(_, it) if !it.is_empty());
        !self.routes.values().any(has_jobs) && self.channels.values().all(Channel::is_flushed)
    }

    pub fn register(&mut self, address: u64, region: Region) -> Key {
        let key = self.next_id();
        self.registry.insert(key, region);
        self.starts.insert(key, (self.name.clone(), address));
        key
    }

    /// From now on it gets no new grant and no new operation.
    pub fn withdraw(&mut self, key: Key) -> Outcome<Region> {
        self.unload(key);
        self.registry.remove(&key).ok_or_else(|| unknown("the registration"))
    }

    /// Stops the requests that use a registration, and says whether they have let go of it.
    pub fn stop_users(&mut self, key: Key) -> bool {
        let are_quiet = self.channels.values_mut().map(|channel| channel.stop_users(key));
        are_quiet.filter(|is_quiet| !is_quiet).count() == 0
    }

    pub fn forget_grants(&mut self, key: Key) {
        self.channels.values_mut().for_each(|channel| channel.forget_grant(key));
    }

    pub fn load(&mut self, agent: &[u8], key: Key, address: u64) {
        self.starts.insert(key, (agent.into(), address));
    }

    pub fn unload(&mut self, key: Key) {
        if let Some((agent, _)) = self.starts.remove(&key)
            && let Some(Route::Up(peer)) = self.routes.get(&agent)
            && let Some(channel) = self.channels.get_mut(peer)
        {
            channel.forget_import(key);
        }
    }

    pub fn start_of(&self, key: Key) -> Outcome<u64> {
        self.starts.get(&key).map(|&(_, address)| address).ok_or_else(|| unknown("its memory"))
    }

    pub fn add_route(&mut self, agent: &[u8], info: ConnectionInfo) {
        self.routes.insert(agent.into(), Route::Dialling(Dial::new(info), Vec::new()));
    }

    /// `None` while it is being dialled.
    pub fn route(&self, agent: &[u8]) -> Option<Outcome> {
        match self.routes.get(agent) {
            Some(Route::Dialling(..)) => None,
            Some(Route::Up(_)) => Some(Ok(())),
            Some(Route::Lost(failure)) => Some(Err(failure.clone())),
            None => Some(Err(unknown("the agent"))),
        }
    }

    /// Stops the requests with an agent, and forgets it once they are quiet. The connection stays,
    /// since the other agent may still have our metadata.
    pub fn remove_route(&mut self, agent: &[u8]) -> bool {
        let ids = self.requests.iter().filter(|(_, it)| *it.agent == *agent).map(|(&id, _)| id);
        let are_quiet = Vec::from_iter(ids).into_iter().map(|id| self.stop(id, "it was removed"));
        let is_quiet = are_quiet.filter(|is_quiet| !is_quiet).count() == 0;
        if is_quiet {
            self.routes.remove(agent);
        }
        is_quiet
    }

    fn submit(&mut self, agent: &[u8], job: Job) -> Outcome {
        let id = if let Job::Post(id, _) = job { Some(id) } else { None };
        let stage = match self.routes.get_mut(agent) {
            Some(Route::Dialling(_, jobs)) => {
                jobs.push(job);
                Ok(Stage::AwaitsRoute)
            }
            Some(Route::Up(peer)) => match self.channels.get_mut(peer) {
                Some(channel) => channel.failure().map_or(Ok(()), Err).map(|()| {
                    match job {
                        Job::Post(id, run) => channel.start(id, run),
                        Job::Notify(notification) => channel.notify(&notification),
                    }
                    Stage::Running(*peer)
                }),
                None => Err(unknown("the connection")),
            },
            Some(Route::Lost(failure)) => Err(failure.clone()),
            None => Err(unknown("the agent")),
        };
        if let Some(request) = id.and_then(|id| self.requests.get_mut(&id)) {
            request.stage = stage.clone().unwrap_or_else(|failure| Stage::Idle(Err(failure)));
        }
        if let Stage::Running(peer) = stage? {
            self.advance_channel(peer);
        }
        Ok(())
    }

    pub fn notify(&mut self, agent: &[u8], notification: &[u8]) -> Outcome {
        self.submit(agent, Job::Notify(notification.into()))
    }

    pub fn take_notifications(&mut self) -> Vec<(Name, Vec<u8>)> {
        self.advance_channels();
        std::mem::take(&mut self.news.notifications)
    }

    pub fn prepare(&mut self, agent: &[u8], transfer: Transfer) -> RequestId {
        let (id, stage) = (self.next_id(), Err(Status::NotPosted.because("it was never posted")));
        let (agent, transfer, stage) = (agent.into(), Arc::new(transfer), Stage::Idle(stage));
        self.requests.insert(id, Request { agent, transfer, stage });
        id
    }

    pub fn post(&mut self, id: RequestId, notification: Option<&[u8]>) -> Outcome<Status> {
        let request = self.requests.get(&id).ok_or_else(|| unknown("the request"))?;
        if !matches!(request.stage, Stage::Idle(_)) {
            return Ok(Status::InProgress);
        }
        let run = Run::new(request.transfer.clone(), notification.map(Vec::from));
        self.submit(&request.agent.clone(), Job::Post(id, run)).ok();
        self.status(id)
    }

    /// A request that has ended, well or badly, is quiet.
    pub fn check(&mut self, id: RequestId) -> Outcome<Status> {
        if let Some(&Request { stage: Stage::Running(peer), .. }) = self.requests.get(&id) {
            self.advance_channel(peer);
        }
        self.status(id)
    }

    fn status(&self, id: RequestId) -> Outcome<Status> {
        let request = self.requests.get(&id).ok_or_else(|| unknown("the request"))?;
        match &request.stage {
            Stage::Idle(Ok(())) => Ok(Status::Success),
            Stage::Idle(Err(Failure { status, cause })) => {
                Err(status.because(format!("{}: {cause}", request.agent.escape_ascii())))
            }
            Stage::AwaitsRoute | Stage::Running(_) => Ok(Status::InProgress),
        }
    }

    /// Stops a request, and says whether it is quiet.
    fn stop(&mut self, id: RequestId, cause: &str) -> bool {
        let Some(request) = self.requests.get_mut(&id) else { return true };
        match request.stage {
            Stage::Idle(_) => true,
            Stage::AwaitsRoute => {
                if let Some(Route::Dialling(_, jobs)) = self.routes.get_mut(&request.agent) {
                    jobs.retain(|job| !matches!(job, Job::Post(posted, _) if *posted == id));
                }
                request.stage = Stage::Idle(Err(Status::Cancelled.because(cause)));
                true
            }
            Stage::Running(peer) => {
                self.channels.entry(peer).and_modify(|channel| channel.stop(id, cause));
                self.advance_channel(peer);
                self.channels.get(&peer).is_none_or(|channel| !channel.runs(id))
            }
        }
    }

    /// Stops a request, and forgets it once it is quiet.
    pub fn release(&mut self, id: RequestId) -> bool {
        let is_quiet = self.stop(id, "it was released");
        if is_quiet {
            self.requests.remove(&id);
        }
        is_quiet
    }
}
