//! The whole verbs path (port, worker, transport) against a NIC that completes at once and moves
//! nothing. The engine is inline, so the main thread does all that a poller would.

use criterion::Criterion;
use spinlane::{
    Drive, Engine, Grant, Peer, Place, Plan, Port, Read, Region, Remote, Rights, Write,
};

use crate::{PATIENCE, builder, perform, shuffled};

const PAGES: usize = 16_384;
const PAGE_BYTES: u64 = 4096;

struct Link {
    port: Port,
    cache: Region,
    remote: Remote,
    plan: Plan,
    _lent: (Grant, Region),
    _peers: [Peer; 2],
    _engines: [Engine; 2],
}

impl Link {
    fn new() -> Self {
        let builders = [builder().drive(Drive::Inline), builder().listen("127.0.0.1:0")];
        let [client, server] = spinlane::testkit::start_on_instant_nics(builders).unwrap();
        let to_server = client.connect(server.local_address().unwrap(), PATIENCE).unwrap();
        let to_client = server.accept(PATIENCE).unwrap();
        let [cache, far] = [&client, &server]
            .map(|engine| engine.allocate(2 * PAGES as u64 * PAGE_BYTES, Place::Host).unwrap());
        let grant = to_client.grant(&far, Rights::READ | Rights::WRITE).unwrap();
        Self {
            port: client.port(16).unwrap(),
            cache,
            remote: to_server.import(grant.descriptor()).unwrap(),
            plan: Plan::pages(PAGE_BYTES, &shuffled(PAGES, 1), &shuffled(PAGES, 2)).unwrap(),
            _lent: (grant, far),
            _peers: [to_server, to_client],
            _engines: [client, server],
        }
    }

    fn write(&mut self) {
        perform(&mut self.port, Write::plan(&self.cache, &self.remote, &self.plan));
    }
}

/// The times include the fake NIC's own, as they would a real provider's.
pub fn bench(criterion: &mut Criterion) {
    let mut link = Link::new();
    criterion.bench_function(&format!("verbs/write {PAGES} pages"), |b| b.iter(|| link.write()));
    let Link { port, cache, remote, plan, .. } = &mut link;
    criterion.bench_function(&format!("verbs/read {PAGES} pages"), |b| {
        b.iter(|| perform(port, Read::plan(&*remote, &*cache, plan)));
    });
    criterion.bench_function("verbs/write a page alone", |b| {
        b.iter(|| perform(port, Write::new(cache.slice(..PAGE_BYTES), &*remote)));
    });
}

pub fn count_pages() {
    const PLANS: usize = 16;

    /// Callgrind is told this name.
    #[inline(never)]
    fn counted_writes(link: &mut Link) {
        (0..PLANS).for_each(|_| link.write());
    }

    let mut link = Link::new();
    link.write();
    counted_writes(&mut link);
    println!(r#"{{"pages":{}}}"#, PLANS * PAGES);
}
