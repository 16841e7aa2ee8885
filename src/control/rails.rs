//! The verbs links to one peer: building, probing, losing and rebuilding them. The control thread
//! owns it, and the NIC's builders do the steps that block.
//!
//! ```text
//! leader                                    follower
//!   makes its end        Offer  ->            makes its end, connects it
//!   connects, probes         <- Answer
//!   gives it to a worker   Use  ->            gives it to a worker
//! ```
//!
//! Either side says `Down` when its end is quiet for good, whatever became of the attempt.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::channel::Channel;
use super::directory::PeerChange;
use super::handle::{Command, ControlHandle};
use super::message::{Blame, Message, NicInfo, Pair, Profile, RailMessage};
use super::nic::{Built, OpenNic};
use super::pairing::{Pairing, Side};
use super::probe::probe;
use super::rail_table::{Rail, RailTable, State};
use crate::error::{ErrorKind, Fault, Result};
use crate::rail::RailSpec;
use crate::shared::{Demand, MAX_RAILS, PeerState};
use crate::transport::NicEvent;

/// How long the first link that works waits for the others, before the peer is up without them.
const SETTLING_TIME: Duration = Duration::from_secs(1);

/// Between attempts at a primary beside links that still work.
const CARRIER_BACK_OFF: Duration = Duration::from_millis(100);

/// More than a set-up ever numbers.
const SET_UP_RAILS: u32 = 1 << 24;

/// The failures that an error lists.
const MAX_REASONS: usize = 4;

/// A peer's reason is cut to this many characters.
const MAX_REASON_CHARS: usize = 512;

pub(super) struct RailManager {
    control: Arc<ControlHandle>,
    conn: u64,
    state: Option<Arc<PeerState>>,
    /// Only the leader has one.
    pairing: Option<Pairing>,
    peer_nics: Vec<NicInfo>,
    /// What every link has, so that one can take up another's work: its slots by lane, and at
    /// most so many credits for messages.
    shape: ([usize; 2], u32),
    rails: RailTable,
    last_rail: u32,
    first_link_at: Option<Instant>,
    next_primary_at: Option<Instant>,
    /// The steps that builders have not finished, those of abandoned rails too.
    steps: usize,
    /// Why each pair's last attempt failed, until one works.
    reasons: BTreeMap<Pair, (String, Blame)>,
}

impl RailManager {
    pub fn new(control: Arc<ControlHandle>, conn: u64, own: &Profile, peer: &Profile) -> Self {
        let links_per_pair = own.links_per_pair.min(peer.links_per_pair);
        let leads = own.instance < peer.instance;
        // Engines that have no memory yet spread over their NICs, by their random instances.
        let first = ([own.home, peer.home], own.instance[15]);
        let pairing = || Pairing::new([&own.nics, &peer.nics], links_per_pair, first);
        Self {
            control,
            conn,
            state: None,
            pairing: leads.then(pairing),
            peer_nics: peer.nics.clone(),
            shape: (own.slot_bytes(peer), peer.terms.message_slots),
            rails: RailTable::default(),
            last_rail: 0,
            first_link_at: None,
            next_primary_at: None,
            steps: 0,
            reasons: BTreeMap::new(),
        }
    }

    /// For a peer that is up on TCP, after the rails of its set-up have failed and gone.
    pub fn beside_tcp(
        control: Arc<ControlHandle>,
        conn: u64,
        own: &Profile,
        peer: &Profile,
    ) -> Self {
        let mut rails = Self { last_rail: SET_UP_RAILS, ..Self::new(control, conn, own, peer) };
        rails.pairing.iter_mut().for_each(|pairing| pairing.has_tcp = true);
        rails
    }

    /// The NIC at this end, and the peer's.
    fn nics(&self, pair: Pair) -> (usize, usize) {
        let (leader, follower) = (pair.leader.into(), pair.follower.into());
        if self.pairing.is_some() { (leader, follower) } else { (follower, leader) }
    }

    fn needs_primary(&self) -> bool {
        self.state.is_some() && self.rails.primary().is_none()
    }

