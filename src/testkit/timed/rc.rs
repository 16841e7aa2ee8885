//! Two engines on timed fake NICs, RoCE or EFA.

use std::time::Duration;

use super::Timed;
use crate::config::{Idle, Settings, Transport, VerbsSettings};
use crate::shared::Terms;
use crate::sys::verbs::fake::{FakeFabric, FakeSpec};
use crate::testkit::stand::{self, Design, Stand};
use crate::transport;

/// Each side has one of each of these NICs, and a poller for it.
pub(super) fn connect(nics: &[FakeSpec], verbs: VerbsSettings) -> Timed {
    let fabric = FakeFabric::timed();
    let settings = Settings { verbs, max_grants: 1024, ..stand::settings() };
    let stands = [0, 1].map(|side| {
        let open = |(nic, spec): (usize, &FakeSpec)| {
            let name = format!("side {side}, NIC {nic}");
            fabric.plug(&name, spec.clone());
            transport::open(fabric.device(&name).unwrap(), 1, &settings.verbs).unwrap()
        };
        Stand::new(Design {
            side,
            settings: settings.clone(),
            peer_terms: Terms::of(&settings),
            transport: Transport::Verbs,
            nics: nics.iter().enumerate().map(open).collect(),
            pollers: nics.len(),
            home: 0,
            idle: Idle::Spin,
        })
    });
    let link = |nic: usize| {
        let [near, far] = stands.each_ref().map(|it| it.nics[nic].clone().endpoint().unwrap());
        let addresses = [near.address(), far.address()];
        [near.connect(&addresses[1]), far.connect(&addresses[0])].map(Result::unwrap)
    };
    let links = (0..nics.len()).map(link).collect();
    Timed::new(stands, links, move |now_ns| {
        fabric.advance(Duration::from_nanos(now_ns) - fabric.now());
    })
}
