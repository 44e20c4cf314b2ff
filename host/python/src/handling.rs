//! Decides, when backward begins, how each dense result on the CPU will become its gradient.

use bucketline::internal::collectives::Lease;
use pyo3::prelude::*;

use crate::gradients::Slot;

/// Below this, copying a result costs less than making a new tensor of it.
const REBIND_BYTES: usize = 32 << 10;

pub enum Handling {
    /// The result is copied into the gradient, which the user may hold.
    Copy,
    /// It becomes a new tensor.
    Rebind,
    /// The gradient becomes this view of its bucket as soon as it has been copied there. Autograd's own tensor is then
    /// freed, and its memory serves the next gradient without a page fault.
    MoveInto(Py<PyAny>),
}

/// `place_of` gives that of a parameter in its bucket, if the gradient can lie there. `is_kept` says whether the
/// user keeps its gradients.
pub fn choose(
    py: Python<'_>,
    slots: &[Slot],
    in_place: bool,
    place_of: impl Fn(usize) -> Option<Lease>,
    is_kept: impl Fn(usize) -> bool,
) -> PyResult<Vec<Handling>> {
    // A small block that stays between two large ones keeps glibc from reusing those. So where the large gradients are
    // what counts the small ones move too, and all views are made ahead.
    let all_move = slots.iter().map(Slot::bytes).sum::<usize>() >= slots.len() * REBIND_BYTES;
    let handling = |(index, slot): (usize, &Slot)| {
        let is_large = slot.bytes() >= REBIND_BYTES;
        let is_fresh = (is_large || all_move) && slot.device.is_none() && !is_kept(index) && slot.grad(py)?.is_none();
        Ok(match is_fresh.then(|| place_of(index)).flatten() {
            Some(lease) => Handling::MoveInto(slot.view_of(py, lease)?.unbind()),
            None if in_place || is_fresh && is_large => Handling::Rebind,
            None => Handling::Copy,
        })
    };
    slots.iter().enumerate().map(handling).collect()
}
