use std::collections::BTreeMap;

use bucketline_kernels::{Coo, DType, Op, RowFormat, Rows, SparseError, Table};
use bytemuck::cast_slice;
use proptest::collection::vec;
use proptest::prelude::*;

use crate::{on_both_instruction_sets, seeded};

fn coo<'a>(shape: &'a [usize], indices: &'a [i64], values: &'a [f32]) -> Coo<'a> {
    let sparse_dims = shape.len() - 1;
    let count = indices.len() / sparse_dims;
    Coo { dtype: DType::F32, shape, sparse_dims, count, indices, values: cast_slice(values) }
}

proptest! {
    #![proptest_config(seeded())]

    #[test]
    fn merging_sums_equal_indices(width in 0..40_usize, ranks in vec(vec((0..3_i64, 0..5_i64), 0..30), 1..5)) {
        let shape = [3, 5, width];
        let mut expected = BTreeMap::<(i64, i64), Vec<f32>>::new();
        let mut inputs = Vec::new();
        for entries in &ranks {
            let values: Vec<f32> = (0..entries.len() * width).map(|at| at as f32).collect();
            for (row, entry) in entries.iter().enumerate() {
                let total = expected.entry(*entry).or_insert(vec![0.0; width]);
                total.iter_mut().zip(&values[row * width..]).for_each(|(sum, value)| *sum += value / 2.0);
            }
            let indices: Vec<i64> = entries.iter().map(|e| e.0).chain(entries.iter().map(|e| e.1)).collect();
            inputs.push((indices, values));
        }
        let indices: Vec<i64> = expected.keys().map(|e| e.0).chain(expected.keys().map(|e| e.1)).collect();
        let values: Vec<f32> = expected.into_values().flatten().collect();

        on_both_instruction_sets(|| {
            let parts: Vec<Rows> = inputs.iter().map(|(i, v)| coo(&shape, i, v).coalesce().unwrap()).collect();
            let views: Vec<_> = parts.iter().map(Rows::view).collect();
            let merged = RowFormat::new(DType::F32, width, Op::mean_of(2)).unwrap().merge(&views);
            assert_eq!(cast_slice::<u8, i64>(&merged.indices(&shape[..2])), indices);
            assert_eq!(cast_slice::<u8, f32>(&merged.values), values);
        });
    }
}

#[test]
fn many_entries_are_summed_in_their_order_whatever_the_length_of_the_table() {
    for length in [300, 1 << 11, 1_000_000, 1 << 40, 1 << 51, 1 << 62] {
        let indices: Vec<i64> = (0..3000_i64).map(|at| (at * 7919 % 300) * (length as i64 / 300)).collect();
        let values: Vec<f32> = (0..3000).map(|at| 1.5_f32.powi(at % 61)).collect();
        let mut expected = BTreeMap::<u64, f32>::new();
        indices.iter().zip(&values).for_each(|(&key, value)| *expected.entry(key as u64).or_default() += value);
        let rows = coo(&[length, 1], &indices, &values).coalesce().unwrap();
        assert!(
            rows.keys.iter().eq(expected.keys()) && cast_slice::<u8, f32>(&rows.values).iter().eq(expected.values())
        );
    }
}

#[test]
fn a_table_gives_back_exactly_the_touched_rows_even_zero_ones() {
    let rows = coo(&[20, 1], &[17, 2, 9], &[-0.0, 0.0, 6.0]).coalesce().unwrap();
    let format = RowFormat::new(DType::F32, 1, Op::mean_of(3)).unwrap();
    let collected = Table::spread(format, 20, rows.view()).collect();
    assert_eq!(collected.keys, [2, 9, 17]);
    assert_eq!(&*collected.values, cast_slice::<f32, u8>(&[0.0, 2.0, -0.0]));
}

#[test]
fn an_index_outside_the_table_is_named() {
    for index in [-1, 4] {
        let error = coo(&[4, 1], &[0, index], &[1.0, 2.0]).coalesce().unwrap_err();
        assert_eq!(error.to_string(), format!("index {index} is out of range for dimension 0 of size 4"));
    }
}

#[test]
fn parts_that_do_not_fit_are_refused() {
    assert!(matches!(coo(&[4, 2], &[0], &[1.0]).coalesce(), Err(SparseError::Malformed(_))));
    assert!(matches!(coo(&[1 << 40, 1 << 40, 1], &[0, 0], &[1.0]).coalesce(), Err(SparseError::Malformed(_))));
}
