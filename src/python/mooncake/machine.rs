//! What the drop-in must know of the machine and the operator's settings before an engine starts.

use std::collections::BTreeMap;

use pyo3::prelude::*;

use crate::config::Origin;
use crate::python::arguments::Text;
use crate::python::errors::DeviceError;
use crate::topology::{NicDevice, Topology};
use crate::{Engine, Nic};

/// The keys that the environment or a file sets, with their values.
#[pyfunction]
pub fn configured() -> PyResult<BTreeMap<&'static str, String>> {
    let configuration = Engine::builder().configuration()?;
    let set = configuration.settings().iter().filter(|setting| setting.origin != Origin::Default);
    Ok(set.map(|setting| (setting.key, setting.value.clone())).collect())
}

/// The ports that a selector gives an engine, or that it takes with none. If that is no port, it
/// raises the reason.
#[pyfunction]
pub fn nic_ports(py: Python<'_>, selector: Option<Text>) -> PyResult<Vec<String>> {
    let nic = selector.map(|selector| Nic::select(&selector.0)).transpose()?;
    let builder = nic.into_iter().fold(Engine::builder(), crate::Builder::nic);
    let placement = py.detach(|| builder.placement())?;
    match placement.no_nic {
        Some(reason) => Err(DeviceError::new_err(reason)),
        None => {
            let ports = placement.pollers.iter().flat_map(|poller| &poller.nics);
            Ok(ports.map(ToString::to_string).collect())
        }
    }
}

/// The address by which other hosts most likely reach this one.
#[pyfunction]
pub fn host_address() -> Option<String> {
    crate::topology::host_address().map(|address| address.to_string())
}

/// For "cpu:N" and "cuda:N", which of these devices are nearest. It initialises CUDA.
#[pyfunction]
pub fn nearest_nics(py: Python<'_>, devices: Vec<String>) -> BTreeMap<String, Vec<String>> {
    let topology = py.detach(Topology::discover);
    let nics = || topology.nics.iter().filter(|nic| devices.contains(&nic.info.name));
    let names = |is_near: &dyn Fn(&NicDevice) -> bool| {
        nics().filter(|nic| is_near(nic)).map(|nic| nic.info.name.clone()).collect()
    };
    let nodes = topology.numa_nodes.iter().map(|node| {
        (format!("cpu:{}", node.number), names(&|nic| nic.numa_node == Some(node.number)))
    });
    let gpus = topology.gpus.iter().map(|gpu| {
        let least = nics().map(|nic| topology.distance(gpu, nic)).min();
        (
            format!("cuda:{}", gpu.info.ordinal),
            names(&|nic| Some(topology.distance(gpu, nic)) == least),
        )
    });
    nodes.chain(gpus).collect()
}
