use bucketline_core::*;
use bucketline_runtime::{Result, Selection};
use serde_json::json;

use crate::fakes::selected;
use crate::job::{Rank, on_ranks, recipe};

fn custom(fallback: Fallback) -> Recipe {
    Recipe { custom: Some(fallback), ..Recipe::default() }
}

/// Both parameters have the gradient `rank + 1`, so over three ranks the mean is 2 and the sum 6.
fn step(me: &mut Rank) -> Result<[f32; 2]> {
    let own = vec![me.rank as f32 + 1.0; 3];
    me.step(&[own.clone(), own]).map(|results| [results[0][0], results[1][0]])
}

fn request(reduction: &str, config: Recipe) -> SwapRequest {
    let choice = PolicyChoice { name: reduction.into(), sha256: None, config: recipe(config) };
    SwapRequest { reduction: Some(choice), ..SwapRequest::default() }
}

#[test]
fn results_that_differ_between_ranks_are_redone_by_the_fallback() {
    on_ranks(3, &[3, 3], &[0, 1], ("diverges-in-step-2", custom(Fallback::Sum)), |me| {
        let results: Vec<_> = (0..4).map(|_| step(me).unwrap()).collect();
        assert_eq!(results, [[1.0; 2], [101.0; 2], [6.0; 2], [6.0; 2]]);
        assert_eq!(me.reducer.monitor().plan().reduction, "sum");
        if me.rank == 0 {
            let fault = me.reducer.monitor().swaps()[1].fault.clone().unwrap();
            assert_eq!((fault.step, fault.rank), (2, 1));
        }
    });
}

#[test]
fn a_fallback_of_raise_fails_that_step_on_every_rank_and_commits_no_state() {
    on_ranks(3, &[3, 3], &[0, 1], ("diverges-in-step-2", custom(Fallback::Raise)), |me| {
        let results: Vec<_> = (0..4).map(|_| step(me).map_err(|error| error.to_string())).collect();
        assert!(results[2].as_ref().unwrap_err().contains("step 2: the policy diverges-in-step-2 failed on rank 1"));
        assert_eq!(results[3], Ok([201.0; 2]));
    });
}

#[test]
fn state_survives_a_new_layout_but_ignores_overflowed_and_skipped_steps() {
    on_ranks(3, &[3, 3], &[0, 1], ("counts", custom(Fallback::Mean)), |me| {
        assert_eq!(step(me).unwrap(), [1.0; 2]);
        let choose = || Ok(Selection { bucketing: selected("listed", json!([0, 0])), reduction: None });
        me.reducer.set_policy(choose).unwrap();
        assert_eq!(step(me).unwrap(), [101.0; 2]);
        me.reducer.note_skipped();

        let spoilt = vec![0.0, if me.rank == 2 { f32::INFINITY } else { 0.0 }, 0.0];
        assert_eq!(me.step(&[vec![3.0; 3], spoilt]).unwrap(), [[3.0; 3], [0.0, f32::INFINITY, 0.0]]);
        assert_eq!(step(me).unwrap(), [101.0; 2]);
    });
}

#[test]
fn a_swap_that_one_rank_cannot_prepare_is_called_off_and_the_next_goes_ahead() {
    on_ranks(3, &[3, 3], &[0, 1], ("given", Recipe::default()), |me| {
        if let Some(steering) = me.reducer.steering() {
            steering.propose(&request("unloadable-on-rank-2", custom(Fallback::Mean))).unwrap();
            steering.propose(&request("given", Recipe { total: Total::Sum, ..Recipe::default() })).unwrap();
        }
        let mut steps = 0;
        while step(me).unwrap() == [2.0; 2] {
            steps += 1;
        }
        assert_eq!(step(me).unwrap(), [6.0; 2]);
        if me.rank == 0 {
            let history = me.reducer.monitor().swaps();
            assert_eq!((history[1].state, history[1].fault.as_ref().unwrap().rank), (SwapState::Failed, 2));
            assert_eq!((history[2].state, history[2].step), (SwapState::Applied, Some(steps)));
        }
    });
}

#[test]
fn too_many_waiting_swaps_are_refused() {
    on_ranks(1, &[3], &[0], ("given", Recipe::default()), |me| {
        let (steering, request) = (me.reducer.steering().unwrap(), request("given", Recipe::default()));
        let accepted = (0..20).map(|_| steering.propose(&request)).take_while(Result::is_ok).count();
        assert_eq!(accepted, 16);
        assert!(matches!(steering.propose(&request), Err(Refusal::Busy(_))));
    });
}
