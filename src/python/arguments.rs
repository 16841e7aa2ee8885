//! Reading arguments, so that a wrong one says what is wanted and a huge one costs nothing. It runs
//! under the GIL.

use std::any::type_name;

use pyo3::exceptions::{PyOverflowError, PyTypeError};
use pyo3::prelude::*;
use pyo3::pybacked::PyBackedBytes;
use pyo3::types::{PyByteArray, PyBytes, PyMemoryView, PyString};

use super::errors::{InputError, LimitError};

/// No name, address, setting or descriptor is longer.
pub const MAX_TEXT_LEN: usize = 1 << 16;

/// Reads "`wanted`, not a list".
pub fn wrong_type(wanted: &str, given: &Bound<'_, PyAny>) -> PyErr {
    let kind = given.get_type().name().map(|name| name.to_string()).unwrap_or_default();
    PyTypeError::new_err(format!("{wanted}, not an object of type {kind}"))
}

/// Refuses more than `limit` of what `name` has.
pub fn check_len(name: &str, len: usize, limit: usize, unit: &str) -> PyResult<()> {
    if len <= limit {
        return Ok(());
    }
    Err(LimitError::new_err(format!("{name} has {len} {unit}, and may have at most {limit}")))
}

/// The length of an object, which for a range can be more than Python counts.
pub fn len_of(object: &Bound<'_, PyAny>) -> PyResult<usize> {
    match object.len() {
        Err(error) if error.is_instance_of::<PyOverflowError>(object.py()) => Ok(usize::MAX),
        len => len,
    }
}

/// An empty vector with room for `len` items of `name`.
pub fn room_for<T>(len: usize, name: &str) -> PyResult<Vec<T>> {
    let mut items = Vec::new();
    items.try_reserve_exact(len).map_err(|_| {
        LimitError::new_err(format!("there is not enough memory for the {len} items of {name}"))
    })?;
    Ok(items)
}

/// A count, an offset or any other unsigned integer.
pub fn number<T: TryFrom<u64>>(object: &Bound<'_, PyAny>) -> PyResult<T> {
    let out_of_range = || {
        let bits = 8 * size_of::<T>();
        InputError::new_err(format!("give a number from 0 to 2**{bits} - 1, not {object}"))
    };
    match object.extract::<u64>() {
        Ok(value) => T::try_from(value).map_err(|_| out_of_range()),
        Err(error) if error.is_instance_of::<PyOverflowError>(object.py()) => Err(out_of_range()),
        Err(_) => Err(wrong_type("give an integer", object)),
    }
}

pub fn optional_number<T: TryFrom<u64>>(object: &Bound<'_, PyAny>) -> PyResult<Option<T>> {
    (!object.is_none()).then(|| number(object)).transpose()
}

/// A string of at most [`MAX_TEXT_LEN`] characters.
pub struct Text(pub String);

impl FromPyObject<'_, '_> for Text {
    type Error = PyErr;

    fn extract(object: Borrowed<'_, '_, PyAny>) -> PyResult<Self> {
        let text = object.cast::<PyString>().map_err(|_| wrong_type("give a str", &object))?;
        check_len("the string", text.len()?, MAX_TEXT_LEN, "characters")?;
        Ok(Self(text.to_str()?.to_owned()))
    }
}

/// The items of a list, or of anything else that has a length, which is called `name`.
pub fn items<'py, T>(
    object: &Bound<'py, PyAny>,
    name: &str,
    limit: usize,
    read: impl Fn(&Bound<'py, PyAny>) -> PyResult<T>,
) -> PyResult<Vec<T>> {
    let len = len_of(object).ok().filter(|_| !object.is_instance_of::<PyString>());
    let len = len.ok_or_else(|| wrong_type(&format!("give a list as {name}"), object))?;
    check_len(name, len, limit, "items")?;
    let mut items = room_for(len, name)?;
    for item in object.try_iter()?.take(len) {
        items.push(read(&item?)?);
    }
    Ok(items)
}

/// An object of one of our classes.
pub fn instance<T: pyo3::PyClass>(object: &Bound<'_, PyAny>) -> PyResult<Py<T>> {
    let name = type_name::<T>().rsplit(':').next().unwrap_or_default();
    let found = object.cast::<T>().map(|found| found.clone().unbind());
    found.map_err(|_| wrong_type(&format!("give a spinlane.{name}"), object))
}

/// The content of any buffer, which no other thread can change. Only `bytes` is not copied, and
/// `check` sees the length before that.
pub fn content(
    object: &Bound<'_, PyAny>,
    check: impl FnOnce(usize) -> PyResult<()>,
) -> PyResult<PyBackedBytes> {
    if let Ok(bytes) = object.cast::<PyBytes>() {
        return check(bytes.as_bytes().len()).map(|()| bytes.clone().into());
    }
    let view =
        PyMemoryView::from(object).map_err(|_| match object.is_instance_of::<PyString>() {
            true => wrong_type("give bytes, as from text.encode()", object),
            false => wrong_type("give bytes or another buffer, or register a tensor first", object),
        })?;
    check(view.getattr("nbytes")?.extract()?)?;
    Ok(view.call_method0("tobytes")?.cast_into::<PyBytes>()?.into())
}

/// Whether it is `bytes` or a `bytearray`.
pub fn is_bytes(object: &Bound<'_, PyAny>) -> bool {
    object.is_instance_of::<PyBytes>() || object.is_instance_of::<PyByteArray>()
}
