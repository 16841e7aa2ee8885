//! Moving a peer from TCP to verbs, whose set-up had failed. The control thread owns it.
//!
//! To its worker the peer is on verbs from the start, with a TCP link for its first rail. Probes
//! go on beside that. Once one passes, the leader shuts the TCP link, and the rest is a failover:
//! when both ends are quiet, the verbs links take up its stripes and its stream of messages.

use super::channel::Channel;
use super::message::Message;
use super::peers::FIRST_RAIL;
use super::rails::RailManager;
use crate::error::Fault;
use crate::shared::PeerState;
use crate::worker::Workers;

pub(super) struct Promotion {
    is_leader: bool,
    has_begun: bool,
    is_quiet_here: bool,
    is_quiet_there: bool,
}

impl Promotion {
    pub fn new(is_leader: bool) -> Self {
        Self { is_leader, has_begun: false, is_quiet_here: false, is_quiet_there: false }
    }

    /// Whether the TCP link is on its way out.
    pub fn has_begun(&self) -> bool {
        self.has_begun
    }

    /// Our end of the TCP link is quiet. Unless that was planned, the peer is lost with it.
    pub fn down_here(&mut self, channel: &mut Channel, cause: Fault) -> Result<(), Fault> {
        // A follower cannot tell the leader's plan from a failure, and lets the leader judge.
        self.has_begun |= !self.is_leader && cause == Fault::PeerClosed;
        if !self.has_begun {
            return Err(cause);
        }
        self.is_quiet_here = true;
        channel.send(&Message::TcpDown);
        Ok(())
    }

    /// As [`down_here`](Self::down_here), for the peer's end.
    pub fn down_there(&mut self, workers: &Workers, state: &PeerState) -> Result<(), Fault> {
        if self.is_leader && !self.has_begun {
            return Err(Fault::PeerClosed);
        }
        (self.has_begun, self.is_quiet_there) = (true, true);
        workers.rail_drained(state, FIRST_RAIL);
        Ok(())
    }

    /// Says whether the verbs links may take over now.
    pub fn advance(&mut self, workers: &Workers, state: &PeerState, rails: &RailManager) -> bool {
        if self.is_leader && !self.has_begun && rails.has_link_ready() {
            self.has_begun = true;
            workers.shut_rail(state, FIRST_RAIL, Fault::LinkDown);
        }
        self.is_quiet_here && self.is_quiet_there
    }
}
