//! Engines in one process. Their pollers sleep when idle, so many can run at once.

mod addresses;
mod grants;
mod growth;
mod handshake;
mod inline;
mod keys;
mod memory;
mod nearest;
mod nonblocking;
mod peers;
mod rails;
mod repair;
mod sharing;
mod waiting;

use std::io::{Read as _, Write as _};
use std::net::{Shutdown, SocketAddr, TcpListener, TcpStream};
use std::sync::atomic::{AtomicBool, AtomicU32, Ordering};
use std::thread;
use std::time::Instant;

use super::*;
use crate::memory::id::Id;
use crate::sys::verbs::fake::{FakeFabric, FakeSpec};
use crate::*;

/// Only a test that fails waits this long.
const LONG: Duration = Duration::from_secs(60);

fn builder() -> Builder {
    let patient = Engine::builder().ignore_environment().peer_timeout(LONG).grace(LONG);
    patient.set("handshake_timeout", "60s").unwrap()
}

fn listening() -> Builder {
    builder().listen("127.0.0.1:0")
}

fn start(builder: Builder) -> Engine {
    builder.forbid(Transport::Verbs).start().unwrap()
}

fn address(engine: &Engine) -> SocketAddr {
    engine.local_address().unwrap()
}

/// The client's peer, and the server's.
fn join(client: &Engine, server: &Engine) -> (Peer, Peer) {
    (client.connect(address(server), LONG).unwrap(), server.accept(LONG).unwrap())
}

#[track_caller]
fn eventually(what: &str, mut holds: impl FnMut() -> bool) {
    let start = Instant::now();
    while !holds() {
        assert!(start.elapsed() < LONG, "it never came about that {what}");
        thread::sleep(Duration::from_millis(1));
    }
}

#[track_caller]
fn assert_error<T: fmt::Debug>(result: Result<T>, kind: ErrorKind, words: &[&str]) {
    let error = result.unwrap_err();
    assert_eq!(error.kind(), kind, "{error}");
    words.iter().for_each(|word| assert!(error.to_string().contains(word), "{error}"));
}

/// Skips events until `pick` takes one.
fn await_event<T>(engine: &Engine, mut pick: impl FnMut(PeerEvent) -> Option<T>) -> T {
    loop {
        if let Some(picked) = pick(engine.next_event(LONG).expect("an event")) {
            return picked;
        }
    }
}

fn await_loss(engine: &Engine, lost: &Peer) -> Fault {
    await_event(engine, |event| match event {
        PeerEvent::Down { peer, cause } if peer == lost.id() => Some(cause),
        _ => None,
    })
}

/// An owner that says when it is dropped.
struct Witness(Arc<AtomicBool>);

impl Witness {
    fn new() -> (Self, impl Fn() -> bool) {
        let flag = Arc::new(AtomicBool::new(false));
        (Self(flag.clone()), move || flag.load(Ordering::Acquire))
    }
}

impl Drop for Witness {
    fn drop(&mut self) {
        self.0.store(true, Ordering::Release);
    }
}

/// Passes connections on to an engine, until it is frozen, and intact until it is broken.
struct Proxy {
    address: SocketAddr,
    harm: Arc<Harm>,
}

#[derive(Default)]
struct Harm {
    is_frozen: AtomicBool,
    is_broken: AtomicBool,
    /// Two bits for each connection in turn, one for each direction: whether its bytes vanish.
    dropping: AtomicU32,
}

impl Proxy {
    fn new(target: SocketAddr) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let proxy = Self { address: listener.local_addr().unwrap(), harm: Arc::default() };
        let harm = proxy.harm.clone();
        thread::spawn(move || {
            for (index, near) in listener.incoming().flatten().enumerate() {
                let Ok(far) = TcpStream::connect(target) else { continue };
                let back = (far.try_clone().unwrap(), near.try_clone().unwrap());
                for (bit, (from, to)) in (2 * index as u32..).zip([(near, far), back]) {
                    let harm = harm.clone();
                    thread::spawn(move || Self::relay(from, to, &harm, bit));
                }
            }
        });
        proxy
    }

    fn relay(mut from: TcpStream, mut to: TcpStream, harm: &Harm, bit: u32) {
        let mut bytes = [0; 4096];
        loop {
            let count = from.read(&mut bytes).unwrap_or(0);
            bytes[count.saturating_sub(1)] ^= u8::from(harm.is_broken.load(Ordering::Acquire));
            let is_dropped = harm.dropping.load(Ordering::Acquire).unbounded_shr(bit) & 1 != 0;
            if is_dropped && count > 0 {
                continue;
            }
            while harm.is_frozen.load(Ordering::Acquire) {
                thread::park();
            }
            if count == 0 || to.write_all(&bytes[..count]).is_err() {
                return drop(to.shutdown(Shutdown::Write));
            }
        }
    }

    fn freeze(&self) {
        self.harm.is_frozen.store(true, Ordering::Release);
    }
}

/// Fake NICs, and a thread that keeps their time running.
struct Fabric {
    fake: FakeFabric,
    _running: Arc<()>,
}

impl Fabric {
    fn new(nics: &[(&str, FakeSpec)]) -> Self {
        let (fake, running) = (FakeFabric::new(1), Arc::new(()));
        nics.iter().for_each(|(name, spec)| fake.plug(name, spec.clone()));
        let (clock, is_running) = (fake.clone(), Arc::downgrade(&running));
        thread::spawn(move || {
            while is_running.strong_count() > 0 {
                clock.advance(Duration::from_millis(2));
                thread::sleep(Duration::from_micros(200));
            }
        });
        Self { fake, _running: running }
    }

    /// An engine on these NICs, each written `name` or `name/group`.
    fn start(&self, builder: Builder, nics: &[&str]) -> Engine {
        super::fake::start(builder, &self.fake, nics).unwrap()
    }
}
/// Takes a random word through a write, a read and a message each way.
fn exchange((ours, to_them): (&Engine, &Peer), (theirs, to_us): (&Engine, &Peer)) -> Result<()> {
    let (mut port, mut their_port) = (ours.port(4)?, theirs.port(4)?);
    let (near, far) = (ours.allocate(8192, Place::Host)?, theirs.allocate(8192, Place::Host)?);
    let grant = to_us.grant(&far, Rights::READ | Rights::WRITE)?;
    let remote = to_them.import(grant.descriptor())?;
    let word = fastrand::u64(..).to_le_bytes();
    near.write(0, &word)?;
    run(&mut port, Write::new(near.slice(..4096), &remote))?;
    run(&mut port, Read::new(&remote, near.slice(4096..)))?;
    run(&mut port, Message::new(to_them, near.slice(4096..4104)))?;
    run(&mut their_port, Receive::new(far.slice(8000..8008)).from(to_us))?;
    run(&mut their_port, Message::new(to_us, far.slice(8000..8008)))?;
    run(&mut port, Receive::new(near.slice(8..16)).from(to_them))?;
    let mut back = [0; 8];
    near.read(8, &mut back)?;
    assert_eq!(back, word);
    Ok(())
}

fn run(port: &mut Port, operation: impl Operation) -> Result<Option<Path>> {
    let token = port.submit(operation)?;
    Ok(port.wait(token, LONG)?.expect("the operation ends").into_result()?.path)
}
