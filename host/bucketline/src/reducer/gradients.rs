//! The trainer's buffers that a step has borrowed.

use super::lease::result_bytes;
use crate::Element;
use crate::adapter::{self, Coo, Gradient, Layout, Parameter, Reduced, Trainer, Visitor};

/// A vector of any element type.
pub trait Values: Send {
    fn bytes(&self) -> &[u8];
    fn assign(&mut self, bytes: &[u8]);
}

impl<T: bytemuck::Pod + Send> Values for Vec<T> {
    fn bytes(&self) -> &[u8] {
        bytemuck::cast_slice(self)
    }

    fn assign(&mut self, bytes: &[u8]) {
        self.resize(bytes.len() / size_of::<T>(), T::zeroed());
        bytemuck::cast_slice_mut(self).copy_from_slice(bytes);
    }
}

/// Room for a mean that there may not be, of any element type.
pub trait Vacancy: Send {
    fn fill(&mut self, bytes: Option<&[u8]>);
}

impl<T: Element> Vacancy for Option<Vec<T>> {
    fn fill(&mut self, bytes: Option<&[u8]>) {
        match bytes {
            Some(bytes) => self.get_or_insert_default().assign(bytes),
            None => *self = None,
        }
    }
}

/// What the trainer has reported for a parameter.
pub enum Held<'a> {
    Dense(&'a mut [u8]),
    Sparse { rows: &'a mut Vec<i64>, values: &'a mut dyn Values },
    Unused(&'a mut dyn Vacancy),
}

impl Held<'_> {
    pub fn layout(&self) -> Layout {
        if matches!(self, Self::Sparse { .. }) { Layout::Sparse } else { Layout::Dense }
    }

    /// Checks it against a parameter of its type and layout.
    pub fn check(&self, Parameter { shape, dtype, .. }: &Parameter) -> Result<(), String> {
        let (bytes, needed) = match self {
            Self::Unused(_) => return Ok(()),
            Self::Dense(bytes) => (&**bytes, shape.clone()),
            Self::Sparse { rows, values } => {
                if let Some(row) = rows.iter().find(|&&row| !usize::try_from(row).is_ok_and(|row| row < shape[0])) {
                    return Err(format!("row {row} is not among the table's {} rows", shape[0]));
                }
                (values.bytes(), [&[rows.len()], &shape[1..]].concat())
            }
        };
        let count = bytes.len() / dtype.size();
        let fits = needed.iter().try_fold(1_usize, |all, &length| all.checked_mul(length)) == Some(count);
        if fits { Ok(()) } else { Err(format!("it has {count} values, which do not make the shape {needed:?}")) }
    }

    pub fn view<'a>(&'a self, Parameter { shape, dtype, .. }: &'a Parameter) -> Option<Gradient<'a>> {
        match self {
            Self::Dense(bytes) => Some(Gradient::Dense(bytes)),
            Self::Sparse { rows, values } => {
                let (dtype, count, values) = (*dtype, rows.len(), values.bytes());
                Some(Gradient::Sparse(Coo { dtype, shape, sparse_dims: 1, count, indices: rows, values }))
            }
            Self::Unused(_) => None,
        }
    }

    /// Takes the parameter's result, which it has if any rank had a gradient. `total` replaces a dense one.
    pub fn take(self, result: Option<Reduced>, total: Option<&[u8]>) -> Result<(), String> {
        match (self, result) {
            (Self::Dense(bytes), Some(Reduced::Dense(lease))) => {
                bytes.copy_from_slice(total.unwrap_or(result_bytes(&lease)))
            }
            (Self::Sparse { rows, values }, Some(Reduced::Sparse(table))) => {
                rows.assign(&table.indices);
                values.assign(&table.values);
            }
            (Self::Unused(mean), Some(Reduced::Dense(lease))) => mean.fill(Some(total.unwrap_or(result_bytes(&lease)))),
            (Self::Unused(mean), None) => mean.fill(None),
            _ => return Err("internal error in bucketline, please report it: a gradient got no fitting result".into()),
        }
        Ok(())
    }
}

/// One entry of `held` for each of `parameters`.
pub struct Reported<'a, 'b> {
    pub parameters: &'a [Parameter],
    pub held: &'a [Option<Held<'b>>],
}

impl Trainer for Reported<'_, '_> {
    // No sparse gradient is asked for as a dense one, since each parameter has one layout on all ranks.
    fn read(&mut self, wanted: &[usize], _densify: bool, visit: &mut Visitor<'_>) -> adapter::Result<()> {
        wanted
            .iter()
            .try_for_each(|&at| visit(at, self.held[at].as_ref().and_then(|held| held.view(&self.parameters[at]))))
    }
}
