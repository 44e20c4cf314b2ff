use std::sync::Mutex;

use bucketline_core::program::{Instruction, Program};
use bucketline_kernels::compress::{fill_with_noise, mix};
use bucketline_runtime::{Result, Selection};
use serde_json::{Value, json};

use crate::fakes::selected;
use crate::job::{Rank, on_ranks};
use crate::random_programs::Writer;
use crate::reference_programs::{self, States};

fn noise(seed: u64, len: usize) -> Vec<f32> {
    let mut values = vec![0.0; len];
    fill_with_noise(mix(seed, 0), &mut values);
    values
}

/// Each line is a name, the inputs, the numbers and the label.
fn written(lines: Value) -> Vec<Instruction> {
    let lines: Vec<(String, _, _, String)> = serde_json::from_value(lines).unwrap();
    lines.into_iter().map(|(name, inputs, numbers, label)| Instruction { name, inputs, numbers, label }).collect()
}

/// A parameter with an empty program travels exactly.
fn give(me: &mut Rank, programs: &[Vec<Instruction>]) -> Result<()> {
    me.reducer.set_policy(|| Ok(Selection { bucketing: None, reduction: selected("programs", json!(programs)) }))
}

fn with_programs(
    ranks: usize,
    lengths: &[usize],
    buckets: &[usize],
    programs: &[Vec<Instruction>],
    body: impl Fn(&mut Rank) + Sync,
) {
    on_ranks(ranks, lengths, buckets, ("given", Default::default()), |me| {
        give(me, programs).map(|()| body(me)).unwrap()
    });
}

fn bits(values: &[Vec<f32>]) -> Vec<u32> {
    values.iter().flatten().map(|value| value.to_bits()).collect()
}

#[test]
fn random_programs_give_the_references_results_with_the_same_bits_on_all_ranks() {
    let mut compared = 0;
    for seed in 0..80 {
        let ranks = 1 + seed as usize % 5;
        let (programs, lengths): (Vec<_>, Vec<_>) = (0..4).map(|at| Writer::random(mix(seed, at), ranks)).unzip();
        let gradient = |step: u64, rank: usize, at: usize| noise(mix(mix(step, rank as u64), at as u64), lengths[at]);
        let expect = |at: usize| {
            let mut states = States::new();
            let step = |step| {
                reference_programs::run(
                    &programs[at],
                    &Vec::from_iter((0..ranks).map(|rank| gradient(step, rank, at))),
                    &mut states,
                )
            };
            (0..3).map(step).collect::<Vec<_>>()
        };
        let expected: Vec<_> = (0..4).map(expect).collect();
        // Results that overflow are the policy's fault, and then its programs are taken out.
        if expected.iter().flatten().flatten().any(|value| value.is_nan() || value.abs() > 1e15) {
            continue;
        }
        compared += 1;
        let seen = Mutex::new(Vec::new());
        with_programs(ranks, &lengths, &[0, 0, 1, seed as usize % 3], &programs, |me| {
            let mut all = Vec::new();
            for step in 0..3 {
                let results = me.step(&Vec::from_iter((0..4).map(|at| gradient(step, me.rank, at)))).unwrap();
                for (at, result) in results.iter().enumerate() {
                    assert!(*result == expected[at][step as usize], "seed {seed}, step {step}: {:#?}", programs[at]);
                }
                all.extend(bits(&results));
            }
            seen.lock().unwrap().push(all);
        });
        assert!(seen.into_inner().unwrap().windows(2).all(|pair| pair[0] == pair[1]));
    }
    assert!(compared > 60);
}

#[test]
fn a_damaged_program_is_refused_or_else_keeps_the_ranks_equal() {
    let (mut refused, mut accepted) = (0, Vec::new());
    for seed in 0..20_000 {
        let ((mut program, len), (other, _)) = (Writer::random(seed, 3), Writer::random(seed + 1, 3));
        let choice = |salt: u64, count: usize| (mix(seed, salt) % count as u64) as usize;
        let (donor, at) = (&other[choice(1, other.len())], choice(2, program.len()));
        let odd = [0.0, -1.0, 0.5, 64.0, 1e19, f64::MAX, 65_537.0, 3.0][choice(3, 8)];
        let Instruction { name, inputs, numbers, label } = &mut program[at];
        match choice(4, 6) {
            0 => name.clone_from(&donor.name),
            1 => inputs.iter_mut().take(1).for_each(|input| *input = choice(5, at + 2) as u32),
            2 => numbers.iter_mut().skip(choice(5, 2)).take(1).for_each(|number| *number = odd),
            3 => (*inputs, *numbers, *label) = (donor.inputs.clone(), donor.numbers.clone(), donor.label.clone()),
            4 => *name = ["orthogonalize", "noise", "transpose", "unpack"][choice(5, 4)].into(),
            _ => _ = program.remove(at),
        }
        match Program::check(&program, len, 3) {
            Ok(_) if program != Writer::random(seed, 3).0 => accepted.push((program, len)),
            Ok(_) => {}
            Err(fault) => refused += usize::from(fault.starts_with("operation ") || fault == "it has no result"),
        }
    }
    assert!(refused > 10_000 && accepted.len() > 1000);
    for some in accepted.chunks(8).take(40) {
        let ((programs, lengths), seen): ((Vec<_>, Vec<_>), _) = (some.iter().cloned().unzip(), Mutex::new(Vec::new()));
        with_programs(3, &lengths, &[0; 8], &programs, |me| {
            let own = Vec::from_iter(lengths.iter().map(|&len| noise(me.rank as u64, len)));
            let results = [me.step(&own).unwrap(), me.step(&own).unwrap()].concat();
            seen.lock().unwrap().push(bits(&results));
        });
        assert!(seen.into_inner().unwrap().windows(2).all(|pair| pair[0] == pair[1]));
    }
}

