//! The regions that two peers on one host map of each other. The control thread owns it.
//!
//! A memfd's pages live as long as any mapping, so its owner need not wait for the borrower. GPU
//! memory does not: its owner is held until the borrower has returned it, or has ended its side
//! of the Unix socket, which it does only after unmapping everything, or by dying.

use std::any::Any;
use std::collections::{HashMap, VecDeque};
use std::mem::take;
use std::net::Shutdown;
use std::os::fd::OwnedFd;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use super::channel::{Channel, NO_ROOM_FOR_FDS};
use super::chores::Chores;
use super::desk::{Desk, Hold, Lendable, Order};
use super::message::{Loan, LoanMessage, Message};
use super::socket::Socket;
use crate::error::{Error, ErrorKind, Fault, Result};
use crate::gpu::{Device, IpcExport, PinnedRecalls};
use crate::memory::id::Id;
use crate::memory::recall::PeerRecalls;
use crate::memory::segments::{MAX_SEGMENTS, Segments, View};
use crate::memory::window::Window;
use crate::memory::{Place, Rights};
use crate::shared::PeerState;
use crate::sync::lock;
use crate::sys::os::memory::Mapping;

/// How long a region takes the packed path after its borrower had no descriptor free.
const RETRY_AFTER: Duration = Duration::from_secs(1);

pub(super) struct Lending {
    desk: Arc<Desk>,
    state: Arc<PeerState>,
    session: u64,
    pub channel: Channel,
    /// By index: our regions that the peer has been told of.
    lent: HashMap<usize, Id>,
    /// The GPU regions that it may have mapped.
    holds: HashMap<Id, Hold>,
    /// By index: its regions that we have been told of, and their mappings once they are made.
    borrowed: HashMap<usize, (Id, Option<Borrowed>)>,
    /// Our regions that it could not take for now, and since when.
    put_off: VecDeque<(Instant, Id)>,
    leash: Arc<Leash>,
}

/// A peer's region, mapped here. Dropping it may block.
pub(super) struct Borrowed {
    window: Window,
    _mapping: Box<dyn Any + Send>,
    unmapped: Arc<Unmapped>,
}

/// What follows the end of a mapping. A GPU's may outlast its [`Borrowed`].
struct Unmapped {
    /// Set once the lender waits to hear of it.
    order: Mutex<Option<(Arc<Desk>, Order)>>,
    leash: Arc<Leash>,
}

impl Drop for Unmapped {
    fn drop(&mut self) {
        if let Some((desk, order)) = lock(&self.order).take() {
            desk.order(order);
        }
    }
}

/// Ends our side of the Unix socket when the last mapping has gone.
struct Leash {
    socket: Arc<Socket>,
    /// From the first mapping of GPU memory on.
    pinned: Mutex<Option<PinnedRecalls>>,
}

impl Drop for Leash {
    fn drop(&mut self) {
        self.socket.hang_up(Shutdown::Write);
    }
}

/// A withdrawn region on its way through the worker's barrier.
struct Returning {
    desk: Arc<Desk>,
    session: u64,
    region: Id,
    borrowed: Option<Borrowed>,
}

impl Drop for Returning {
    fn drop(&mut self) {
        let Some(borrowed) = self.borrowed.take() else { return };
        let order = Order::Unmapped { session: self.session, region: self.region };
        *lock(&borrowed.unmapped.order) = Some((self.desk.clone(), order));
        self.desk.mappers.add(move || drop(borrowed));
    }
}

impl Lending {
    pub fn new(desk: Arc<Desk>, state: Arc<PeerState>, session: u64, mut channel: Channel) -> Self {
        if let Some(fd) = lock(&state.recalls_fd).take() {
            channel.send_with(&Message::Loan(LoanMessage::Recalls), vec![fd.into()]);
        }
        let leash = Arc::new(Leash { socket: channel.socket.clone(), pinned: Mutex::new(None) });
        let (lent, holds, borrowed, put_off) = Default::default();
        Self { desk, state, session, channel, lent, holds, borrowed, put_off, leash }
    }

    fn send(&mut self, message: LoanMessage) {
        self.channel.send(&Message::Loan(message));
    }

    /// Offers a region once. If it cannot be lent, the peer answers that it has not mapped it.
    pub fn lend(&mut self, region: Id) {
        match self.lent.get(&region.index()) {
            Some(&known) if known >= region => return,
            // The order to withdraw it is still on its way.
            Some(&older) => self.withdraw(older),
            None => {}
        }
        self.lent.insert(region.index(), region);
        let lendable = self.desk.lendable(region).filter(|_| self.state.recalls.is_some());
        let (loan, fds) = match lendable {
            Some(Lendable::Memfd(fd, len)) => (Loan::Memfd { len }, vec![fd]),
            Some(Lendable::Gpu(exports, hold)) => {
                self.holds.insert(region, hold);
                self.channel.attach(&postcard::to_stdvec(&*exports).expect("they are plain data"));
                (Loan::Gpu, Vec::new())
            }
            None => (Loan::None, Vec::new()),
        };
        self.channel.send_with(&Message::Loan(LoanMessage::Lend { region, loan }), fds);
    }

