//! Messages as `bytes`. Any thread may receive them.
//!
//! A message that has begun to arrive cannot be stopped, and Ctrl-C may come with its last byte. So
//! the receive belongs to the peer and not to the call: it outlives a call that ends early, and the
//! next call takes it up. Any other kind of receive first has the message put back.

use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::{Duration, Instant};

use pyo3::prelude::*;
use pyo3::types::PyBytes;

use super::inbox::{Pending, SCRATCH_BYTES};
use super::patience::{Aside, Patience, SLOW_BYTES, Seconds, blocking};
use super::ports::Flight;
use super::runtime::Runtime;
use crate::{Fault, Peer, Place, PutBack, Receive, Region};

/// How long a call whose time is up waits to hear whether the message was there already. A poller
/// answers in microseconds, unless the message is still arriving.
const ANSWER_PATIENCE: Seconds = Seconds(Duration::from_millis(20));

/// A longer message does not fit the usual inbox, so it cannot have been there whole.
const WHOLE_BYTES: u64 = 1 << 20;

/// One call, for as long as it lasts.
struct Call<'a> {
    runtime: &'a Arc<Runtime>,
    peer: &'a Peer,
    max_bytes: u64,
}

impl Call<'_> {
    /// Memory for a message of `len` bytes, unless the time runs out.
    fn memory(&self, len: u64, patience: &mut Patience) -> PyResult<Option<Region>> {
        let (runtime, inbox) = (self.runtime.clone(), &self.runtime.inbox);
        let spare = (len <= SCRATCH_BYTES).then(|| inbox.take_spare()).flatten();
        let allocate = move || {
            runtime.with_room(|engine| match len {
                ..=SCRATCH_BYTES => engine.adopt(vec![0; SCRATCH_BYTES as usize]),
                _ => engine.allocate(len, Place::Host),
            })
        };
        if len < SLOW_BYTES {
            return Ok(Some(spare.map_or_else(allocate, Ok)?));
        }
        let earlier = inbox.with_line(self.peer, |line| line.allocation.take());
        let earlier = earlier.filter(|allocation| allocation.0 == len);
        let allocation = earlier.unwrap_or_else(|| (len, Aside::start(allocate)));
        let outcome = patience.until_or_none(|slice| allocation.1.take(slice));
        if !matches!(outcome, Ok(Some(_))) {
            inbox.with_line(self.peer, |line| line.allocation = Some(allocation));
        }
        Ok(outcome?.transpose()?)
    }

    /// The peer's receive, and whether it is new. A new one has room for `len` bytes.
    fn pending(&self, len: u64, patience: &mut Patience) -> PyResult<Option<(Arc<Pending>, bool)>> {
        let inbox = &self.runtime.inbox;
        if let Some(pending) = inbox.with_line(self.peer, |line| line.pending.clone()) {
            return Ok(Some((pending, false)));
        }
        let Some(into) = self.memory(len, patience)? else { return Ok(None) };
        let port = self.runtime.port()?;
        inbox.with_line(self.peer, |line| {
            if let Some(pending) = &line.pending {
                return Ok(Some((pending.clone(), false)));
            }
            let room = into.slice(..into.len().min(self.max_bytes));
            let flight =
                port.submit(None, |port| port.submit(Receive::new(room).from(self.peer)))?;
            let pending = Arc::new(Pending { into, flight, is_lent: false.into() });
            Ok(Some((line.pending.insert(pending).clone(), true)))
        })
    }

    /// Waits until the next message is whole, and gives its length too.
    fn arrival(&self, patience: &mut Patience) -> PyResult<Option<(Arc<Pending>, u64)>> {
        let (start, mut len) = (Instant::now(), 0);
        loop {
            let Some((pending, is_new)) = self.pending(len, patience)? else { return Ok(None) };
            let rest = |slice| pending.flight.rest(start, slice);
            let mut outcome = patience.until_or_none(rest)?;
            if outcome.is_none() && is_new && len <= WHOLE_BYTES {
                pending.flight.ask_to_cancel();
                outcome = Patience::new(Some(ANSWER_PATIENCE)).until_or_none(rest)?;
            }
            let fault = match outcome {
                None => return Ok(None),
                Some(Ok(success)) if success.value > self.max_bytes => {
                    return Err(Fault::TooShort { needed: success.value }.into());
                }
                Some(Ok(success)) => return Ok(Some((pending, success.value))),
                Some(Err(fault)) => fault,
            };
            self.runtime.inbox.remove(self.peer, &pending);
            match fault {
                Fault::Cancelled if is_new && patience.has_run_out() => return Ok(None),
                Fault::Cancelled | Fault::Abandoned => len = 0,
                Fault::TooShort { needed } if needed <= self.max_bytes => len = needed,
                fault => return Err(fault.into()),
            }
        }
    }
}

