//! What the package says of each of the backend's collectives, besides its tensors.

use bucketline::adapter::collectives::Op;
use bucketline::adapter::collectives::{Call, Channel, Result};
use pyo3::exceptions::PyValueError;
use pyo3::intern;
use pyo3::prelude::*;
use pyo3::types::PyString;

use crate::waiting::duration;

pub struct Request {
    pub name: String,
    /// What else the ranks must agree on.
    about: String,
    pub is_background: bool,
    /// In place of the group's.
    timeout_s: Option<f64>,
}

impl FromPyObject<'_, '_> for Request {
    type Error = PyErr;

    fn extract(tuple: Borrowed<'_, '_, PyAny>) -> PyResult<Self> {
        tuple.extract().map(|(name, about, is_background, timeout_s)| Self { name, about, is_background, timeout_s })
    }
}

impl Request {
    /// `collective`, under this name and timeout.
    pub fn job<T, C: FnOnce(&mut Channel, Call<'_>) -> Result<T>>(
        self,
        collective: C,
    ) -> PyResult<impl FnOnce(&mut Channel) -> Result<T>> {
        let timeout = self.timeout_s.map(duration).transpose()?;
        Ok(move |channel: &mut Channel| {
            let call = Call { name: &self.name, about: &self.about };
            match timeout {
                Some(timeout) => channel.with_timeout(timeout, |channel| collective(channel, call)),
                None => collective(channel, call),
            }
        })
    }
}

/// The name of the operation, if PyTorch's `options` are those of a call that blocks, and has neither a factor nor a timeout
/// of its own. `op_names` has the names by their operations' hashes.
pub fn usual_op<'py>(
    options: &Bound<'py, PyAny>,
    op_names: &Bound<'py, PyAny>,
) -> PyResult<Option<Bound<'py, PyString>>> {
    let py = options.py();
    if options.getattr_opt(intern!(py, "asyncOp"))?.map_or(Ok(true), |is_async| is_async.is_truthy())? {
        return Ok(None);
    }
    // PyTorch marks an unset timeout by a negative one.
    let days: i64 = options.getattr(intern!(py, "timeout"))?.getattr(intern!(py, "days"))?.extract()?;
    let name: Bound<'py, PyString> =
        op_names.get_item(options.getattr(intern!(py, "reduceOp"))?.hash()?)?.cast_into()?;
    Ok((days < 0 && name != "premul_sum").then_some(name))
}

/// The operation that PyTorch's `ReduceOp` has this name for, in a group of `size`.
pub fn op_named(name: &str, size: usize) -> PyResult<Op> {
    let all = [Op::Sum, Op::mean_of(size), Op::Product, Op::Min, Op::Max, Op::And, Op::Or, Op::Xor];
    let unknown = || PyValueError::new_err(format!("bucketline has no reduction {name}"));
    all.into_iter().find(|op| op.name() == name).ok_or_else(unknown)
}
