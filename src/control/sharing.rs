//! The regions that two peers on one host map of each other. The control thread owns it.
//!
//! A memfd's pages live as long as any mapping, so its owner need not wait for the importer. GPU
//! memory does not: its owner is held until the importer has returned it, or has ended its side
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
use super::import::{Exporter, Import};
use super::mailbox::Mailbox;
use super::message::{Export, Message, SharingMessage};
use super::registry::{Exportable, Hold};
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

/// How long a region takes the packed path after its export failed for a passing reason.
const RETRY_AFTER: Duration = Duration::from_secs(1);

/// How often all exported mappings are checked, so that a server that sleeps gets its memory back.
const CHECK_EVERY: Duration = Duration::from_millis(200);

pub(super) struct Sharing {
    sender: StepSender,
    state: Arc<PeerState>,
    pub channel: Channel,
    /// By index: our regions that the peer has been told of, and the number of that export.
    exported: HashMap<usize, (Id, u64)>,
    last_number: u64,
    /// One for each export of GPU memory that it may have mapped.
    holds: HashMap<Id, Vec<Hold>>,
    /// Our regions that it could not take for now, and since when.
    put_off: VecDeque<(Instant, Id)>,
    checked_at: Instant,
    /// Answers its requests for descriptors in order, and how many it has yet to.
    fd_pool: Arc<ThreadPool>,
    exports_owed: usize,
    /// By index: its regions that we have been told of.
    imported: HashMap<usize, Imported>,
    /// The imports that wait for descriptors, in the order in which they asked.
    awaiting_fds: VecDeque<Sender<Result<Vec<OwnedFd>>>>,
    exporter: Option<Arc<Exporter>>,
    guard: Arc<SocketGuard>,
}

/// What is left to do after jobs that may block, by connection. Dropping a step may block too.
pub(super) type Steps = Mailbox<(u64, Box<dyn FnOnce(&mut Sharing) + Send>)>;

/// Brings the end of a job back to a connection's exports.
#[derive(Clone)]
struct StepSender {
    control: Arc<ControlHandle>,
    steps: Arc<Steps>,
    conn: u64,
}

impl StepSender {
    fn send(&self, step: impl FnOnce(&mut Sharing) + Send + 'static) {
        self.steps.send((self.conn, Box::new(step)));
    }
}

struct Imported {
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
    /// Set once the exporter waits to hear of it.
    returned: Mutex<Option<(StepSender, Id)>>,
    _guard: Arc<SocketGuard>,
}

impl Drop for Unmapped {
    fn drop(&mut self) {
        if let Some((sender, region)) = lock(&self.returned).take() {
            sender.send(move |sharing| sharing.send(SharingMessage::Returned { region }));
        }
    }
}

/// Ends our side of the Unix socket when the last mapping has gone.
struct SocketGuard(Arc<Socket>);

impl Drop for SocketGuard {
    fn drop(&mut self) {
        self.0.hang_up(Shutdown::Write);
    }
}

/// A withdrawn region on its way through the worker's barrier.
struct Returning(StepSender, Id, Option<Mapped>);

impl Drop for Returning {
    fn drop(&mut self) {
        let Some(mapped) = self.2.take() else { return };
        *lock(&mapped.unmapped.returned) = Some((self.0.clone(), self.1));
        self.0.control.mappers.add(move || drop(mapped));
    }
}

impl Sharing {
    pub fn new(
        control: Arc<ControlHandle>,
        state: Arc<PeerState>,
        (steps, conn): (Arc<Steps>, u64),
        mut channel: Channel,
    ) -> Self {
        if let Some(fd) = lock(&state.recalls_fd).take() {
            channel.send_with(&Message::Export(SharingMessage::Recalls), vec![fd.into()]);
        }
        Self {
            state,
            exported: HashMap::new(),
            last_number: 0,
            holds: HashMap::new(),
            put_off: VecDeque::new(),
            checked_at: Instant::now(),
            fd_pool: ThreadPool::new("spinlane-export", 1, control.cores.clone()),
            exports_owed: 0,
            imported: HashMap::new(),
            awaiting_fds: VecDeque::new(),
            exporter: None,
            guard: Arc::new(SocketGuard(channel.socket.clone())),
            sender: StepSender { control, steps, conn },
            channel,
        }
    }

    fn control(&self) -> &Arc<ControlHandle> {
        &self.sender.control
    }

    fn send(&mut self, message: SharingMessage) {
        self.channel.send(&Message::Export(message));
    }