impl Drop for Call<'_> {
    fn drop(&mut self) {
        self.runtime.inbox.with_line(self.peer, |line| {
            line.callers -= 1;
            line.pending.iter().filter(|_| line.callers == 0).for_each(|it| it.flight.cancel());
        });
    }
}

/// The peer's next message, unless the time runs out.
pub fn next_message<'py>(
    py: Python<'py>,
    (runtime, peer): (&Arc<Runtime>, &Peer),
    max_bytes: Option<u64>,
    patience: &mut Patience,
) -> PyResult<Option<Bound<'py, PyBytes>>> {
    runtime.engine()?;
    let has_pending = runtime.inbox.has_pending(peer);
    if !has_pending && !peer.has_message() && peer.fault().is_none() && patience.has_run_out() {
        return Ok(None);
    }
    runtime.inbox.with_line(peer, |line| line.callers += 1);
    let call = Call { runtime, peer, max_bytes: max_bytes.unwrap_or(u64::MAX) };
    while let Some((pending, len)) = patience.block(py, |patience| call.arrival(patience))? {
        let message = PyBytes::new_with(py, len as usize, |into| match len {
            ..=SCRATCH_BYTES => Ok(pending.into.read(0, into)?),
            _ => Ok(py.detach(|| pending.into.read(0, into))?),
        })?;
        // Python would raise it as soon as this call had returned, and drop the message.
        py.check_signals()?;
        if runtime.inbox.remove(peer, &pending) {
            return Ok(Some(message));
        }
    }
    Ok(None)
}

/// Before another kind of receive, from this peer or from any: puts back what calls have left.
pub fn put_back(py: Python<'_>, runtime: &Arc<Runtime>, peer: Option<&Peer>) -> PyResult<()> {
    for (peer, pending) in runtime.inbox.left_behind(peer) {
        blocking(py, None, |patience| put_one_back(runtime, &peer, &pending, patience))?;
    }
    Ok(())
}

fn put_one_back(
    runtime: &Runtime,
    peer: &Peer,
    pending: &Arc<Pending>,
    patience: &mut Patience,
) -> PyResult<()> {
    let (port, start, Pending { into, flight, is_lent }) =
        (runtime.port()?, Instant::now(), &**pending);
    let submit = |operation: PutBack<'_>| port.submit(None, |port| port.submit(operation));
    // Relaxed: the receive's completion comes after it.
    is_lent.store(true, Ordering::Relaxed);
    // The receive has been cancelled, but may meet a message until its poller has heard of that.
    let mut asked: Option<Arc<Flight>> = None;
    let outcome = patience.until("the poller", |slice| {
        if flight.poll().is_none() && asked.as_ref().is_none_or(|asked| asked.poll().is_some()) {
            match submit(PutBack::begun(peer, into.into())) {
                Ok(again) => asked = Some(again),
                Err(rejected) => return Some(Err(rejected)),
            }
        }
        flight.rest(start, slice).map(Ok)
    })??;
    runtime.inbox.with_line(peer, |line| {
        if line.pending.as_ref().is_some_and(|known| Arc::ptr_eq(known, pending)) {
            if let Ok(success) = outcome {
                submit(PutBack::whole(peer, into.slice(..success.value)))?;
            }
            line.pending = None;
        }
        Ok(())
    })
}
