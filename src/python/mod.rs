//! The native half of the Python package, whose other half is the folder `spinlane`.
//!
//! Any Python thread may use any object here. No thread of the engine ever takes the GIL, and no
//! lock of this module is held while the GIL is waited for, so the two cannot deadlock. The doc
//! comments of classes and methods are their docstrings.

mod arguments;
mod background;
mod descriptor;
mod engine;
mod errors;
mod grant;
mod holds;
mod inbox;
mod integers;
mod lease;
mod living;
mod local;
mod log;
mod messages;
mod mooncake;
mod mutex;
mod news;
mod nixl;
mod options;
mod owner;
mod patience;
mod peer;
mod peer_methods;
mod plan;
mod pool;
mod ports;
mod region;
mod remote;
mod runtime;
mod settings;
mod stream;
mod token;
mod view;

use pyo3::prelude::*;

#[pymodule(name = "_native", gil_used = true)]
fn native(module: &Bound<'_, PyModule>) -> PyResult<()> {
    log::capture();
    module.add("__version__", env!("CARGO_PKG_VERSION"))?;
    module.add_class::<descriptor::Descriptor>()?;
    module.add_class::<engine::Engine>()?;
    module.add_class::<settings::Nic>()?;
    mooncake::add_to(module)?;
    module.add_class::<grant::Grant>()?;
    module.add_class::<news::PeerEvent>()?;
    module.add_class::<options::Now>()?;
    module.add_class::<peer::Peer>()?;
    module.add_class::<remote::Remote>()?;
    module.add_class::<remote::Write>()?;
    module.add_class::<plan::Plan>()?;
    module.add_class::<pool::Buf>()?;
    module.add_class::<pool::Pool>()?;
    module.add_class::<region::Region>()?;
    module.add_class::<view::View>()?;
    module.add_class::<stream::Event>()?;
    module.add_class::<stream::Latch>()?;
    module.add_class::<stream::Trigger>()?;
    module.add_class::<token::Completion>()?;
    module.add_class::<token::Token>()?;
    module.add("NOW", options::Now)?;
    module.add_function(wrap_pyfunction!(background::next_record, module)?)?;
    module.add_function(wrap_pyfunction!(local::copy, module)?)?;
    module.add_function(wrap_pyfunction!(local::reduce, module)?)?;
    module.add_function(wrap_pyfunction!(nixl::nixl_calls, module)?)?;
    module.add_function(wrap_pyfunction!(nixl::start_log, module)?)?;
    module.add_function(wrap_pyfunction!(token::wait_any, module)?)?;
    module.add_function(wrap_pyfunction!(view::buffer_address, module)?)?;
    let close_all = wrap_pyfunction!(runtime::close_all, module)?;
    module.py().import("atexit")?.call_method1("register", (close_all,))?;
    Ok(())
}
