//! One process's end of a run, and the notes by which the two keep in step. The main thread owns it.
//!
//! A note is one message of JSON, over the connection that the run measures.

use std::net::SocketAddr;
use std::time::Duration;

use serde::Serialize;
use serde::de::DeserializeOwned;
use spinlane::topology::pin_current_thread;
use spinlane::{
    Completion, Descriptor, Drive, Engine, ErrorKind, Message, Operation, Path, Peer, Place, Pool,
    Port, Receive, Region, Remote, Revoke, Rights, Token, Transport,
};

use crate::cache::Memory;
use crate::failure::{Failure, Outcome, cannot};
use crate::report::{Report, printable};
use crate::setup::Setup;

/// The most operations that a run has in flight.
pub const DEPTH: usize = 1024;

const NOTE_BYTES: usize = 8 << 10;
/// So many characters fit a note, however they are escaped.
const PART_CHARS: usize = 1024;
const MAX_PARTS: usize = 16 << 10;
const CONNECT_PATIENCE: Duration = Duration::from_secs(10);
const PARTING_PATIENCE: Duration = Duration::from_secs(2);

/// Bounds a wait for a peer that is alive and does not answer. A lost peer ends it much sooner.
const PATIENCE: Duration = Duration::from_secs(600);

pub struct Side {
    /// It comes before the engine, so that an inline port sends its last messages when dropped.
    pub port: Port,
    pub peer: Peer,
    pub engine: Engine,
    /// The kind of memory here, and for the leader that of the peer.
    pub memories: [Memory; 2],
    pub drive: Drive,
    /// Whether the leader reached its peer over loopback.
    pub is_near: bool,
    /// Whether this side has found no wrong byte.
    is_intact: bool,
    posting: &'static str,
    notes: Pool,
    caller_core: usize,
    patience: Duration,
}

impl Side {
    /// The leader's end. With the inline drive this pins the calling thread.
    pub fn connect(engine: Engine, setup: &Setup, address: &str) -> Outcome<Self> {
        let peer = engine.connect(address, CONNECT_PATIENCE)?;
        let is_near = address.parse().is_ok_and(|address: SocketAddr| address.ip().is_loopback());
        Ok(Self { is_near, ..Self::new(engine, peer, setup)? })
    }

    /// The follower's end. It announces its address, and waits for as long as it takes.
    pub fn accept(setup: &Setup, announce: impl FnOnce(String)) -> Outcome<Self> {
        let engine = setup.builder()?.start()?;
        let address = engine.advertised_address();
        announce(address.ok_or(Failure::usage("--listen needs a host:port"))?.to_string());
        loop {
            match engine.accept(PATIENCE) {
                Err(error) if error.kind() == ErrorKind::TimedOut => {}
                peer => return Self::new(engine, peer?, setup),
            }
        }
    }

    /// The follower's end, of a peer that has said that it is connected.
    pub fn connected(engine: Engine, setup: &Setup) -> Outcome<Self> {
        let peer = engine.accept(CONNECT_PATIENCE)?;
        Self::new(engine, peer, setup)
    }

    fn new(engine: Engine, peer: Peer, setup: &Setup) -> Outcome<Self> {
        let (drive, caller_core) = (setup.drive()?, setup.caller_core);
        if drive == Drive::Inline {
            pin_current_thread(caller_core)?;
        }
        Ok(Self {
            notes: engine.pool(4, NOTE_BYTES, Place::Host)?,
            port: engine.port(DEPTH)?,
            peer,
            engine,
            memories: Default::default(),
            drive,
            is_near: false,
            is_intact: true,
            posting: setup.posting()?,
            caller_core,
            patience: PATIENCE,
        })
    }

    /// For a follower, which cannot know how long the leader's part takes.
    pub fn wait_without_limit(&mut self) {
        self.patience = Duration::MAX;
    }

    /// Records the result of a check of bytes.
    #[inline]
    pub fn expect(&mut self, is_right: bool) {
        self.is_intact &= is_right;
    }

    /// The completion of an operation, good or bad.
    #[inline(always)]
    pub fn wait(&mut self, token: Token) -> Outcome<Completion> {
        match self.port.wait(token, self.patience) {
            Ok(Some(done)) => Ok(done),
            Ok(None) => Err(no_answer()),
            Err(rejection) => Err(rejection.into()),
        }
    }

    /// The completion of an operation that must succeed.
    #[inline(always)]
    pub fn finish(&mut self, token: Token) -> Outcome<Completion> {
        Ok(self.wait(token)?.into_result()?)
    }

    /// The next completion of any operation, which must be a success.
    #[inline(always)]
    pub fn finish_any(&mut self) -> Outcome<Completion> {
        Ok(self.port.next(self.patience).ok_or_else(no_answer)?.into_result()?)
    }

    /// Submits an operation, and waits for its success.
    pub fn perform(&mut self, operation: impl Operation) -> Outcome<Completion> {
        let token = self.port.submit(operation)?;
        self.finish(token)
    }

    pub fn tell(&mut self, note: impl Serialize) -> Outcome<()> {
        let token = self.send(Ok(note))?;
        self.finish(token).map(drop)
    }