    pub fn withdraw(&mut self, region: Id) {
        if self.lent.get(&region.index()) == Some(&region) {
            self.lent.remove(&region.index());
            self.state.lent.close(region);
            self.send(LoanMessage::Withdraw { region });
        }
    }

    pub fn ask(&mut self, region: Id, grant: Id) {
        if !self.has_heard_of(region) {
            self.send(LoanMessage::Ask { region, grant });
        }
    }

    fn has_heard_of(&self, region: Id) -> bool {
        self.borrowed.get(&region.index()).is_some_and(|&(known, _)| known == region)
    }

    pub fn receive(&mut self, message: LoanMessage) -> Result<(), Fault> {
        match message {
            LoanMessage::Recalls => self.map_recalls()?,
            LoanMessage::Ask { region, grant } => {
                let ledger = &self.state.ledger;
                let may_read =
                    ledger.window(grant).is_some_and(|w| w.rights.contains(Rights::READ));
                match ledger.memory(grant) {
                    Some(memory) if may_read && memory.id == region => self.lend(region),
                    _ => self.send(LoanMessage::Deny { grant }),
                }
            }
            LoanMessage::Deny { grant } => self.desk.workers.refuse_borrow(&self.state, grant),
            LoanMessage::Lend { region, loan } => self.borrow(region, loan)?,
            LoanMessage::Answer { region, is_mapped } => {
                if self.lent.get(&region.index()) == Some(&region) {
                    let rights = if is_mapped { Rights::READ } else { Rights::NONE };
                    if self.state.lent.get(region).is_some() {
                        return Err(Fault::Protocol);
                    }
                    self.state.lent.open(region, Window { rights, ..Window::REFUSED });
                    self.state.attend();
                }
                if !is_mapped {
                    self.let_go(region);
                }
            }
            LoanMessage::Later { region } => {
                self.receive(LoanMessage::Answer { region, is_mapped: false })?;
                if self.lent.get(&region.index()) == Some(&region) {
                    self.put_off.push_back((Instant::now(), region));
                }
            }
            LoanMessage::Withdraw { region } if self.has_heard_of(region) => {
                self.state.borrowed.close(region);
                // A mapping that is still being made is returned when it is there.
                if let Some((_, Some(borrowed))) = self.borrowed.remove(&region.index()) {
                    self.desk
                        .workers
                        .barrier(&self.state, Box::new(self.returning(region, borrowed)));
                }
                // A read that waited for this loan has missed it, and has to ask again.
                self.desk.workers.refuse_borrow(&self.state, Id::NONE);
            }
            LoanMessage::Withdraw { .. } => return Err(Fault::Protocol),
            LoanMessage::Returned { region } => self.let_go(region),
        }
        Ok(())
    }

    fn map_recalls(&mut self) -> Result<(), Fault> {
        let mapped = match self.channel.take_fds()? {
            Some([fd]) => PeerRecalls::map(fd, self.state.terms.max_grants as usize),
            None => Err(Error::new(ErrorKind::Limit, "borrow memory", NO_ROOM_FOR_FDS)),
        };
        match mapped {
            Ok(table) => self.state.peer_recalls.set(Arc::new(table)).or(Err(Fault::Protocol))?,
            Err(error) => {
                tracing::warn!(peer = self.state.name, %error, "its memory takes the packed path")
            }
        }
        Ok(())
    }

    fn let_go(&mut self, region: Id) {
        if let Some(hold) = self.holds.remove(&region) {
            self.desk.release(hold);
        }
    }

    fn returning(&self, region: Id, borrowed: Borrowed) -> Returning {
        let (desk, session) = (self.desk.clone(), self.session);
        Returning { desk, session, region, borrowed: Some(borrowed) }
    }

    fn borrow(&mut self, region: Id, loan: Loan) -> Result<(), Fault> {
        if region == Id::NONE
            || region.index() >= self.state.terms.max_regions as usize
            || self.borrowed.contains_key(&region.index())
        {
            return Err(Fault::Protocol);
        }
        self.borrowed.insert(region.index(), (region, None));
        let fd = match loan {
            Loan::Memfd { .. } => self.channel.take_fds()?.map(|[fd]| fd),
            _ => None,
        };
        if fd.is_none() && matches!(loan, Loan::Memfd { .. }) {
            let (peer, cause) = (&self.state.name, NO_ROOM_FOR_FDS);
            tracing::warn!(peer, cause, "a region takes the packed path for now; raise ulimit -n");
            self.send(LoanMessage::Later { region });
            self.mapped_as(region, Window::REFUSED);
            return Ok(());
        }
        let (desk, leash, session) = (self.desk.clone(), self.leash.clone(), self.session);
        let (recalls, attached) =
            (self.state.peer_recalls.get().cloned(), self.channel.take_attachment());
        self.desk.mappers.add(move || {
            let unmapped = Arc::new(Unmapped { order: Mutex::new(None), leash });
            let mapped = match (loan, fd, recalls) {
                (Loan::Memfd { len }, Some(fd), Some(_)) => map_host(fd, len),
                (Loan::Gpu, _, Some(recalls)) => map_gpu(&desk, &attached, &recalls, &unmapped),
                _ => Err(Error::new(ErrorKind::Unsupported, "map a region", "it is not lent")),
            };
            let outcome =
                mapped.map(|(window, mapping)| Borrowed { window, _mapping: mapping, unmapped });
            desk.order(Order::Mapped { session, region, outcome });
        });
        Ok(())
    }

