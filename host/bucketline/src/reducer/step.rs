//! One backward pass, from the first gradient to the means.

use std::collections::HashMap;
use std::fmt;

use bucketline_kernels::{Op, Operand, Reduction};

use super::gradients::{Held, Reported};
use super::lease::result_bytes;
use crate::adapter::{Forecast, Reduced, StepOptions};
use crate::element::dtype_of;
use crate::group::gather;
use crate::{Element, Error, LossScaler, Reducer};

/// One backward pass, from [`Reducer::step`]. Report each gradient once, as soon as it is complete: full buckets are
/// reduced in the background while backward goes on. The order may differ between ranks and steps.
///
/// The step borrows the gradients, and only [`finish`](Self::finish) changes them, so nothing can read one too early:
///
/// ```compile_fail,E0503
/// # fn train(reducer: &mut bucketline::Reducer) -> Result<(), bucketline::Error> {
/// let mut gradient = [1.0_f32; 2];
/// let mut step = reducer.step()?;
/// step.dense("weight", &mut gradient)?;
/// let too_early = gradient[0];
/// step.finish()
/// # }
/// ```
///
/// Dropping it unfinished does not wait. The other ranks' `finish` then returns [`Error::Abandoned`], and all can go on
/// with the next step. A report that fails spoils the step: `finish` returns the same error, and drops it.
#[must_use = "a step that is dropped unfinished fails on every rank"]
pub struct Step<'a> {
    reducer: &'a mut Reducer,
    /// One entry a parameter.
    held: Vec<Option<Held<'a>>>,
    loss_scale: Option<f32>,
    spoilt: Option<Error>,
}

impl Reducer {
    /// Begins a step, which every rank must do. Call it just before backward: the dashboard's times count from here.
    pub fn step(&mut self) -> Result<Step<'_>, Error> {
        Step::begin(self, None)
    }

    /// The same, for a backward pass of the loss times `scaler`'s scale. The means stay scaled. Policies and the
    /// dashboard are told the scale, and the step fails unless all ranks have the same.
    pub fn scaled_step(&mut self, scaler: &LossScaler) -> Result<Step<'_>, Error> {
        Step::begin(self, Some(scaler.scale()))
    }
}

impl<'a> Step<'a> {
    fn begin(reducer: &'a mut Reducer, loss_scale: Option<f32>) -> Result<Self, Error> {
        let options = StepOptions { loss_scale, ..StepOptions::default() };
        reducer.inner.begin(options, Forecast::default(), &mut ()).map_err(Error::from_reducer)?;
        let held = reducer.declared.parameters.iter().map(|_| None).collect();
        Ok(Self { reducer, held, loss_scale, spoilt: None })
    }

    /// Reports a dense parameter's gradient, with its elements in an order that all ranks share. `finish` overwrites it
    /// with the mean.
    pub fn dense<T: Element>(&mut self, name: &str, gradient: &'a mut [T]) -> Result<(), Error> {
        self.report::<T>(name, Held::Dense(bytemuck::cast_slice_mut(gradient)))
    }

    /// Reports a sparse parameter's gradient: `values` holds one row for each of `rows`, which may be empty, repeat and
    /// come in any order. `finish` replaces both with the mean, which has exactly the rows that some rank reported,
    /// each once and in ascending order.
    pub fn sparse<T: Element>(
        &mut self,
        name: &str,
        rows: &'a mut Vec<i64>,
        values: &'a mut Vec<T>,
    ) -> Result<(), Error> {
        self.report::<T>(name, Held::Sparse { rows, values })
    }

    /// Reports that this rank has no gradient for a dense parameter, though others may. `finish` sets `mean` to the
    /// mean, in which this rank counts as zero, or to `None` if no rank had a gradient.
    pub fn unused<T: Element>(&mut self, name: &str, mean: &'a mut Option<Vec<T>>) -> Result<(), Error> {
        self.report::<T>(name, Held::Unused(mean))
    }

    fn report<T: Element>(&mut self, name: &str, held: Held<'a>) -> Result<(), Error> {
        self.spoilt.clone().map_or(Ok(()), Err)?;
        self.put::<T>(name, held).inspect_err(|error| self.spoilt = Some(error.clone()))
    }

