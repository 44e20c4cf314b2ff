//! Loss scaling whose ranks reach one verdict a step.

use bucketline_core::scaler::Rule;
use bucketline_kernels::{Coo, DType, scale_and_check};
use serde::{Deserialize, Serialize};

use crate::element::dtype_of;
use crate::{Element, Error, Group};

const STATE_VERSION: u32 = 1;

/// Keeps small f16 gradients from vanishing, by the rule of PyTorch's `GradScaler`.
///
/// In each step, multiply the loss by [`scale`](Self::scale), pass every gradient to [`unscale`](Self::unscale), and
/// let the optimizer step only if [`update`](Self::update) returns true. Reduce the gradients while they are scaled,
/// in a [`Reducer::scaled_step`](crate::Reducer::scaled_step). Then widen those in f16 to f32 to unscale them.
///
/// ```no_run
/// # fn step(group: &bucketline::Group, gradient: &mut [f32]) -> Result<(), bucketline::Error> {
/// let mut scaler = bucketline::LossScaler::dynamic();
/// // Run backward on loss * scaler.scale(), and then:
/// scaler.unscale(gradient);
/// if scaler.update(group)? {
///     // No rank overflowed: apply the gradient.
/// }
/// # Ok(()) }
/// ```
#[derive(Clone, Debug)]
pub struct LossScaler {
    state: LossScalerState,
    overflowed: bool,
}

/// What a checkpoint keeps of a [`LossScaler`]. Its keys are those of PyTorch's `GradScaler.state_dict()`, and a
/// `version` that counts as 1 where it is absent.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct LossScalerState {
    #[serde(default = "first_version")]
    version: u32,
    scale: f32,
    growth_factor: f64,
    backoff_factor: f64,
    growth_interval: u32,
    #[serde(rename = "_growth_tracker")]
    clean_steps: u32,
}

fn first_version() -> u32 {
    1
}

impl LossScaler {
    /// Starts at 2^16, halves on overflow, and doubles after 2,000 clean steps.
    pub fn dynamic() -> Self {
        let (scale, growth_factor, backoff_factor, growth_interval) = (65536.0, 2.0, 0.5, 2000);
        let state = LossScalerState {
            version: STATE_VERSION,
            scale,
            growth_factor,
            backoff_factor,
            growth_interval,
            clean_steps: 0,
        };
        Self { state, overflowed: false }
    }

    /// Starts at `scale`, is multiplied by `backoff` on overflow, and by `growth` after `interval` clean steps.
    pub fn dynamic_with(scale: f32, growth: f64, backoff: f64, interval: u32) -> Result<Self, Error> {
        let state = Self::dynamic().state;
        Self::from_state(LossScalerState {
            scale,
            growth_factor: growth,
            backoff_factor: backoff,
            growth_interval: interval,
            ..state
        })
    }

    /// Stays at `scale`. A step that overflows is still skipped.
    pub fn fixed(scale: f32) -> Result<Self, Error> {
        Self::dynamic_with(scale, 1.0, 1.0, Self::dynamic().state.growth_interval)
    }

    /// Continues from a checkpoint.
    pub fn from_state(state: LossScalerState) -> Result<Self, Error> {
        let faults = [
            (state.version <= STATE_VERSION, "its state was saved by a later release of bucketline"),
            (state.scale > 0.0 && state.scale.is_finite(), "the scale must be positive and finite"),
            (state.growth_factor >= 1.0, "the growth factor must be at least 1"),
            (state.backoff_factor > 0.0 && state.backoff_factor <= 1.0, "the backoff factor must be in (0, 1]"),
            (state.growth_interval > 0, "the growth interval must be at least 1"),
        ];
        match faults.into_iter().find(|(holds, _)| !holds) {
            Some((_, fault)) => Err(Error::Invalid(format!("cannot make the loss scaler: {fault}"))),
            None => Ok(Self { state, overflowed: false }),
        }
    }

    /// What to save in a checkpoint.
    pub fn state(&self) -> LossScalerState {
        self.state.clone()
    }

    /// The factor for this step's loss.
    pub fn scale(&self) -> f32 {
        self.state.scale
    }

    /// Divides a dense gradient by the scale, and notes whether it overflowed.
    ///
    /// In f16 the small values would vanish after all, so a program that passes that type does not build:
    ///
    /// ```compile_fail,E0080
    /// bucketline::LossScaler::dynamic().unscale(&mut [half::f16::ONE]);
    /// ```
    pub fn unscale<T: Element>(&mut self, gradient: &mut [T]) {
        const { assert!(!matches!(dtype_of::<T>(), DType::F16), "widen an f16 gradient to f32 to unscale it") };
        self.divide(dtype_of::<T>(), bytemuck::cast_slice_mut(gradient));
    }

    /// The same for a sparse gradient, whose `values` hold one row for each of `rows`. It also notes an overflow that
    /// appears only when repeated rows are summed.
    pub fn unscale_sparse<T: Element>(&mut self, rows: &[i64], values: &mut [T]) -> Result<(), Error> {
        let shape = [i64::MAX as usize, values.len().checked_div(rows.len()).unwrap_or(0)];
        let (dtype, count) = (dtype_of::<T>(), rows.len());
        let gradient =
            Coo { dtype, shape: &shape, sparse_dims: 1, count, indices: rows, values: bytemuck::cast_slice(values) };
        let mut summed =
            gradient.coalesce().map_err(|error| Error::Invalid(format!("cannot unscale the gradient: {error}")))?;
        self.divide(dtype.accumulator(), &mut summed.values);
        self.unscale(values);
        Ok(())
    }

    fn divide(&mut self, dtype: DType, values: &mut [u8]) {
        self.overflowed |= !scale_and_check(dtype, values, f64::from(self.state.scale).recip());
    }

    /// A collective call that ends the step. Returns false on every rank if any rank overflowed, and moves the scale.
    pub fn update(&mut self, group: &Group) -> Result<bool, Error> {
        let overflowed = group.gather("loss scaler update", &self.overflowed)?.contains(&true);
        self.overflowed = false;
        let LossScalerState { scale, clean_steps, growth_factor, backoff_factor, growth_interval, .. } = self.state;
        let rule = Rule { growth_factor, backoff_factor, growth_interval: growth_interval.into() };
        (self.state.scale, self.state.clean_steps) = rule.next(scale, clean_steps, overflowed);
        Ok(!overflowed)
    }
}
