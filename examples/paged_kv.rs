//! Moves a request's KV cache into scattered pages of every layer, as one operation.

use std::time::Duration;

use spinlane::{Engine, Pages, Place, Rights, Signal, Write};

const LAYERS: u32 = 32;
const PAGE_BYTES: u64 = 4096;
const LAYER_BYTES: u64 = 64 * PAGE_BYTES;
const CACHE_BYTES: u64 = LAYERS as u64 * LAYER_BYTES;
/// The number of the signal that says that the request has arrived.
const ARRIVED: u32 = 0;
const TIMEOUT: Duration = Duration::from_secs(60);

fn main() -> Result<(), Box<dyn std::error::Error>> {
    // In a server these are two processes, and the caches are on GPUs: `Place::Gpu(0)`.
    let decode = Engine::builder().listen("127.0.0.1:0").start()?;
    let prefill = Engine::builder().start()?;
    let to_decode = prefill.connect(decode.local_address().ok_or("not listening")?, TIMEOUT)?;
    let to_prefill = decode.accept(TIMEOUT)?;

    // Decode picks free pages. Their numbers and the descriptor reach prefill by any means.
    let destination = decode.allocate(CACHE_BYTES, Place::Host)?;
    let grant = to_prefill.grant(&destination, Rights::WRITE)?;
    let (free_pages, descriptor) = ([41, 7, 8, 63, 0], grant.descriptor().to_string());

    // Prefill writes all pages of all layers with one submission.
    let computed: Vec<u8> = (0..CACHE_BYTES).map(|at| (1 + at % 251) as u8).collect();
    let source = prefill.allocate(CACHE_BYTES, Place::Host)?;
    source.write(0, &computed)?;
    let used_pages = [3, 4, 5, 20, 21];
    let layout = Pages::new(PAGE_BYTES).layers(LAYERS, LAYER_BYTES, LAYER_BYTES);
    let plan = layout.plan(&used_pages, &free_pages)?;
    let remote = to_decode.import(&descriptor.parse()?)?;
    let mut port = prefill.port(16)?;
    let token = port.submit(Write::plan(&source, &remote, &plan).then_signal(ARRIVED))?;
    let written = port.finish(token)?;

    // Decode sees the signal only after every byte.
    let mut port = decode.port(16)?;
    let token = port.submit(Signal::wait(ARRIVED, 1).timeout(TIMEOUT))?;
    port.finish(token)?;
    let mut page = [0; PAGE_BYTES as usize];
    for layer in 0..u64::from(LAYERS) {
        let offset = |page: u32| layer * LAYER_BYTES + u64::from(page) * PAGE_BYTES;
        for (from, to) in used_pages.into_iter().zip(free_pages) {
            destination.read(offset(to), &mut page)?;
            assert!(computed[offset(from) as usize..].starts_with(&page), "page {to} is wrong");
        }
    }
    let path = written.path.ok_or("nothing moved")?;
    println!("verified {} bytes over {}, by the {path} path", written.value, to_decode.transport());
    Ok(())
}
