//! Verbs: QPs between pairs of NICs, of which one must pass its probe in time.

use std::time::Instant;

use super::contract::{Links, Setup, SetupContext};
use crate::control::later;
use crate::control::rails::RailManager;

/// With the time at which to give up.
#[derive(Default)]
pub(super) struct VerbsSetup(Option<(Box<RailManager>, Instant)>);

impl Setup for VerbsSetup {
    fn advance(&mut self, cx: &mut SetupContext<'_>) -> Result<Option<Links>, String> {
        let (rails, deadline) = self.0.get_or_insert_with(|| {
            let rails = RailManager::new(cx.control.clone(), cx.conn, cx.own, cx.peer);
            // The other half of the time is left for TCP.
            let timeout = cx.own.handshake_timeout.min(cx.peer.handshake_timeout) / 2;
            (Box::new(rails), later(cx.now, timeout))
        });
        let works = rails.verdict(cx.channel, (cx.now, *deadline), cx.peer_count).transpose()?;
        let links = |(rails, _)| Links {
            caps: cx.own.verbs_caps(cx.peer),
            rails: Some(rails),
            ..Links::default()
        };
        Ok(self.0.take_if(|_| works.is_some()).map(links))
    }

    fn rails(&mut self) -> Option<&mut RailManager> {
        self.0.as_mut().map(|(rails, _)| &mut **rails)
    }
}
