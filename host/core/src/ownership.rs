//! Decides whose memory a dense gradient lies in: the trainer's own, or its bucket's.

/// Below this, copying a result costs less than making a new tensor of it.
const LEAST_VIEW_BYTES: usize = 32 << 10;

/// Who owns the memory of a parameter's gradient in one step.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Owner {
    /// The result is copied into the gradient, which the user may hold.
    Trainer,
    /// The gradient becomes a view of its bucket when the step ends.
    BucketFromEnd,
    /// It becomes one as soon as it has been copied there. The trainer's tensor is then freed, and its memory serves
    /// the next gradient without a page fault.
    BucketFromArrival,
    /// The user has asked for views, so later backward passes add to the bucket itself.
    BucketAlways,
}

/// What the trainer does with a parameter's gradient.
#[derive(Clone, Copy)]
pub struct GradientUse {
    /// Another wrapper reads or writes it too.
    pub is_shared: bool,
    /// The user keeps it from step to step. As a view it would cost a new buffer each time.
    pub is_kept: bool,
}

/// Where a parameter stands in a step.
pub(crate) struct Place {
    pub bytes: usize,
    /// Of all the model's parameters.
    pub mean_bytes: usize,
    pub is_on_cpu: bool,
    pub wants_views: bool,
    /// Its bucket is summed where the gradients lie.
    pub is_in_place: bool,
    /// Its bucket is reduced only once backward has ended well on every rank, so nothing is redone from the gradient.
    pub is_held: bool,
}

/// `is_cleared` says whether the parameter has no gradient now. It is asked only where that matters.
pub(crate) fn owner<E>(
    place: &Place,
    GradientUse { is_shared, is_kept }: GradientUse,
    is_cleared: impl FnOnce() -> Result<bool, E>,
) -> Result<Owner, E> {
    let is_large = place.bytes >= LEAST_VIEW_BYTES;
    // A small block that stays between two large ones keeps glibc from reusing those. So where the large gradients are
    // what counts, the small ones move too.
    let is_worth_moving = is_large || place.mean_bytes >= LEAST_VIEW_BYTES;
    let is_new = is_worth_moving && place.is_on_cpu && !is_kept && is_cleared()?;
    Ok(if is_new && !is_shared && (place.is_in_place || place.is_held) {
        Owner::BucketFromArrival
    } else if place.is_in_place {
        Owner::BucketAlways
    } else if (place.wants_views && place.is_on_cpu) || (is_new && is_large) {
        Owner::BucketFromEnd
    } else {
        Owner::Trainer
    })
}
