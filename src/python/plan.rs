//! Plans. They are immutable, so any thread may use them.

use pyo3::prelude::*;

use super::arguments::{number, wrong_type};
use super::errors::InputError;
use super::integers;
use crate::Pages;

/// A number for the source and one for the destination.
fn sides(object: &Bound<'_, PyAny>) -> PyResult<Option<(u64, u64)>> {
    let wrong = |_| wrong_type("give a tuple of bytes: (source, destination)", object);
    let sides: Option<(Bound<'_, PyAny>, Bound<'_, PyAny>)> = object.extract().map_err(wrong)?;
    sides.map(|(source, destination)| Ok((number(&source)?, number(&destination)?))).transpose()
}

/// Many pieces to copy from a source to a destination, as one operation.
///
/// Offsets count from the start of each side, whichever of them is remote. Submitting a plan costs
/// the same whatever its length.
#[pyclass(module = "spinlane", frozen)]
pub struct Plan(pub(super) crate::Plan);

#[pymethods]
impl Plan {
    /// Copies page source[i] to page destination[i].
    ///
    /// Each is a list, an array or a tensor of integers. `strides` is the bytes from one page's
    /// start to the next, and `layer_strides` from one layer's, as (source, destination).
    #[staticmethod]
    #[pyo3(signature = (page_bytes, source, destination, *, strides = None, layers = 1, layer_strides = None))]
    fn pages(
        #[pyo3(from_py_with = number)] page_bytes: u64,
        source: &Bound<'_, PyAny>,
        destination: &Bound<'_, PyAny>,
        #[pyo3(from_py_with = sides)] strides: Option<(u64, u64)>,
        #[pyo3(from_py_with = number)] layers: u32,
        #[pyo3(from_py_with = sides)] layer_strides: Option<(u64, u64)>,
    ) -> PyResult<Self> {
        if layers > 1 && layer_strides.is_none() {
            return Err(InputError::new_err("a plan of several layers needs layer_strides"));
        }
        let strides = strides.unwrap_or((page_bytes, page_bytes));
        let layer_strides = layer_strides.unwrap_or_default();
        let pages = Pages::new(page_bytes).strides(strides.0, strides.1);
        let pages = pages.layers(layers, layer_strides.0, layer_strides.1);
        let source = integers::flat(source, "source")?;
        Ok(Self(pages.plan(&source, &integers::flat(destination, "destination")?)?))
    }

    /// Copies each row of an N x 3 array: (source offset, destination offset, length), in bytes.
    #[staticmethod]
    fn ranges(ranges: &Bound<'_, PyAny>) -> PyResult<Self> {
        let all = integers::triples(ranges, "ranges")?;
        Ok(Self(crate::Plan::ranges(all.chunks_exact(3).map(|row| (row[0], row[1], row[2])))?))
    }

    /// The part of this plan in the layers from `start` up to `stop`. It shares the page numbers.
    fn layers(
        &self,
        #[pyo3(from_py_with = number)] start: u32,
        #[pyo3(from_py_with = number)] stop: u32,
    ) -> PyResult<Self> {
        Ok(Self(self.0.layers(start..stop)?))
    }

    /// How many bytes the plan moves.
    #[getter]
    fn nbytes(&self) -> u64 {
        self.0.bytes()
    }

    fn __repr__(&self) -> String {
        format!("<spinlane.{:?}>", self.0)
    }
}