    /// The worker of the first primary's NIC, unless that starts on demand.
    pub fn home(&self) -> usize {
        let poller = |rail: &Rail| self.control.nics[self.nics(rail.pair).0].choice.poller;
        self.rails
            .primary()
            .map(poller)
            .filter(|&it| it < self.control.workers.not_on_demand())
            .unwrap_or(0)
    }

    /// Before the peer is up: whether verbs works, once that is known. The leader decides, by
    /// `deadline`, and `turn` spreads the primaries of its peers over its NICs.
    pub fn verdict(
        &mut self,
        channel: &mut Channel,
        (now, deadline): (Instant, Instant),
        turn: usize,
    ) -> Option<Result<(), String>> {
        self.plan(now);
        let Some(pairing) = &self.pairing else { return Some(Ok(())) };
        let held = self.rails.held();
        if held.is_empty() {
            let is_over = now >= deadline || pairing.is_exhausted();
            return is_over.then(|| Err(self.explain()));
        }
        let settled_at = deadline.min(*self.first_link_at.get_or_insert(now) + SETTLING_TIME);
        if held.len() < self.rails.by_id.len() && now < settled_at {
            return None;
        }
        let usage = self.rails.usage();
        let (held, farther): (Vec<_>, Vec<_>) =
            held.into_iter().partition(|id| pairing.is_useful(self.rails.by_id[id].pair, &usage));
        farther.into_iter().for_each(|rail| self.drop_spare(channel, rail));
        let primary = held[turn % held.len()];
        held.into_iter().for_each(|rail| self.choose(channel, rail, rail == primary));
        Some(Ok(()))
    }

    /// Whether a link has passed its probe and waits to be used.
    pub fn has_link_ready(&self) -> bool {
        !self.rails.held().is_empty()
    }

    /// The peer's TCP link has gone.
    pub fn take_over(&mut self, channel: &mut Channel, state: &Arc<PeerState>) {
        if let Some(pairing) = &mut self.pairing {
            pairing.has_tcp = false;
            for (index, rail) in self.rails.held().into_iter().enumerate() {
                self.choose(channel, rail, index == 0);
            }
        }
        self.start(channel, state);
    }

    fn explain(&self) -> String {
        let reasons = self.reasons.iter().take(MAX_REASONS);
        let reasons = reasons.map(|(&pair, (reason, _))| format!("{}: {reason}", self.name(pair)));
        match self.reasons.is_empty() {
            true => "no pair of NICs answered in time".into(),
            false => format!("no pair of NICs works ({})", Vec::from_iter(reasons).join("; ")),
        }
    }

    /// The peer is up.
    pub fn start(&mut self, channel: &mut Channel, state: &Arc<PeerState>) {
        self.state = Some(state.clone());
        let ours = self.control.nics.iter().map(|nic| nic.choice.costs.clone());
        let theirs = self.peer_nics.iter().map(|nic| nic.costs.clone());
        let costs: [Vec<_>; 2] = [ours.collect(), theirs.collect()];
        if costs.iter().flatten().any(|costs| !costs.0.is_empty()) {
            self.control.workers.prefer_nearest(state, costs);
        }
        let mut rails: Vec<u32> = self.rails.by_id.keys().copied().collect();
        rails.sort_by_key(|rail| !self.rails.by_id[rail].is_primary);
        rails.into_iter().for_each(|rail| self.hand_over(channel, rail));
    }

    /// The leader starts whatever attempts are due.
    pub fn plan(&mut self, now: Instant) {
        if self.pairing.is_none() {
            return;
        }
        // One place is kept for a new primary.
        while self.rails.by_id.len() < MAX_RAILS - 1
            && let usage = self.rails.usage()
            && let Some(pair) = self.pairing.as_mut().and_then(|all| all.next(now, usage))
        {
            self.attempt(pair);
        }
        if !self.needs_primary() {
            return;
        }
        let usage = self.rails.usage();
        let working: Vec<Pair> = self
            .rails
            .by_id
            .values()
            .map(|rail| rail.pair)
            .filter(|&pair| usage(pair).live > 0)
            .collect();
        if self.rails.by_id.len() < MAX_RAILS
            && !working.is_empty()
            && working.iter().all(|&pair| usage(pair).building == 0)
            && self.next_primary_at.is_none_or(|at| at <= now)
        {
            // Only a new link can become the primary, and the old one's pair may be dead.
            self.next_primary_at = Some(now + CARRIER_BACK_OFF);
            self.attempt(working[self.last_rail as usize % working.len()]);
        }
    }

