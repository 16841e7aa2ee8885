//! The regions that two peers on one host map of each other. The control thread owns it.
//!
//! A memfd's pages live as long as any mapping, so its owner need not wait for the borrower. GPU
//! memory does not: its owner is held until the borrower has returned it, or has ended its side
//! of the Unix socket, which it does only after unmapping everything, or by dying.

use std::collections::{HashMap, VecDeque};
use std::mem::take;
use std::net::Shutdown;
use std::os::fd::OwnedFd;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use crossbeam_channel::{Receiver, Sender};

use super::channel::{Channel, NO_ROOM_FOR_FDS};
use super::handle::{ControlHandle, MAPPERS};
use super::import::{Import, Lender};
use super::mailbox::Mailbox;
use super::message::{Loan, LoanMessage, Message};
use super::registry::{Hold, Lendable};
use super::socket::Socket;
use super::thread_pool::ThreadPool;
use crate::error::{Error, ErrorKind, Fault, Result};
use crate::gpu::{Device, Mappings};
use crate::memory::Rights;
use crate::memory::id::Id;
use crate::memory::recall::PeerRecalls;
use crate::memory::window::Window;
use crate::shared::PeerState;
use crate::sync::lock;
use crate::sys::os::unix::MAX_FDS;

/// How long a region takes the packed path after its loan failed for a passing reason.
const RETRY_AFTER: Duration = Duration::from_secs(1);

/// How often all lent mappings are checked, so that a server that sleeps gets its memory back.
const CHECK_EVERY: Duration = Duration::from_millis(200);

pub(super) struct Lending {
    courier: Courier,
    state: Arc<PeerState>,
    pub channel: Channel,
    /// By index: our regions that the peer has been told of, and the number of that loan.
    lent: HashMap<usize, (Id, u64)>,
    last_number: u64,
    /// One for each loan of GPU memory that it may have mapped.
    holds: HashMap<Id, Vec<Hold>>,
    /// Our regions that it could not take for now, and since when.
    put_off: VecDeque<(Instant, Id)>,
    checked_at: Instant,
    /// Answers its requests for descriptors in order, and how many it has yet to.
    exporter: Arc<ThreadPool>,
    exports_owed: usize,
    /// By index: its regions that we have been told of.
    borrowed: HashMap<usize, Borrowed>,
    /// The imports that wait for descriptors, in the order in which they asked.
    awaiting_fds: VecDeque<Sender<Result<Vec<OwnedFd>>>>,
    lender: Option<Arc<Lender>>,
    leash: Arc<Leash>,
}

/// What is left to do after jobs that may block, by connection. Dropping a step may block too.
pub(super) type Steps = Mailbox<(u64, Box<dyn FnOnce(&mut Lending) + Send>)>;

/// Brings the end of a job back to a connection's loans.
#[derive(Clone)]
struct Courier {
    control: Arc<ControlHandle>,
    steps: Arc<Steps>,
    conn: u64,
}

impl Courier {
    fn send(&self, step: impl FnOnce(&mut Lending) + Send + 'static) {
        self.steps.send((self.conn, Box::new(step)));
    }
}

struct Borrowed {
    region: Id,
    number: u64,
    mapped: Option<Mapped>,
    /// A bit for each GPU that has asked for it since.
    gpus: u64,
}

/// Dropping it may block.
#[derive(Clone)]
struct Mapped {
    import: Arc<Import>,
    unmapped: Arc<Unmapped>,
}

/// What follows the end of a mapping. A GPU's may outlast its [`Import`].
struct Unmapped {
    /// Set once the lender waits to hear of it.
    returned: Mutex<Option<(Courier, Id)>>,
    _leash: Arc<Leash>,
}

impl Drop for Unmapped {
    fn drop(&mut self) {
        if let Some((courier, region)) = lock(&self.returned).take() {
            courier.send(move |lending| lending.send(LoanMessage::Returned { region }));
        }
    }
}

/// Ends our side of the Unix socket when the last mapping has gone.
struct Leash(Arc<Socket>);

