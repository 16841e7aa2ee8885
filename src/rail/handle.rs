//! What passes between a rail and its connection, which may be on another worker.

use std::sync::Arc;

use crate::error::Fault;
use crate::memory::batch::{Batch, Repeat};
use crate::op::{Method, Route};
use crate::shared::Waker;
use crate::transport::{Link, RdmaWqe};
use crate::wire::bulk::Staging;

/// A link, and its place among a peer's rails.
pub(crate) struct RailSpec {
    /// The same at both ends, and never used again for this peer.
    pub id: u32,
    pub link: Box<dyn Link>,
    /// On verbs, the NIC at this end and at the peer's, as indices into each engine's NICs.
    pub nics: Option<(usize, usize)>,
    /// The worker that steps it. `None` makes it the primary, which the home worker steps and which
    /// also carries the messages. Both ends agree on which link that is.
    pub worker: Option<usize>,
}

/// One batch of a transfer. It points into its operation, and must not be used after a report has
/// released it.
#[derive(Clone, Copy)]
pub(crate) struct Stripe {
    pub method: Method,
    /// Only a fence can do without, until the stripe is detached.
    pub route: Option<Route>,
    pub batch: Batch<'static>,
    /// One for each piece of the batch, if a GPU has built them.
    pub wqes: &'static [RdmaWqe],
    /// Only between GPUs.
    pub repeat: Repeat,
    pub staging: Staging,
    /// Of the fence behind a read that we copied: the number of the export that it began under.
    pub export: u64,
    pub bytes: u64,
    pub is_last: bool,
    pub streaming: bool,
}

impl Stripe {
    /// With no route, it is the fence of a revocation.
    pub fn fence(route: Option<Route>) -> Self {
        let batch = Batch::Ranges(&[]);
        Self {
            method: Method::Fence,
            route,
            batch,
            wqes: &[],
            repeat: Repeat::NONE,
            staging: Staging::None,
            export: 0,
            bytes: 0,
            is_last: true,
            streaming: false,
        }
    }
}

pub(crate) enum Order {
    Move(Stripe),
    /// Let go of the stripe with this number, without waiting for the peer.
    Detach(u64),
    /// Report once nothing touches a grant that was revoked before now.
    Quiesce,
    Shut(Fault),
}

pub(crate) enum Report {
    /// The oldest stripe has ended.
    Moved(Result<(), Fault>),
    /// The stripe with this number no longer touches memory here. `Moved` may follow, or never.
    Detached(u64),
    Quiesced,
    /// The last report. Unless it has leaked, nothing touches memory through this rail again.
    Dead {
        cause: Fault,
        has_leaked: bool,
    },
}

/// The rail's end of its reports.
pub(super) struct Reports {
    pub queue: rtrb::Producer<Report>,
    /// Whether there are some that the connection has not been woken for.
    pub has_news: bool,
}

impl Reports {
    pub fn push(&mut self, report: Report) {
        assert!(self.queue.push(report).is_ok(), "the queue has room for every report");
        self.has_news = true;
    }
}

/// The connection's end of a rail.
pub(crate) struct RailHandle {
    pub id: u32,
    pub nics: Option<(usize, usize)>,
    /// Of the bulk lane.
    pub slot_bytes: usize,
    /// The longest piece that its NIC moves by itself, if it moves any.
    pub max_piece_bytes: Option<u64>,
    pub(super) orders: rtrb::Producer<Order>,
    pub(super) reports: rtrb::Consumer<Report>,
    /// Unless it is the primary: its worker and its task.
    pub(super) elsewhere: Option<(Arc<Waker>, usize)>,
}

impl RailHandle {
    /// [`wake`](Self::wake) must follow.
    pub fn order(&mut self, order: Order) {
        assert!(self.orders.push(order).is_ok(), "the queue has room for every order");
    }

    pub fn wake(&self) {
        self.elsewhere.iter().for_each(|(waker, task)| waker.attend(*task));
    }

    #[inline]
    pub fn report(&mut self) -> Option<Report> {
        self.reports.pop().ok()
    }
}
