//! What the step's machine asks for, and what it is told in return.

use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::options::StepOptions;
use super::report::Report;
use crate::plan::{Bucket, Plan};
use crate::{DenseSum, FaultRecord, Layout, Scaling, Status, SwapAction, SwapEvent};

/// Where a gradient goes.
#[derive(Clone, Copy, Debug)]
pub struct Put {
    /// The bucket's position in the plan.
    pub bucket: usize,
    /// The parameter's position in the bucket.
    pub position: usize,
    /// Unless it is withheld, the gradient is copied there, or zeros if there is none.
    pub status: Status,
}

/// A bucket that takes no more gradients.
#[derive(Clone, Debug)]
pub struct OpenBucket {
    /// Its position in the plan.
    pub index: usize,
    /// What this rank has brought for each member.
    pub statuses: Vec<Status>,
}

/// What to take out of a bucket that was launched ahead.
#[derive(Clone, Debug)]
pub struct AheadResult {
    /// Its position in the plan.
    pub index: usize,
    /// The members that some rank used.
    pub positions: Vec<usize>,
    /// What their sums still need.
    pub after: Scaling,
}

/// Parameters that are reduced straight from the trainer's gradients.
#[derive(Debug)]
pub struct TailBucket {
    /// Some rank has a new gradient for each of its members.
    pub bucket: Arc<Bucket>,
    /// Its position in the plan, if it is one of the plan's.
    pub index: Option<usize>,
    /// If it is launched ahead, its sum and the scaling of the result.
    pub ahead: Option<(DenseSum, Scaling)>,
}

/// A bucket for a communication hook. A sparse one has one parameter.
#[derive(Debug)]
pub struct HookBucket {
    /// The position in the plan of the bucket that it is, or is a table of.
    pub planned: usize,
    /// Counts from 0 in each step, and means the same bucket in every step.
    pub index: usize,
    /// Whether this is the step's last bucket.
    pub is_last: bool,
    /// Whether the hook has had it during backward, and that call's result holds.
    pub is_started: bool,
    /// The layout to reduce it in.
    pub layout: Layout,
    /// Its parameters, each with whether any rank used it. One that none did must be left as it is.
    pub members: Vec<(usize, bool)>,
    /// What this rank's gradients must be multiplied by, for a mean over all ranks to follow the ranks' weights.
    pub factor: f64,
}

/// What a rank tells the others as its backward begins, where their launches depend on that.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Offer {
    /// The parameters that its backward will not reach, unless it cannot tell.
    pub(super) unreached: Option<Vec<usize>>,
    /// Its weight, if a hook may be called during its backward.
    pub(super) weight_for_hook: Option<f64>,
}

/// A custom guest's failure, as all ranks see it.
pub struct GuestFault {
    /// For the history.
    pub record: FaultRecord,
    /// The parameters whose results in this step are the guest's.
    pub parameters: Vec<usize>,
}

/// What a rank does next. The collectives among these keep their order, whichever thread makes them.
#[derive(Debug)]
#[allow(missing_docs)]
pub enum Action {
    /// Make an empty buffer for each of the plan's buckets, for [`Event::Done`]. With a hook there are none.
    Open { step: u64, options: StepOptions, plan: Arc<Plan> },
    /// Gather the ranks' offers in the background.
    OfferForecast(Offer),
    /// Wait for those, for [`Event::Forecasts`].
    AwaitForecasts,
    /// Read these parameters' gradients, and put each where [`StepMachine::read`](crate::StepMachine::read) says.
    Read(Vec<usize>),
    /// The same for those that the buckets still lack when backward has ended, for [`Event::Done`].
    Flush(Vec<usize>),
    /// Reduce a bucket on the progress thread.
    Launch(OpenBucket),
    /// Queue a bucket's sum on its device.
    LaunchAhead(OpenBucket, DenseSum),
    /// Give a bucket to the communication hook, without waiting for the result.
    StartHook(HookBucket),
    /// The step has failed. Wait for the hook's calls, and drop their results.
    DropHooks,
    /// Backward has raised. Make sure that nothing writes to the trainer's gradients any more.
    Withdraw,
    /// Reduce the `open` buckets and gather the ranks' reports, for [`Event::Closed`].
    Close { open: Vec<OpenBucket>, report: Report },
    /// The same in the background, and then the vote. This rank is willing if it `may_skip`, and says in time that it does.
    Abandon { open: Vec<OpenBucket>, report: Report, may_skip: bool },
    /// Say that this rank skips the batch of the step that it abandoned, and wait for [`Event::Voted`].
    Skip,
    /// Say that it does not.
    DeclineToSkip,
    /// Gather whether each rank is willing to make the step again, for [`Event::Voted`].
    Vote { is_willing: bool },
    /// Run the checks and collect the buckets' results, for [`Event::Settled`].
    Settle(Vec<AheadResult>),
    /// Drop these parameters' results. Gather whether each rank has a gradient for them, in which layout, and whether
    /// that is new, as given here; for [`Event::Surveyed`].
    Survey(Vec<(usize, bool)>),
    /// Fill a bucket from the trainer's gradients, and reduce it.
    Reduce(TailBucket),
    /// Give these buckets to the communication hook, unless it has them, and take the results of all.
    RunHook(Vec<HookBucket>),
    /// Gather what the guests have done since, for [`Event::TailEnded`]. If the tail `is_whole_step`, its buckets'
    /// timings are the step's.
    EndTail { is_whole_step: bool },
    /// Record the fault of a guest that stays.
    RecordRaised(FaultRecord),
    /// Record the step's timings.
    Record { plan_version: u64 },
    /// Answer with [`Event::Swap`].
    Swap(SwapAction),
    /// Steps run under this plan from now on.
    Adopt(Arc<Plan>),
    /// Tell those who watch the job of a new plan, and of the history's changes.
    Announce,
    /// Only this rank has failed, so the ranks' calls can no longer be paired. Tell the others.
    GiveUp,
}

/// The outcome of an [`Action`].
#[allow(missing_docs)]
pub enum Event {
    Done,
    /// One for each rank.
    Forecasts(Vec<Offer>),
    /// One for each rank.
    Closed(Vec<Report>),
    /// Whether all ranks are willing.
    Voted(bool),
    /// `reduced` has the parameters with a result.
    Settled {
        reduced: Vec<usize>,
        fault: Option<GuestFault>,
    },
    /// For each rank and parameter: whether its gradient is new, and its layout.
    Surveyed(Vec<Vec<Option<(bool, Layout)>>>),
    TailEnded(Option<GuestFault>),
    Swap(SwapEvent),
    /// The action has failed, on this rank or `on_all_ranks`.
    Failed {
        on_all_ranks: bool,
    },
}
