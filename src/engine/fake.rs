//! Engines on fake NICs, for tests and benches. It runs on the caller's thread.

use std::sync::Arc;

use super::Engine;
use crate::config::{Builder, Transport};
use crate::error::Result;
use crate::sys::verbs::fake::{FakeFabric, FakeSpec};
use crate::topology::{NicChoice, layout};

/// An engine on these NICs of the fabric, each written `name` or `name/group`.
pub(super) fn start(builder: Builder, fabric: &FakeFabric, nics: &[&str]) -> Result<Engine> {
    let without_nics = Engine::builder().ignore_environment().forbid(Transport::Verbs);
    let settings = builder.settings()?;
    let mut layout = layout(&without_nics.drive(settings.drive).settings()?)?;
    let choice = |nic: &&str| {
        let (name, group) = nic.split_once('/').map_or((*nic, None), |(a, b)| (a, Some(b)));
        let (name, group) = (name.to_owned(), group.map(str::to_owned));
        NicChoice { name, port: 1, group, named: true, ..NicChoice::default() }
    };
    layout.nics = nics.iter().map(choice).collect();
    let fabric = fabric.clone();
    Engine::start(settings, layout, Arc::new(move |name| fabric.device(name)))
}

/// An engine on a modelled machine, whose NICs are in the fabric with `host` before their names.
#[cfg(test)]
pub(super) fn start_on_model(
    builder: Builder,
    fabric: &FakeFabric,
    (host, model): (&'static str, &crate::topology::model::Model),
) -> Result<Engine> {
    let (settings, fabric) = (builder.settings()?, fabric.clone());
    let open = move |name: &str| fabric.device(&format!("{host}{name}"));
    Engine::start(settings, model.layout(builder)?, Arc::new(open))
}

/// Two engines that can connect only over verbs, through NICs on which a read or a write
/// completes as it is posted, and moves nothing.
///
/// # Errors
///
/// As for [`Builder::start`].
pub fn start_on_instant_nics([first, second]: [Builder; 2]) -> Result<[Engine; 2]> {
    let fabric = FakeFabric::instant();
    let on_nic = |builder: Builder, name| {
        fabric.plug(name, FakeSpec::default());
        start(builder.transport(Transport::Verbs), &fabric, &[name])
    };
    Ok([on_nic(first, "first")?, on_nic(second, "second")?])
}
