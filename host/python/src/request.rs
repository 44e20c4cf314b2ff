//! What the package says of each of the backend's collectives, besides its tensors.

use bucketline::adapter::collectives::Op;
use bucketline::adapter::collectives::{Call, Channel, Result};
use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;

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

/// The operation that PyTorch's `ReduceOp` has this name for, in a group of `size`.
pub fn op_named(name: &str, size: usize) -> PyResult<Op> {
    let all = [Op::Sum, Op::mean_of(size), Op::Product, Op::Min, Op::Max, Op::And, Op::Or, Op::Xor];
    let unknown = || PyValueError::new_err(format!("bucketline has no reduction {name}"));
    all.into_iter().find(|op| op.name() == name).ok_or_else(unknown)
}
