//! A peer's memory, and the operations on it. Any thread may use them.

use std::sync::Arc;

use pyo3::prelude::*;
use pyo3::pybacked::PyBackedBytes;

use super::arguments::{Text, content, items, number, optional_number};
use super::errors::InputError;
use super::holds::{Awaits, Brings};
use super::options::{After, Options, with_options};
use super::patience::Seconds;
use super::plan::Plan;
use super::region::Memory;
use super::runtime::Runtime;
use super::stream::Latch;
use super::token::Token;
use crate::{Atomic, LocalMemory, Message, Path, Read, Rejection, Scatter};

/// A list of paths may repeat some, but not without end.
const MAX_FORBIDDEN: usize = 256;

fn paths(names: &Bound<'_, PyAny>) -> PyResult<Option<Vec<Path>>> {
    let find = |name: &Bound<'_, PyAny>| {
        let Text(name) = name.extract()?;
        Path::ALL.iter().copied().find(|path| path.name() == name).ok_or_else(|| {
            let known = Vec::from_iter(Path::ALL.iter().map(|path| path.name())).join(", ");
            InputError::new_err(format!("{name:?} is no path; there are {known}"))
        })
    };
    (!names.is_none()).then(|| items(names, "forbid", MAX_FORBIDDEN, find)).transpose()
}

fn trailing(message: &Bound<'_, PyAny>) -> PyResult<Option<PyBackedBytes>> {
    let check = |len| match len <= Message::MAX_COPIED_BYTES {
        true => Ok(()),
        false => Err(Rejection::TooLong.into()),
    };
    (!message.is_none()).then(|| content(message, check)).transpose()
}

/// What reads and writes share.
struct Transfer {
    local: Memory,
    plan: Option<crate::Plan>,
    at: u64,
    signal: Option<u32>,
    message: Option<PyBackedBytes>,
    forbid: Option<Vec<Path>>,
    options: Options,
}

impl Transfer {
    fn options_now(
        &self,
        py: Python<'_>,
        Remote { peer, runtime, .. }: &Remote,
    ) -> PyResult<Options> {
        runtime.engine()?;
        let brings = Brings::To { peer, signal: self.signal, has_message: self.message.is_some() };
        self.options.clone().follow(py, self.local.follows(), brings)
    }
}

/// Gives a read or a write the rest of a [`Transfer`].
macro_rules! with_transfer {
    ($operation:expr, $transfer:expr, $options:expr) => {{
        let Transfer { at, signal, message, forbid, .. } = $transfer;
        let operation =
            forbid.iter().flatten().fold($operation.at(*at), |it, &path| it.forbid(path));
        let operation = signal.iter().fold(operation, |it, &number| it.then_signal(number));
        with_options!(message.iter().fold(operation, |it, bytes| it.then_send(bytes)), $options)
    }};
}

/// One write for Engine.scatter, from a Region. It has the arguments of Remote.write.
#[pyclass(module = "spinlane", frozen)]
pub struct Write {
    remote: Py<Remote>,
    transfer: Transfer,
}

impl Write {
    fn operation<'a>(&'a self, source: LocalMemory<'a>, options: &'a Options) -> crate::Write<'a> {
        let write = match &self.transfer.plan {
            Some(plan) => crate::Write::plan(source, &self.remote.get().remote, plan),
            None => crate::Write::new(source, &self.remote.get().remote),
        };
        with_transfer!(write, &self.transfer, options)
    }
}

#[pymethods]
#[allow(clippy::too_many_arguments, reason = "they are Python's keyword arguments")]
impl Write {
    #[new]
    #[pyo3(signature = (
        remote, source, plan = None, *, at = 0, signal = None, message = None, visible = false,
        forbid = None, after = None, release = None, timeout = None,
    ))]
    fn new(
        remote: Py<Remote>,
        source: Memory,
        plan: Option<&Plan>,
        #[pyo3(from_py_with = number)] at: u64,
        #[pyo3(from_py_with = optional_number)] signal: Option<u32>,
        #[pyo3(from_py_with = trailing)] message: Option<PyBackedBytes>,
        visible: bool,
        #[pyo3(from_py_with = paths)] forbid: Option<Vec<Path>>,
        after: Option<After>,
        release: Option<&Latch>,
        timeout: Option<Seconds>,
    ) -> Self {
        let (plan, options) =
            (plan.map(|plan| plan.0.clone()), Options::new(after, release, timeout));
        let transfer = Transfer { local: source, plan, at, signal, message, forbid, options };
        // Every write is visible when it succeeds.
        let _ = visible;
        Self { remote, transfer }
    }
}

pub fn scatter(py: Python<'_>, runtime: &Arc<Runtime>, writes: &[Py<Write>]) -> PyResult<Token> {
    let writes = Vec::from_iter(writes.iter().map(Py::get));
    let options = writes.iter().map(|write| write.transfer.options_now(py, write.remote.get()));
    let options = options.collect::<PyResult<Vec<_>>>()?;
    let regions = writes.iter().map(|write| match &write.transfer.local {
        Memory::Region(region) => Ok((region.get(), region.get().part()?)),
        Memory::Buf(_) => Err(Rejection::NeedsRegion.into()),
    });
    let regions = regions.collect::<PyResult<Vec<_>>>()?;
    let operations = Vec::from_iter(
        (0..writes.len())
            .map(|at| writes[at].operation(regions[at].1.slice().into(), &options[at])),
    );
    let flight = runtime.port()?.submit(None, |port| port.submit(Scatter::new(&operations)))?;
    regions.iter().for_each(|(region, _)| region.add_flight(&flight));
    options.iter().for_each(|options| options.submitted(Awaits::OwnWork));
    Ok(Token::new(runtime, flight, None))
}

