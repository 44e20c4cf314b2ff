//! Carries out a machine's actions on numbers, as the real runtime does on tensors.

use std::collections::{BTreeMap, HashMap, VecDeque};
use std::sync::Arc;

use bucketline_core::plan::{Bucket, Plan};
use bucketline_core::{
    Action, Agreement, BucketHeader, CodecChange, Error, Event, GuestFault, HookBucket, Layout, Offer, OpenBucket,
    Owner, Put, Status, StepMachine, StepOptions, SwapAction, SwapEvent, SwapStatus,
};

use crate::calls::{Call, Message, of_ranks, totals};
use crate::history::Gradient;
use crate::policies::{Policies, fault};
use crate::random::Random;

/// What an action that waits for the collectives before it does once those are done.
enum Then {
    Nothing,
    Forecasts,
    Closed,
    Voted,
    Settle(Vec<(Arc<Bucket>, Vec<usize>)>),
    Surveyed,
    /// It waits for the hook's collectives too.
    TakeHooks(Vec<HookBucket>),
    TailEnded,
    Swap,
}

pub struct Runtime {
    pub rank: usize,
    pub machine: StepMachine,
    pub gradients: Vec<Gradient>,
    /// For each parameter, in this step.
    pub owners: Vec<Owner>,
    pub results: BTreeMap<usize, u64>,
    pub error: Option<Error>,
    pub guest_fails: bool,
    pub policies: Policies,
    /// The collectives that it has queued on its own channel, on the hook's group, and on its device.
    pub channel: VecDeque<Call>,
    pub group: VecDeque<Call>,
    pub stream: VecDeque<Call>,
    /// A planted bug.
    pub forgets_late_gradients: bool,
    step: u64,
    options: StepOptions,
    plan: Arc<Plan>,
    buffers: Vec<Vec<u64>>,
    ahead_totals: HashMap<String, Vec<u64>>,
    by_guest: Vec<usize>,
    /// The keys of the codec that runs, and of the one that was sent last.
    codec: Option<String>,
    sent: Option<String>,
    then: Option<Then>,
    forecasts: Vec<Offer>,
    /// By the index of the hook's bucket.
    hook_totals: HashMap<usize, Vec<u64>>,
    /// From the last collective on the channel.
    last: Vec<Message>,
}

impl Runtime {
    pub fn new(rank: usize, machine: StepMachine) -> Self {
        let gradients = vec![None; machine.known().parameters.len()];
        let (owners, results, error, guest_fails, policies, channel, stream, forgets_late_gradients) =
            Default::default();
        let (step, options, plan, buffers, ahead_totals, by_guest, codec, sent, then, forecasts, last) =
            Default::default();
        Self {
            rank,
            machine,
            gradients,
            owners,
            results,
            error,
            guest_fails,
            policies,
            channel,
            stream,
            forgets_late_gradients,
            step,
            options,
            plan,
            buffers,
            ahead_totals,
            by_guest,
            codec,
            sent,
            then,
            forecasts,
            hook_totals: HashMap::new(),
            group: VecDeque::new(),
            last,
        }
    }

    pub fn is_busy(&self) -> bool {
        self.then.is_some() || self.machine.has_actions()
    }

    /// Carries out one action, unless it must wait for other ranks.
    pub fn advance(&mut self, random: &mut Random) -> bool {
        let needs_device = matches!(self.then, Some(Then::Settle(_)));
        let needs_group = matches!(self.then, Some(Then::TakeHooks(_)));
        let waits = (needs_device && !self.stream.is_empty()) || (needs_group && !self.group.is_empty());
        match self.then.take_if(|_| self.channel.is_empty() && !waits) {
            Some(then) => self.resume(then),
            None if self.then.is_some() => return false,
            None => self.then = self.machine.next_action().and_then(|action| self.carry_out(action, random)),
        }
        true
    }

    pub fn put(&mut self, put: Option<Put>, parameter: usize) {
        if let Some(Put { bucket, position, status }) = put.filter(|put| put.status != Status::Withheld) {
            assert!(status == Status::Idle || self.gradients[parameter].is_some());
            self.buffers[bucket][position] = self.value_of(parameter);
        }
    }

