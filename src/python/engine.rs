//! The engine. Any thread may use it.

use std::os::fd::{AsRawFd, RawFd};
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use pyo3::prelude::*;
use pyo3::types::PyDict;

use super::arguments::{Text, instance, items, number, optional_number};
use super::holds::Awaits;
use super::news::{Kept, PeerEvent};
use super::options::{After, Options, with_options};
use super::patience::{Patience, Seconds, blocking};
use super::peer::Peer;
use super::peer_methods::receive;
use super::pool::Pool;
use super::region::{Memory, Region, make};
use super::remote::{Write, scatter};
use super::runtime::Runtime;
use super::stream::Latch;
use super::token::{Call, Token};
use super::{local, settings};
use crate::{ErrorKind, Notifier, Place, Signal};

/// How many operations each thread may have in flight, unless the caller says.
pub const DEFAULT_DEPTH: usize = 1024;

/// No port has room for more.
const MAX_SCATTERED: usize = 1 << 15;

const CONNECT_TIMEOUT: Seconds = Seconds(Duration::from_secs(30));

/// Owns the NICs, pollers and registrations of one process. Any thread may use it.
///
/// `nics` says which NICs it uses and where each polls, and `depth` how many operations each thread
/// may have in flight. `config` names a TOML file. Any other keyword is a key of that file, such as
/// listen="0.0.0.0:7400", transport="tcp" or verbs_gid_index=3, and beats its SPINLANE_* variable.
#[pyclass(module = "spinlane", frozen)]
pub struct Engine {
    runtime: Arc<Runtime>,
    unaccepted: Kept<crate::Peer>,
    events: Kept<crate::PeerEvent>,
    notifier: OnceLock<Notifier>,
}

impl Engine {
    fn close_with(&self, py: Python<'_>, mut patience: Patience) -> PyResult<()> {
        if self.runtime.check_not_closed().is_err() {
            return Ok(());
        }
        let runtime = self.runtime.clone();
        patience.block(py, |patience| patience.aside("the engine to stop", move || runtime.close()))
    }
}

#[pymethods]
#[allow(clippy::too_many_arguments, reason = "they are Python's keyword arguments")]
impl Engine {
    #[new]
    #[pyo3(signature = (*, nics = None, depth = DEFAULT_DEPTH, **settings))]
    fn new(
        py: Python<'_>,
        nics: Option<&Bound<'_, PyAny>>,
        #[pyo3(from_py_with = number)] depth: usize,
        settings: Option<&Bound<'_, PyDict>>,
    ) -> PyResult<Self> {
        let runtime = Runtime::start(py, settings::builder(nics, settings)?, depth)?;
        Ok(Self {
            runtime,
            unaccepted: Kept::new(),
            events: Kept::new(),
            notifier: OnceLock::new(),
        })
    }

    /// The "host:port" to give to peers: what the engine advertises, or else where it listens.
    #[getter]
    fn address(&self) -> PyResult<Option<String>> {
        Ok(self.runtime.engine()?.advertised_address().map(str::to_owned))
    }

    /// Connects to the engine at "host:port", and keeps trying while nobody listens there.
    #[pyo3(signature = (address, timeout = CONNECT_TIMEOUT), text_signature = "($self, address, timeout=30.0)")]
    fn connect(&self, py: Python<'_>, address: Text, timeout: Seconds) -> PyResult<Option<Peer>> {
        let token = self.start_connect(address, timeout)?;
        Ok(token.wait(py, None).inspect_err(|_| drop(token.cancel()))?.peer())
    }

    /// As connect, but returns at once. The token's completion has the peer, and its wait raises
    /// what connect would.
    #[pyo3(signature = (address, timeout = CONNECT_TIMEOUT), text_signature = "($self, address, timeout=30.0)")]
    fn start_connect(&self, address: Text, timeout: Seconds) -> PyResult<Token> {
        let connecting = self.runtime.engine()?.start_connect(address.0, timeout.0)?;
        Ok(Token::of_call(&self.runtime, Call::Connect(connecting)))
    }

