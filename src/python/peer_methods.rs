//! What Python does with a peer: messages, signals and grants. Any thread may do it.

#![allow(unsafe_code)]

use std::sync::Arc;

use pyo3::prelude::*;
use pyo3::pybacked::PyBackedBytes;
use pyo3::types::PyBytes;

use super::arguments::{Text, content, optional_number, wrong_type};
use super::descriptor::Descriptor;
use super::grant::Grant;
use super::holds::{Awaits, Brings};
use super::options::{After, Options, with_options};
use super::owner::Owner;
use super::patience::{Patience, Seconds, blocking};
use super::peer::Peer;
use super::region::{Memory, Region, make};
use super::remote::Remote;
use super::runtime::Runtime;
use super::stream::Latch;
use super::token::Token;
use super::{arguments, local, messages};
use crate::{Element, Message, Receive, Reduce, Signal};

/// Receives from one peer, or from any.
pub fn receive(
    py: Python<'_>,
    (runtime, peer): (&Arc<Runtime>, Option<&crate::Peer>),
    into: &Memory,
    how: Option<(Reduce, Element)>,
    options: Options,
) -> PyResult<Token> {
    runtime.engine()?;
    // Following a stream unasked must not change which message a receive gets.
    let keeps_place = options.after.is_none() || peer.is_none();
    let options = options.follow(py, into.follows(), Brings::Nothing)?;
    messages::put_back(py, runtime, peer)?;
    let flight = into.submit(runtime, |port, into| {
        let receive = peer.into_iter().fold(Receive::new(into), Receive::from);
        let receive = if keeps_place { receive.keep_place() } else { receive };
        let receive = how.into_iter().fold(receive, |it, (how, element)| it.reduce(how, element));
        port.submit(with_options!(receive, options))
    })?;
    options.submitted(Awaits::Message(Arc::downgrade(runtime)));
    Ok(Token::new(runtime, flight, peer))
}

impl Peer {
    /// A region over bytes that nothing can change, so that they need no copy.
    fn register(&self, py: Python<'_>, bytes: PyBackedBytes) -> PyResult<crate::Region> {
        let (address, len) = (bytes.as_ptr() as usize, bytes.len() as u64);
        let holder = Arc::new(bytes.into_pyobject(py)?.into_any().unbind());
        let owner = Arc::new(Owner::new(Some(holder)).0);
        // SAFETY: The owner holds the `bytes` object, whose content neither moves nor changes.
        let register = move |engine: &crate::Engine| unsafe {
            engine.register_read_only(address as *const u8, len, owner.clone())
        };
        blocking(py, None, |patience| make(&self.runtime, patience, len, register))
    }

    fn close_with(&self, py: Python<'_>, mut patience: Patience) -> PyResult<()> {
        if self.runtime.check_not_closed().is_err() {
            return Ok(());
        }
        let peer = self.peer.clone();
        patience.block(py, |patience| patience.aside("the peer to close", move || peer.close()))
    }
}

#[pymethods]
#[allow(clippy::too_many_arguments, reason = "they are Python's keyword arguments")]
impl Peer {
    /// The peer's address, for people to read.
    #[getter]
    fn name(&self) -> &str {
        self.peer.name()
    }

    /// How bytes reach this peer: "verbs", "shm", "tcp" or "local". It changes only from TCP to
    /// verbs, once that works.
    #[getter]
    fn transport(&self) -> String {
        self.peer.transport().to_string()
    }

    /// Why the peer was lost, once it is.
    #[getter]
    fn fault(&self) -> Option<PyErr> {
        self.peer.fault().map(PyErr::from)
    }

    /// Lets this peer use a region, or a part of one. `rights` has any of the letters r (read),
    /// w (write) and a (atomic operations).
    ///
    /// It registers nothing and does not block, so make one for each request. The peer reaches GPU
    /// memory only after the work that is in its current stream now, or else after `after`.
    #[pyo3(signature = (region, rights, *, after = None))]
    fn grant(
        &self,
        region: &Bound<'_, PyAny>,
        rights: Text,
        after: Option<After>,
    ) -> PyResult<Grant> {
        let wrong = |_| wrong_type("give a Region, as from engine.register(memory)", region);
        let (py, region) = (region.py(), region.cast::<Region>().map_err(wrong)?.get());
        Grant::new(py, (&self.runtime, &self.peer), region, &rights.0, after)
    }

    /// The memory that this peer has granted us under a descriptor.
    fn remote(&self, descriptor: &Bound<'_, PyAny>) -> PyResult<Remote> {
        self.runtime.engine()?;
        let wanted = "give a grant's descriptor, or spinlane.Descriptor(data) for its str or bytes";
        let descriptor =
            descriptor.cast::<Descriptor>().map_err(|_| wrong_type(wanted, descriptor))?;
        let remote = self.peer.import(&descriptor.get().0)?;
        Ok(Remote { runtime: self.runtime.clone(), peer: self.peer.clone(), remote })
    }