    /// A collective that this rank had queued has ended.
    pub fn complete(&mut self, own: Message, all: &[Message]) {
        match own {
            Message::Bucket { bucket, .. } => self.reduce(&bucket, all),
            Message::Ahead { label, .. } => {
                self.ahead_totals.insert(label, totals(&of_ranks!(all, Message::Ahead { values, .. } => values)));
            }
            Message::Hook { index, .. } => {
                self.hook_totals.insert(index, totals(&of_ranks!(all, Message::Hook { values, .. } => values)));
            }
            Message::Forecast(_) => self.forecasts = of_ranks!(all, Message::Forecast(own) => own),
            Message::Own => {}
            _ => self.last = all.to_vec(),
        }
    }

    fn reduce(&mut self, bucket: &Bucket, all: &[Message]) {
        let agreement = Agreement::of(&of_ranks!(all, Message::Bucket { header, .. } => header));
        let totals = totals(&of_ranks!(all, Message::Bucket { values, .. } => values));
        for position in agreement.positions {
            let (parameter, is_guests) = (bucket.members[position].parameter, bucket.recipe.custom.is_some());
            assert!(!is_guests || self.codec.is_some(), "a custom recipe has no codec");
            self.by_guest.extend(is_guests.then_some(parameter));
            let result = if is_guests && self.guest_fails { 0xbad } else { totals[position] };
            self.results.insert(parameter, result);
            // A gradient that lies in its bucket is overwritten at once.
            if let (Some(Owner::BucketFromArrival | Owner::BucketAlways), Some((Layout::Dense, value))) =
                (self.owners.get(parameter), &mut self.gradients[parameter])
            {
                *value = result;
            }
        }
    }

    fn value_of(&self, parameter: usize) -> u64 {
        self.gradients[parameter].map_or(0, |(_, value)| value)
    }

    fn handle(&mut self, event: Event) {
        let outcome = self.machine.handle(event);
        self.error = self.error.take().or(outcome.err());
    }

    fn gather(&mut self, what: &str, message: Message) {
        self.channel.push_back(Call { name: format!("step {}, {what}", self.step), message });
    }

    fn queue_bucket(&mut self, bucket: &Arc<Bucket>, statuses: Vec<Status>, values: Vec<u64>) {
        let header = BucketHeader { statuses, weight: self.options.weight(), loss_scale: None, came_us: 0 };
        self.gather(&format!("{bucket:?}"), Message::Bucket { bucket: Arc::clone(bucket), header, values });
    }

    fn queue_ahead(&mut self, bucket: &Bucket, how: impl std::fmt::Debug, values: Vec<u64>) {
        let name = format!("step {}, {bucket:?}, {how:?}", self.step);
        self.stream.push_back(Call { name, message: Message::Ahead { label: bucket.label.clone(), values } });
    }

    fn launch(&mut self, OpenBucket { index, statuses }: OpenBucket) {
        self.queue_bucket(&Arc::clone(&self.plan.buckets[index]), statuses, self.buffers[index].clone());
    }

    fn read(&mut self, parameters: Vec<usize>) {
        for parameter in parameters {
            let put = self.machine.read(parameter, self.gradients[parameter].map(|(layout, _)| layout));
            self.put(put, parameter);
        }
    }

    fn start_hook(&mut self, when: &str, HookBucket { index, layout, members, is_last, .. }: &HookBucket) {
        let values = members.iter().map(|&(at, is_used)| if is_used { self.value_of(at) } else { 0 }).collect();
        let parameters: Vec<_> = members.iter().map(|(at, _)| at).collect();
        let name = format!("step {}, {when} {index}, {is_last}, {layout} {parameters:?}", self.step);
        self.group.push_back(Call { name, message: Message::Hook { index: *index, values } });
    }

    fn decide(&mut self, skips: bool) {
        if let Some(Call { message: Message::Vote(vote @ None), .. }) = self.channel.back_mut() {
            *vote = Some(skips);
        }
    }

