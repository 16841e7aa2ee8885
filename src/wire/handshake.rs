//! The handshake that opens every socket, as a state machine with no I/O. Its caller owns it.
//!
//! ```text
//! dialler                                   listener
//!   Hello      nonce, policy, purpose   ->
//!                                       <-  Challenge  nonce, policy, Unix name
//!   Proof      MAC of the transcript    ->
//!                                       <-  Welcome    MAC of the transcript
//! ```
//!
//! The dialler proves itself first, so that a stranger who dials gets nothing to guess a secret
//! against. The MAC's key is the shared secret on a control socket, and the session's key on every
//! later one. Where there is no secret, the dialler fetches a voucher at the listener's abstract
//! Unix socket at which the kernel tells each side who the other is. A voucher fits one transcript
//! on one pair of TCP addresses.

use std::{fmt, mem};

use hmac::{Hmac, Mac};
use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};

/// Of everything that crosses to a peer: the handshake, control messages and the links' frames.
/// Releases with the same number work together.
const PROTOCOL: u16 = 2;

/// The major, minor and patch number of the sender's release. From protocol 2 on, every body
/// starts so, and so any two releases can name each other.
const RELEASE_BYTES: usize = 6;

const MAGIC: [u8; 8] = *b"spinlane";

/// The magic, the protocol's number and the body's length. Every version starts a frame so.
const HEADER_BYTES: usize = 12;

const MAX_BODY_BYTES: usize = 128;

/// A key, a nonce or a MAC.
pub(crate) type Key = [u8; 32];

/// Names an engine's Unix socket. It is random and public.
pub(crate) type UnixName = [u8; 16];

/// Names one control socket, at both ends. It is no secret.
pub(crate) type SessionId = [u8; 16];

/// What an engine speaks, and which release it is.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Version {
    protocol: u16,
    release: [u16; 3],
}

impl Version {
    pub const OURS: Self = Self {
        protocol: PROTOCOL,
        release: [
            number(env!("CARGO_PKG_VERSION_MAJOR")),
            number(env!("CARGO_PKG_VERSION_MINOR")),
            number(env!("CARGO_PKG_VERSION_PATCH")),
        ],
    };

    /// The one release whose frames do not name it.
    const FIRST: Self = Self { protocol: 1, release: [0, 1, 0] };
}

const fn number(digits: &str) -> u16 {
    match u16::from_str_radix(digits, 10) {
        Ok(number) => number,
        Err(_) => panic!("each part of the package's version fits 16 bits"),
    }
}

impl fmt::Display for Version {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { protocol, release: [major, minor, patch] } = self;
        write!(f, "version {protocol} of the protocol (spinlane {major}.{minor}.{patch})")
    }
}

/// Whom an engine lets in.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Trust {
    Secret(Key),
    SameUser,
    Anyone,
}

/// A [`Trust`] without its key.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) enum Policy {
    Secret,
    SameUser,
    Anyone,
}

/// What a socket is for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) enum Purpose {
    Control,
    Attach(SessionId, Attachment),
}

/// A later socket of a session.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) enum Attachment {
    /// One of so many TCP sockets: the two lanes of each link in turn.
    Lane {
        index: u8,
        count: u8,
    },
    Unix,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) enum Frame {
    Hello { nonce: Key, policy: Policy, purpose: Purpose },
    Challenge { nonce: Key, policy: Policy, unix: UnixName },
    Proof(Key),
    Welcome(Key),
    AskVoucher { ticket: Key },
    Voucher(Key),
    Refusal(Refusal),
}

/// Why a listener hangs up. Nothing proves it, so it serves only to word an error.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) enum Refusal {
    NeedsSecret,
    HasNoSecret,
    WrongProof,
    OtherUser,
    UnknownSession,
    Malformed,
    /// The listener has no file descriptor free.
    NoDescriptor,
}

/// Why a handshake ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Failure {
    /// The other end is no engine, or sent a frame out of turn.
    Garbage,
    /// The other end's version.
    Version(Version),
    /// The dialler is at fault. Both sides come to the same reason.
    Refused(Refusal),
    /// The listener did not prove itself.
    Impostor,
}

/// How much of a frame has arrived.
#[derive(Debug, PartialEq, Eq)]
pub(crate) enum Parsed {
    /// Reading exactly this much never takes a byte of what follows the frame.
    Needs(usize),
    Whole(Frame),
}

impl Frame {
    pub fn encode(&self) -> Vec<u8> {
        let body = [Version::OURS.release.map(u16::to_le_bytes).concat(), self.fields()].concat();
        [&MAGIC[..], &PROTOCOL.to_le_bytes(), &(body.len() as u16).to_le_bytes(), &body].concat()
    }

    fn fields(&self) -> Vec<u8> {
        postcard::to_stdvec(self).expect("a frame has only fixed-size fields")
    }

