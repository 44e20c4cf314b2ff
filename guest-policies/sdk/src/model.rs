//! What a policy is told. Each fact is fetched from the host when it is asked for.

use crate::bindings::base::bucketline::policy::facts;

/// The parameters to place, and the job that trains them.
pub struct Model<'call>(pub(crate) &'call facts::Model);

impl<'call> Model<'call> {
    /// The number of ranks.
    pub fn ranks(&self) -> u32 {
        self.0.ranks()
    }

    /// The number of hosts that the ranks run on.
    pub fn hosts(&self) -> u32 {
        self.0.hosts()
    }

    /// The parameters, in the order in which their gradients arrive.
    pub fn parameters(&self) -> impl DoubleEndedIterator<Item = Parameter<'call>> + ExactSizeIterator {
        (0..self.0.parameter_count()).map(|position| self.parameter(position))
    }

    /// The parameter at `position`. If there is none, asking for its facts traps.
    pub fn parameter(&self, position: u32) -> Parameter<'call> {
        Parameter { model: self.0, position }
    }

    /// The latest steps since the last call, oldest first, which all ran under the plan that holds now. Only a call
    /// that the policy [asked for](crate::Plan::call_again_after) has any.
    pub fn timed_steps(&self) -> impl DoubleEndedIterator<Item = TimedStep<'call>> + ExactSizeIterator {
        (0..self.0.timed_steps()).map(|step| TimedStep { model: self.0, step })
    }
}

/// One of the model's parameters.
#[derive(Clone, Copy)]
pub struct Parameter<'call> {
    model: &'call facts::Model,
    position: u32,
}

impl Parameter<'_> {
    /// Its place in arrival order. It may differ in a later call without timed steps, while the name does not.
    pub fn position(self) -> u32 {
        self.position
    }

    /// Its name in the model, such as `layer4.conv2.weight`.
    pub fn name(self) -> String {
        self.model.name(self.position)
    }

    /// Its dimensions; none for a scalar.
    pub fn shape(self) -> Vec<u64> {
        self.model.shape(self.position)
    }

    /// The size of its gradient when dense.
    pub fn bytes(self) -> u64 {
        self.model.bytes(self.position)
    }

    /// The type of its gradient as PyTorch names it, such as `float32`.
    pub fn element_type(self) -> String {
        self.model.element_type(self.position)
    }

    /// Where it lives as PyTorch names it, such as `cpu`.
    pub fn device(self) -> String {
        self.model.device(self.position)
    }

    /// Whether its gradient holds only the entries that a step touched.
    pub fn is_sparse(self) -> bool {
        self.model.is_sparse(self.position)
    }

    /// Parameters may share a bucket exactly when their kinds are equal. Kinds count from 0 in order of first arrival.
    pub fn kind(self) -> usize {
        self.model.kind(self.position) as usize
    }

    /// When its gradient was complete, in microseconds from the start of backward, if a step has shown it. With timed
    /// steps it is the recent mean. On an accelerator it says when the work was queued.
    pub fn arrival_us(self) -> Option<u64> {
        self.model.arrival_us(self.position)
    }

    /// The share of the ranks' recent backward passes that gave it a gradient, if there are timed steps.
    pub fn usage(self) -> Option<f32> {
        self.model.usage(self.position)
    }

    /// The mean of what its program has [reported](crate::Step::report) under `name`, on the lowest rank that ran it,
    /// since the last call with timed steps, if this call has some.
    pub fn reported(self, name: &str) -> Option<f32> {
        self.model.reported(self.position, name)
    }

    /// The bucket that held it in the timed steps, if there are any, from 0 in launch order.
    pub fn bucket(self) -> Option<u32> {
        self.model.bucket(self.position)
    }
}

/// The timings of one step over all ranks, in microseconds from when the last of them began backward.
#[derive(Clone, Copy)]
pub struct TimedStep<'call> {
    model: &'call facts::Model,
    step: u32,
}

impl TimedStep<'_> {
    /// When the last rank had done backward's own work.
    pub fn backward_us(self) -> u64 {
        self.model.backward_us(self.step)
    }

    /// How long the ranks then still waited for reduction.
    pub fn exposed_us(self) -> u64 {
        self.model.exposed_us(self.step)
    }

    /// When every rank had the last gradient of that [bucket](Parameter::bucket).
    pub fn ready_us(self, bucket: u32) -> u64 {
        self.model.ready_us(self.step, bucket)
    }

    /// How long reducing it took once all ranks had come.
    pub fn transfer_us(self, bucket: u32) -> u64 {
        self.model.transfer_us(self.step, bucket)
    }

    /// The most bytes that one rank sent for it.
    pub fn bytes_sent(self, bucket: u32) -> u64 {
        self.model.bytes_sent(self.step, bucket)
    }
}
