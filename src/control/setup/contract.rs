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
use crate::memory::recall::MAX_LINKS;
use crate::sys::os::fork::CloseOnFork;
use crate::transport::tcp::LaneWatch;
use crate::transport::{Caps, Link};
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
    /// The links that last as long as the peer, each with its worker. The first is the primary,
    /// and its worker is the peer's home. There are none with `rails`.
    pub fixed: Vec<(usize, Box<dyn Link>)>,
    /// The transport whose links take over from the one of `fixed` once they work.
    pub stands_in_for: Option<Transport>,
    /// Those of `stands_in_for`, if there is one.
    pub caps: Caps,
    pub rails: Option<Box<RailManager>>,
    pub lanes: Option<LaneWatch>,
}

/// The workers of the peers that use no NIC: one or more for each transport.
pub(crate) struct Homes {
    pub shm: Vec<usize>,
    pub tcp: Vec<usize>,
}

pub(in crate::control) struct SetupContext<'a> {
    pub control: &'a Arc<ControlHandle>,
    pub homes: &'a Homes,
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
    pub lanes: Vec<Option<CloseOnFork<TcpStream>>>,
}

impl Attached {
    /// Keeps the first of each kind.
    pub fn add(&mut self, attachment: Attachment, socket: Socket, keys: &Keys) {
        match (attachment, socket) {
            (Attachment::Lane { index, count }, Socket::Tcp(stream)) => {
                if self.lanes.is_empty() {
                    let links = usize::from(count / 2).clamp(1, MAX_LINKS);
                    self.lanes.resize_with(2 * links, || None);
                }
                self.lanes.get_mut(usize::from(index)).map(|lane| lane.get_or_insert(stream));
            }
            (Attachment::Unix, socket @ Socket::Unix(_)) => {
                self.unix.get_or_insert_with(|| Channel::new(socket, keys));
            }
            _ => {}
        }
    }
}
