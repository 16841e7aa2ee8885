//! Pages between two EFAs, for callgrind. Both engines are inline, so the main thread does all that
//! the pollers of both ends would.

use std::time::Duration;

use spinlane::{Drive, Nic, Place, Plan, Port, Read, Rights, Token, Transport, Write};

use crate::{PATIENCE, builder, shuffled};

const PAGES: usize = 16_384;
const PAGE_BYTES: u64 = 4096;

/// The emulated device is slow, and passes that find nothing would be counted.
const PAUSE: Duration = Duration::from_millis(2);

/// Callgrind is told this name.
#[inline(never)]
fn counted_transfer(ports: &mut [Port; 2], submit: &dyn Fn(&mut Port) -> Token) {
    let token = submit(&mut ports[0]);
    loop {
        if let Some(completion) = ports[0].poll(token).unwrap() {
            return completion.result.unwrap();
        }
        ports[1].drain().for_each(drop);
        std::thread::sleep(PAUSE);
    }
}

pub fn count_pages(is_write: bool) {
    let [client, server] = ["efa_0", "efa_1"].map(|name| {
        let on_nic = builder().transport(Transport::Verbs).nic(Nic::select(name).unwrap());
        on_nic.drive(Drive::Inline).peer_timeout(PATIENCE).listen("127.0.0.1:0").start().unwrap()
    });
    let to_server = client.connect(server.local_address().unwrap(), PATIENCE).unwrap();
    let to_client = server.accept(PATIENCE).unwrap();
    let [near, far] = [&client, &server]
        .map(|engine| engine.allocate(2 * PAGES as u64 * PAGE_BYTES, Place::Host).unwrap());
    let grant = to_client.grant(&far, Rights::READ | Rights::WRITE).unwrap();
    let remote = to_server.import(grant.descriptor()).unwrap();
    let plan = Plan::pages(PAGE_BYTES, &shuffled(PAGES, 1), &shuffled(PAGES, 2)).unwrap();
    let mut ports = [&client, &server].map(|engine| engine.port(4).unwrap());
    counted_transfer(&mut ports, &|port| match is_write {
        true => port.submit(Write::plan(&near, &remote, &plan)).unwrap(),
        false => port.submit(Read::plan(&remote, &near, &plan)).unwrap(),
    });
    println!("{PAGES}");
}
