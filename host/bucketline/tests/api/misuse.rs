//! What a trainer can get wrong.

use bucketline::{Error, LossScaler, Reducer, ReducerBuilder, Step};

use crate::support::{assert_fails, assert_step_works, on_ranks, two_parameters};

#[test]
fn a_fault_in_one_ranks_declarations_is_an_error_on_all() {
    type Change = fn(ReducerBuilder<'_>) -> ReducerBuilder<'_>;
    let cases: [(Change, &str); 9] = [
        (|model| model, "on rank 2, no parameter is declared"),
        (|model| model.dense::<f32>("a", &[2]).dense::<f32>("a", &[2]), "\"a\" is declared twice"),
        (|model| model.sparse::<f32>("a", &[]), "number of rows"),
        (|model| model.dense::<f32>("a", &[0, usize::MAX, 2]), "2^63 bytes or more"),
        (|model| model.dense::<f32>("a", &[2]), "rank 2 declares nothing"),
        (|model| model.dense::<f32>("b", &[2]).dense::<f32>("a", &[2]), "rank 2 declares \"b\""),
        (|model| model.dense::<f64>("a", &[2]), "(dense float64[2])"),
        (|model| model.dense::<f32>("a", &[1, 2]), "(dense float32[1, 2])"),
        (|model| model.sparse::<f32>("a", &[2]), "(sparse float32[2])"),
    ];
    on_ranks(|group| {
        for (declare, words) in cases {
            let builder = if group.rank() == 2 { declare(Reducer::builder(group)) } else { two_parameters(group) };
            assert_fails(builder.build(), "Invalid", words);
        }
        assert_step_works(&mut two_parameters(group).build().unwrap(), group);
    });
}

#[derive(Default)]
struct Buffers {
    two: [f32; 2],
    two_more: [f32; 2],
    three: [f32; 3],
    wide: [f64; 2],
    rows: Vec<i64>,
    values: Vec<f32>,
    mean: Option<Vec<f32>>,
}

fn table<'a>(step: &mut Step<'a>, buffers: &'a mut Buffers, row: i64, count: usize) -> Result<(), Error> {
    (buffers.rows, buffers.values) = (vec![0, row], vec![0.0; count]);
    step.sparse("table", &mut buffers.rows, &mut buffers.values)
}

#[test]
fn a_bad_report_spoils_the_step_even_if_its_error_is_ignored() {
    type Report = for<'a> fn(&mut Step<'a>, &'a mut Buffers) -> Result<(), Error>;
    let cases: [(Report, &str); 10] = [
        (|step, own| step.dense("c", &mut own.two), "\"c\": no parameter of that name"),
        (|step, own| step.dense("a", &mut own.three), "3 values, which do not make the shape [2]"),
        (|step, own| step.dense("a", &mut own.wide), "it is dense float64, but was declared dense float32"),
        (|step, own| step.dense("a", &mut own.two).and(step.dense("a", &mut own.two_more)), "already"),
        (|step, own| step.dense("table", &mut own.two), "declared sparse"),
        (|step, own| step.unused("table", &mut own.mean), "declared sparse"),
        (|step, own| step.sparse("a", &mut own.rows, &mut own.values), "declared dense"),
        (|step, own| table(step, own, 5, 6), "row 5 is not among the table's 5 rows"),
        (|step, own| table(step, own, -1, 6), "row -1"),
        (|step, own| table(step, own, 4, 5), "5 values, which do not make the shape [2, 3]"),
    ];
    on_ranks(|group| {
        let mut reducer = two_parameters(group).sparse::<f32>("table", &[5, 3]).build().unwrap();
        for (report, words) in cases {
            let mut buffers = Buffers::default();
            let mut step = reducer.step().unwrap();
            if group.rank() == 1 {
                assert_fails(report(&mut step, &mut buffers), "Invalid", words);
                assert_fails(step.finish(), "Invalid", words);
            } else {
                assert_fails(step.finish(), "Abandoned", "rank 1");
            }
            assert_step_works(&mut reducer, group);
        }
    });
}

#[test]
fn leaving_out_what_another_rank_reports_is_an_error_on_all() {
    on_ranks(|group| {
        let mut reducer = two_parameters(group).build().unwrap();
        for _ in 0..2 {
            let own = [group.rank() as f32; 2];
            let (mut a, mut b) = (own, own);
            let mut step = reducer.step().unwrap();
            step.dense("a", &mut a).unwrap();
            if group.rank() != 2 {
                step.dense("b", &mut b).unwrap();
            }
            assert_fails(step.finish(), "Invalid", "rank 2 left out \"b\"");
            assert_eq!((a, b), (own, own));
            assert_step_works(&mut reducer, group);
        }
    });
}

#[test]
fn gradients_of_different_loss_scales_are_not_averaged() {
    on_ranks(|group| {
        let mut reducer = two_parameters(group).build().unwrap();
        let scaler = LossScaler::fixed(if group.rank() == 0 { 8.0 } else { 16.0 }).unwrap();
        assert_fails(reducer.scaled_step(&scaler).unwrap().finish(), "Invalid", "is 8 and rank 1's is 16");
    });
}