    fn put<T: Element>(&mut self, name: &str, held: Held<'a>) -> Result<(), Error> {
        let Reducer { inner, declared, .. } = &mut *self.reducer;
        let refuse = |fault| Error::Invalid(format!("cannot take the gradient of {name:?}: {fault}"));
        let position = declared.find(name, held.layout(), dtype_of::<T>()).map_err(refuse)?;
        if self.held[position].is_some() {
            return Err(refuse("it has been reported in this step already; report the sum, once".into()));
        }
        let parameter = &declared.parameters[position];
        held.check(parameter).map_err(refuse)?;
        inner.arrive(position, held.view(parameter)).map_err(Error::from_reducer)?;
        self.held[position] = Some(held);
        inner.launch_due(&mut ()).map(drop).map_err(Error::from_reducer)
    }

    /// A collective call. It waits for the reductions and writes the means, which have the same bits on every rank,
    /// into the reported buffers. On an error they are left as they were.
    ///
    /// A parameter may be left out of a step if no rank has a gradient for it. If one has, every rank gets an error,
    /// as the replicas would drift apart: report it as [`unused`](Self::unused), or as [`sparse`](Self::sparse) with
    /// no rows.
    pub fn finish(mut self) -> Result<(), Error> {
        self.spoilt.take().map_or(Ok(()), Err)?;
        let Reducer { inner, declared, .. } = &mut *self.reducer;
        let reported = &mut Reported { parameters: &declared.parameters, held: &self.held };
        let mut results: Vec<_> = self.held.iter().map(|_| None).collect();
        for (position, result) in inner.finish(reported).map_err(Error::from_reducer)? {
            results[position] = Some(result);
        }
        for found in inner.take_nonfinite().iter().filter(|found| !found.is_scaled) {
            inner.publish_nonfinite(found, false);
        }
        self.check_all_can_take(&results).inspect_err(|_| self.reducer.note_skipped())?;
        let mut totals = HashMap::new();
        for (position, mut total) in self.reducer.inner.take_additions() {
            let add = Reduction::new(Op::Sum, self.reducer.declared.parameters[position].dtype);
            if let (Ok(add), Some(Reduced::Dense(lease))) = (add, &results[position]) {
                add.apply(&mut [Operand::In(result_bytes(lease)), Operand::InOut(&mut total)]);
                totals.insert(position, total);
            }
        }
        let take = |(position, (held, result)): (usize, (Option<Held<'_>>, _))| {
            held.map_or(Ok(()), |held| held.take(result, totals.get(&position).map(|total| &total[..])))
        };
        self.held.drain(..).zip(results).enumerate().try_for_each(take).map_err(Error::Group)
    }

    /// A collective call, so that all ranks apply the step or none does.
    fn check_all_can_take(&self, results: &[Option<Reduced>]) -> Result<(), Error> {
        let left_out = results.iter().zip(&self.held).position(|(result, held)| result.is_some() && held.is_none());
        let left_out = left_out.map(|position| self.reducer.declared.parameters[position].name.clone());
        let ranks = gather(self.reducer.model.queue(), "finishing a step", &(left_out, self.loss_scale))?;
        let show = |scale: Option<f32>| scale.map_or("none".into(), |scale| scale.to_string());
        let fault = |(rank, (left_out, scale)): (usize, &(Option<String>, Option<f32>))| match left_out {
            Some(name) => Some(format!(
                "rank {rank} left out {name:?}, which another rank has a gradient for; report it there as unused, or \
                 if it is sparse, with no rows"
            )),
            None => (*scale != ranks[0].1).then(|| {
                let (expected, found) = (show(ranks[0].1), show(*scale));
                format!(
                    "rank 0's loss scale is {expected} and rank {rank}'s is {found}; give all the same scaler state"
                )
            }),
        };
        let fault = ranks.iter().enumerate().find_map(fault);
        fault.map_or(Ok(()), |fault| Err(Error::Invalid(format!("cannot finish the step: {fault}"))))
    }
}

impl Drop for Step<'_> {
    fn drop(&mut self) {
        // It does nothing after `finish`. If the other ranks cannot be told, the next step reports why.
        _ = self.reducer.inner.abandon(&mut ());
    }
}

impl fmt::Debug for Step<'_> {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.debug_struct("Step").field("reported", &self.held.iter().flatten().count()).finish_non_exhaustive()
    }
}