/// A peer's memory that we may read or write. Peer.remote makes it.
#[pyclass(module = "spinlane", frozen)]
pub struct Remote {
    pub(super) runtime: Arc<Runtime>,
    pub(super) peer: crate::Peer,
    pub(super) remote: crate::Remote,
}

impl Remote {
    fn update(&self, atomic: Atomic<'_>, options: Options) -> PyResult<Token> {
        let atomic = with_options!(atomic, options);
        let flight = self.runtime.port()?.submit(None, |port| port.submit(atomic))?;
        options.submitted(Awaits::OwnWork);
        Ok(Token::new(&self.runtime, flight, Some(&self.peer)).of_atomic())
    }
}

#[pymethods]
#[allow(clippy::too_many_arguments, reason = "they are Python's keyword arguments")]
impl Remote {
    /// The length in bytes.
    #[getter]
    fn nbytes(&self) -> u64 {
        self.remote.len()
    }

    /// Writes all of `source`, or the pieces of a plan, starting at the remote offset `at`.
    ///
    /// Once the bytes are visible there, it raises the peer's `signal` and sends `message`, of at
    /// most 1024 bytes. Success always means that they are visible, whatever `visible` says.
    /// After a failure, bytes may still land until the peer revokes the grant.
    #[pyo3(signature = (
        source, plan = None, *, at = 0, signal = None, message = None, visible = false,
        forbid = None, after = None, release = None, timeout = None,
    ))]
    fn write(
        this: Py<Self>,
        py: Python<'_>,
        source: Memory,
        plan: Option<&Plan>,
        #[pyo3(from_py_with = number)] at: u64,
        #[pyo3(from_py_with = optional_number)] signal: Option<u32>,
        #[pyo3(from_py_with = trailing)] message: Option<PyBackedBytes>,
        visible: bool,
        #[pyo3(from_py_with = paths)] forbid: Option<Vec<Path>>,
        after: Option<After>,
        release: Option<&Latch>,
        timeout: Option<Seconds>,
    ) -> PyResult<Token> {
        let write = Write::new(
            this, source, plan, at, signal, message, visible, forbid, after, release, timeout,
        );
        let (this, transfer) = (write.remote.get(), &write.transfer);
        let options = transfer.options_now(py, this)?;
        let flight = transfer
            .local
            .submit(&this.runtime, |port, source| port.submit(write.operation(source, &options)))?;
        options.submitted(Awaits::OwnWork);
        Ok(Token::new(&this.runtime, flight, Some(&this.peer)))
    }

    /// Fills all of `into`, or the pieces of a plan, starting at the remote offset `at`.
    ///
    /// Success means that the CPU, and GPU work launched afterwards, see the bytes. The other
    /// arguments are those of write.
    #[pyo3(signature = (
        into, plan = None, *, at = 0, signal = None, message = None,
        forbid = None, after = None, release = None, timeout = None,
    ))]
    fn read(
        &self,
        py: Python<'_>,
        into: Memory,
        plan: Option<&Plan>,
        #[pyo3(from_py_with = number)] at: u64,
        #[pyo3(from_py_with = optional_number)] signal: Option<u32>,
        #[pyo3(from_py_with = trailing)] message: Option<PyBackedBytes>,
        #[pyo3(from_py_with = paths)] forbid: Option<Vec<Path>>,
        after: Option<After>,
        release: Option<&Latch>,
        timeout: Option<Seconds>,
    ) -> PyResult<Token> {
        let (plan, options) =
            (plan.map(|plan| plan.0.clone()), Options::new(after, release, timeout));
        let transfer = Transfer { local: into, plan, at, signal, message, forbid, options };
        let options = transfer.options_now(py, self)?;
        let flight = transfer.local.submit(&self.runtime, |port, into| {
            let read = match &transfer.plan {
                Some(plan) => Read::plan(&self.remote, into, plan),
                None => Read::new(&self.remote, into),
            };
            port.submit(with_transfer!(read, &transfer, options))
        })?;
        options.submitted(Awaits::OwnWork);
        Ok(Token::new(&self.runtime, flight, Some(&self.peer)))
    }

    /// Adds to the aligned 64-bit word at the offset `at`, and wraps. The completion's `value` is
    /// what the word held before. The grant needs the right "a", which only host memory can have.
    #[pyo3(signature = (at, amount, *, after = None, release = None, timeout = None))]
    fn fetch_add(
        &self,
        #[pyo3(from_py_with = number)] at: u64,
        #[pyo3(from_py_with = word)] amount: u64,
        after: Option<After>,
        release: Option<&Latch>,
        timeout: Option<Seconds>,
    ) -> PyResult<Token> {
        self.update(
            Atomic::fetch_add(&self.remote, at, amount),
            Options::new(after, release, timeout),
        )
    }

    /// As fetch_add, but sets the word to `new` if it holds `expected`.
    #[pyo3(signature = (at, expected, new, *, after = None, release = None, timeout = None))]
    fn compare_swap(
        &self,
        #[pyo3(from_py_with = number)] at: u64,
        #[pyo3(from_py_with = word)] expected: u64,
        #[pyo3(from_py_with = word)] new: u64,
        after: Option<After>,
        release: Option<&Latch>,
        timeout: Option<Seconds>,
    ) -> PyResult<Token> {
        let swap = Atomic::compare_swap(&self.remote, at, expected, new);
        self.update(swap, Options::new(after, release, timeout))
    }
}

/// A negative number stands for its two's complement.
fn word(object: &Bound<'_, PyAny>) -> PyResult<u64> {
    object.extract::<i64>().map(i64::cast_unsigned).or_else(|_| number(object))
}
