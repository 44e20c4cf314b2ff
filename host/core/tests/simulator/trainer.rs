//! One rank's training script.

use std::collections::VecDeque;

use bucketline_core::{Error, Forecast, GradientUse, Job, Role, StepMachine, StepOptions};

use crate::calls::{Call, Message};
use crate::history::{History, Move, Turn, add};
use crate::random::Random;
use crate::runtime::Runtime;

/// A line of the script.
enum Line {
    SetPolicy,
    /// That of this batch.
    Forward(usize),
    Local(Move),
    Begin(Role, Forecast),
    ChooseOwners,
    Backward(Move),
    Finish,
    Abandon,
    OfferToSkip,
    DeclineToSkip,
    /// Looks at the gradients and clears them.
    Optimize {
        has_raised: bool,
    },
}

/// What a batch has come to on one rank.
pub enum Outcome {
    Reduced(Vec<Option<u64>>),
    Failed(Error),
    Raised,
}

pub struct Trainer<'a> {
    pub runtime: Runtime,
    pub outcomes: Vec<Outcome>,
    history: &'a History,
    lines: VecDeque<Line>,
    batch: usize,
    collectives: u64,
}

fn begin(role: Role, backward: &[Move], history: &History) -> [Line; 2] {
    let is_reached = |at| backward.iter().any(|each| matches!(each, Move::Add { parameter, .. } if *parameter == at));
    let unreached = (0..history.parameters.len()).filter(|&at| !is_reached(at)).collect();
    let forecast = Forecast { unreached, skips_unreached: true, communicates: history.communicates, gives_way: false };
    [Line::Begin(role, forecast), Line::ChooseOwners]
}

fn lines_of(turn: &Turn, history: &History) -> Vec<Line> {
    let idle = |role| begin(role, &[], history).into_iter().chain([Line::Finish, Line::Optimize { has_raised: false }]);
    let mut lines = Vec::new();
    match turn {
        Turn::Trains { weight, local, backward } => {
            lines.extend(local.iter().copied().map(Line::Local));
            lines.extend(begin(Role::Trains(*weight), backward, history));
            lines.extend(backward.iter().copied().map(if *weight > 0.0 { Line::Backward } else { Line::Local }));
            lines.extend([Line::Finish, Line::Optimize { has_raised: false }]);
        }
        Turn::Raises { backward, then_skips } => {
            lines.extend(begin(Role::Trains(1.0), backward, history));
            lines.extend(backward.iter().copied().map(Line::Backward).chain([Line::Abandon]));
            if *then_skips {
                lines.extend([Line::OfferToSkip].into_iter().chain(idle(Role::Trains(0.0))));
            } else {
                lines.extend([Line::DeclineToSkip, Line::Optimize { has_raised: true }]);
            }
        }
        Turn::Skips => lines.extend([Line::OfferToSkip].into_iter().chain(idle(Role::Trains(0.0)))),
        Turn::Joined => lines.extend(idle(Role::Joined { counts: true })),
    }
    lines
}

impl<'a> Trainer<'a> {
    pub fn new(rank: usize, history: &'a History) -> Self {
        let mut lines = VecDeque::from([Line::SetPolicy]);
        for (number, batch) in history.batches.iter().enumerate() {
            lines.extend(batch.sets_policy.then_some(Line::SetPolicy));
            lines.push_back(Line::Forward(number));
            lines.extend(lines_of(&batch.turns[rank], history));
        }
        let machine = StepMachine::new(Job { rank, ..history.job }, history.parameters.clone());
        Self { runtime: Runtime::new(rank, machine), outcomes: Vec::new(), history, lines, batch: 0, collectives: 0 }
    }

    pub fn is_done(&self) -> bool {
        self.lines.is_empty()
            && !self.runtime.is_busy()
            && self.runtime.channel.is_empty()
            && self.runtime.group.is_empty()
            && self.runtime.stream.is_empty()
    }

    /// Says whether it could do anything.
    pub fn advance(&mut self, random: &mut Random) -> bool {
        if self.runtime.is_busy() {
            return self.runtime.advance(random);
        }
        let Some(line) = self.lines.pop_front() else { return false };
        // An error leaves the rest of its batch out.
        if self.runtime.error.is_none() || matches!(line, Line::Forward(_) | Line::Optimize { .. }) {
            self.run(line, random);
        }
        true
    }

    fn run(&mut self, line: Line, random: &mut Random) {
        let runtime = &mut self.runtime;
        match line {
            Line::SetPolicy => runtime.machine.set_policy().unwrap(),
            Line::Forward(number) => {
                assert!(matches!(runtime.error.take(), None | Some(Error::PolicyRefused(_))));
                let batch = &self.history.batches[number];
                (self.batch, self.collectives, runtime.guest_fails) = (number, 0, batch.guest_fails);
                if batch.proposes_swap && runtime.rank == 0 {
                    runtime.policies.propose(random);
                }
                runtime.machine.begin_forward(true);
            }
            Line::Local(Move::Add { parameter, layout, value }) => {
                add(&mut runtime.gradients[parameter], layout, value);
                runtime.machine.touch(parameter);
            }
            Line::Begin(role, forecast) => {
                let is_hooked = self.batch >= self.history.hooked_from;
                let hook_may_overlap = !random.one_in(4 * self.history.job.ranks);
                runtime
                    .machine
                    .begin(StepOptions { role, is_hooked, hook_may_overlap, ..StepOptions::default() }, forecast);
            }
            Line::ChooseOwners => {
                let usage = GradientUse { is_shared: false, is_kept: false };
                let owner =
                    |at: usize| runtime.machine.owner_of(at, usage, || Ok::<_, ()>(runtime.gradients[at].is_none()));
                runtime.owners = (0..runtime.gradients.len()).flat_map(owner).collect();
            }
            Line::Backward(Move::Add { parameter, layout, value }) => {
                add(&mut runtime.gradients[parameter], layout, value);
                runtime.machine.note_collectives(Some(parameter), self.collectives);
                let put = runtime.machine.arrive(parameter, runtime.gradients[parameter].map(|(layout, _)| layout), 0);
                runtime.put(put, parameter);
            }
            Line::Backward(Move::Collective) | Line::Local(Move::Collective) => {
                self.collectives += 1;
                runtime.stream.push_back(Call { name: "backward's own".into(), message: Message::Own });
            }
            Line::Finish => {
                if runtime.machine.options().is_some_and(|options| options.is_idle()) {
                    runtime.gradients.fill(None);
                }
                runtime.machine.note_collectives(None, self.collectives);
                runtime.machine.end_backward().unwrap();
            }
            Line::Abandon => runtime.machine.abandon(),
            Line::OfferToSkip => runtime.machine.offer_to_skip(),
            Line::DeclineToSkip => runtime.machine.decline_to_skip(),
            Line::Optimize { has_raised } => {
                let reduced = (0..runtime.gradients.len()).map(|at| runtime.results.get(&at).copied()).collect();
                let has_ended_well = !has_raised && runtime.error.is_none();
                assert!(!has_ended_well || runtime.machine.unreduced().is_empty(), "a reduced gradient counts as new");
                let outcome = if has_raised { Outcome::Raised } else { Outcome::Reduced(reduced) };
                self.outcomes.push(runtime.error.take().map_or(outcome, Outcome::Failed));
                runtime.gradients.fill(None);
            }
        }
    }
}
