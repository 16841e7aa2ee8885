//! Which transport drives a device. Each has one line here.

use std::sync::Arc;

use super::{Nic, rc, srd};
use crate::config::VerbsSettings;
use crate::error::Result;
use crate::sys::verbs::provider::Device;

/// Opens a port of a device, which need not be active yet, with the transport that drives it.
pub(crate) fn open(
    device: Arc<dyn Device>,
    port: u8,
    settings: &VerbsSettings,
) -> Result<Arc<dyn Nic>> {
    Ok(match device.info()?.is_efa() {
        true => srd::SrdNic::on(device, port, settings)?,
        false => rc::VerbsNic::on(device, port, settings)?,
    })
}
