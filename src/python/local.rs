//! Copies and reductions between two regions of this process. Any thread may run them.

use pyo3::exceptions::PyTypeError;
use pyo3::prelude::*;

use super::arguments::{Text, wrong_type};
use super::holds::Brings;
use super::options::After;
use super::patience::blocking;
use super::plan::Plan;
use super::region::Region;
use crate::{Element, LocalCopy, Reduce};

fn reduction(reduce: &Text, dtype: &Bound<'_, PyAny>) -> PyResult<(Reduce, Element)> {
    let name = dtype.py().import("spinlane._foreign")?.call_method1("element", (dtype,))?;
    Ok((reduce.0.parse()?, name.extract::<Text>()?.0.parse()?))
}

pub fn optional_reduction(
    reduce: Option<Text>,
    dtype: Option<&Bound<'_, PyAny>>,
) -> PyResult<Option<(Reduce, Element)>> {
    match (reduce, dtype) {
        (Some(reduce), Some(dtype)) => reduction(&reduce, dtype).map(Some),
        (None, None) => Ok(None),
        _ => Err(PyTypeError::new_err("give both or neither, as in reduce=\"sum\", dtype=\"f32\"")),
    }
}

fn region<'a>(object: &'a Bound<'_, PyAny>) -> PyResult<&'a Region> {
    let wrong = |_| wrong_type("give a Region, as from engine.register(memory)", object);
    Ok(object.cast::<Region>().map_err(wrong)?.get())
}

fn run(
    py: Python<'_>,
    regions: [&Region; 2],
    after: Option<After>,
    copy: LocalCopy<'_>,
) -> PyResult<()> {
    let [source, destination] = regions;
    if after.is_none()
        && source.gpu().is_some()
        && source.gpu() == destination.gpu()
        && let Some(stream) = source.follows().current_stream(py)?
        && Some(stream) == destination.follows().current_stream(py)?
    {
        return blocking(py, None, |_| Ok(copy.run_on(stream)?));
    }
    let point = |region: &Region| {
        After::or_current(py, after.clone(), region.follows(), (None, Brings::Nothing))
    };
    let points = [point(source)?, point(destination)?];
    blocking(py, None, |patience| {
        points.iter().try_for_each(|point| point.wait(patience))?;
        Ok(copy.run()?)
    })
}

/// Copies one Region to another that is as long, or the pieces of a plan. It needs no peer.
///
/// Within one GPU it goes into the current stream, like a kernel, and returns at once. Otherwise,
/// or with `after`, it waits for the current stream or for that, and returns when it is done.
#[pyfunction]
#[pyo3(signature = (source, destination, plan = None, *, after = None))]
pub fn copy(
    source: &Bound<'_, PyAny>,
    destination: &Bound<'_, PyAny>,
    plan: Option<&Plan>,
    after: Option<After>,
) -> PyResult<()> {
    let regions = [region(source)?, region(destination)?];
    let parts = [regions[0].part()?, regions[1].part()?];
    let [from, to] = [parts[0].slice(), parts[1].slice()];
    let copy = plan.map_or(LocalCopy::new(from, to), |plan| LocalCopy::plan(from, to, &plan.0));
    run(source.py(), regions, after, copy)
}

/// Combines each element of `source` into the same one of `destination`, in the order of copy.
///
/// `reduce` is "sum", "product", "min" or "max". `dtype` is a PyTorch or NumPy type, or one of "f32",
/// "f64", "f16", "bf16", "i8", "i32", "i64", "u8", "u32" and "u64".
#[pyfunction]
#[pyo3(signature = (source, destination, reduce, dtype, *, after = None))]
pub fn reduce(
    source: &Bound<'_, PyAny>,
    destination: &Bound<'_, PyAny>,
    reduce: Text,
    dtype: &Bound<'_, PyAny>,
    after: Option<After>,
) -> PyResult<()> {
    let (regions, (how, element)) =
        ([region(source)?, region(destination)?], reduction(&reduce, dtype)?);
    let parts = [regions[0].part()?, regions[1].part()?];
    run(
        source.py(),
        regions,
        after,
        LocalCopy::reduce(parts[0].slice(), parts[1].slice(), how, element),
    )
}