    fn carry_out(&mut self, action: Action, random: &mut Random) -> Option<Then> {
        match action {
            Action::Open { step, options, plan } => {
                self.buffers = plan.buckets.iter().map(|bucket| vec![0xdead; bucket.members.len()]).collect();
                (self.step, self.options, self.plan) = (step, options, plan);
                (self.results, self.by_guest, self.owners) = Default::default();
                self.handle(Event::Done);
            }
            Action::OfferForecast(own) => self.gather("forecast", Message::Forecast(own)),
            Action::AwaitForecasts => return Some(Then::Forecasts),
            Action::Read(parameters) => self.read(parameters),
            Action::Flush(parameters) => {
                self.read(parameters);
                self.handle(Event::Done);
            }
            Action::Launch(open) => self.launch(open),
            Action::LaunchAhead(OpenBucket { index, .. }, sum) => {
                self.queue_ahead(
                    &Arc::clone(&self.plan.buckets[index]),
                    (sum.wire, sum.sum),
                    self.buffers[index].clone(),
                );
            }
            Action::Close { open, mut report } => {
                open.into_iter().for_each(|open| self.launch(open));
                let waiting =
                    (self.rank == 0).then(|| self.policies.waiting(&self.machine, self.options.is_hooked, random));
                report.swaps =
                    SwapStatus { waiting: waiting.flatten(), is_compiling: self.sent.is_some() && random.one_in(16) };
                self.gather("close", Message::Report(report));
                return Some(Then::Closed);
            }
            Action::Abandon { open, report, may_skip } => {
                open.into_iter().for_each(|open| self.launch(open));
                self.gather("close", Message::Report(report));
                self.gather("vote", Message::Vote((!may_skip).then_some(false)));
            }
            Action::Skip => {
                self.decide(true);
                return Some(Then::Voted);
            }
            Action::DeclineToSkip => {
                self.decide(false);
                return Some(Then::Nothing);
            }
            Action::Vote { is_willing } => {
                self.gather("vote", Message::Vote(Some(is_willing)));
                return Some(Then::Voted);
            }
            Action::Settle(ahead) => {
                let buckets =
                    ahead.into_iter().map(|each| (Arc::clone(&self.plan.buckets[each.index]), each.positions));
                return Some(Then::Settle(buckets.collect()));
            }
            Action::Survey(wanted) => {
                let parameters: Vec<_> = wanted.iter().map(|&(at, _)| at).collect();
                let is_forgotten = |at| self.forgets_late_gradients && self.results.contains_key(&at);
                let held = |&(at, is_new): &(usize, bool)| Some((is_new && !is_forgotten(at), self.gradients[at]?.0));
                self.gather(&format!("survey of {parameters:?}"), Message::Survey(wanted.iter().map(held).collect()));
                self.results.retain(|parameter, _| self.forgets_late_gradients || !parameters.contains(parameter));
                return Some(Then::Surveyed);
            }
            Action::Reduce(tail) => {
                let (members, is_ahead) = (tail.bucket.parameters(), tail.ahead.is_some());
                assert!(members.iter().all(|at| !self.results.contains_key(at)), "a gradient is reduced twice");
                let fits = |&at: &usize| self.gradients[at].is_none_or(|(layout, _)| layout <= tail.bucket.layout);
                assert!(members.iter().all(fits), "a dense gradient goes into a sparse bucket");
                let values = members.iter().map(|&at| self.value_of(at)).collect();
                self.owners.clear();
                if is_ahead {
                    self.queue_ahead(&tail.bucket, "tail", values);
                    return Some(Then::Settle(vec![(tail.bucket, (0..members.len()).collect())]));
                }
                self.queue_bucket(&tail.bucket, vec![Status::Used; members.len()], values);
            }
            Action::StartHook(bucket) => self.start_hook("early hook", &bucket),
            Action::DropHooks => return Some(Then::TakeHooks(Vec::new())),
            Action::RunHook(buckets) => {
                buckets.iter().filter(|bucket| !bucket.is_started).for_each(|bucket| self.start_hook("hook", bucket));
                return Some(Then::TakeHooks(buckets));
            }
            Action::EndTail { .. } => {
                self.gather("end of the tail", Message::Nothing);
                return Some(Then::TailEnded);
            }
            Action::Swap(action) => return self.swap(action, random),
            Action::GiveUp => panic!("no action fails here"),
            Action::Withdraw
            | Action::RecordRaised(_)
            | Action::Record { .. }
            | Action::Adopt(_)
            | Action::Announce => {}
        }
        None
    }