impl Drop for Leash {
    fn drop(&mut self) {
        self.0.hang_up(Shutdown::Write);
    }
}

/// A withdrawn region on its way through the worker's barrier.
struct Returning(Courier, Id, Option<Mapped>);

impl Drop for Returning {
    fn drop(&mut self) {
        let Some(mapped) = self.2.take() else { return };
        *lock(&mapped.unmapped.returned) = Some((self.0.clone(), self.1));
        self.0.control.mappers.add(move || drop(mapped));
    }
}

impl Lending {
    pub fn new(
        control: Arc<ControlHandle>,
        state: Arc<PeerState>,
        (steps, conn): (Arc<Steps>, u64),
        mut channel: Channel,
    ) -> Self {
        if let Some(fd) = lock(&state.recalls_fd).take() {
            channel.send_with(&Message::Loan(LoanMessage::Recalls), vec![fd.into()]);
        }
        Self {
            state,
            lent: HashMap::new(),
            last_number: 0,
            holds: HashMap::new(),
            put_off: VecDeque::new(),
            checked_at: Instant::now(),
            exporter: ThreadPool::new("spinlane-export", 1, control.cores.clone()),
            exports_owed: 0,
            borrowed: HashMap::new(),
            awaiting_fds: VecDeque::new(),
            lender: None,
            leash: Arc::new(Leash(channel.socket.clone())),
            courier: Courier { control, steps, conn },
            channel,
        }
    }

    fn control(&self) -> &Arc<ControlHandle> {
        &self.courier.control
    }

    fn send(&mut self, message: LoanMessage) {
        self.channel.send(&Message::Loan(message));
    }

    fn attach(&mut self, export: &(impl serde::Serialize + ?Sized)) {
        self.channel.attach(&postcard::to_stdvec(export).expect("it is plain data"));
    }

    /// Offers a region, unless the peer knows it as it is now. If it cannot be lent, the peer
    /// answers that it has not mapped it.
    pub fn lend(&mut self, region: Id) {
        match self.lent.get(&region.index()) {
            Some(&(known, _)) if known == region && self.has_moved(region) => {
                self.take_back(region)
            }
            Some(&(known, _)) if known >= region => return,
            // The order to withdraw it is still on its way.
            Some(&(older, _)) => self.withdraw(older),
            None => {}
        }
        self.last_number += 1;
        let number = self.last_number;
        self.lent.insert(region.index(), (region, number));
        let lendable =
            self.control().registry.lendable(region).filter(|_| self.state.recalls.is_some());
        let (mut mappings, mut fds) = (None, Vec::new());
        let (loan, hold) = match lendable {
            Some(Lendable::Memfd(fd, len)) => {
                fds.push(fd);
                (Loan::Memfd { len }, None)
            }
            Some(Lendable::Ipc(exports, hold)) => {
                self.attach(&*exports);
                (Loan::Ipc, Some(hold))
            }
            Some(Lendable::Vmm(device, ranges, hold)) => match device.export_vmm(&ranges) {
                Ok((export, found)) => {
                    self.attach(&export);
                    mappings = Some((number, Arc::new(found)));
                    (Loan::Vmm, Some(hold))
                }
                Err(error) => {
                    tracing::warn!(%error, "a region takes the packed path for now");
                    self.put_off.push_back((Instant::now(), region));
                    self.control().release(hold);
                    (Loan::None, None)
                }
            },
            None => (Loan::None, None),
        };
        hold.into_iter().for_each(|hold| self.holds.entry(region).or_default().push(hold));
        self.set_mappings(region, mappings);
        self.channel.send_with(&Message::Loan(LoanMessage::Lend { region, number, loan }), fds);
    }

    fn has_moved(&self, region: Id) -> bool {
        self.state.gpu_loans.mappings.get(region).is_some_and(|mappings| !mappings.are_current())
    }

