//! Where each verbs link to one peer stands, from its first step until both ends are quiet. It does
//! no I/O, and the control thread owns it.

use std::collections::BTreeMap;
use std::time::Instant;

use super::message::{Blame, Pair};
use super::shortlist::Usage;
use crate::transport::{Endpoint, Link};

pub(super) struct Rail {
    pub pair: Pair,
    pub is_primary: bool,
    pub state: State,
    /// When it passed its probe, unless its end says nothing about its pair.
    pub chosen_at: Option<Instant>,
}

pub(super) enum State {
    WithBuilder,
    Offered(Box<dyn Endpoint>),
    /// It waits for the leader's word.
    Held(Box<dyn Link>),
    /// It waits for the peer to be up.
    Chosen(Box<dyn Link>),
    Live,
    Closing {
        is_quiet_here: bool,
        is_quiet_there: bool,
    },
}

#[derive(Default)]
pub(super) struct RailTable {
    pub by_id: BTreeMap<u32, Rail>,
}

impl RailTable {
    pub fn usage(&self) -> impl Fn(Pair) -> Usage + use<> {
        let works =
            |rail: &Rail| matches!(rail.state, State::Held(_) | State::Chosen(_) | State::Live);
        let rails: Vec<_> = self.by_id.values().map(|rail| (rail.pair, works(rail))).collect();
        move |pair| {
            let count = |works| rails.iter().filter(|&&rail| rail == (pair, works)).count();
            Usage { live: count(true), building: count(false) }
        }
    }

    pub fn primary(&self) -> Option<&Rail> {
        self.by_id.values().find(|rail| rail.is_primary)
    }

    /// At the leader, the rails that have passed their probes and are not in use yet.
    pub fn held(&self) -> Vec<u32> {
        let is_held = |rail: &Rail| matches!(rail.state, State::Held(_));
        self.by_id.iter().filter(|(_, rail)| is_held(rail)).map(|(&id, _)| id).collect()
    }

    pub fn is_with_worker(&self, id: u32) -> bool {
        let state = self.by_id.get(&id).map(|rail| &rail.state);
        matches!(state, Some(State::Live | State::Closing { .. }))
    }

    /// Notes which ends have become quiet, and takes the rail out when both are.
    pub fn close(
        &mut self,
        id: u32,
        [mut here, mut there]: [bool; 2],
        blame: Blame,
    ) -> Option<Rail> {
        let rail = self.by_id.get_mut(&id)?;
        if let State::Closing { is_quiet_here, is_quiet_there } = rail.state {
            (here, there) = (here | is_quiet_here, there | is_quiet_there);
        }
        rail.state = State::Closing { is_quiet_here: here, is_quiet_there: there };
        rail.chosen_at.take_if(|_| blame == Blame::Nothing);
        if here && there { self.by_id.remove(&id) } else { None }
    }
}
