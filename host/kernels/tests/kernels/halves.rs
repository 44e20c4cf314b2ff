//! The 16-bit float conversions, against the `half` crate.

use bucketline_kernels::{DType, Op, RowFormat, RowsRef};
use bytemuck::{cast_slice, pod_collect_to_vec};
use half::{bf16, f16};

use crate::on_both_instruction_sets;

fn widen(dtype: DType, narrow: &[u16]) -> Vec<f32> {
    let shape = [narrow.len()];
    let values = cast_slice(narrow);
    let row = bucketline_kernels::Coo { dtype, shape: &shape, sparse_dims: 0, count: 1, indices: &[], values };
    pod_collect_to_vec(&row.coalesce().unwrap().values)
}

fn narrow(dtype: DType, wide: &[f32]) -> Vec<u16> {
    let format = RowFormat::new(dtype, wide.len(), Op::Sum).unwrap();
    pod_collect_to_vec(&format.merge(&[RowsRef { keys: &[0], values: cast_slice(wide) }]).values)
}

fn same(a: f32, b: f32) -> bool {
    a.to_bits() == b.to_bits() || (a.is_nan() && b.is_nan())
}

type Widen = fn(u16) -> f32;
type Narrow = fn(f32) -> u16;
const REFERENCES: [(DType, Widen, Narrow); 2] = [
    (DType::F16, |bits| f16::from_bits(bits).to_f32(), |value| f16::from_f32(value).to_bits()),
    (DType::BF16, |bits| bf16::from_bits(bits).to_f32(), |value| bf16::from_f32(value).to_bits()),
];

#[test]
fn every_value_widens_exactly() {
    let all: Vec<u16> = (0..=u16::MAX).collect();
    for (dtype, reference, _) in REFERENCES {
        on_both_instruction_sets(|| {
            for (&bits, got) in all.iter().zip(widen(dtype, &all)) {
                assert!(same(got, reference(bits)), "{dtype} {bits:#x} gave {got}");
            }
        });
    }
}

#[test]
fn values_at_and_around_every_tie_round_to_nearest_even() {
    let ties = (0..=u32::MAX).step_by(1 << 12);
    let wide: Vec<f32> = ties.flat_map(|tie| [tie.wrapping_sub(1), tie, tie + 1]).map(f32::from_bits).collect();
    for (dtype, back, reference) in REFERENCES {
        on_both_instruction_sets(|| {
            for (&value, got) in wide.iter().zip(narrow(dtype, &wide)) {
                assert!(same(back(got), back(reference(value))), "{dtype} of {value:e} gave {got:#x}");
            }
        });
    }
}
