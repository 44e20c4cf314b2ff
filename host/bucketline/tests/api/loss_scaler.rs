//! Loss scaling with one verdict for all ranks.

use bucketline::{Element, Error, Group, LossScaler};
use half::bf16;
use serde_json::{Value, json};

use crate::support::on_ranks;

/// A step in which `culprit`, if any, overflows. Returns the verdict and the next scale.
fn step(scaler: &mut LossScaler, group: &Group, culprit: Option<usize>) -> (bool, f32) {
    scaler.unscale(&mut [if culprit == Some(group.rank()) { f32::INFINITY } else { 1.0 }]);
    scaler.unscale(&mut [1.0]);
    (scaler.update(group).unwrap(), scaler.scale())
}

fn load(state: Value) -> Result<LossScaler, Error> {
    LossScaler::from_state(serde_json::from_value(state).unwrap())
}

fn saved_by_pytorch() -> Value {
    json!({"scale": 512.0, "growth_factor": 4.0, "backoff_factor": 0.25, "growth_interval": 3, "_growth_tracker": 2})
}

#[test]
fn gradients_are_divided_by_the_scale() {
    fn check<T: Element + Into<f64>>(convert: fn(f32) -> T) {
        let mut scaler = LossScaler::dynamic();
        let [mut dense, mut sparse] = [[65536.0, -16384.0], [131072.0, 65536.0]].map(|values| values.map(convert));
        scaler.unscale(&mut dense);
        scaler.unscale_sparse(&[4, 4], &mut sparse).unwrap();
        assert_eq!([dense, sparse].map(|values| values.map(T::into)), [[1.0, -0.25], [2.0, 1.0]]);
    }
    check(f32::from);
    check(f64::from);
    check(bf16::from_f32);
}

#[test]
fn all_ranks_back_off_and_grow_together() {
    on_ranks(|group| {
        let mut scaler = LossScaler::dynamic_with(16.0, 2.0, 0.25, 2).unwrap();
        let steps = [None, Some(2), None, None, Some(0), None].map(|culprit| step(&mut scaler, group, culprit));
        assert_eq!(steps, [(true, 16.0), (false, 4.0), (true, 4.0), (true, 8.0), (false, 2.0), (true, 2.0)]);
    });
}

#[test]
fn a_fixed_scale_stays_and_still_skips() {
    on_ranks(|group| {
        let mut scaler = LossScaler::fixed(128.0).unwrap();
        assert_eq!([Some(1), None].map(|culprit| step(&mut scaler, group, culprit)), [(false, 128.0), (true, 128.0)]);
    });
}

#[test]
fn the_scale_reaches_neither_zero_nor_infinity() {
    on_ranks(|group| {
        for (scale, culprit) in [(f32::MAX, None), (f32::MIN_POSITIVE, Some(0))] {
            let mut scaler = LossScaler::dynamic_with(scale, 2.0, 0.5, 1).unwrap();
            assert_eq!(step(&mut scaler, group, culprit).1, scale);
        }
    });
}

#[test]
fn an_overflow_in_the_sum_of_repeated_rows_counts() {
    on_ranks(|group| {
        let mut scaler = LossScaler::fixed(1.0).unwrap();
        for repeats in [true, false] {
            let rows = if repeats && group.rank() == 1 { [7, 3, 7] } else { [7, 3, 8] };
            scaler.unscale_sparse(&rows, &mut [0.0, f32::MAX, 1.0, 1.0, 0.0, f32::MAX]).unwrap();
            scaler.unscale_sparse::<f32>(&[], &mut []).unwrap();
            assert_eq!(scaler.update(group).unwrap(), !repeats);
        }
    });
}

#[test]
fn malformed_rows_are_refused() {
    for (rows, count) in [(&[0, 1][..], 3), (&[], 1), (&[-1], 1)] {
        assert!(matches!(
            LossScaler::dynamic().unscale_sparse(rows, &mut vec![0.0; count]),
            Err(Error::Invalid { .. })
        ));
    }
}

#[test]
fn the_state_has_pytorchs_keys_and_continues_the_count() {
    on_ranks(|group| {
        let mut expected = saved_by_pytorch();
        expected["version"] = json!(1);
        let saved = serde_json::to_value(load(saved_by_pytorch()).unwrap().state()).unwrap();
        assert_eq!(saved, expected);
        assert_eq!(step(&mut load(saved).unwrap(), group, None), (true, 2048.0));
    });
}

#[test]
fn a_later_or_senseless_state_is_refused() {
    for (key, value, words) in [
        ("version", 2, "later release"),
        ("scale", 0, "the scale"),
        ("growth_factor", 0, "growth factor"),
        ("backoff_factor", 2, "backoff factor"),
        ("growth_interval", 0, "growth interval"),
    ] {
        let mut state = saved_by_pytorch();
        state[key] = json!(value);
        assert!(load(state).unwrap_err().to_string().contains(words), "{key}");
    }
}