    pub fn mapped(&mut self, region: Id, outcome: Result<Borrowed>) {
        let is_wanted = self.has_heard_of(region);
        let (window, is_mapped) = match outcome {
            Ok(borrowed) if !is_wanted => return drop(self.returning(region, borrowed)),
            Ok(borrowed) => {
                let window = borrowed.window;
                self.borrowed.insert(region.index(), (region, Some(borrowed)));
                (window, true)
            }
            Err(error) => {
                tracing::info!(peer = self.state.name, %error, "a region takes the packed path");
                (Window::REFUSED, false)
            }
        };
        if is_wanted {
            self.mapped_as(region, window);
        }
        self.send(LoanMessage::Answer { region, is_mapped });
    }

    fn mapped_as(&self, region: Id, window: Window) {
        self.state.borrowed.open(region, window);
        self.state.attend();
    }

    /// Withdraws the loans that the peer could not take a while ago, so that the next transfer
    /// makes them again.
    pub fn tick(&mut self, now: Instant) {
        while let Some(&(at, region)) = self.put_off.front()
            && now >= at + RETRY_AFTER
        {
            self.put_off.pop_front();
            self.withdraw(region);
        }
    }

    pub fn unmapped(&mut self, region: Id) {
        self.send(LoanMessage::Returned { region });
    }

    /// Ends all loans, although a worker may be using them now.
    pub fn end_behind_barrier(self: Box<Self>) {
        let (workers, state) = (self.desk.workers.clone(), self.state.clone());
        self.borrowed.values().for_each(|&(region, _)| _ = state.borrowed.close(region));
        workers.barrier(&state, self);
    }
}

impl Drop for Lending {
    /// Ends all loans. No worker may be using a borrowed window any more.
    fn drop(&mut self) {
        let (borrowed, holds) = (take(&mut self.borrowed), take(&mut self.holds));
        if !borrowed.is_empty() {
            self.desk.mappers.add(move || drop(borrowed));
        }
        if !holds.is_empty() {
            // A frozen borrower keeps this thread for as long as it stays frozen.
            let socket = self.channel.socket.clone();
            Chores::new("spinlane-loan", 1, self.desk.cores.clone()).add(move || {
                socket.wait_for_end();
                drop(holds);
            });
        }
    }
}

/// A window, and what keeps it valid.
type Mapped = (Window, Box<dyn Any + Send>);

fn map_host(fd: OwnedFd, len: u64) -> Result<Mapped> {
    let mapping = Mapping::peer(fd, len as usize)?;
    mapping.populate()?;
    let start = View::at(mapping.range().0, Place::Host);
    Ok((Window { start, len, rights: Rights::READ }, Box::new(mapping)))
}

/// Maps it for a GPU that the engine already uses, if it can: another would cost a CUDA context.
fn map_gpu(
    desk: &Desk,
    attached: &[u8],
    recalls: &Arc<PeerRecalls>,
    unmapped: &Arc<Unmapped>,
) -> Result<Mapped> {
    let malformed =
        || Error::new(ErrorKind::BadDescriptor, "map a region", "its segments are not valid");
    // Counted first, so that no more are made than a region has.
    let (count, _) = postcard::take_from_bytes::<usize>(attached).map_err(|_| malformed())?;
    let exports = (count <= MAX_SEGMENTS).then(|| postcard::from_bytes(attached).ok()).flatten();
    let exports: Vec<IpcExport> = exports.ok_or_else(malformed)?;
    let export = exports.first().ok_or_else(malformed)?;
    let mut devices = desk.gpus().into_iter().map(Device::open).collect::<Result<Vec<_>>>()?;
    devices.sort_by_key(|device| device.uuid() != export.uuid);
    let device = match devices.into_iter().next() {
        Some(device) => device,
        None => Device::by_uuid(export.uuid)?,
    };
    if let pinned @ None = &mut *lock(&unmapped.leash.pinned) {
        *pinned = Some(device.pin_recalls(recalls)?);
    }
    let (imports, ranges) = device.import_all(&exports, unmapped.clone())?;
    desk.use_gpu(&device)?;
    let (segments, place) =
        (Arc::new(Segments::new(&ranges).ok_or_else(malformed)?), Place::Gpu(device.ordinal()));
    let start = match ranges[..] {
        [(address, _)] => View::at(address, place),
        _ => View::of(&segments, place),
    };
    #[allow(unsafe_code)]
    // SAFETY: The table goes with the mappings.
    let window = unsafe { Window::new(start, segments.bytes(), Rights::READ) };
    Ok((window, Box::new((imports, segments))))
}
