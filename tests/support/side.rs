//! One process's half of a test. It belongs to the test's thread.

use std::net::SocketAddr;
use std::ops::{Deref, DerefMut};
use std::time::{Duration, Instant};

use serde::Serialize;
use serde::de::DeserializeOwned;
use spinlane::{
    Buf, Completion, Descriptor, Drive, Engine, Grant, Operation, Path, Peer, PeerId, Pool, Port,
    Region, Remote, Rights, Slice, Token, Transport,
};

use super::{A_WHILE, GUARD, Memory, Order, PATIENCE, Partner, Setup, fill, is_child};

/// An engine that is connected to the other side's. Whatever waits here keeps an inline port polled.
pub struct Side {
    /// First, so that after a panic the child's output is as it was.
    pub partner: Partner,
    pub port: TestPort,
    pub peer: Peer,
    pub engine: Engine,
    pub setup: Setup,
    /// Where the other engine listens.
    pub their_address: SocketAddr,
    order: Order,
}

impl Side {
    pub(super) fn start(setup: &Setup, order: Order, mut partner: Partner) -> Self {
        if !is_child() {
            partner.send(&order);
        }
        let engine = setup.builder(is_child().into()).start().unwrap();
        let mut port = TestPort::open(&engine, setup);
        let (peer, their_address) = meet(&engine, &mut port, &mut partner);
        assert_eq!(peer.transport(), setup.transport);
        Self { partner, port, peer, engine, setup: setup.clone(), their_address, order }
    }

    /// A side whose peer is its own engine.
    pub(super) fn mirrored(setup: &Setup) -> Self {
        let engine = setup.builder(0).start().unwrap();
        Self {
            partner: Partner::mirror(),
            port: TestPort::open(&engine, setup),
            peer: engine.myself().unwrap(),
            their_address: engine.local_address().unwrap(),
            engine,
            setup: setup.clone(),
            order: Order { call: 0, life: 0 },
        }
    }

    /// Stops the engine once the other half has ended too. A partner that lives can serve again.
    pub(super) fn finish(mut self) -> Option<Partner> {
        if self.partner.is_killed() {
            return None;
        }
        self.barrier();
        let Self { mut partner, port, peer, engine, .. } = self;
        drop((port, peer, engine));
        partner.send(&());
        partner.receive::<()>(|| false);
        Some(partner)
    }

    /// Whether this is the test's own process, which runs the first half.
    pub fn is_first(&self) -> bool {
        !is_child()
    }

    /// The `n`th seed for a pattern of this side's, which differs from all of the other side's.
    pub fn seed(&self, n: u64) -> u64 {
        2 * n + u64::from(is_child())
    }

    /// What [`seed`](Self::seed) gives on the other side.
    pub fn their_seed(&self, n: u64) -> u64 {
        self.seed(n) ^ u64::from(self.setup.transport != Transport::Local)
    }

    /// In a child, how many children this call had before it.
    pub fn life(&self) -> u32 {
        self.order.life
    }

    /// Starts another child, which runs the second half from its start and becomes the other side.
    ///
    /// Returns the child and the peer that it replaces. That child lives until it is dropped.
    pub fn respawn(&mut self) -> (Partner, Peer) {
        self.order.life += 1;
        let mut partner = Partner::spawn();
        partner.send(&self.order);
        let (peer, their_address) = meet(&self.engine, &mut self.port, &mut partner);
        self.their_address = their_address;
        (std::mem::replace(&mut self.partner, partner), std::mem::replace(&mut self.peer, peer))
    }

    /// Sends a value over the side channel.
    pub fn tell(&mut self, value: &impl Serialize) {
        self.partner.send(value);
        self.lag();
    }

    /// The next value that the other side tells.
    #[track_caller]
    pub fn hear<T: DeserializeOwned>(&mut self) -> T {
        let value = self.partner.receive(|| self.port.serve());
        self.lag();
        value
    }

    /// Makes the side that `SPINLANE_TEST_LAG` names late, to show a half that counts on winning.
    fn lag(&self) {
        let is_late = match std::env::var("SPINLANE_TEST_LAG").as_deref() {
            Ok("first") => self.is_first(),
            Ok("second") => !self.is_first(),
            Ok(other) => panic!("SPINLANE_TEST_LAG is `{other}`, and must be `first` or `second`"),
            Err(_) => false,
        };
        if is_late {
            std::thread::sleep(A_WHILE);
        }
    }

    /// Whether [`hear`](Self::hear) would return at once.
    pub fn has_news(&self) -> bool {
        self.partner.has_spoken(Duration::ZERO)
    }

    /// Returns once both sides have called it.
    #[track_caller]
    pub fn barrier(&mut self) {
        self.tell(b"barrier");
        assert_eq!(&self.hear::<[u8; 7]>(), b"barrier", "the two halves are out of step");
    }

    /// Asks until `is_so` holds, and fails the test if it never does.
    #[track_caller]
    pub fn until(&mut self, what: &str, mut is_so: impl FnMut(&mut Self) -> bool) {
        let start = Instant::now();
        while !is_so(self) {
            assert!(start.elapsed() < PATIENCE, "waited in vain until {what}");
            self.port.rest();
        }
    }

    /// Lets this much time pass.
    pub fn pause(&mut self, time: Duration) {
        let start = Instant::now();
        while start.elapsed() < time {
            self.port.rest();
        }
    }