    /// Passes a demand of our worker's on to the leader.
    pub fn demand(&mut self, channel: &mut Channel, demand: Demand) {
        match &mut self.pairing {
            Some(pairing) => pairing.demand(demand, Side::Leader, Instant::now()),
            None => send(channel, RailMessage::Demand(demand)),
        }
    }

    /// At the leader: tells those whose demands have been met, as far as they can be for now.
    pub fn answer_demands(&mut self, channel: &mut Channel, now: Instant) {
        let (Some(pairing), Some(state)) = (&mut self.pairing, &self.state) else { return };
        for (side, sites) in pairing.take_met(now, self.rails.usage()) {
            match side {
                Side::Leader => self.control.workers.answer_demand(state, sites),
                Side::Follower => send(channel, RailMessage::Met(sites)),
            }
        }
    }

    /// Whether [`plan`](Self::plan) may have work although nothing has happened.
    pub fn is_due(&self, now: Instant) -> bool {
        let is_due = |pairing: &Pairing| pairing.is_due(now) || self.needs_primary();
        self.pairing.as_ref().is_some_and(is_due)
    }

    fn attempt(&mut self, pair: Pair) {
        self.last_rail += 1;
        self.build(self.last_rail, pair, |nic| nic.endpoint().map(Built::Endpoint));
    }

    fn build(
        &mut self,
        rail: u32,
        pair: Pair,
        step: impl FnOnce(&OpenNic) -> Result<Built> + Send + 'static,
    ) {
        self.rails.by_id.insert(
            rail,
            Rail { pair, is_primary: false, state: State::WithBuilder, chosen_at: None },
        );
        self.steps += 1;
        let (control, conn, nic) = (self.control.clone(), self.conn, self.nics(pair).0);
        self.control.nics[nic].builders.add(move || {
            let outcome = control.check("make a link").and_then(|()| step(&control.nics[nic]));
            control.commands.send(Command::Built { conn, rail, outcome });
        });
    }

    pub fn built(&mut self, channel: &mut Channel, id: u32, outcome: Result<Built>) {
        // It may be left over from the set-up.
        self.steps = self.steps.saturating_sub(1);
        let (usage, needs_primary) = (self.rails.usage(), self.needs_primary());
        let is_awaited = |rail: &&mut Rail| matches!(rail.state, State::WithBuilder);
        let Some(rail) = self.rails.by_id.get_mut(&id).filter(is_awaited) else { return };
        let pair = rail.pair;
        match (outcome, &mut self.pairing) {
            (Ok(Built::Endpoint(endpoint)), _) => {
                send(channel, RailMessage::Offer { rail: id, pair, address: endpoint.address() });
                rail.state = State::Offered(endpoint);
            }
            (Ok(Built::Connected(link, address)), _) => {
                send(channel, RailMessage::Answer { rail: id, address });
                rail.state = State::Held(link);
            }
            (Ok(Built::Probed(link)), pairing) => {
                let has_room = pairing.as_mut().is_some_and(|pairing| {
                    pairing.worked(pair);
                    pairing.has_room(pair, usage)
                });
                rail.state = State::Held(link);
                if !has_room && !needs_primary {
                    self.drop_spare(channel, id);
                } else if self.state.is_some() {
                    self.choose(channel, id, needs_primary);
                }
            }
            (Err(error), _) => {
                let is_set_wrong =
                    matches!(error.kind(), ErrorKind::Config | ErrorKind::Unsupported);
                let blame = if is_set_wrong { Blame::Settings } else { Blame::Path };
                self.abandon(channel, id, error.to_string(), blame);
            }
        }
    }

    /// Gives up a link that works, and that nothing needs.
    fn drop_spare(&mut self, channel: &mut Channel, id: u32) {
        self.rails.by_id.remove(&id);
        let reason = "it is spare".into();
        send(channel, RailMessage::Down { rail: id, reason, blame: Blame::Nothing });
    }

