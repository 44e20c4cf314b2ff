//! Policies as Python names them, and the functions that need no job.

use std::ffi::OsString;
use std::path::PathBuf;

use bucketline::adapter::collectives::{MAX_RANKS, Pending};
use bucketline::adapter::{self, library, select};
use bucketline::adapter::{DType, Device, Layout, Parameter, Selected, Selection, World, rehearse, try_reduction};
use pyo3::exceptions::PyRuntimeError;
use pyo3::prelude::*;
use pyo3::types::PyString;
use serde::Deserialize;
use serde_json::{Value, json};

use crate::waiting::blocking;

/// The fields of the package's `Policy`.
#[derive(FromPyObject)]
pub struct Policy {
    #[pyo3(attribute("_source"))]
    source: PathBuf,
    #[pyo3(attribute("_config_json"))]
    config: String,
}

impl Policy {
    pub fn select(&self) -> Result<Selected, String> {
        select(&self.source, &self.config)
    }
}

pub fn selection(bucketing: Option<&Policy>, reduction: Option<&Policy>) -> Result<Selection, String> {
    let find = |policy: Option<&Policy>| policy.map(Policy::select).transpose();
    match (bucketing, reduction) {
        (None, None) => Err("rank 0 must give a policy for bucketing, for reduction, or for both".into()),
        _ => Ok(Selection { bucketing: find(bucketing)?, reduction: find(reduction)? }),
    }
}

#[pyfunction]
pub fn set_compiler(command: Vec<OsString>) {
    adapter::set_compiler(command);
}

/// The body of the child process that compiles a component. Returns its exit status.
#[pyfunction]
pub fn compiler_main(py: Python<'_>) -> i32 {
    py.detach(adapter::compiler_main)
}

#[derive(Deserialize)]
struct SampleParameter {
    name: String,
    shape: Vec<usize>,
    dtype: DType,
    layout: Layout,
}

/// Tries a policy against a list of parameters, beside the default one for the other role. Returns JSON.
#[pyfunction]
pub fn check_policy(
    py: Python<'_>,
    source: PathBuf,
    config_json: String,
    parameters_json: String,
    ranks: usize,
) -> PyResult<String> {
    let policy = Policy { source, config: config_json };
    blocking(py, || Pending::spawn(move || check(&policy, &parameters_json, ranks))?.take())?
        .map_err(PyRuntimeError::new_err)
}

fn check(policy: &Policy, parameters_json: &str, ranks: usize) -> Result<String, String> {
    if !(1..=MAX_RANKS).contains(&ranks) {
        return Err(format!("the number of ranks must be from 1 to {MAX_RANKS}, not {ranks}"));
    }
    let entries: Vec<Value> = serde_json::from_str(parameters_json).map_err(|error| error.to_string())?;
    // One by one, since a place in this text is none in the user's file.
    let read = |(index, entry)| {
        serde_json::from_value(entry)
            .map_err(|error| format!("entry {index} of the model's list is not valid: {error}"))
    };
    let sample: Vec<SampleParameter> = entries.into_iter().enumerate().map(read).collect::<Result<_, _>>()?;
    let declare = |SampleParameter { name, shape, dtype, layout }| Parameter {
        name,
        shape,
        dtype,
        device: Device::Cpu,
        layout,
        trainable: true,
    };

    let (chosen, library) = (select(&policy.source, &policy.config)?, library());
    let info = library.describe(&chosen.component).map_err(|refusal| refusal.to_string())?;
    let default = |name: &str| select(name.as_ref(), "{}");
    let (bucketing, reduction) =
        if info.world == World::Bucketing { (chosen, default("mean")?) } else { (default("size-cap")?, chosen) };
    let selection = Selection { bucketing: Some(bucketing), reduction: Some(reduction) };
    let model: Vec<_> = sample.into_iter().map(declare).collect();
    let monitor = rehearse(&*library, selection, model.clone(), ranks).map_err(|refusal| refusal.to_string())?;
    let config = serde_json::from_str(&policy.config).map_err(|error| error.to_string())?;
    let trial =
        if info.world == World::Bucketing { None } else { try_reduction(&policy.source, &config, &model, ranks)? };
    Ok(json!({ "policy": info, "plan": monitor.plan(), "log": monitor.log(), "trial": trial }).to_string())
}

/// A remark to put after `given` in an error; empty if no name is close.
#[pyfunction]
pub fn did_you_mean(given: &Bound<'_, PyString>, names: Vec<String>) -> String {
    // An argument on the command line need not be UTF-8.
    adapter::did_you_mean(&given.to_string_lossy(), names.iter().map(String::as_str), '\'')
}
