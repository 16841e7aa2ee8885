//! Reading lists and arrays of integers with no Python work for each. It runs under the GIL.

#![allow(unsafe_code)]

use std::fmt::Display;

use pyo3::buffer::{ElementType, PyUntypedBuffer};
use pyo3::exceptions::{PyOverflowError, PyTypeError};
use pyo3::ffi;
use pyo3::prelude::*;
use pyo3::types::{PyList, PyRange, PyTuple};

use super::arguments::{check_len, len_of, room_for, wrong_type};
use super::errors::InputError;

/// As many pages or ranges as a plan can list.
const MAX_LISTED: usize = 1 << 26;

/// An unsigned integer that any of Python's can be checked against.
pub trait Unsigned: TryFrom<u64> + TryFrom<i64> + Default {}

impl Unsigned for u32 {}
impl Unsigned for u64 {}

/// The integers of a list, a tuple, a range, a tensor or a buffer, which is called `name`.
pub fn flat<T: Unsigned>(object: &Bound<'_, PyAny>, name: &str) -> PyResult<Vec<T>> {
    at_most(MAX_LISTED, object, name)
}

/// As [`flat`], in the memory of an empty vector if that is large enough.
pub fn flat_in(spare: Vec<u64>, object: &Bound<'_, PyAny>, name: &str) -> PyResult<Vec<u64>> {
    read(spare, MAX_LISTED, object, name)
}

/// As [`flat`], with a lower limit.
pub fn at_most<T: Unsigned>(
    limit: usize,
    object: &Bound<'_, PyAny>,
    name: &str,
) -> PyResult<Vec<T>> {
    read(Vec::new(), limit, object, name)
}

fn room_in<T>(spare: Vec<T>, len: usize, name: &str) -> PyResult<Vec<T>> {
    if spare.capacity() >= len { Ok(spare) } else { room_for(len, name) }
}

fn read<T: Unsigned>(
    spare: Vec<T>,
    limit: usize,
    object: &Bound<'_, PyAny>,
    name: &str,
) -> PyResult<Vec<T>> {
    // Before a tensor is copied to the host. What has no length is refused below.
    let len = len_of(object).unwrap_or(0);
    check_len(name, len, limit, "numbers")?;
    if is_listed(object) {
        let mut all = room_in(spare, len, name)?;
        if let Ok(list) = object.cast_exact::<PyList>() {
            all.extend((0..len).map_while(|at| T::try_from(plain_item(list, at)?).ok()));
            if all.len() == len {
                return Ok(all);
            }
            all.clear();
        }
        for item in object.try_iter()?.take(len) {
            all.push(one(&item?, name)?);
        }
        return Ok(all);
    }
    let buffer = buffer(object, limit)?;
    match buffer.shape() {
        &[len] => {
            check_len(name, len, limit, "numbers").and_then(|()| from_buffer(spare, &buffer, name))
        }
        shape => Err(InputError::new_err(format!("{name} has shape {shape:?}, and must be flat"))),
    }
}

/// As [`flat`], for N rows of 3, one row after the other.
pub fn triples(object: &Bound<'_, PyAny>, name: &str) -> PyResult<Vec<u64>> {
    let misshapen = |what: String| InputError::new_err(format!("{name} must be N x 3, {what}"));
    let rows = len_of(object).unwrap_or(0);
    check_len(name, rows, MAX_LISTED, "rows")?;
    if is_listed(object) {
        let mut all = room_for(3 * rows, name)?;
        for row in object.try_iter()?.take(rows) {
            let row = row?;
            match len_of(&row) {
                Ok(len) if len != 3 => return Err(misshapen(format!("and has a row of {len}"))),
                _ => all.extend(at_most::<u64>(3, &row, name)?),
            }
        }
        return Ok(all);
    }
    let buffer = buffer(object, 3 * rows)?;
    match buffer.shape() {
        &[rows, 3] => check_len(name, rows, MAX_LISTED, "rows")
            .and_then(|()| from_buffer(Vec::new(), &buffer, name)),
        shape => Err(misshapen(format!("and has shape {shape:?}"))),
    }
}

fn is_listed(object: &Bound<'_, PyAny>) -> bool {
    object.is_instance_of::<PyList>()
        || object.is_instance_of::<PyTuple>()
        || object.is_instance_of::<PyRange>()
}