    fn attach(&mut self, handles: &(impl serde::Serialize + ?Sized)) {
        self.channel.attach(&postcard::to_stdvec(handles).expect("it is plain data"));
    }

    /// Offers a region, unless the peer knows it as it is now. If it cannot be exported, the peer
    /// answers that it has not mapped it.
    pub fn export(&mut self, region: Id) {
        match self.exported.get(&region.index()) {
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
        self.exported.insert(region.index(), (region, number));
        let exportable =
            self.control().registry.exportable(region).filter(|_| self.state.recalls.is_some());
        let (mut mappings, mut fds) = (None, Vec::new());
        let (export, hold) = match exportable {
            Some(Exportable::Memfd(fd, len)) => {
                fds.push(fd);
                (Export::Memfd { len }, None)
            }
            Some(Exportable::Ipc(exports, hold)) => {
                self.attach(&*exports);
                (Export::Ipc, Some(hold))
            }
            Some(Exportable::Vmm(device, ranges, hold)) => match device.export_vmm(&ranges) {
                Ok((handles, found)) => {
                    self.attach(&handles);
                    mappings = Some((number, Arc::new(found)));
                    (Export::Vmm, Some(hold))
                }
                Err(error) => {
                    tracing::warn!(%error, "a region takes the packed path for now");
                    self.put_off.push_back((Instant::now(), region));
                    self.control().release(hold);
                    (Export::None, None)
                }
            },
            None => (Export::None, None),
        };
        hold.into_iter().for_each(|hold| self.holds.entry(region).or_default().push(hold));
        self.set_mappings(region, mappings);
        self.channel
            .send_with(&Message::Export(SharingMessage::Export { region, number, export }), fds);
    }

    fn has_moved(&self, region: Id) -> bool {
        self.state.gpu_imports.mappings.get(region).is_some_and(|mappings| !mappings.are_current())
    }

    fn set_mappings(&self, region: Id, mappings: Option<(u64, Arc<Mappings>)>) {
        #[allow(unsafe_code)]
        // SAFETY: A worker returns what goes through its barrier only between passes.
        let old = unsafe { self.state.gpu_imports.mappings.set(region, mappings) };
        old.into_iter().for_each(|old| self.control().workers.barrier(Box::new(old)));
    }

    /// The region has gone.
    pub fn withdraw(&mut self, region: Id) {
        self.take_back(region);
        self.set_mappings(region, None);
    }

    /// Ends an export. The next transfer that needs the region makes another.
    fn take_back(&mut self, region: Id) {
        if self.exported.get(&region.index()).is_some_and(|&(known, _)| known == region) {
            self.exported.remove(&region.index());
            self.state.exported.close(region);
            self.send(SharingMessage::Withdraw { region });
            self.ask_again();
        }
    }

    /// A transfer that waited for an export that has ended has missed it.
    fn ask_again(&self) {
        self.control().workers.refuse_import(&self.state, Id::NONE);
    }

    pub fn ask(&mut self, region: Id, grant: Id) {
        if self.heard_of(region).is_none() {
            self.send(SharingMessage::Ask { region, grant });
        }
    }

    fn heard_of(&mut self, region: Id) -> Option<&mut Imported> {
        self.imported.get_mut(&region.index()).filter(|imported| imported.region == region)
    }

    pub fn receive(&mut self, message: SharingMessage) -> Result<(), Fault> {
        match message {
            SharingMessage::Recalls => self.map_recalls()?,
            SharingMessage::Ask { region, grant } => {
                let ledger = &self.state.ledger;
                let may_read =
                    ledger.window(grant).is_some_and(|w| w.rights.contains(Rights::READ));
                match ledger.memory(grant) {
                    Some(memory) if may_read && memory.id == region => self.export(region),
                    _ => self.send(SharingMessage::Deny { grant }),
                }
            }
            SharingMessage::Deny { grant } => {
                self.control().workers.refuse_import(&self.state, grant)
            }
            SharingMessage::Export { region, number, export } => {
                self.import(region, number, export)?
            }
            SharingMessage::AskFds { region, first } => self.send_fds(region, first)?,
            SharingMessage::Fds { count } => {
                let refused = |kind, cause| Error::new(kind, "map a region", cause);
                let fds = match count {
                    0 => Err(refused(ErrorKind::Unsupported, "its owner cannot export it")),
                    _ => (self.channel.take_fd_list(count)?)
                        .ok_or_else(|| refused(ErrorKind::Limit, NO_ROOM_FOR_FDS)),
                };
                self.awaiting_fds.pop_front().ok_or(Fault::Protocol)?.send(fds).ok();
            }
            SharingMessage::Answer { region, number, is_mapped } => {
                if self.exported.get(&region.index()) == Some(&(region, number)) {
                    let rights = if is_mapped { Rights::READ } else { Rights::NONE };
                    if self.state.exported.get(region).is_some() {
                        return Err(Fault::Protocol);
                    }
                    self.state.exported.open(region, Window { rights, ..Window::REFUSED });
                    self.state.attend();
                }
                if !is_mapped {
                    self.let_go(region);
                }
            }
            SharingMessage::Later { region, number } => {
                self.receive(SharingMessage::Answer { region, number, is_mapped: false })?;
                if self.exported.get(&region.index()) == Some(&(region, number)) {
                    self.put_off.push_back((Instant::now(), region));
                }
            }
            SharingMessage::Withdraw { region } => {
                self.heard_of(region).ok_or(Fault::Protocol)?;
                self.close_windows(region);
                // A mapping that is still being made is returned when it is there.
                let mapped = self.imported.remove(&region.index()).and_then(|it| it.mapped);
                let returning = Returning(self.sender.clone(), region, mapped);
                self.control().workers.barrier(Box::new(returning));
                self.ask_again();
            }
            SharingMessage::Returned { region } => self.let_go(region),
        }
        Ok(())
    }

    fn close_windows(&self, region: Id) {
        self.state.imported.close(region);
        self.state.gpu_imports.close(region);
    }

    fn map_recalls(&mut self) -> Result<(), Fault> {
        let mapped = match self.channel.take_fds()? {
            Some([fd]) => PeerRecalls::map(fd, self.state.terms.max_grants as usize),
            None => Err(Error::new(ErrorKind::Limit, "import memory", NO_ROOM_FOR_FDS)),
        };
        match mapped.map(Arc::new) {
            Ok(recalls) => {
                self.state.peer_recalls.set(recalls.clone()).or(Err(Fault::Protocol))?;
                self.exporter = Some(Arc::new(Exporter { recalls, pinned: Mutex::default() }));
            }
            Err(error) => {
                tracing::warn!(peer = self.state.name, %error, "its memory takes the packed path")
            }
        }
        Ok(())
    }

    fn let_go(&mut self, region: Id) {
        let Some(holds) = self.holds.get_mut(&region) else { return };
        self.sender.control.release(holds.pop());
        if holds.is_empty() {
            self.holds.remove(&region);
        }
    }

    /// Sends the descriptors of a region's next mappings. Each takes the worker a millisecond.
    fn send_fds(&mut self, region: Id, first: usize) -> Result<(), Fault> {
        // An import asks for one list at a time, and may fail before that comes.
        if self.exports_owed > MAPPERS + self.control().workers.settings.max_regions {
            return Err(Fault::Protocol);
        }
        self.exports_owed += 1;
        let is_exported =
            self.exported.get(&region.index()).is_some_and(|&(known, _)| known == region);
        let mappings = self.state.gpu_imports.mappings.get(region).filter(|_| is_exported);
        let sender = self.sender.clone();
        self.fd_pool.add(move || {
            let exported = mappings.map(|mappings| mappings.export(first, MAX_FDS)).transpose();
            let note = |error: &Error| tracing::warn!(%error, "a region takes the packed path");
            let fds = exported.inspect_err(note).ok().flatten().unwrap_or_default();
            sender.send(move |sharing| {
                sharing.exports_owed -= 1;
                let message = Message::Export(SharingMessage::Fds { count: fds.len() });
                sharing.channel.send_with(&message, fds.into_iter().map(Arc::new).collect());
            });
        });
        Ok(())
    }

    fn import(&mut self, region: Id, number: u64, export: Export) -> Result<(), Fault> {
        if region == Id::NONE
            || region.index() >= self.state.terms.max_regions as usize
            || self.imported.contains_key(&region.index())
        {
            return Err(Fault::Protocol);
        }
        self.imported.insert(region.index(), Imported { region, number, mapped: None, gpus: 0 });
        let fd = match export {
            Export::Memfd { .. } => self.channel.take_fds()?.map(|[fd]| fd),
            _ => None,
        };
        let (sender, attached) = (self.sender.clone(), self.channel.take_attachment());
        let unmapped =
            Arc::new(Unmapped { returned: Mutex::new(None), _guard: self.guard.clone() });
        let with = self.exporter.clone().map(|exporter| (exporter, unmapped.clone() as _));
        self.control().mappers.add(move || {
            let refused = |kind, cause| Err(Error::new(kind, "map a region", cause));
            let made = match (export, fd, with) {
                (Export::Memfd { .. }, None, _) => refused(ErrorKind::Limit, NO_ROOM_FOR_FDS),
                (Export::Memfd { len }, Some(fd), Some(with)) => Import::of_memfd(fd, len, with),
                (Export::Ipc, _, Some(with)) => Import::by_ipc(&sender.control, &attached, with),
                (Export::Vmm, _, Some(with)) => {
                    Import::by_vmm(&sender.control, &attached, fds_of(&sender, region), with)
                }
                _ => refused(ErrorKind::Unsupported, "it is not exported"),
            };
            let outcome = made
                .map(|(import, window)| (Mapped { import: Arc::new(import), unmapped }, window));
            sender.send(move |sharing| sharing.mapped(region, number, outcome));
        });
        Ok(())
    }

    fn mapped(&mut self, region: Id, number: u64, outcome: Result<(Mapped, Window)>) {
        let (state, sender) = (self.state.clone(), self.sender.clone());
        let wanted = self.heard_of(region).filter(|imported| imported.number == number);
        let (is_wanted, peer) = (wanted.is_some(), &state.name);
        let answer = |is_mapped| SharingMessage::Answer { region, number, is_mapped };
        let (window, answer) = match (outcome, wanted) {
            (Ok((mapped, _)), None) => return drop(Returning(sender, region, Some(mapped))),
            (Ok((mapped, window)), Some(imported)) => {
                imported.mapped = Some(mapped);
                (window, answer(true))
            }
            (Err(error), _) if error.kind() == ErrorKind::Limit => {
                tracing::warn!(peer, %error, "a region takes the packed path for now; raise ulimit -n");
                (Window::REFUSED, SharingMessage::Later { region, number })
            }
            (Err(error), _) => {
                tracing::info!(peer, %error, "a region takes the packed path");
                (Window::REFUSED, answer(false))
            }
        };
        if is_wanted {
            state.gpu_imports.numbers.raise(region.index(), number);
            state.imported.open(region, window);
            state.attend();
        }
        self.send(answer);
    }

    /// Lets one more GPU read a region that is mapped.
    pub fn import_on(&mut self, region: Id, gpu: u32) {
        let sender = self.sender.clone();
        let Some(imported) = self.heard_of(region).filter(|it| it.gpus & 1 << gpu == 0) else {
            return;
        };
        let Some(mapped) = imported.mapped.clone() else { return };
        let number = imported.number;
        imported.gpus |= 1 << gpu;
        self.control().mappers.add(move || {
            let window =
                Device::open(gpu).and_then(|it| mapped.import.window_on(&sender.control, &it));
            let note =
                |error: &Error| tracing::warn!(%error, gpu, "a region takes the packed path");
            let window = window.inspect_err(note).unwrap_or(Window::REFUSED);
            sender.send(move |sharing| {
                if sharing.heard_of(region).is_some_and(|imported| imported.number == number) {
                    sharing.state.gpu_imports.open(gpu, region, window);
                    sharing.state.attend();
                }
            });
        });
    }

    /// Ends the exports that the peer could not take a while ago, and those whose memory has changed.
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

    /// Ends all exports, although a worker may be using them now.
    pub fn end_behind_barrier(self: Box<Self>) {
        let workers = self.control().workers.clone();
        self.imported.values().for_each(|imported| self.close_windows(imported.region));
        workers.barrier(self);
    }
}

impl Drop for Sharing {
    /// Ends all exports. No worker may be using an imported window any more.
    fn drop(&mut self) {
        let (imported, holds) = (take(&mut self.imported), take(&mut self.holds));
        if !imported.is_empty() {
            self.control().mappers.add(move || drop(imported));
        }
        if !holds.is_empty() {
            // A frozen importer keeps this thread for as long as it stays frozen.
            let socket = self.channel.socket.clone();
            ThreadPool::new("spinlane-loan", 1, self.control().cores.clone()).add(move || {
                socket.wait_for_end();
                drop(holds);
            });
        }
    }
}

/// For a job: the descriptor of each of a region's mappings in turn, given how many there are.
/// The exporter exports one list while the last is imported, and neither has many open.
fn fds_of(sender: &StepSender, region: Id) -> impl FnMut(usize) -> Result<OwnedFd> {
    let ask = move |first| -> Receiver<Result<Vec<OwnedFd>>> {
        let (reply, answer) = crossbeam_channel::bounded(1);
        sender.send(move |sharing| {
            sharing.awaiting_fds.push_back(reply);
            sharing.send(SharingMessage::AskFds { region, first });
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