    fn set_mappings(&self, region: Id, mappings: Option<(u64, Arc<Mappings>)>) {
        #[allow(unsafe_code)]
        // SAFETY: A worker returns what goes through its barrier only between passes.
        let old = unsafe { self.state.gpu_loans.mappings.set(region, mappings) };
        old.into_iter().for_each(|old| self.control().workers.barrier(&self.state, Box::new(old)));
    }

    /// The region has gone.
    pub fn withdraw(&mut self, region: Id) {
        self.take_back(region);
        self.set_mappings(region, None);
    }

    /// Ends a loan. The next transfer that needs the region makes another.
    fn take_back(&mut self, region: Id) {
        if self.lent.get(&region.index()).is_some_and(|&(known, _)| known == region) {
            self.lent.remove(&region.index());
            self.state.lent.close(region);
            self.send(LoanMessage::Withdraw { region });
            self.ask_again();
        }
    }

    /// A transfer that waited for a loan that has ended has missed it.
    fn ask_again(&self) {
        self.control().workers.refuse_borrow(&self.state, Id::NONE);
    }

    pub fn ask(&mut self, region: Id, grant: Id) {
        if self.heard_of(region).is_none() {
            self.send(LoanMessage::Ask { region, grant });
        }
    }

    fn heard_of(&mut self, region: Id) -> Option<&mut Borrowed> {
        self.borrowed.get_mut(&region.index()).filter(|borrowed| borrowed.region == region)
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
            LoanMessage::Deny { grant } => self.control().workers.refuse_borrow(&self.state, grant),
            LoanMessage::Lend { region, number, loan } => self.borrow(region, number, loan)?,
            LoanMessage::AskFds { region, first } => self.export(region, first)?,
            LoanMessage::Fds { count } => {
                let refused = |kind, cause| Error::new(kind, "map a region", cause);
                let fds = match count {
                    0 => Err(refused(ErrorKind::Unsupported, "its owner cannot export it")),
                    _ => (self.channel.take_fd_list(count)?)
                        .ok_or_else(|| refused(ErrorKind::Limit, NO_ROOM_FOR_FDS)),
                };
                self.awaiting_fds.pop_front().ok_or(Fault::Protocol)?.send(fds).ok();
            }
            LoanMessage::Answer { region, number, is_mapped } => {
                if self.lent.get(&region.index()) == Some(&(region, number)) {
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
            LoanMessage::Later { region, number } => {
                self.receive(LoanMessage::Answer { region, number, is_mapped: false })?;
                if self.lent.get(&region.index()) == Some(&(region, number)) {
                    self.put_off.push_back((Instant::now(), region));
                }
            }
            LoanMessage::Withdraw { region } => {
                self.heard_of(region).ok_or(Fault::Protocol)?;
                self.close_windows(region);
                // A mapping that is still being made is returned when it is there.
                let mapped = self.borrowed.remove(&region.index()).and_then(|it| it.mapped);
                let returning = Returning(self.courier.clone(), region, mapped);
                self.control().workers.barrier(&self.state, Box::new(returning));
                self.ask_again();
            }
            LoanMessage::Returned { region } => self.let_go(region),
        }
        Ok(())
    }

    fn close_windows(&self, region: Id) {
        self.state.borrowed.close(region);
        self.state.gpu_loans.close(region);
    }

    fn map_recalls(&mut self) -> Result<(), Fault> {
        let mapped = match self.channel.take_fds()? {
            Some([fd]) => PeerRecalls::map(fd, self.state.terms.max_grants as usize),
            None => Err(Error::new(ErrorKind::Limit, "borrow memory", NO_ROOM_FOR_FDS)),
        };
        match mapped.map(Arc::new) {
            Ok(recalls) => {
                self.state.peer_recalls.set(recalls.clone()).or(Err(Fault::Protocol))?;
                self.lender = Some(Arc::new(Lender { recalls, pinned: Mutex::default() }));
            }
            Err(error) => {
                tracing::warn!(peer = self.state.name, %error, "its memory takes the packed path")
            }
        }
        Ok(())
    }

    fn let_go(&mut self, region: Id) {
        let Some(holds) = self.holds.get_mut(&region) else { return };
        self.courier.control.release(holds.pop());
        if holds.is_empty() {
            self.holds.remove(&region);
        }
    }

    /// Sends the descriptors of a region's next mappings. Each takes the worker a millisecond.
    fn export(&mut self, region: Id, first: usize) -> Result<(), Fault> {
        // An import asks for one list at a time, and may fail before that comes.
        if self.exports_owed > MAPPERS + self.control().workers.settings.max_regions {
            return Err(Fault::Protocol);
        }
        self.exports_owed += 1;
        let is_lent = self.lent.get(&region.index()).is_some_and(|&(known, _)| known == region);
        let mappings = self.state.gpu_loans.mappings.get(region).filter(|_| is_lent);
        let courier = self.courier.clone();
        self.exporter.add(move || {
            let exported = mappings.map(|mappings| mappings.export(first, MAX_FDS)).transpose();
            let note = |error: &Error| tracing::warn!(%error, "a region takes the packed path");
            let fds = exported.inspect_err(note).ok().flatten().unwrap_or_default();
            courier.send(move |lending| {
                lending.exports_owed -= 1;
                let message = Message::Loan(LoanMessage::Fds { count: fds.len() });
                lending.channel.send_with(&message, fds.into_iter().map(Arc::new).collect());
            });
        });
        Ok(())
    }

    fn borrow(&mut self, region: Id, number: u64, loan: Loan) -> Result<(), Fault> {
        if region == Id::NONE
            || region.index() >= self.state.terms.max_regions as usize
            || self.borrowed.contains_key(&region.index())
        {
            return Err(Fault::Protocol);
        }
        self.borrowed.insert(region.index(), Borrowed { region, number, mapped: None, gpus: 0 });
        let fd = match loan {
            Loan::Memfd { .. } => self.channel.take_fds()?.map(|[fd]| fd),
            _ => None,
        };
        let (courier, attached) = (self.courier.clone(), self.channel.take_attachment());
        let unmapped =
            Arc::new(Unmapped { returned: Mutex::new(None), _leash: self.leash.clone() });
        let with = self.lender.clone().map(|lender| (lender, unmapped.clone() as _));
        self.control().mappers.add(move || {
            let refused = |kind, cause| Err(Error::new(kind, "map a region", cause));
            let imported = match (loan, fd, with) {
                (Loan::Memfd { .. }, None, _) => refused(ErrorKind::Limit, NO_ROOM_FOR_FDS),
                (Loan::Memfd { len }, Some(fd), Some(with)) => Import::of_memfd(fd, len, with),
                (Loan::Ipc, _, Some(with)) => Import::by_ipc(&courier.control, &attached, with),
                (Loan::Vmm, _, Some(with)) => {
                    Import::by_vmm(&courier.control, &attached, fds_of(&courier, region), with)
                }
                _ => refused(ErrorKind::Unsupported, "it is not lent"),
            };
            let outcome = imported
                .map(|(import, window)| (Mapped { import: Arc::new(import), unmapped }, window));
            courier.send(move |lending| lending.mapped(region, number, outcome));
        });
        Ok(())
    }

    fn mapped(&mut self, region: Id, number: u64, outcome: Result<(Mapped, Window)>) {
        let (state, courier) = (self.state.clone(), self.courier.clone());
        let wanted = self.heard_of(region).filter(|borrowed| borrowed.number == number);
        let (is_wanted, peer) = (wanted.is_some(), &state.name);
        let answer = |is_mapped| LoanMessage::Answer { region, number, is_mapped };
        let (window, answer) = match (outcome, wanted) {
            (Ok((mapped, _)), None) => return drop(Returning(courier, region, Some(mapped))),
            (Ok((mapped, window)), Some(borrowed)) => {
                borrowed.mapped = Some(mapped);
                (window, answer(true))
            }
            (Err(error), _) if error.kind() == ErrorKind::Limit => {
                tracing::warn!(peer, %error, "a region takes the packed path for now; raise ulimit -n");
                (Window::REFUSED, LoanMessage::Later { region, number })
            }
            (Err(error), _) => {
                tracing::info!(peer, %error, "a region takes the packed path");
                (Window::REFUSED, answer(false))
            }
        };
        if is_wanted {
            state.gpu_loans.numbers.raise(region.index(), number);
            state.borrowed.open(region, window);
            state.attend();
        }
        self.send(answer);
    }

    /// Lets one more GPU read a region that is mapped.
    pub fn import_on(&mut self, region: Id, gpu: u32) {
        let courier = self.courier.clone();
        let Some(borrowed) = self.heard_of(region).filter(|it| it.gpus & 1 << gpu == 0) else {
            return;
        };
        let Some(mapped) = borrowed.mapped.clone() else { return };
        let number = borrowed.number;
        borrowed.gpus |= 1 << gpu;
        self.control().mappers.add(move || {
            let window =
                Device::open(gpu).and_then(|it| mapped.import.window_on(&courier.control, &it));
            let note =
                |error: &Error| tracing::warn!(%error, gpu, "a region takes the packed path");
            let window = window.inspect_err(note).unwrap_or(Window::REFUSED);
            courier.send(move |lending| {
                if lending.heard_of(region).is_some_and(|borrowed| borrowed.number == number) {
                    lending.state.gpu_loans.open(gpu, region, window);
                    lending.state.attend();
                }
            });
        });
    }

    /// Ends the loans that the peer could not take a while ago, and those whose memory has changed.
    pub fn tick(&mut self, now: Instant) {
        while let Some(&(at, region)) = self.put_off.front()
            && now >= at + RETRY_AFTER
        {
            self.put_off.pop_front();
            self.take_back(region);
        }
        if now >= self.checked_at + CHECK_EVERY {
            self.checked_at = now;
            let moved: Vec<_> =
                self.holds.keys().filter(|&&it| self.has_moved(it)).copied().collect();
            moved.into_iter().for_each(|region| self.take_back(region));
        }
    }

    /// Ends all loans, although a worker may be using them now.
    pub fn end_behind_barrier(self: Box<Self>) {
        let (workers, state) = (self.control().workers.clone(), self.state.clone());
        self.borrowed.values().for_each(|borrowed| self.close_windows(borrowed.region));
        workers.barrier(&state, self);
    }
}

impl Drop for Lending {
    /// Ends all loans. No worker may be using a borrowed window any more.
    fn drop(&mut self) {
        let (borrowed, holds) = (take(&mut self.borrowed), take(&mut self.holds));
        if !borrowed.is_empty() {
            self.control().mappers.add(move || drop(borrowed));
        }
        if !holds.is_empty() {
            // A frozen borrower keeps this thread for as long as it stays frozen.
            let socket = self.channel.socket.clone();
            ThreadPool::new("spinlane-loan", 1, self.control().cores.clone()).add(move || {
                socket.wait_for_end();
                drop(holds);
            });
        }
    }
}

/// For a job: the descriptor of each of a region's mappings in turn, given how many there are.
/// The lender exports one list while the last is imported, and neither has many open.
fn fds_of(courier: &Courier, region: Id) -> impl FnMut(usize) -> Result<OwnedFd> {
    let ask = move |first| -> Receiver<Result<Vec<OwnedFd>>> {
        let (reply, answer) = crossbeam_channel::bounded(1);
        courier.send(move |lending| {
            lending.awaiting_fds.push_back(reply);
            lending.send(LoanMessage::AskFds { region, first });
        });
        answer
    };
    let (mut fds, mut received, mut asked) = (VecDeque::new(), 0, None);
    move |count| {
        let gone = || Error::new(ErrorKind::Closed, "map a region", "its owner has gone");
        if fds.is_empty() {
            let answer = asked.take().unwrap_or_else(|| ask(received));
            fds = answer.recv().map_err(|_| gone())??.into();
            received += fds.len();
            asked = (received < count).then(|| ask(received));
        }
        fds.pop_front().ok_or_else(gone)
    }
}