    fn swap(&mut self, action: SwapAction, random: &mut Random) -> Option<Then> {
        match action {
            SwapAction::Observe(arrivals) => self.gather("observing", Message::Arrivals(arrivals)),
            SwapAction::Review { .. } => self.gather("reviewing", Message::Nothing),
            SwapAction::SendCodec(key) => {
                self.gather(&format!("codec {key}"), Message::Nothing);
                self.sent = Some(key);
            }
            SwapAction::Draft { request, .. } => {
                let is_hooked = self.options.is_hooked;
                let draft = (self.rank == 0).then(|| self.policies.draft(&request, &self.machine, is_hooked, random));
                self.gather(&format!("{request:?}"), Message::Draft(draft));
            }
            SwapAction::AwaitCodec { .. } => self.gather("compiling", Message::CodecFailed(random.one_in(30))),
            SwapAction::Install { codec, request, .. } => {
                match codec {
                    CodecChange::Drop => self.codec = None,
                    CodecChange::Keep => assert_eq!(self.codec, self.machine.spec().codec),
                    CodecChange::Replace => {
                        self.codec = self.sent.take();
                        assert_eq!(self.codec, self.machine.spec().codec);
                    }
                }
                self.sent.take_if(|_| request.is_new_choice());
                self.policies.install();
                self.last.clear();
            }
            SwapAction::CallOff(_) => (self.sent, self.last) = Default::default(),
        }
        Some(Then::Swap)
    }

    fn resume(&mut self, then: Then) {
        let all = std::mem::take(&mut self.last);
        let event = match then {
            Then::Nothing => return,
            Then::TakeHooks(buckets) => {
                let totals = std::mem::take(&mut self.hook_totals);
                for HookBucket { index, members, .. } in buckets {
                    let results = members.into_iter().zip(&totals[&index]).filter(|((_, is_used), _)| *is_used);
                    self.results.extend(results.map(|((at, _), &total)| (at, total)));
                }
                return;
            }
            Then::Forecasts => Event::Forecasts(self.forecasts.clone()),
            Then::Closed => Event::Closed(of_ranks!(all, Message::Report(report) => report)),
            Then::Voted => {
                Event::Voted(of_ranks!(all, Message::Vote(vote) => vote).iter().all(|&vote| vote == Some(true)))
            }
            Then::Settle(buckets) => {
                for (bucket, positions) in buckets {
                    let totals = &self.ahead_totals[&bucket.label];
                    self.results.extend(positions.into_iter().map(|at| (bucket.members[at].parameter, totals[at])));
                }
                // In the tail, the machine waits for no event here.
                if self.machine.has_actions() {
                    return;
                }
                Event::Settled { reduced: self.results.keys().copied().collect(), fault: self.guest_fault() }
            }
            Then::Surveyed => Event::Surveyed(of_ranks!(all, Message::Survey(own) => own)),
            Then::TailEnded => Event::TailEnded(self.guest_fault()),
            Then::Swap => Event::Swap(match all.first() {
                Some(Message::Arrivals(_)) => SwapEvent::Observed(of_ranks!(all, Message::Arrivals(own) => own)),
                Some(Message::Draft(Some(draft))) => SwapEvent::Drafted(draft.clone()),
                Some(Message::CodecFailed(_)) => SwapEvent::Compiled(
                    of_ranks!(all, Message::CodecFailed(own) => own).iter().position(|&own| own).map(fault),
                ),
                Some(_) => SwapEvent::CodecSent(true),
                None => SwapEvent::Done,
            }),
        };
        self.handle(event);
    }

    fn guest_fault(&mut self) -> Option<GuestFault> {
        let parameters = std::mem::take(&mut self.by_guest);
        (self.guest_fails && !parameters.is_empty()).then(|| GuestFault { record: fault(0), parameters })
    }
}