    /// Grants memory to the other side, which must [`borrow`](Self::borrow) it.
    pub fn lend<'a>(&mut self, memory: impl Into<Slice<'a>>, rights: Rights) -> Grant {
        let grant = self.peer.grant(memory, rights).unwrap();
        self.tell(grant.descriptor());
        grant
    }

    /// Imports what the other side [lends](Self::lend).
    #[track_caller]
    pub fn borrow(&mut self) -> Remote {
        let descriptor: Descriptor = self.hear();
        self.peer.import(&descriptor).unwrap()
    }

    /// This side's kind of memory.
    pub fn memory(&self) -> Memory {
        self.setup.memory[usize::from(is_child())]
    }

    /// The other side's kind of memory.
    pub fn their_memory(&self) -> Memory {
        self.setup.memory[usize::from(!is_child())]
    }

    /// A region of zeros.
    pub fn region(&self, len: usize) -> Region {
        self.memory().region(&self.engine, len)
    }

    /// A region that holds a [pattern](super::pattern).
    pub fn filled(&self, len: usize, seed: u64) -> Region {
        let region = self.region(len);
        fill(&region, seed);
        region
    }

    /// A region full of [`GUARD`].
    pub fn guarded(&self, len: usize) -> Region {
        let region = self.region(len);
        region.write(0, &vec![GUARD; len]).unwrap();
        region
    }

    pub fn pool(&self, slots: usize, slot_bytes: usize) -> Pool {
        self.memory().pool(&self.engine, slots, slot_bytes)
    }

    /// Drops the port, if it has not been taken, and opens a new one.
    pub fn reopen_port(&mut self) {
        self.port.port = None;
        self.port = TestPort::open(&self.engine, &self.setup);
    }
}

/// The child connects, and the parent accepts.
fn meet(engine: &Engine, port: &mut TestPort, partner: &mut Partner) -> (Peer, SocketAddr) {
    partner.send(&engine.local_address().unwrap());
    let address: SocketAddr = partner.receive(|| port.serve());
    if is_child() {
        let peer = std::thread::scope(|scope| {
            let connecting = scope.spawn(|| engine.connect(address, PATIENCE));
            while port.is_inline && !connecting.is_finished() {
                port.rest();
            }
            connecting.join().unwrap().unwrap()
        });
        partner.send(&());
        return (peer, address);
    }
    partner.receive::<()>(|| port.serve());
    (engine.accept(PATIENCE).unwrap(), address)
}

/// A completion whose result has been checked, so that it may go unused.
pub struct Success {
    pub value: u64,
    pub path: Option<Path>,
    pub peer: Option<PeerId>,
    pub tag: u64,
    pub buf: Option<Buf>,
}

/// A [`Port`], with calls that fail the test where the port's own would return an error.
pub struct TestPort {
    port: Option<Port>,
    is_inline: bool,
}

impl TestPort {
    pub fn open(engine: &Engine, setup: &Setup) -> Self {
        let port = Some(engine.port(setup.depth).unwrap());
        Self { port, is_inline: setup.drive == Drive::Inline }
    }

    /// Takes the port out, to drop it or to move it.
    pub fn take(&mut self) -> Port {
        self.port.take().expect("the port has been taken")
    }

    /// Submits an operation that must be accepted.
    #[track_caller]
    pub fn start(&mut self, operation: impl Operation) -> Token {
        self.submit(operation).unwrap()
    }

    /// Waits for an operation that must end, well or badly.
    #[track_caller]
    pub fn end(&mut self, token: Token) -> Completion {
        self.wait(token, PATIENCE).unwrap().expect("the operation never ended")
    }

    /// Waits for an operation that must succeed.
    #[track_caller]
    pub fn succeed(&mut self, token: Token) -> Success {
        let Completion { value, path, peer, tag, buf, .. } = self.end(token).into_result().unwrap();
        Success { value, path, peer, tag, buf }
    }

    /// [`start`](Self::start), then [`end`](Self::end).
    #[track_caller]
    pub fn attempt(&mut self, operation: impl Operation) -> Completion {
        let token = self.start(operation);
        self.end(token)
    }

    /// [`start`](Self::start), then [`succeed`](Self::succeed).
    #[track_caller]
    pub fn run(&mut self, operation: impl Operation) -> Success {
        let token = self.start(operation);
        self.succeed(token)
    }

    /// Waits for operations that must all succeed.
    #[track_caller]
    pub fn succeed_all(&mut self, tokens: impl IntoIterator<Item = Token>) {
        for token in tokens {
            self.succeed(token);
        }
    }

    /// Checks that an operation does not end for [a while](A_WHILE).
    #[track_caller]
    pub fn assert_pending(&mut self, token: Token) {
        let ended = self.wait(token, A_WHILE).unwrap();
        assert!(ended.is_none(), "it has ended: {ended:?}");
    }

    /// Whether there is a port, with a completion that has not been collected.
    pub fn has_operations(&self) -> bool {
        self.port.as_ref().is_some_and(|port| port.in_flight() > 0)
    }

    /// Does an inline engine's work and collects nothing. Says whether there is such an engine.
    pub fn serve(&mut self) -> bool {
        let Some(port) = self.port.as_mut().filter(|_| self.is_inline) else { return false };
        (0..8).for_each(|_| drop(port.drain()));
        true
    }

    fn rest(&mut self) {
        match self.serve() {
            true => std::thread::yield_now(),
            false => std::thread::sleep(Duration::from_micros(100)),
        }
    }
}

impl Deref for TestPort {
    type Target = Port;

    fn deref(&self) -> &Port {
        self.port.as_ref().expect("the port has been taken")
    }
}

impl DerefMut for TestPort {
    fn deref_mut(&mut self) -> &mut Port {
        self.port.as_mut().expect("the port has been taken")
    }
}
