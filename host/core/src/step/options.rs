//! What a trainer says once, and at the start of each step.

/// What holds for all of a model's steps.
#[derive(Clone, Copy)]
pub struct Job {
    /// This rank.
    pub rank: usize,
    /// The number of ranks.
    pub ranks: usize,
    /// The number of hosts that they run on.
    pub hosts: usize,
    /// The trainer's gradients are views of the buckets. That saves their memory, but rules out reducing one again.
    pub in_place: bool,
    /// The same for buckets on devices. That changes the arithmetic, so all ranks must want it.
    pub in_place_on_devices: bool,
    /// Whether a rank may skip its batch after its backward has raised.
    pub may_skip: bool,
}

/// Why a rank takes part in a step.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Role {
    /// It has a batch, with this weight in the mean: finite, and not negative. With 0 its gradients are dropped.
    Trains(f64),
    /// It has run out of input. If it `counts`, the mean is still taken over it.
    #[allow(missing_docs)]
    Joined { counts: bool },
}

/// What the trainer knows of a backward on devices as it begins.
#[derive(Clone, Debug, Default)]
pub struct Forecast {
    /// The parameters that it is not expected to reach, in order.
    pub unreached: Vec<usize>,
    /// Whether a bucket may be launched without waiting for those.
    pub skips_unreached: bool,
    /// Whether it is likely to have collectives of its own.
    pub communicates: bool,
    /// Whether another model's buckets may be launched during it. This one's then wait for its end.
    pub gives_way: bool,
}

/// What the trainer says at the start of a step.
#[derive(Clone, Copy, Debug)]
pub struct StepOptions {
    /// This rank's.
    pub role: Role,
    /// Whether a communication hook does the reducing. The plan then only ever grows.
    pub is_hooked: bool,
    /// Whether, for this rank's part, the hook's collectives may be made during backward.
    pub hook_may_overlap: bool,
    /// The factor that the loss was scaled by, where it is known.
    pub loss_scale: Option<f32>,
    /// Whether the gradients still hold the last step's result, so that the optimizer takes both steps or neither.
    pub adds_to_last: bool,
}

impl Default for StepOptions {
    fn default() -> Self {
        Self {
            role: Role::Trains(1.0),
            is_hooked: false,
            hook_may_overlap: false,
            loss_scale: None,
            adds_to_last: false,
        }
    }
}

impl StepOptions {
    /// This rank's weight in the mean.
    pub fn weight(&self) -> f64 {
        match self.role {
            Role::Trains(weight) => weight,
            // A hook divides by the number of all ranks, whatever `join` is told.
            Role::Joined { counts } => f64::from(counts || self.is_hooked),
        }
    }

    /// Whether this rank brings no gradient.
    pub fn is_idle(&self) -> bool {
        !matches!(self.role, Role::Trains(weight) if weight > 0.0)
    }
}
