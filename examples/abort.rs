//! Aborts requests in mid-transfer, and gives their pages to the next request at once.

use std::time::{Duration, Instant};

use spinlane::{Engine, Fault, Place, Revoke, Rights, Write};

const REQUESTS: u8 = 10;
const REQUEST_BYTES: usize = 32 << 20;
const ABORTED: u8 = 0xff;
const TIMEOUT: Duration = Duration::from_secs(60);

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let decode = Engine::builder().listen("127.0.0.1:0").start()?;
    let prefill = Engine::builder().start()?;
    let to_decode = prefill.connect(decode.local_address().ok_or("not listening")?, TIMEOUT)?;
    let to_prefill = decode.accept(TIMEOUT)?;
    let (mut decode_port, mut prefill_port) = (decode.port(4)?, prefill.port(4)?);
    let source = prefill.adopt(vec![ABORTED; REQUEST_BYTES])?;
    let pages = decode.allocate(REQUEST_BYTES as u64, Place::Host)?;

    let (mut cut_short, mut found) = (0, vec![0; REQUEST_BYTES]);
    for request in 0..REQUESTS {
        // A grant is cheap, so each request has its own.
        let grant = to_prefill.grant(&pages, Rights::WRITE)?;
        let remote = to_decode.import(grant.descriptor())?;
        let write = prefill_port.submit(Write::new(&source, &remote))?;
        let (start, mut first) = (Instant::now(), [0]);
        while first != [ABORTED] && start.elapsed() < TIMEOUT {
            std::thread::yield_now();
            pages.read(0, &mut first)?;
        }

        // Bytes are landing, and the client hangs up. Once the revocation has completed no more
        // can land, whatever prefill does, so the pages go straight to the next request.
        let revocation = decode_port.submit(Revoke::new(&grant))?;
        decode_port.finish(revocation)?;
        let next = vec![request; REQUEST_BYTES];
        pages.write(0, &next)?;

        match prefill_port.wait(write, TIMEOUT)?.ok_or("the write is still going on")?.result {
            Err(Fault::Revoked | Fault::ShutOut) => cut_short += 1,
            // The write won the race, and had ended before the revocation.
            outcome => outcome?,
        }
        pages.read(0, &mut found)?;
        assert!(found == next, "a late byte landed");
    }
    println!("verified {REQUESTS} reuses of the pages; {cut_short} writes were cut short");
    Ok(())
}