#[test]
fn a_program_that_could_make_the_replicas_differ_is_refused_by_its_operation() {
    let start = || {
        written(json!([["gradient", [], [1], ""], ["all-mean", [0], [], ""], ["shared-state", [], [1, 4, 0], "kept"]]))
    };
    on_ranks(3, &[4], &[0], ("given", Default::default()), |me| {
        for (rest, words) in [
            (json!([["add", [0, 1], [], ""], ["result", [3], [], ""]]), r#"for 0, operation 4, "result", is local"#),
            (json!([["store", [2, 0], [], ""]]), r#"operation 3, "store", stores a local value in a shared state"#),
            (json!([["noise", [], [3, 2], ""], ["matmul", [1, 3], [], ""]]), "cannot multiply 1 x 4 by 3 x 2"),
            (json!([["state", [], [1, 4], "custom"]]), "which is kept for `encode`"),
            (json!([["gather", [0], [], ""]]), "needs the inputs [packed], not [matrix]"),
            (json!([["noise", [], [9000, 9000], ""]]), "over the limit"),
        ] {
            let error = give(me, &[[start(), written(rest)].concat()]).unwrap_err().to_string();
            assert!(error.contains(words), "{error}");
        }
        assert_eq!(me.step(&[vec![me.rank as f32; 4]]).unwrap(), [[1.0; 4]]);
    });
}

#[test]
fn orthogonal_columns_span_their_input_and_recover_from_zeros() {
    let projected = written(json!([
        ["gradient", [], [20], ""],
        ["all-mean", [0], [], ""],
        ["shared-state", [], [6, 3, 1], "right"],
        ["matmul", [1, 2], [], ""],
        ["orthogonalize", [3], [], ""],
        ["transpose", [1], [], ""],
        ["matmul", [5, 4], [], ""],
        ["store", [2, 6], [], ""],
        ["transpose", [6], [], ""],
        ["matmul", [4, 8], [], ""],
        ["result", [9], [], ""],
    ]));
    let [a, b, c, d] = [20, 6, 21, 7].map(|len| noise(len as u64, len));
    let of_rank_2: Vec<f32> = (0..120).map(|at| a[at / 6] * b[at % 6] + c[at / 6] * d[at % 6]).collect();
    with_programs(3, &[120], &[0], &[projected], |me| {
        assert_eq!(me.step(&[vec![0.0; 120]]).unwrap(), [[0.0; 120]]);
        me.step(std::slice::from_ref(&of_rank_2)).unwrap();
        let result = me.step(std::slice::from_ref(&of_rank_2)).unwrap().remove(0);
        assert!(result.iter().zip(&of_rank_2).all(|(got, wanted)| (got - wanted).abs() < 1e-4));
    });
}

#[test]
fn a_program_that_turns_finite_gradients_into_nan_is_taken_out() {
    let divides = written(json!([
        ["gradient", [], [1], ""],
        ["all-mean", [0], [], ""],
        ["divide", [1, 1], [], ""],
        ["result", [2], [], ""]
    ]));
    with_programs(3, &[2, 1], &[0, 0], &[divides, Vec::new()], |me| {
        assert_eq!(me.step(&[vec![4.0, 2.0], vec![me.rank as f32]]).unwrap(), [vec![1.0, 1.0], vec![1.0]]);
        assert_eq!(me.step(&[vec![4.0, 0.0], vec![me.rank as f32]]).unwrap(), [vec![4.0, 0.0], vec![1.0]]);
        assert_eq!(me.reducer.monitor().plan().reduction, "mean");
    });
}

#[test]
fn ranks_whose_shared_states_have_parted_start_them_again() {
    let counts = written(json!([
        ["shared-state", [], [1, 1, 0], "count"],
        ["ranks", [], [], ""],
        ["add", [0, 1], [], ""],
        ["store", [0, 2], [], ""],
        ["result", [2], [], ""],
    ]));
    with_programs(3, &[1], &[0], &[counts], |me| {
        assert_eq!([0, 1].map(|_| me.step(&[vec![0.0]]).unwrap()[0][0]), [3.0, 6.0]);
        if me.rank == 1 {
            me.reducer.note_skipped();
        }
        assert_eq!([0, 1].map(|_| me.step(&[vec![0.0]]).unwrap()[0][0]), [3.0, 6.0]);
    });
}
