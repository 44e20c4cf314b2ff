//! Calls that a bucketing policy asks for.

use std::sync::mpsc::{Receiver, Sender, channel};
use std::time::Duration;

use bucketline_core::*;
use bucketline_runtime::Selection;
use serde_json::json;

use crate::fakes::selected;
use crate::job::{Rank, on_ranks, recipe};
use crate::restless::{Answer, ENDS, TOGETHER};

const PATIENCE: Duration = Duration::from_secs(20);
const APART: fn() -> Answer = || Ok(vec![vec![0], vec![1]]);

/// The test's side of a [`Restless`](crate::restless::Restless), which means something on rank 0 only.
struct Strings(Receiver<ModelFacts>, Sender<Answer>);

impl Strings {
    /// Leaves the job after step 3, with the policy's first review under way.
    fn attach(me: &mut Rank, name: &str) -> Self {
        let ((to_test, questions), (answers, from_test)) = (channel(), channel());
        let choose = || {
            ENDS.lock().unwrap().insert(name.into(), (to_test, from_test));
            Ok(Selection { bucketing: selected("restless", json!(name)), reduction: None })
        };
        me.reducer.set_policy(choose).unwrap();
        steps(me, 4);
        Self(questions, answers)
    }

    fn answer(&self, me: &Rank, answer: Answer) -> Option<ModelFacts> {
        let question = (me.rank == 0).then(|| self.0.recv_timeout(PATIENCE).unwrap());
        _ = self.1.send(answer);
        question
    }
}

fn step(me: &mut Rank) -> f32 {
    let own = vec![me.rank as f32 + 1.0; 3];
    me.step(&[own.clone(), own]).unwrap()[0][0]
}

fn steps(me: &mut Rank, count: usize) {
    (0..count).for_each(|_| _ = step(me));
}

/// Returns the results of the steps that it took.
fn until_the_next_plan(me: &mut Rank) -> Vec<f32> {
    let (version, mut results) = (me.reducer.monitor().plan().version, Vec::new());
    while me.reducer.monitor().plan().version == version {
        assert!(results.len() < 20_000, "no plan came");
        results.push(step(me));
        std::thread::sleep(Duration::from_millis(1));
    }
    results
}

fn on_three_ranks(reduction: Recipe, body: impl Fn(&mut Rank) + Sync) {
    on_ranks(3, &[3, 3], &[0, 0], ("counts", reduction), body);
}

#[test]
fn training_goes_on_during_a_review_whose_plan_then_holds_without_an_entry_in_the_history() {
    on_three_ranks(Recipe::default(), |me| {
        let policy = Strings::attach(me, "slow");
        steps(me, 20);
        if let Some(facts) = policy.answer(me, APART()) {
            assert_eq!(facts.timed_steps.iter().map(|step| step.buckets.len()).collect::<Vec<_>>(), [1; 3]);
            assert!(facts.parameters.iter().all(|facts| (facts.usage, facts.bucket) == (Some(1.0), Some(0))));
        }
        assert!(until_the_next_plan(me).iter().all(|&mean| mean == 2.0));
        assert_eq!(me.reducer.monitor().plan().buckets.len(), 2);

        steps(me, 3);
        if let Some(facts) = policy.answer(me, APART()) {
            assert_eq!(facts.timed_steps.iter().map(|step| step.buckets.len()).collect::<Vec<_>>(), [2; 3]);
            assert_eq!(me.reducer.monitor().swaps().len(), 2);
        }
    });
}

#[test]
fn the_same_buckets_make_no_new_plan() {
    on_three_ranks(Recipe::default(), |me| {
        let policy = Strings::attach(me, "steady");
        let version = me.reducer.monitor().plan().version;
        [TOGETHER(), TOGETHER(), APART()].into_iter().for_each(|answer| _ = policy.1.send(answer));
        until_the_next_plan(me);
        let plan = me.reducer.monitor().plan();
        assert_eq!((plan.version, plan.buckets.len()), (version + 1, 2));
    });
}

#[test]
fn a_review_neither_holds_up_nor_undoes_a_swap_of_the_bucketing_policy() {
    on_three_ranks(Recipe::default(), |me| {
        let policy = Strings::attach(me, "replaced");
        let choose = || Ok(Selection { bucketing: selected("listed", json!([0, 0])), reduction: None });
        me.reducer.set_policy(choose).unwrap();
        let plan = me.reducer.monitor().plan();
        policy.answer(me, APART());
        // The policy is dropped once its call has ended.
        assert!(me.rank != 0 || policy.0.recv().is_err());
        steps(me, 10);
        assert_eq!(me.reducer.monitor().plan(), plan);
    });
}

#[test]
fn a_revision_takes_its_recipes_from_a_reduction_policy_that_came_meanwhile() {
    on_three_ranks(Recipe::default(), |me| {
        let policy = Strings::attach(me, "overtaken");
        let sum = recipe(Recipe { total: Total::Sum, ..Recipe::default() });
        me.reducer.set_policy(|| Ok(Selection { bucketing: None, reduction: selected("sums", sum) })).unwrap();
        policy.answer(me, APART());
        until_the_next_plan(me);
        assert_eq!((me.reducer.monitor().plan().buckets.len(), step(me)), (2, 6.0));
    });
}

#[test]
fn a_custom_reduction_keeps_its_state_through_a_revision() {
    on_three_ranks(Recipe { custom: Some(Fallback::Raise), ..Recipe::default() }, |me| {
        let policy = Strings::attach(me, "custom");
        policy.answer(me, APART());
        let last = until_the_next_plan(me).pop().unwrap();
        assert!(last > 400.0);
        assert_eq!(step(me), last + 100.0);
    });
}

#[test]
fn a_policy_that_fails_in_a_review_is_taken_out_and_its_buckets_stay() {
    on_three_ranks(Recipe::default(), |me| {
        let policy = Strings::attach(me, "failing");
        policy.answer(me, Ok(vec![vec![0]]));
        until_the_next_plan(me);
        let plan = me.reducer.monitor().plan();
        assert_eq!((&*plan.bucketing, plan.buckets.len(), step(me)), ("fallback", 1, 2.0));
        if me.rank == 0 {
            assert!(me.reducer.monitor().swaps()[2].fault.as_ref().unwrap().error.contains("leaves out"));
        }
    });
}
