//! Work for callgrind on real devices, such as the emulated NIC's: pages, or 8-byte messages.
//!
//! Both engines are inline, and the main thread steps them. Callgrind is told to count only inside
//! [`counted`], which has all of the first engine's work. The NIC is given time before each of its
//! passes, so that no count is of waiting.

use std::thread::sleep;
use std::time::Duration;

use spinlane::{
    Drive, Engine, Message, Nic, Peer, Place, Plan, Port, Receive, Rights, Token, Transport, Write,
};

use crate::{PATIENCE, builder, perform, shuffled};

const PAGES: usize = 8192;
const PAGE_BYTES: u64 = 4096;
const PLANS: usize = 4;
const MESSAGES: usize = 1024;

struct End {
    port: Port,
    peer: Peer,
    engine: Engine,
}

/// Prints how many pages or messages were counted.
pub fn count(what: &str, posting: &str) {
    let nics = std::env::var("SPINLANE_TEST_NICS").expect("tests/emulated-nic/run sets it");
    let mut nics = nics.split(',').cycle();
    let [near, far] = [(); 2].map(|()| {
        let on_nic = builder().transport(Transport::Verbs).drive(Drive::Inline);
        let on_nic = on_nic.nic(Nic::select(nics.next().unwrap()).unwrap()).listen("127.0.0.1:0");
        on_nic.set("verbs.direct", &(posting == "direct").to_string()).unwrap().start().unwrap()
    });
    let to_far = near.connect(far.local_address().unwrap(), PATIENCE).unwrap();
    let to_near = far.accept(PATIENCE).unwrap();
    let end = |engine: Engine, peer| End { port: engine.port(16).unwrap(), peer, engine };
    let ends = [end(near, to_far), end(far, to_near)];
    let count = if what == "pages" { pages(ends) } else { messages(ends, what == "round-trips") };
    println!(r#"{{"count":{count}}}"#);
}

#[inline(never)]
fn counted(work: &mut dyn FnMut()) {
    work();
    // So that the call is no jump.
    std::hint::black_box(());
}

/// The first round warms up.
fn count_if(is_counted: bool, mut work: impl FnMut()) {
    if is_counted { counted(&mut work) } else { work() }
}

fn pages([mut near, mut far]: [End; 2]) -> usize {
    let [from, to] = [&near, &far]
        .map(|end| end.engine.allocate(2 * PAGES as u64 * PAGE_BYTES, Place::Host).unwrap());
    let grant = far.peer.grant(&to, Rights::WRITE).unwrap();
    let remote = near.peer.import(grant.descriptor()).unwrap();
    let plan = Plan::pages(PAGE_BYTES, &shuffled(PAGES, 1), &shuffled(PAGES, 2)).unwrap();
    for round in 0..=PLANS {
        let (mut token, mut done) = (None::<Token>, None);
        while done.is_none() {
            count_if(round > 0, || {
                let submit = || near.port.submit(Write::plan(&from, &remote, &plan)).unwrap();
                let token = *token.get_or_insert_with(submit);
                done = near.port.poll(token).unwrap();
            });
            sleep(Duration::from_millis(10));
            far.port.drain().for_each(drop);
        }
        done.unwrap().result.unwrap();
    }
    PLANS * PAGES
}

/// A ping-pong. Without `with_receives`, only its sends count: from the submission to the completion.
fn messages([mut near, mut far]: [End; 2], with_receives: bool) -> usize {
    let [ours, theirs] = [&near, &far].map(|end| end.engine.allocate(8, Place::Host).unwrap());
    // A new connection takes no message until both ends have been stepped.
    for _ in 0..100 {
        near.port.drain().chain(far.port.drain()).for_each(drop);
        sleep(Duration::from_millis(5));
    }
    for round in 0..MESSAGES + 16 {
        let is_warm = round >= 16;
        count_if(is_warm, || perform(&mut near.port, Message::bytes(&near.peer, &[7; 8])));
        let mut answer = || {
            let token = far.port.submit(Receive::new(&theirs).from(&far.peer)).unwrap();
            while far.port.poll(token).unwrap().is_none() {
                sleep(Duration::from_micros(100));
            }
            perform(&mut far.port, Message::bytes(&far.peer, &[8; 8]));
            far.port.drain().for_each(drop);
        };
        answer();
        sleep(Duration::from_millis(2));
        count_if(is_warm && with_receives, || {
            perform(&mut near.port, Receive::new(&ours).from(&near.peer));
        });
    }
    MESSAGES
}