    /// Reads the start of a stream. Garbage is refused at its first wrong byte.
    pub fn parse(bytes: &[u8]) -> Result<Parsed, Failure> {
        if bytes.iter().zip(MAGIC).any(|(&byte, magic)| byte != magic) {
            return Err(Failure::Garbage);
        }
        let Some((header, body)) = bytes.split_first_chunk::<HEADER_BYTES>() else {
            return Ok(Parsed::Needs(HEADER_BYTES - bytes.len()));
        };
        let word = |bytes: &[u8], at: usize| u16::from_le_bytes([bytes[at], bytes[at + 1]]);
        let protocol = word(header, 8);
        match usize::from(word(header, 10)) {
            _ if protocol == Version::FIRST.protocol => Err(Failure::Version(Version::FIRST)),
            ..RELEASE_BYTES => Err(Failure::Garbage),
            _ if protocol != PROTOCOL => match body.get(..RELEASE_BYTES) {
                Some(release) => {
                    let release = [0, 2, 4].map(|at| word(release, at));
                    Err(Failure::Version(Version { protocol, release }))
                }
                None => Ok(Parsed::Needs(RELEASE_BYTES - body.len())),
            },
            len if len > MAX_BODY_BYTES => Err(Failure::Garbage),
            len if len > body.len() => Ok(Parsed::Needs(len - body.len())),
            len => match postcard::take_from_bytes(&body[RELEASE_BYTES..len]) {
                Ok((frame, [])) => Ok(Parsed::Whole(frame)),
                _ => Err(Failure::Garbage),
            },
        }
    }
}

impl Failure {
    /// What a listener says before it hangs up. Any frame tells its version.
    pub fn reply(self) -> Frame {
        Frame::Refusal(match self {
            Self::Refused(refusal) => refusal,
            _ => Refusal::Malformed,
        })
    }
}

impl Trust {
    pub fn new(secret: Option<&[u8]>, insecure: bool) -> Self {
        match secret {
            Some(secret) => Self::Secret(derive(secret, "secret", &[])),
            None if insecure => Self::Anyone,
            None => Self::SameUser,
        }
    }

    fn policy(&self) -> Policy {
        match self {
            Self::Secret(_) => Policy::Secret,
            Self::SameUser => Policy::SameUser,
            Self::Anyone => Policy::Anyone,
        }
    }

    /// The key that both sides hold already, or `None` if it takes a voucher.
    fn shared_key(&self, dialler: Policy, listener: Policy) -> Result<Option<Key>, Failure> {
        match (self, dialler, listener) {
            (Self::Secret(key), Policy::Secret, Policy::Secret) => Ok(Some(*key)),
            (_, _, Policy::Secret) => Err(Failure::Refused(Refusal::NeedsSecret)),
            (_, Policy::Secret, _) => Err(Failure::Refused(Refusal::HasNoSecret)),
            (_, Policy::Anyone, Policy::Anyone) => Ok(Some(Key::default())),
            _ => Ok(None),
        }
    }
}

/// What a listening engine answers with.
pub(crate) struct Gate {
    pub trust: Trust,
    pub unix: UnixName,
    /// Random, and never leaves the engine.
    pub voucher_key: Key,
}

impl Gate {
    /// The answer to a request by a process of the same user.
    pub fn voucher(&self, ticket: &Key) -> Key {
        derive(&self.voucher_key, "voucher", ticket)
    }
}

/// What a finished handshake leaves, seen from one side.
pub(crate) struct Keys {
    pub session: SessionId,
    /// What the session's later sockets prove.
    pub attach: Key,
    pub send: Key,
    pub receive: Key,
}

/// What the dialler does next.
pub(crate) enum DialStep {
    Send(Frame),
    /// Checks that the Unix socket is this user's, sends the frame there, and feeds the answer back.
    AskVoucher(UnixName, Frame),
    Done(Keys),
}

/// The side that opened the socket.
pub(crate) struct Dialler {
    trust: Trust,
    transcript: Transcript,
    state: Dialling,
}

enum Dialling {
    SentHello,
    AwaitsVoucher,
    Proved(Key),
    Over,
}

impl Dialler {
    /// Also returns the first frame to send. `addresses` names the socket's two ends, in the same
    /// words as the listener does.
    pub fn new(trust: Trust, purpose: Purpose, nonce: Key, addresses: String) -> (Self, Frame) {
        let hello = Frame::Hello { nonce, policy: trust.policy(), purpose };
        let mut transcript = Transcript { frames: Sha256::new(), addresses };
        transcript.add(&hello);
        (Self { trust, transcript, state: Dialling::SentHello }, hello)
    }

