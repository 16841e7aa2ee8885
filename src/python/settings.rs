//! An engine's settings, from Python's keyword arguments. It runs under the GIL.

use pyo3::prelude::*;
use pyo3::types::{PyBool, PyDict, PyList, PyTuple};

use super::arguments::{
    MAX_TEXT_LEN, Text, check_len, content, instance, is_bytes, items, len_of, number,
};
use super::errors::ConfigError;
use super::integers;
use crate::Builder;

/// No list of NICs, cores or other settings is longer.
const MAX_LISTED: usize = 4096;

/// Some NICs, or the "shm" or "tcp" transport, and where they poll.
///
/// `select` is a selector such as "gpu:0" or "mlx5_0,mlx5_1". `core` is one core, or several that
/// are dealt out to the NICs. `idle` is "spin", "yield" or "sleep". NICs with a `group` pair only
/// with a peer's NICs of the same group.
#[pyclass(module = "spinlane", frozen)]
pub struct Nic(pub(super) crate::Nic);

#[pymethods]
impl Nic {
    #[new]
    #[pyo3(signature = (select = Text("auto".into()), *, core = None, idle = None, group = None), text_signature = "(select='auto', *, core=None, idle=None, group=None)")]
    fn new(
        select: Text,
        core: Option<&Bound<'_, PyAny>>,
        idle: Option<Text>,
        group: Option<Text>,
    ) -> PyResult<Self> {
        let mut nic = crate::Nic::select(&select.0)?;
        if let Some(core) = core {
            let cores = match len_of(core) {
                Ok(_) => integers::at_most(MAX_LISTED, core, "core")?,
                Err(_) => vec![number::<u32>(core)?],
            };
            nic = nic.cores(cores.into_iter().map(|core| core as usize));
        }
        if let Some(idle) = idle {
            nic = nic.idle(idle.0.parse()?);
        }
        Ok(Self(group.iter().fold(nic, |nic, group| nic.group(&group.0))))
    }

    fn __repr__(&self) -> String {
        format!("<spinlane.Nic {}>", self.0)
    }
}

/// The builder for the keyword arguments of `Engine`.
pub fn builder(
    nics: Option<&Bound<'_, PyAny>>,
    settings: Option<&Bound<'_, PyDict>>,
) -> PyResult<Builder> {
    let mut builder = crate::Engine::builder();
    for (key, value) in settings.into_iter().flatten() {
        builder = set(builder, &key.extract::<Text>()?.0, &value)?;
    }
    let nics = nics.map(|nics| items(nics, "nics", MAX_LISTED, instance::<Nic>)).transpose()?;
    Ok(nics.iter().flatten().map(|nic| nic.get().0.clone()).fold(builder, Builder::nic))
}

fn set(builder: Builder, key: &str, value: &Bound<'_, PyAny>) -> PyResult<Builder> {
    let text_of = |value: &Bound<'_, PyAny>| {
        check_len(key, len_of(value).unwrap_or(0), MAX_TEXT_LEN, "characters or items")?;
        Ok(value.str()?.extract::<Text>()?.0)
    };
    let text = match key {
        _ if value.is_none() => return Ok(builder),
        "drive" => return Err(ConfigError::new_err("from Python, the drive is always `thread`")),
        "config" => {
            text_of(value)?;
            return Ok(builder.config_file(value.extract::<std::path::PathBuf>()?));
        }
        "secret" if is_bytes(value) => {
            let secret = content(value, |len| check_len(key, len, MAX_TEXT_LEN, "bytes"))?;
            return Ok(builder.secret(&*secret));
        }
        _ if value.is_instance_of::<PyBool>() => value.is_truthy()?.to_string(),
        _ if value.is_instance_of::<PyList>() || value.is_instance_of::<PyTuple>() => {
            items(value, key, MAX_LISTED, text_of)?.join(",")
        }
        _ => text_of(value)?,
    };
    Ok(builder.set(key, &text)?)
}
