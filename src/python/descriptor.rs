//! Descriptors. They are plain values.

use pyo3::prelude::*;
use pyo3::types::{PyString, PyType};

use super::arguments::{MAX_TEXT_LEN, content, is_bytes, wrong_type};
use super::errors::DescriptorError;

/// What a peer needs in order to use a grant. Send it there by any means.
///
/// It pickles, and Descriptor(bytes(d)) and Descriptor(str(d)) both equal d.
#[pyclass(module = "spinlane", frozen, eq)]
#[derive(PartialEq)]
pub struct Descriptor(pub(super) crate::Descriptor);

#[pymethods]
impl Descriptor {
    #[new]
    fn new(data: &Bound<'_, PyAny>) -> PyResult<Self> {
        if !is_bytes(data) && !data.is_instance_of::<PyString>() {
            return Err(wrong_type("give the str or the bytes of a descriptor", data));
        }
        if data.len()? > MAX_TEXT_LEN {
            return Err(DescriptorError::new_err(format!("no descriptor is {} long", data.len()?)));
        }
        Ok(Self(match data.cast::<PyString>() {
            Ok(text) => text.to_str()?.parse()?,
            Err(_) => crate::Descriptor::from_bytes(&content(data, |_| Ok(()))?)?,
        }))
    }

    fn __bytes__(&self) -> Vec<u8> {
        self.0.to_bytes()
    }

    fn __str__(&self) -> String {
        self.0.to_string()
    }

    fn __repr__(&self) -> String {
        format!("<spinlane.{:?}>", self.0)
    }

    fn __reduce__<'py>(&self, py: Python<'py>) -> (Bound<'py, PyType>, (Vec<u8>,)) {
        (py.get_type::<Self>(), (self.0.to_bytes(),))
    }
}
