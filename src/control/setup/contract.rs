//! What the set-up of any transport gets, and what it gives.

use std::net::{SocketAddr, TcpStream};
use std::sync::Arc;
use std::time::Instant;

use crate::config::Transport;
use crate::control::channel::Channel;
use crate::control::handle::ControlHandle;
use crate::control::message::Profile;
use crate::control::rails::RailManager;
use crate::control::socket::Socket;
use crate::sys::os::fork::CloseOnFork;
use crate::transport::Link;
use crate::transport::tcp::LaneWatch;
use crate::wire::handshake::{Attachment, Keys};

/// This side's half of one transport, while it is being made.
pub(in crate::control) trait Setup: Send {
    /// Goes on without blocking. It gives the links once they work, or why they never will.
    fn advance(&mut self, cx: &mut SetupContext<'_>) -> Result<Option<Links>, String>;

    /// For a transport whose links are built by messages.
    fn rails(&mut self) -> Option<&mut RailManager> {
        None
    }
}

/// A half that works.
#[derive(Default)]
pub(in crate::control) struct Links {
    /// The worker that owns the peer's operations, unless `rails` chooses it.
    pub home: usize,
    pub only: Option<Box<dyn Link>>,
    /// The transport whose links take over from `only` once they work.
    pub stands_in_for: Option<Transport>,
    pub rails: Option<Box<RailManager>>,
    pub lanes: Option<LaneWatch>,
}

/// The workers of the peers that use no NIC.
#[derive(Clone, Copy)]
pub(crate) struct Homes {
    pub shm: usize,
    pub tcp: usize,
}

pub(in crate::control) struct SetupContext<'a> {
    pub control: &'a Arc<ControlHandle>,
    pub homes: Homes,
    pub conn: u64,
    pub own: &'a Profile,
    pub peer: &'a Profile,
    pub channel: &'a mut Channel,
    pub attached: &'a mut Attached,
    /// Where the peer listens, if this side dialled. That side opens the further sockets too.
    pub dialled: Option<SocketAddr>,
    /// Sockets that are on their way, for the caller to take through their handshakes.
    pub opened: Vec<(Transport, Attachment, Socket)>,
    pub peer_count: usize,
    pub now: Instant,
}

/// The further sockets of a connection. They may arrive before their transport's turn.
#[derive(Default)]
pub(in crate::control) struct Attached {
    pub unix: Option<Channel>,
    pub lanes: [Option<CloseOnFork<TcpStream>>; 2],
}

impl Attached {
    /// Keeps the first of each kind.
    pub fn add(&mut self, attachment: Attachment, socket: Socket, keys: &Keys) {
        let [message, bulk] = &mut self.lanes;
        match (attachment, socket) {
            (Attachment::MessageLane, Socket::Tcp(stream)) => _ = message.get_or_insert(stream),
            (Attachment::BulkLane, Socket::Tcp(stream)) => _ = bulk.get_or_insert(stream),
            (Attachment::Unix, socket @ Socket::Unix(_)) => {
                self.unix.get_or_insert_with(|| Channel::new(socket, keys));
            }
            _ => {}
        }
    }
}
