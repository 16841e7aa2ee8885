//! Finding out whether a new verbs link carries traffic. It runs on one of its NIC's builders.

use std::time::{Duration, Instant};

use super::handle::ControlHandle;
use crate::error::{Error, ErrorKind, Result};
use crate::transport::Link;

const ACTION: &str = "probe a link";

/// For NICs whose own retries take longer, or never end.
const TIMEOUT: Duration = Duration::from_secs(2);

/// Empty packets go first, so that a path which drops only long ones is told from a dead one.
pub(super) fn probe(control: &ControlHandle, link: &mut dyn Link) -> Result<()> {
    link.probe();
    await_answer(control, link).map_err(|error| match link.probe_advice() {
        Some(advice) => error.remedy(advice),
        None => error,
    })?;
    let bytes = link.probe_with_full_packets();
    await_answer(control, link).map_err(|error| {
        let cause = format!("empty packets pass, and packets of {bytes} bytes do not ({error})");
        let advice = link.probe_advice();
        Error::new(ErrorKind::Config, "use a link", cause)
            .remedy(advice.unwrap_or("raise the MTU of the switches, or lower verbs.mtu_bytes"))
    })
}

fn await_answer(control: &ControlHandle, link: &mut dyn Link) -> Result<()> {
    let (start, mut pause) = (Instant::now(), Duration::from_micros(50));
    loop {
        // Read first, so that a thread that was kept waiting still finds its answer.
        let is_late = start.elapsed() > TIMEOUT;
        link.poll().map_err(|fault| Error::new(ErrorKind::Connect, ACTION, fault))?;
        if link.is_flushed() {
            return Ok(());
        }
        if is_late {
            return Err(Error::new(ErrorKind::TimedOut, ACTION, "no answer came"));
        }
        std::thread::sleep(pause);
        pause = (pause * 2).min(Duration::from_millis(20));
        control.check(ACTION)?;
    }
}
