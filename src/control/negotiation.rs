//! Agreeing on the transport between two engines. The control thread owns it.
//!
//! Both sides go through the transports in one order. Each says `Ready` when its half works, and
//! never takes that back. Whoever says or hears `Failed` goes on to the next transport. So both end
//! on the same one.

use super::channel::Channel;
use super::message::Message;
use super::rails::RailManager;
use super::setup::{Links, Setup, SetupContext, TRANSPORTS};
use crate::config::Transport;

#[derive(Default)]
pub(super) struct Negotiation {
    /// Why each transport before the present one is out.
    reasons: Vec<String>,
    setup: Option<Box<dyn Setup>>,
    /// Once this side is ready.
    links: Option<Links>,
    is_ready_there: bool,
}

impl Negotiation {
    fn is_at(&self, transport: Transport) -> bool {
        TRANSPORTS.get(self.reasons.len()).is_some_and(|&(present, _)| present == transport)
    }

    pub fn rails(&mut self) -> Option<&mut RailManager> {
        match &mut self.links {
            Some(links) => links.rails.as_deref_mut(),
            None => self.setup.as_mut()?.rails(),
        }
    }

    pub fn peer_is_ready(&mut self, transport: Transport) {
        self.is_ready_there |= self.is_at(transport);
    }

    pub fn peer_failed(&mut self, transport: Transport, reason: &str) {
        if self.is_at(transport) {
            tracing::warn!(%transport, reason, "a transport does not work at the peer");
            self.skip(transport, &format!("at the peer, {reason}"));
        }
    }

    /// This side's half has failed, unless that transport is over or was said to be ready.
    pub fn fail(&mut self, channel: &mut Channel, transport: Transport, reason: String) {
        if self.is_at(transport) && self.links.is_none() {
            tracing::warn!(%transport, reason, "a transport does not reach the peer");
            self.skip(transport, &reason);
            channel.send(&Message::Failed(transport, reason));
        }
    }

    fn skip(&mut self, transport: Transport, reason: &str) {
        self.reasons.push(format!("{transport}: {reason}"));
        (self.setup, self.links, self.is_ready_there) = (None, None, false);
    }

    /// Gives what both sides have agreed on once they have, or why no transport works.
    pub fn advance(
        &mut self,
        cx: &mut SetupContext<'_>,
    ) -> Result<Option<(Transport, Links)>, String> {
        while let Some(&(transport, begin)) = TRANSPORTS.get(self.reasons.len()) {
            if let Some(reason) = cx.own.rules_out(cx.peer, transport) {
                self.skip(transport, &reason);
                continue;
            }
            if self.links.is_none() {
                match self.setup.get_or_insert_with(begin).advance(cx) {
                    Ok(None) => return Ok(None),
                    Ok(links) => self.links = links,
                    Err(reason) => {
                        self.fail(cx.channel, transport, reason);
                        continue;
                    }
                }
                cx.channel.send(&Message::Ready(transport));
            }
            return Ok(self.links.take_if(|_| self.is_ready_there).map(|links| (transport, links)));
        }
        Err(self.reasons.join("; "))
    }
}