    fn choose(&mut self, channel: &mut Channel, id: u32, is_primary: bool) {
        let Some(Rail { pair, state: State::Held(link), .. }) = self.rails.by_id.remove(&id) else {
            return;
        };
        self.reasons.remove(&pair);
        self.rails.by_id.insert(
            id,
            Rail { pair, is_primary, state: State::Chosen(link), chosen_at: Some(Instant::now()) },
        );
        if self.pairing.is_some() {
            send(channel, RailMessage::Use { rail: id, is_primary });
        }
        self.hand_over(channel, id);
    }

    /// Gives a chosen link to its worker, once the peer is up.
    fn hand_over(&mut self, channel: &mut Channel, id: u32) {
        let (Some(state), Some(rail)) = (&self.state, self.rails.by_id.get_mut(&id)) else {
            return;
        };
        let link = match std::mem::replace(&mut rail.state, State::Live) {
            State::Chosen(link) => link,
            other => return rail.state = other,
        };
        let (pair, is_primary) = (rail.pair, rail.is_primary);
        let nics = self.nics(pair);
        let worker = (!is_primary).then_some(self.control.nics[nics.0].choice.poller);
        match self.control.workers.add_rail(state, RailSpec { id, link, nics: Some(nics), worker })
        {
            Ok(()) => {
                tracing::info!(peer = state.name, link = self.name(pair), is_primary, "link up");
                self.control.directory.tell(state.id, PeerChange::LinkUp(nics.0));
            }
            Err(error) => self.abandon(channel, id, error.to_string(), Blame::Path),
        }
    }

    /// Gives up a rail that no worker has.
    fn abandon(&mut self, channel: &mut Channel, id: u32, reason: String, blame: Blame) {
        let Some(Rail { pair, state, .. }) = self.rails.by_id.remove(&id) else { return };
        // The peer may be writing through it already.
        drop(state);
        let last = self.reasons.insert(pair, (reason.clone(), blame));
        match blame == Blame::Settings && last.is_none_or(|(_, last)| last != blame) {
            true => tracing::warn!(link = self.name(pair), reason, "a pair of NICs is left out"),
            false => tracing::debug!(link = self.name(pair), reason, "no link"),
        }
        if let Some(pairing) = &mut self.pairing {
            pairing.failed(pair, blame == Blame::Settings, Instant::now());
        }
        send(channel, RailMessage::Down { rail: id, reason, blame });
    }

    fn name(&self, pair: Pair) -> String {
        let (own, peer) = self.nics(pair);
        format!("{} to {}", self.control.nics[own].choice.name, self.peer_nics[peer].name)
    }