    /// The next peer that has connected to this engine. Each is returned once.
    #[pyo3(signature = (timeout = None))]
    fn accept(&self, py: Python<'_>, timeout: Option<Seconds>) -> PyResult<Peer> {
        let (engine, mut patience) = (self.runtime.engine()?, Patience::new(timeout));
        let accept = |slice| match engine.accept(slice) {
            Err(error) if error.kind() == ErrorKind::TimedOut => None,
            outcome => Some(outcome),
        };
        let peer = self.unaccepted.take(py, &mut patience, accept)?;
        Ok(Peer::new(&self.runtime, peer.ok_or_else(|| patience.ran_out("a peer"))?))
    }

    /// The engine's connection to itself.
    fn myself(&self, py: Python<'_>) -> PyResult<Peer> {
        let engine = self.runtime.engine()?;
        Ok(Peer::new(&self.runtime, blocking(py, None, |_| Ok(engine.myself()?))?))
    }

    /// The peers that are connected now.
    fn peers(&self) -> PyResult<Vec<Peer>> {
        let peers = self.runtime.engine()?.peers();
        Ok(peers.into_iter().map(|peer| Peer::new(&self.runtime, peer)).collect())
    }

    /// The oldest PeerEvent that has not been taken, or None if none comes within `timeout`.
    ///
    /// The engine keeps the last 4,096. With a timeout of None it waits for ever. Returning None,
    /// it clears the descriptor of fileno.
    #[pyo3(signature = (timeout = Some(Seconds(Duration::ZERO))), text_signature = "($self, timeout=0.0)")]
    fn next_event(&self, py: Python<'_>, timeout: Option<Seconds>) -> PyResult<Option<PeerEvent>> {
        self.runtime.engine()?;
        let next = |slice| match self.runtime.engine() {
            Ok(engine) => engine.next_event(slice).map(Ok),
            Err(closed) => Some(Err(closed.into())),
        };
        self.notifier.get().inspect(|notifier| notifier.clear());
        let event = self.events.take(py, &mut Patience::new(timeout), next);
        if !matches!(event, Ok(None)) {
            self.notifier.get().inspect(|notifier| notifier.notify());
        }
        Ok(event?.map(|event| PeerEvent::new(&self.runtime, event)))
    }

    /// A file descriptor for select and asyncio. It becomes readable when a token is done, a
    /// message, an event or a peer has come, or the engine has closed.
    ///
    /// Then call next_event until that gives None, and only afterwards look at everything else.
    fn fileno(&self) -> PyResult<RawFd> {
        self.runtime.check_process()?;
        // An event loop asks again in order to unregister it, which may be after the close.
        let notifier =
            self.notifier.get().cloned().map_or_else(|| self.runtime.engine()?.notifier(), Ok)?;
        Ok(self.notifier.get_or_init(|| notifier).as_raw_fd())
    }

    /// Makes one region of some memory, or of a list of them laid end to end.
    ///
    /// Each is a PyTorch tensor or storage, a NumPy or CUDA array, any other buffer, an object with
    /// DLPack, or an Address. A strided view stands for all bytes from its lowest element to its
    /// highest. Nothing is copied, and the objects are kept alive and in place while they are in
    /// use. One that is immutable makes a read-only region.
    #[pyo3(signature = (memory, *, read_only = false))]
    fn register(&self, memory: &Bound<'_, PyAny>, read_only: bool) -> PyResult<Region> {
        Region::register(&self.runtime, memory, read_only)
    }

    /// Allocates a zeroed region on the host, or on a GPU. Peers on this host copy straight from it.
    #[pyo3(signature = (nbytes, *, gpu = None))]
    fn allocate(
        &self,
        py: Python<'_>,
        #[pyo3(from_py_with = number)] nbytes: u64,
        #[pyo3(from_py_with = optional_number)] gpu: Option<u32>,
    ) -> PyResult<Region> {
        let place = gpu.map_or(Place::Host, Place::Gpu);
        let allocate = move |engine: &crate::Engine| engine.allocate(nbytes, place);
        let region =
            blocking(py, None, |patience| make(&self.runtime, patience, nbytes, allocate))?;
        Ok(Region::own(&self.runtime, region))
    }

