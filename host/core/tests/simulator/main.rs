//! Runs the step's machine on many ranks through random histories, in one thread and with no clock.
//!
//! `HISTORIES=100000 cargo test --release -p bucketline-core --test simulator` runs more of them.

mod calls;
mod history;
mod policies;
mod random;
mod runtime;
mod trainer;

use std::collections::{BTreeMap, VecDeque};

use bucketline_core::{Action, Error, Event, Forecast, StepMachine, StepOptions};

use crate::calls::{Call, Message};
use crate::history::History;
use crate::random::Random;
use crate::runtime::Runtime;
use crate::trainer::{Outcome, Trainer};

/// How often each kind of collective, and each end of a batch, has occurred.
type Counts = BTreeMap<&'static str, usize>;

const NOTABLE_CALLS: [&str; 13] = [
    "vote",
    "survey",
    "tail (",
    ", hook",
    "early hook",
    "forecast",
    "reviewing",
    "Swap",
    "Revision",
    "Replan",
    "WithoutReduction",
    "compiling",
    "backward's own",
];

/// Ends the next collective of a queue, if every rank has come to it.
fn complete_next(
    ranks: &mut [Trainer<'_>],
    queue: fn(&mut Runtime) -> &mut VecDeque<Call>,
    counts: &mut Counts,
) -> Result<bool, String> {
    let has_come = |rank: &mut Trainer<'_>| {
        queue(&mut rank.runtime).front().is_some_and(|call| !matches!(call.message, Message::Vote(None)))
    };
    if !ranks.iter_mut().all(has_come) {
        return Ok(false);
    }
    let calls = ranks.iter_mut().filter_map(|rank| queue(&mut rank.runtime).pop_front());
    let (names, messages): (Vec<_>, Vec<_>) = calls.map(|Call { name, message }| (name, message)).unzip();
    if let Some(rank) = names.iter().position(|name| *name != names[0]) {
        return Err(format!("rank 0 calls {}, and rank {rank} calls {}", names[0], names[rank]));
    }
    NOTABLE_CALLS
        .into_iter()
        .filter(|word| names[0].contains(word))
        .for_each(|word| *counts.entry(word).or_default() += 1);
    ranks.iter_mut().zip(&messages).for_each(|(rank, own)| rank.runtime.complete(own.clone(), &messages));
    Ok(true)
}

/// The ranks take turns at random, so each is sometimes far ahead of the others.
fn run(ranks: &mut [Trainer<'_>], random: &mut Random, counts: &mut Counts) -> Result<(), String> {
    while !ranks.iter().all(Trainer::is_done) {
        let mut has_moved = false;
        for rank in ranks.iter_mut() {
            has_moved |= (0..=random.below(12)).take_while(|_| rank.advance(random)).count() > 0;
        }
        has_moved |= complete_next(ranks, |runtime| &mut runtime.channel, counts)?;
        has_moved |= complete_next(ranks, |runtime| &mut runtime.group, counts)?;
        has_moved |= complete_next(ranks, |runtime| &mut runtime.stream, counts)?;
        if !has_moved {
            let waits = ranks.iter().map(|rank| {
                [&rank.runtime.channel, &rank.runtime.group, &rank.runtime.stream]
                    .map(|queue| queue.front().map(|call| &call.name))
            });
            return Err(format!("the ranks wait for good in {:?}", waits.collect::<Vec<_>>()));
        }
    }
    Ok(())
}

fn check_outcomes(history: &History, ranks: &[Trainer<'_>], counts: &mut Counts) -> Result<(), String> {
    for (number, batch) in history.batches.iter().enumerate() {
        let (expected, is_abandoned) = (batch.expected(history.parameters.len()), batch.is_abandoned(history.job));
        let judge = |rank: &Trainer<'_>| match &rank.outcomes[number] {
            Outcome::Raised | Outcome::Failed(Error::Abandoned { .. }) if is_abandoned => Ok("abandoned"),
            Outcome::Reduced(results) if !is_abandoned && *results == expected => Ok("reduced"),
            Outcome::Failed(Error::GuestFailed(_)) if batch.guest_fails => Ok("guest raised"),
            Outcome::Failed(Error::RedoInPlace { .. } | Error::WeightInPlace { .. }) if history.job.in_place => {
                Ok("refused in place")
            }
            Outcome::Reduced(results) => Err(format!("batch {number} gives {results:?} for {expected:?}: {batch:?}")),
            Outcome::Failed(error) => Err(format!("batch {number} fails with {error}: {batch:?}")),
            Outcome::Raised => Err(format!("batch {number} raises")),
        };
        let ends = ranks.iter().map(judge).collect::<Result<Vec<_>, _>>()?;
        if ends.iter().any(|end| *end != ends[0]) {
            return Err(format!("batch {number} ends differently on the ranks: {ends:?}"));
        }
        *counts.entry(ends[0]).or_default() += 1;
    }
    let plan_of =
        |rank: &Trainer<'_>| (rank.runtime.machine.plan_version(), rank.runtime.machine.spec().groups.clone());
    if ranks.iter().all(|rank| plan_of(rank) == plan_of(&ranks[0])) { Ok(()) } else { Err("the plans differ".into()) }
}

fn simulate(seed: u64, plant_bug: fn(&mut Runtime), counts: &mut Counts) -> Result<(), String> {
    let random = &mut Random(seed);
    let history = History::random(random);
    let mut ranks: Vec<_> = (0..history.job.ranks).map(|rank| Trainer::new(rank, &history)).collect();
    ranks.iter_mut().for_each(|rank| plant_bug(&mut rank.runtime));
    *counts.entry("over 32 ranks").or_default() += usize::from(ranks.len() > 32);
    run(&mut ranks, random, counts).and_then(|()| check_outcomes(&history, &ranks, counts))
}

#[test]
fn all_ranks_make_the_same_calls_and_reduce_each_gradient_once_and_none_waits_for_good() {
    let (histories, mut counts) =
        (std::env::var("HISTORIES").map_or(4000, |count| count.parse().unwrap()), Counts::new());
    for seed in 0..histories {
        simulate(seed, |_| {}, &mut counts).unwrap_or_else(|fault| panic!("with seed {seed}, {fault}"));
    }
    println!("{counts:#?}");
    for kind in
        NOTABLE_CALLS.into_iter().chain(["reduced", "abandoned", "guest raised", "refused in place", "over 32 ranks"])
    {
        assert!(counts.get(kind).is_some_and(|&count| count >= 50), "too few histories have {kind}");
    }
}

#[test]
fn a_runtime_that_keeps_the_result_of_a_gradient_which_came_again_is_caught() {
    let simulate = |seed| simulate(seed, |runtime| runtime.forgets_late_gradients = true, &mut Counts::new());
    assert!((0..100).find_map(|seed| simulate(seed).err()).unwrap().contains("gives"));
}

#[test]
fn a_step_that_could_not_be_opened_keeps_its_number() {
    let History { job, parameters, .. } = History::random(&mut Random(0));
    let mut machine = StepMachine::new(job, parameters);
    for _ in 0..2 {
        machine.begin(StepOptions::default(), Forecast::default());
        assert!(matches!(machine.next_action(), Some(Action::Open { step: 0, .. })));
        machine.handle(Event::Failed { on_all_ranks: false }).unwrap();
        assert!(!machine.has_actions());
    }
}