    pub fn receive(&mut self, channel: &mut Channel, message: RailMessage) -> Result<(), Fault> {
        match (message, self.pairing.is_some()) {
            (
                RailMessage::Offer { rail, address, .. } | RailMessage::Answer { rail, address },
                _,
            ) if !address.keeps_to(self.shape.0, self.shape.1)
                && !self.rails.is_with_worker(rail) =>
            {
                let reason = "its queues are not of the sizes that its engine stated".to_owned();
                match self.rails.by_id.contains_key(&rail) {
                    true => self.abandon(channel, rail, reason, Blame::Settings),
                    false => {
                        send(channel, RailMessage::Down { rail, reason, blame: Blame::Settings })
                    }
                }
            }
            (RailMessage::Offer { rail, pair, address }, false) => {
                let (own, peer) = self.nics(pair);
                let is_sound = !self.rails.by_id.contains_key(&rail)
                    && self.rails.by_id.len() < MAX_RAILS
                    && peer < self.peer_nics.len();
                if !is_sound || own >= self.control.nics.len() {
                    return Err(Fault::Protocol);
                }
                if self.steps >= 2 * MAX_RAILS {
                    let reason = "too many of its offers are still being worked on".into();
                    send(channel, RailMessage::Down { rail, reason, blame: Blame::Path });
                    return Ok(());
                }
                self.build(rail, pair, move |nic| {
                    let endpoint = nic.endpoint()?;
                    let own_address = endpoint.address();
                    Ok(Built::Connected(endpoint.connect(&address)?, own_address))
                });
            }
            (RailMessage::Answer { rail, address }, true) => match self.rails.by_id.remove(&rail) {
                Some(Rail { pair, state: State::Offered(endpoint), .. }) => {
                    let control = self.control.clone();
                    self.build(rail, pair, move |_| {
                        let mut link = endpoint.connect(&address)?;
                        probe(&control, &mut *link).map(|()| Built::Probed(link))
                    });
                }
                Some(_) => return Err(Fault::Protocol),
                None => {}
            },
            (RailMessage::Use { rail, is_primary }, false) => match self.rails.by_id.get(&rail) {
                Some(Rail { state: State::Held(_), .. })
                    if !is_primary || self.rails.primary().is_none() =>
                {
                    self.choose(channel, rail, is_primary);
                }
                Some(_) => return Err(Fault::Protocol),
                None => {}
            },
            (RailMessage::Down { rail, reason, blame }, _) => {
                match (self.rails.is_with_worker(rail), &self.state) {
                    (true, Some(state)) => {
                        self.control.workers.rail_drained(state, rail);
                        self.close(rail, [false, true], blame);
                    }
                    _ => self.abandon(
                        channel,
                        rail,
                        reason.chars().take(MAX_REASON_CHARS).collect(),
                        blame,
                    ),
                }
            }
            (RailMessage::PortUp { nic }, true) => {
                self.pairing.iter_mut().for_each(|all| all.hasten(|pair| pair.follower == nic));
            }
            (RailMessage::Demand(demand), true) => {
                let now = Instant::now();
                self.pairing.iter_mut().for_each(|all| all.demand(demand, Side::Follower, now));
            }
            (RailMessage::Met(sites), false) => {
                self.state.iter().for_each(|it| self.control.workers.answer_demand(it, sites));
            }
            _ => return Err(Fault::Protocol),
        }
        Ok(())
    }

    /// A worker says that the rail is quiet at this end.
    pub fn down(&mut self, channel: &mut Channel, id: u32, cause: Fault) {
        let (Some(state), Some(rail)) = (&self.state, self.rails.by_id.get(&id)) else { return };
        tracing::warn!(peer = state.name, link = self.name(rail.pair), %cause, "link down");
        self.control.directory.tell(state.id, PeerChange::LinkDown(self.nics(rail.pair).0, cause));
        let blame = if cause == Fault::ShutOut { Blame::Nothing } else { Blame::Path };
        send(channel, RailMessage::Down { rail: id, reason: cause.to_string(), blame });
        self.close(id, [true, false], blame);
    }

    fn close(&mut self, id: u32, quiet_ends: [bool; 2], blame: Blame) {
        if let Some(Rail { pair, chosen_at: Some(at), .. }) =
            self.rails.close(id, quiet_ends, blame)
            && let Some(pairing) = &mut self.pairing
        {
            pairing.lost(pair, at.elapsed(), Instant::now());
        }
    }

    pub fn nic_event(&mut self, channel: &mut Channel, nic: usize, event: NicEvent) {
        match (event, &mut self.pairing) {
            (NicEvent::PortUp | NicEvent::AddressChanged, Some(pairing)) => {
                pairing.hasten(|pair| usize::from(pair.leader) == nic);
            }
            (NicEvent::PortUp | NicEvent::AddressChanged, None) => {
                send(channel, RailMessage::PortUp { nic: nic as u8 });
            }
            (NicEvent::PortDown | NicEvent::DeviceFatal, _) => {
                let on_nic =
                    self.rails.by_id.iter().filter(|(_, rail)| self.nics(rail.pair).0 == nic);
                for id in on_nic.map(|(&id, _)| id).collect::<Vec<_>>() {
                    match (self.rails.is_with_worker(id), &self.state) {
                        (true, Some(state)) => {
                            self.control.workers.shut_rail(state, id, Fault::LinkDown);
                            self.close(id, [false; 2], Blame::Path);
                        }
                        _ => self.abandon(channel, id, "its port went down".into(), Blame::Path),
                    }
                }
            }
            (NicEvent::LinkFatal, _) => self.control.workers.attend_all(),
        }
    }
}

fn send(channel: &mut Channel, message: RailMessage) {
    channel.send(&Message::Rail(message));
}