    /// Allocates a pool of zeroed buffers on the host, or on a GPU.
    #[pyo3(signature = (slots, slot_bytes, *, gpu = None))]
    fn pool(
        &self,
        py: Python<'_>,
        #[pyo3(from_py_with = number)] slots: usize,
        #[pyo3(from_py_with = number)] slot_bytes: usize,
        #[pyo3(from_py_with = optional_number)] gpu: Option<u32>,
    ) -> PyResult<Pool> {
        let (place, len) = (gpu.map_or(Place::Host, Place::Gpu), slots.saturating_mul(slot_bytes));
        let allocate = move |engine: &crate::Engine| engine.pool(slots, slot_bytes, place);
        let pool =
            blocking(py, None, |patience| make(&self.runtime, patience, len as u64, allocate));
        Ok(Pool { runtime: self.runtime.clone(), pool: pool? })
    }

    /// As Peer.receive, for the next message from any peer. Its completion names the peer.
    #[pyo3(signature = (
        into, *, reduce = None, dtype = None, after = None, release = None, timeout = None,
    ))]
    fn receive(
        &self,
        py: Python<'_>,
        into: Memory,
        reduce: Option<Text>,
        dtype: Option<&Bound<'_, PyAny>>,
        after: Option<After>,
        release: Option<&Latch>,
        timeout: Option<Seconds>,
    ) -> PyResult<Token> {
        let how = local::optional_reduction(reduce, dtype)?;
        receive(py, (&self.runtime, None), &into, how, Options::new(after, release, timeout))
    }

    /// Starts many Writes, to any peers, with one token. Either all start or none does.
    ///
    /// It ends when all have, with the first Fault or the total of their bytes. It takes the room
    /// of one operation for each write, and one more.
    fn scatter(&self, writes: &Bound<'_, PyAny>) -> PyResult<Token> {
        let listed = items(writes, "writes", MAX_SCATTERED, instance::<Write>)?;
        scatter(writes.py(), &self.runtime, &listed)
    }

    /// How often peers have raised this signal. The bytes of the writes that it counts are visible.
    fn signal(
        &self,
        #[pyo3(from_py_with = super::arguments::number)] number: u32,
    ) -> PyResult<u64> {
        Ok(self.runtime.engine()?.signal(number))
    }

    /// An operation that ends once this signal has reached `value`.
    #[pyo3(signature = (number, value, *, release = None, timeout = None))]
    fn expect_signal(
        &self,
        #[pyo3(from_py_with = super::arguments::number)] number: u32,
        #[pyo3(from_py_with = super::arguments::number)] value: u64,
        release: Option<&Latch>,
        timeout: Option<Seconds>,
    ) -> PyResult<Token> {
        let options = Options::new(None, release, timeout);
        let wait = with_options!(ungated Signal::wait(number, value), options);
        let flight = self.runtime.port()?.submit(None, |port| port.submit(wait))?;
        options.submitted(Awaits::Signal(Arc::downgrade(&self.runtime), number));
        Ok(Token::new(&self.runtime, flight, None))
    }

    /// A snapshot of the engine's counters, as dictionaries and lists.
    fn metrics<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyAny>> {
        let metrics = self.runtime.engine()?.metrics();
        let json = serde_json::to_string(&metrics).map_err(std::io::Error::from)?;
        py.import("json")?.call_method1("loads", (json,))
    }

    /// The same counters in the text format of Prometheus.
    fn prometheus(&self) -> PyResult<String> {
        Ok(self.runtime.engine()?.metrics().prometheus())
    }

    /// Stops the engine in bounded time: every operation ends, and every grant and peer with it.
    /// On return no byte of its memory is read or written any more.
    ///
    /// The interpreter's exit does the same. After a KeyboardInterrupt, call it again.
    fn close(&self, py: Python<'_>) -> PyResult<()> {
        self.close_with(py, Patience::new(None))
    }

    fn __enter__(this: Py<Self>) -> Py<Self> {
        this
    }

    #[pyo3(signature = (*_exception))]
    fn __exit__(&self, py: Python<'_>, _exception: &Bound<'_, PyAny>) -> PyResult<()> {
        self.close_with(py, Patience::to_the_end())
    }
}