    /// Only the Unix socket's answer may be passed with `is_from_unix`.
    pub fn receive(&mut self, frame: &Frame, is_from_unix: bool) -> Result<DialStep, Failure> {
        let key = match (mem::replace(&mut self.state, Dialling::Over), frame, is_from_unix) {
            (_, &Frame::Refusal(refusal), _) => return Err(Failure::Refused(refusal)),
            (Dialling::SentHello, &Frame::Challenge { policy, unix, .. }, false) => {
                self.transcript.add(frame);
                let Some(key) = self.trust.shared_key(self.trust.policy(), policy)? else {
                    self.state = Dialling::AwaitsVoucher;
                    let ticket = self.transcript.ticket();
                    return Ok(DialStep::AskVoucher(unix, Frame::AskVoucher { ticket }));
                };
                key
            }
            (Dialling::AwaitsVoucher, &Frame::Voucher(key), true) => key,
            (Dialling::Proved(key), Frame::Welcome(proof), false) => {
                return match self.transcript.is_proved(&key, LISTENER, proof) {
                    true => Ok(DialStep::Done(self.transcript.keys(&key, DIALLER, LISTENER))),
                    false => Err(Failure::Impostor),
                };
            }
            _ => return Err(Failure::Garbage),
        };
        self.state = Dialling::Proved(key);
        Ok(DialStep::Send(Frame::Proof(self.transcript.proof(&key, DIALLER))))
    }
}

/// The side that accepted the socket.
pub(crate) struct Listener {
    transcript: Transcript,
    state: Listening,
}

enum Listening {
    Fresh { nonce: Key },
    Challenged(Key, Purpose),
    Over,
}

impl Listener {
    pub fn new(nonce: Key, addresses: String) -> Self {
        let transcript = Transcript { frames: Sha256::new(), addresses };
        Self { transcript, state: Listening::Fresh { nonce } }
    }

    /// Returns the frame to send and, with the last one, the outcome. `attach_key` finds the key
    /// of a session that expects later sockets.
    pub fn receive(
        &mut self,
        frame: &Frame,
        gate: &Gate,
        attach_key: impl FnOnce(&SessionId) -> Option<Key>,
    ) -> Result<(Frame, Option<(Purpose, Keys)>), Failure> {
        match (mem::replace(&mut self.state, Listening::Over), frame) {
            (Listening::Fresh { nonce }, &Frame::Hello { policy, purpose, .. }) => {
                let trust = match purpose {
                    Purpose::Control => gate.trust,
                    Purpose::Attach(session, _) => Trust::Secret(
                        attach_key(&session).ok_or(Failure::Refused(Refusal::UnknownSession))?,
                    ),
                };
                let shared = trust.shared_key(policy, trust.policy())?;
                let challenge = Frame::Challenge { nonce, policy: trust.policy(), unix: gate.unix };
                self.transcript.add(frame);
                self.transcript.add(&challenge);
                let key = shared.unwrap_or_else(|| gate.voucher(&self.transcript.ticket()));
                self.state = Listening::Challenged(key, purpose);
                Ok((challenge, None))
            }
            (Listening::Challenged(key, purpose), Frame::Proof(proof)) => {
                if !self.transcript.is_proved(&key, DIALLER, proof) {
                    return Err(Failure::Refused(Refusal::WrongProof));
                }
                let welcome = Frame::Welcome(self.transcript.proof(&key, LISTENER));
                Ok((welcome, Some((purpose, self.transcript.keys(&key, LISTENER, DIALLER)))))
            }
            _ => Err(Failure::Garbage),
        }
    }
}

const DIALLER: &str = "dialler";
const LISTENER: &str = "listener";

/// The protocol's number, the hello and the challenge, which hold both nonces. The releases may
/// differ, and are no part of it.
struct Transcript {
    frames: Sha256,
    /// Only tickets cover these, since a proxy or NAT may stand between peers with a secret.
    addresses: String,
}

impl Transcript {
    fn add(&mut self, frame: &Frame) {
        self.frames.update(PROTOCOL.to_le_bytes());
        self.frames.update(frame.fields());
    }

    fn hash(&self) -> Key {
        self.frames.clone().finalize().into()
    }

    fn ticket(&self) -> Key {
        derive(&self.hash(), "ticket", self.addresses.as_bytes())
    }

    fn proof(&self, key: &Key, role: &str) -> Key {
        derive(key, role, &self.hash())
    }

    /// Compares in constant time.
    fn is_proved(&self, key: &Key, role: &str, proof: &Key) -> bool {
        mac(key, role).chain_update(self.hash()).verify_slice(proof).is_ok()
    }

    fn keys(&self, key: &Key, own_role: &str, peer_role: &str) -> Keys {
        let root = derive(key, "session", &self.hash());
        let id = derive(&root, "id", &[]);
        Keys {
            session: std::array::from_fn(|at| id[at]),
            attach: derive(&root, "attach", &[]),
            send: derive(&root, own_role, &[]),
            receive: derive(&root, peer_role, &[]),
        }
    }
}

/// HMAC-SHA256 that has taken a label, so that no MAC serves two uses.
pub(super) fn mac(key: &[u8], label: &str) -> Hmac<Sha256> {
    let mac = Hmac::<Sha256>::new_from_slice(key).expect("HMAC takes a key of any length");
    mac.chain_update(label).chain_update([0])
}

fn derive(key: &[u8], label: &str, data: &[u8]) -> Key {
    mac(key, label).chain_update(data).finalize().into_bytes().into()
}

#[cfg(all(test, not(spinlane_loom)))]
mod tests;
