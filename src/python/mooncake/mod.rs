//! What `spinlane.mooncake.TransferEngine` runs on: transfers between raw addresses. Any thread
//! may call it. It raises exceptions, which the Python class turns into Mooncake's return codes.

mod background;
mod batch;
mod call;
mod client;
mod contact;
mod engine;
mod lists;
mod lookups;
mod machine;
mod notifications;
mod registry;
mod rpc;
mod server;
mod table;
mod targets;

use pyo3::prelude::*;

pub fn add_to(module: &Bound<'_, PyModule>) -> PyResult<()> {
    module.add_class::<engine::Mooncake>()?;
    module.add_class::<background::MooncakeBatch>()?;
    module.add_function(wrap_pyfunction!(machine::configured, module)?)?;
    module.add_function(wrap_pyfunction!(machine::host_address, module)?)?;
    module.add_function(wrap_pyfunction!(machine::nearest_nics, module)?)?;
    module.add_function(wrap_pyfunction!(machine::nic_ports, module)?)
}