    /// Sends a Region, a Buf, or a copy of any other bytes, as one message.
    ///
    /// Messages from one thread arrive in order. Success means only that the source is free.
    #[pyo3(signature = (message, *, after = None, release = None, timeout = None))]
    fn send(
        &self,
        message: &Bound<'_, PyAny>,
        after: Option<After>,
        release: Option<&Latch>,
        timeout: Option<Seconds>,
    ) -> PyResult<Token> {
        let (py, Self { runtime, peer }) = (message.py(), self);
        runtime.engine()?;
        let mut options = Options::new(after, release, timeout);
        let registered = Memory::of(message);
        if let Some(from) = &registered {
            let brings = Brings::To { peer, signal: None, has_message: true };
            options = options.follow(py, from.follows(), brings)?;
        }
        let send = |port: &mut crate::Port, message: Message<'_>| {
            port.submit(with_options!(message, options))
        };
        let flight = match registered.ok_or(()).map_err(|()| content(message, |_| Ok(()))) {
            Ok(from) => from.submit(runtime, |port, from| send(port, Message::new(peer, from)))?,
            Err(Ok(bytes)) if bytes.len() <= Message::MAX_COPIED_BYTES => {
                runtime.port()?.submit(None, |port| send(port, Message::bytes(peer, &bytes)))?
            }
            Err(bytes) => {
                let region = self.register(py, bytes?)?;
                runtime.port()?.submit(None, |port| send(port, Message::new(peer, &region)))?
            }
        };
        options.submitted(Awaits::OwnWork);
        Ok(Token::new(runtime, flight, Some(peer)))
    }

    /// Receives this peer's next message into a Region or a Buf.
    ///
    /// If it does not fit, the receive ends with TooShortFault and the message stays. With `reduce`
    /// and `dtype`, as for spinlane.reduce, the message is combined with what the memory holds.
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
        let (how, options) =
            (local::optional_reduction(reduce, dtype)?, Options::new(after, release, timeout));
        receive(py, (&self.runtime, Some(&self.peer)), &into, how, options)
    }

    /// Waits for this peer's next message. A TimedOutError or a KeyboardInterrupt loses none, even
    /// of one that has half arrived.
    ///
    /// One of more than `max_bytes` raises TooShortFault, and stays.
    #[pyo3(signature = (timeout = None, *, max_bytes = None))]
    fn receive_bytes<'py>(
        &self,
        py: Python<'py>,
        timeout: Option<Seconds>,
        #[pyo3(from_py_with = optional_number)] max_bytes: Option<u64>,
    ) -> PyResult<Bound<'py, PyBytes>> {
        let mut patience = Patience::new(timeout);
        let message =
            messages::next_message(py, (&self.runtime, &self.peer), max_bytes, &mut patience);
        message?.ok_or_else(|| patience.ran_out("a message"))
    }

    /// As receive_bytes, but None if this peer's next message has not arrived whole.
    #[pyo3(signature = (*, max_bytes = None))]
    fn try_receive_bytes<'py>(
        &self,
        py: Python<'py>,
        #[pyo3(from_py_with = optional_number)] max_bytes: Option<u64>,
    ) -> PyResult<Option<Bound<'py, PyBytes>>> {
        let mut patience = Patience::new(Some(Seconds(std::time::Duration::ZERO)));
        messages::next_message(py, (&self.runtime, &self.peer), max_bytes, &mut patience)
    }

    /// Adds 1 to one of the peer's signals.
    #[pyo3(signature = (number, *, after = None, release = None, timeout = None))]
    fn raise_signal(
        &self,
        #[pyo3(from_py_with = arguments::number)] number: u32,
        after: Option<After>,
        release: Option<&Latch>,
        timeout: Option<Seconds>,
    ) -> PyResult<Token> {
        let options = Options::new(after, release, timeout);
        let raise = with_options!(Signal::raise(&self.peer, number), options);
        let flight = self.runtime.port()?.submit(None, |port| port.submit(raise))?;
        options.submitted(Awaits::OwnWork);
        Ok(Token::new(&self.runtime, flight, Some(&self.peer)))
    }

    /// Closes the connection. Its operations fail, and on return its grants have ended.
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

    fn __eq__(&self, other: &Self) -> bool {
        self.peer == other.peer
    }

    fn __hash__(&self) -> u64 {
        self.peer.id().into()
    }

    fn __repr__(&self) -> String {
        format!("<spinlane.Peer {} over {}>", self.name(), self.transport())
    }
}