    fn send(&mut self, note: Result<impl Serialize, &str>) -> Outcome<Token> {
        let mut buf = self.notes.take()?;
        buf.fill(&serde_json::to_vec(&note).map_err(cannot("write a note to the peer"))?)?;
        Ok(self.port.submit(Message::new(&self.peer, buf))?)
    }

    pub fn hear<T: DeserializeOwned>(&mut self) -> Outcome<T> {
        let token = self.expect_note()?;
        read_note(self.finish(token)?)
    }

    /// Tells what may not fit one note.
    pub fn tell_long(&mut self, value: &impl Serialize) -> Outcome<()> {
        let text = serde_json::to_string(value).map_err(cannot("write a note to the peer"))?;
        let chars = Vec::from_iter(text.chars());
        chars.chunks(PART_CHARS).try_for_each(|part| self.tell(String::from_iter(part)))?;
        self.tell("")
    }

    pub fn hear_long<T: DeserializeOwned>(&mut self) -> Outcome<T> {
        let parts = std::iter::repeat_with(|| self.hear::<String>()).take(MAX_PARTS);
        let parts = parts.take_while(|part| !part.as_ref().is_ok_and(String::is_empty));
        let text = parts.collect::<Outcome<String>>()?;
        serde_json::from_str(&text).map_err(cannot("read a note of the peer's"))
    }

    /// Posts the receive of a note, for [`read_note`].
    pub fn expect_note(&mut self) -> Outcome<Token> {
        Ok(self.port.submit(Receive::new(self.notes.take()?).from(&self.peer))?)
    }

    /// Tells the peer why the run ends, if it can still be told.
    pub fn give_up(&mut self, failure: &Failure) {
        if let Ok(token) = self.send(Err::<(), _>(&failure.message)) {
            self.port.wait(token, PARTING_PATIENCE).ok();
        }
    }

    /// Lets the peer use a region during its [`borrow`](Self::borrow), and does `meanwhile`.
    /// Afterwards all that the peer wrote is visible, and nothing more lands.
    pub fn lend(
        &mut self,
        region: &Region,
        meanwhile: impl FnOnce(&mut Self) -> Outcome<()>,
    ) -> Outcome<()> {
        let grant = self.peer.grant(region, Rights::READ | Rights::WRITE)?;
        self.tell(grant.descriptor())?;
        meanwhile(self)?;
        self.hear::<()>()?;
        self.perform(Revoke::new(&grant)).map(drop)?;
        self.tell(())
    }

    /// Does `work` on the region that the peer [lends](Self::lend).
    pub fn borrow<T>(&mut self, work: impl FnOnce(&mut Self, &Remote) -> Outcome<T>) -> Outcome<T> {
        let descriptor: Descriptor = self.hear()?;
        let result = work(self, &self.peer.import(&descriptor)?)?;
        self.tell(())?;
        // An inline engine confirms the revocation only while it waits.
        self.hear::<()>()?;
        Ok(result)
    }

    /// The keys that every run reports. Messages have no path of their own.
    pub fn report(&self, command: &str, path: Option<Path>) -> Report {
        Report::default()
            .with("command", command)
            .with("transport", self.peer.transport())
            .with("path", path.map_or("message", Path::name))
            .with("posting", (self.peer.transport() == Transport::Verbs).then_some(self.posting))
            .with("drive", self.drive)
            .with("memory", self.memories[0].to_string())
            .with("peer_memory", self.memories[1].to_string())
    }

    /// Ends the leader's part: shares the report, adds both sides' verdict, and stops the engine.
    pub fn conclude(&mut self, report: Report) -> Outcome<Report> {
        let report = report.with("verified", self.is_intact);
        self.tell(&report)?;
        let is_verified = self.hear::<bool>()? && self.is_intact;
        self.engine.shutdown();
        // An inline engine stops when its port is next used.
        self.port.drain().for_each(drop);
        Ok(report.with("verified", is_verified))
    }

    /// Ends the follower's part, and returns what the leader measured.
    pub fn agree(&mut self) -> Outcome<Report> {
        let report: Report = self.hear()?;
        let is_verified = report.is_verified() && self.is_intact;
        self.tell(self.is_intact)?;
        // This receive fails once the leader has the verdict and has closed the connection.
        let parting = self.expect_note()?;
        self.port.wait(parting, PARTING_PATIENCE)?;
        self.engine.shutdown();
        self.port.drain().for_each(drop);
        Ok(report.with("verified", is_verified))
    }

    /// Gives the calling thread a core of its own, for work that follows the engine's end.
    pub fn pin(&self) -> Outcome<()> {
        Ok(pin_current_thread(self.caller_core)?)
    }
}

pub fn read_note<T: DeserializeOwned>(received: Completion) -> Outcome<T> {
    let bytes = received.buf.as_ref().and_then(|buf| buf.as_slice()).unwrap_or_default();
    let why = match serde_json::from_slice::<Result<T, String>>(bytes) {
        Ok(Ok(note)) => return Ok(note),
        Ok(Err(why)) => format!("the peer failed: {why}"),
        Err(why) => format!("the peer is out of step, or is no spinlane command: {why}"),
    };
    Err(Failure::new(printable(&why)))
}

#[cold]
fn no_answer() -> Failure {
    Failure::new(format_args!("the peer is connected, but gave no answer for {PATIENCE:?}"))
}