/// An item that is an `int` below 2**64 - 1. PyO3's way counts references, and copies an address
/// byte by byte.
#[inline]
fn plain_item(list: &Bound<'_, PyList>, at: usize) -> Option<u64> {
    // SAFETY: The GIL is held, and no Python code runs between borrowing the item and reading it.
    // The first call checks the index, and the second the pointer and the type.
    let value = unsafe { ffi::PyLong_AsSize_t(ffi::PyList_GetItem(list.as_ptr(), at as isize)) };
    if value == usize::MAX {
        drop(PyErr::take(list.py()));
        return None;
    }
    Some(value as u64)
}

fn one<T: Unsigned>(item: &Bound<'_, PyAny>, name: &str) -> PyResult<T> {
    match item.extract::<u64>() {
        Ok(value) => T::try_from(value).map_err(|_| out_of_range::<T>(name, value)),
        Err(error) if error.is_instance_of::<PyOverflowError>(item.py()) => {
            Err(out_of_range::<T>(name, item))
        }
        Err(_) => Err(wrong_type(&format!("an item of {name} is no integer: give an int"), item)),
    }
}

fn buffer(object: &Bound<'_, PyAny>, limit: usize) -> PyResult<PyUntypedBuffer> {
    PyUntypedBuffer::get(object).or_else(|_| {
        let foreign = object.py().import("spinlane._foreign")?;
        PyUntypedBuffer::get(&foreign.call_method1("integer_buffer", (object, limit))?)
    })
}

fn from_buffer<T: Unsigned>(
    spare: Vec<T>,
    buffer: &PyUntypedBuffer,
    name: &str,
) -> PyResult<Vec<T>> {
    use ElementType::{SignedInteger, UnsignedInteger};
    let format = buffer.format();
    let is_big_endian = matches!(format.to_bytes(), [b'>' | b'!', ..]);
    match (ElementType::from_format(format), buffer.item_size()) {
        _ if is_big_endian => Err(PyTypeError::new_err(format!("{name} is big-endian"))),
        _ if buffer.suboffsets().is_some() => {
            Err(PyTypeError::new_err(format!("{name} is an array of pointers; copy it")))
        }
        (SignedInteger { .. }, 1) => convert::<i8, i64, T>(spare, buffer, name),
        (SignedInteger { .. }, 2) => convert::<i16, i64, T>(spare, buffer, name),
        (SignedInteger { .. }, 4) => convert::<i32, i64, T>(spare, buffer, name),
        (SignedInteger { .. }, 8) => convert::<i64, i64, T>(spare, buffer, name),
        (UnsignedInteger { .. }, 1) => convert::<u8, u64, T>(spare, buffer, name),
        (UnsignedInteger { .. }, 2) => convert::<u16, u64, T>(spare, buffer, name),
        (UnsignedInteger { .. }, 4) => convert::<u32, u64, T>(spare, buffer, name),
        (UnsignedInteger { .. }, 8) => convert::<u64, u64, T>(spare, buffer, name),
        _ => Err(PyTypeError::new_err(format!(
            "{name} must hold integers, and its elements have the format {format:?}"
        ))),
    }
}

/// The buffer has one or two dimensions, and its elements are `Item`s.
fn convert<Item: Into<Wide>, Wide: Copy + Display, T: Unsigned + TryFrom<Wide>>(
    spare: Vec<T>,
    buffer: &PyUntypedBuffer,
    name: &str,
) -> PyResult<Vec<T>> {
    let (mut all, mut bad) = (room_in(spare, buffer.item_count(), name)?, None);
    let first = buffer.buf_ptr().cast::<Item>();
    // With no early exit, the length is known and the loop is tight.
    let mut one = |offset: isize| {
        // SAFETY: `buffer` holds an item at each offset below, and no reference to it is made.
        let wide: Wide = unsafe { first.byte_offset(offset).read_unaligned() }.into();
        T::try_from(wide).inspect_err(|_| bad = Some(wide)).unwrap_or_default()
    };
    if buffer.is_c_contiguous() {
        all.extend((0..buffer.item_count()).map(|at| one((at * size_of::<Item>()) as isize)));
    } else {
        let (shape, strides) = (buffer.shape(), buffer.strides());
        let (columns, step) = (*shape.get(1).unwrap_or(&1), *strides.get(1).unwrap_or(&0));
        for row in 0..shape[0] as isize {
            all.extend((0..columns as isize).map(|column| one(row * strides[0] + column * step)));
        }
    }
    bad.map_or(Ok(all), |bad| Err(out_of_range::<T>(name, bad)))
}

fn out_of_range<T>(name: &str, value: impl Display) -> PyErr {
    let bits = 8 * size_of::<T>();
    InputError::new_err(format!("{name} holds {value}, which is not from 0 to 2**{bits} - 1"))
}
