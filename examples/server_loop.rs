//! A prefill server's loop: it admits requests, submits their transfers and polls their tokens, and
//! never blocks on one.
//!
//! Each argument pins NICs to cores, as `SELECTOR=CORES`: `server_loop mlx5_0=2 gpu:1=4,5`.

use std::time::Duration;

use spinlane::{Engine, Nic, PeerEvent, Place, Plan, Rejection, Rights, Write};

const REQUESTS: u32 = 200;
const PAGES_PER_REQUEST: u32 = 8;
const PAGES: u32 = REQUESTS * PAGES_PER_REQUEST;
const PAGE_BYTES: usize = 4096;
const TIMEOUT: Duration = Duration::from_secs(60);

fn main() -> Result<(), Box<dyn std::error::Error>> {
    // With no argument, each NIC gets a poller on a free core near it.
    let mut builder = Engine::builder();
    for argument in std::env::args().skip(1) {
        let (selector, cores) = argument.split_once('=').ok_or("write SELECTOR=CORES")?;
        let cores = cores.split(',').map(str::parse).collect::<Result<Vec<usize>, _>>()?;
        builder = builder.nic(Nic::select(selector)?.cores(cores));
    }
    println!("{}", builder.placement()?);
    let engine = builder.start()?;
    let computed: Vec<u8> = (0..PAGES as usize * PAGE_BYTES).map(|at| (at % 251) as u8).collect();
    let cache = engine.adopt(computed.clone())?;

    // This stands in for the decode server.
    let decode = Engine::builder().listen("127.0.0.1:0").start()?;
    let peer = engine.connect(decode.local_address().ok_or("not listening")?, TIMEOUT)?;
    let their_cache = decode.allocate(cache.len(), Place::Host)?;
    let grant = decode.accept(TIMEOUT)?.grant(&their_cache, Rights::WRITE)?;
    let remote = peer.import(grant.descriptor())?;

    let mut port = engine.port(16)?;
    let (mut admitted, mut finished) = (0, 0);
    while finished < REQUESTS {
        while admitted < REQUESTS {
            let ours = Vec::from_iter((0..PAGES_PER_REQUEST).map(|n| n * REQUESTS + admitted));
            let theirs = Vec::from_iter(ours.iter().map(|page| PAGES - 1 - page));
            let plan = Plan::pages(PAGE_BYTES as u64, &ours, &theirs)?;
            let write = Write::plan(&cache, &remote, &plan);
            match port.submit(write.timeout(TIMEOUT).tag(admitted.into())) {
                Ok(_) => admitted += 1,
                // Back-pressure: nothing started, so the request waits for a later turn.
                Err(rejected) if rejected.reason == Rejection::Full => break,
                Err(rejected) => return Err(rejected.into()),
            }
        }
        for completion in port.drain() {
            // Good or bad, the request's pages here are free again.
            completion.result.map_err(|fault| format!("request {}: {fault}", completion.tag))?;
            finished += 1;
        }
        if let Some(PeerEvent::Down { cause, .. }) = engine.next_event(Duration::ZERO) {
            return Err(format!("the decode server is lost: {cause}").into());
        }
        // A real server runs a step of its model here.
        std::thread::yield_now();
    }

    let mut arrived = vec![0; computed.len()];
    their_cache.read(0, &mut arrived)?;
    assert!(arrived.chunks(PAGE_BYTES).rev().eq(computed.chunks(PAGE_BYTES)), "a page is wrong");
    println!("verified {REQUESTS} requests over {}", peer.transport());
    Ok(())
}
