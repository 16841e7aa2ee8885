//! What a poller spends on a pass, a page and a transfer, for the timed simulation. Both engines are
//! inline on this thread, and the times include the submission and the fake NIC's part.

use std::time::{Duration, Instant};

use spinlane::{Drive, Engine, Place, Plan, Rights, Write};

const PATIENCE: Duration = Duration::from_secs(10);
const PAGES: u32 = 4096;
const WRITES: usize = 64;

/// The median of many rounds, in nanoseconds for each of the `count` things in one.
fn median_ns(count: usize, mut round: impl FnMut() -> Duration) -> f64 {
    let mut times = Vec::from_iter((0..1001).map(|_| round()));
    times.sort();
    times[times.len() / 2].as_nanos() as f64 / count as f64
}

fn timed(work: impl FnOnce()) -> Duration {
    let start = Instant::now();
    work();
    start.elapsed()
}

pub fn measure() {
    let builder = || Engine::builder().ignore_environment().drive(Drive::Inline);
    let builders = [builder(), builder().listen("127.0.0.1:0")];
    let [client, server] = spinlane::testkit::start_on_instant_nics(builders).unwrap();
    let to_server = client.connect(server.local_address().unwrap(), PATIENCE).unwrap();
    let to_client = server.accept(PATIENCE).unwrap();
    let [cache, far] = [&client, &server].map(|it| it.allocate(16 << 20, Place::Host).unwrap());
    let grants = [(); WRITES].map(|()| to_client.grant(&far, Rights::WRITE).unwrap());
    let remotes = grants.each_ref().map(|grant| to_server.import(grant.descriptor()).unwrap());
    let [mut port, mut far_port] = [&client, &server].map(|it| it.port(WRITES).unwrap());

    let pass = median_ns(100, || timed(|| (0..100).for_each(|_| _ = port.drain().count())));
    // Only the initiator's time counts.
    let mut finish = |port: &mut spinlane::Port| {
        let mut took = Duration::ZERO;
        while port.in_flight() > 0 {
            // `drain` makes the pass. Collecting the completions is the caller's work.
            let start = Instant::now();
            let completions = port.drain();
            took += start.elapsed();
            completions.for_each(|it| _ = it.into_result().unwrap());
            far_port.drain().count();
        }
        took
    };
    let pages = Vec::from_iter((0..PAGES).map(|page| page * 1021 % PAGES));
    let plan = Plan::pages(4096, &pages, &pages).unwrap();
    let page = median_ns(pages.len(), || {
        port.submit(Write::plan(&cache, &remotes[0], &plan)).unwrap();
        finish(&mut port)
    });
    let transfer = median_ns(WRITES, || {
        let write = |remote| Write::new(cache.slice(..16 << 10), remote).then_signal(0);
        timed(|| remotes.iter().for_each(|it| _ = port.submit(write(it)).unwrap()))
            + finish(&mut port)
    });
    println!(r#"{{"pass_ns":{pass:.1},"page_ns":{page:.1},"transfer_ns":{transfer:.1}}}"#);
}
