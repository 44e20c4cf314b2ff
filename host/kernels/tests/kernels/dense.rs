use bucketline_kernels::{DType, Op, Operand, Reduction, all_finite, read_as_f32, scale_and_check, write_from_f32};
use bytemuck::{Pod, cast_slice, cast_slice_mut, pod_collect_to_vec};
use half::f16;
use proptest::collection::vec;
use proptest::prelude::*;

use crate::{on_both_instruction_sets, seeded};

type Pairwise = fn(i16, i16) -> i16;

/// Reduces into an output that is deliberately misaligned.
fn reduce<T: Pod>(op: Op, dtype: DType, inputs: &[Vec<T>]) -> Vec<T> {
    let mut out = vec![0; 1 + size_of_val(&*inputs[0])];
    let mut operands: Vec<_> = inputs.iter().map(|input| Operand::In(cast_slice(input))).collect();
    operands.push(Operand::Out(&mut out[1..]));
    Reduction::new(op, dtype).unwrap().apply(&mut operands);
    pod_collect_to_vec(&out[1..])
}

fn columns<T: Copy, U>(inputs: &[Vec<T>], combine: impl Fn(&mut dyn Iterator<Item = T>) -> U) -> Vec<U> {
    (0..inputs[0].len()).map(|at| combine(&mut inputs.iter().map(|input| input[at]))).collect()
}

fn ranks_of<S: Strategy + Clone>(value: S) -> impl Strategy<Value = Vec<Vec<S::Value>>> {
    (0..200_usize).prop_flat_map(move |len| vec(vec(value.clone(), len), 1..6))
}

proptest! {
    #![proptest_config(seeded())]

    #[test]
    fn a_float_mean_sums_in_order_then_divides(inputs in ranks_of(-1e6_f32..1e6)) {
        let expected = columns(&inputs, |column| column.sum::<f32>() / inputs.len() as f32);
        on_both_instruction_sets(|| assert_eq!(reduce(Op::mean_of(inputs.len()), DType::F32, &inputs), expected));
    }

    #[test]
    fn a_half_mean_rounds_once_and_cannot_overflow(wide in ranks_of(-65504_f32..65504.0)) {
        let inputs: Vec<Vec<u16>> = wide.iter().map(|v| v.iter().map(|&x| f16::from_f32(x).to_bits()).collect()).collect();
        let expected = columns(&inputs, |column| {
            f16::from_f32(column.map(|bits| f16::from_bits(bits).to_f32()).sum::<f32>() / inputs.len() as f32).to_bits()
        });
        on_both_instruction_sets(|| assert_eq!(reduce(Op::mean_of(inputs.len()), DType::F16, &inputs), expected));
    }

    #[test]
    fn integers_follow_every_operation(inputs in ranks_of(any::<i16>())) {
        let pairwise: [(Op, Pairwise); 7] = [
            (Op::Sum, i16::wrapping_add), (Op::Product, i16::wrapping_mul), (Op::Min, i16::min), (Op::Max, i16::max),
            (Op::And, |a, b| a & b), (Op::Or, |a, b| a | b), (Op::Xor, |a, b| a ^ b),
        ];
        on_both_instruction_sets(|| {
            for (op, combine) in pairwise {
                assert_eq!(reduce(op, DType::I16, &inputs), columns(&inputs, |c| c.reduce(combine).unwrap()), "{op}");
            }
        });
        let means = columns(&inputs, |column| (column.map(i64::from).sum::<i64>() / inputs.len() as i64) as i16);
        prop_assert_eq!(reduce(Op::mean_of(inputs.len()), DType::I16, &inputs), means);
    }

    #[test]
    fn scaling_finds_an_overflow_wherever_it_is(len in 1..100_usize, at in any::<prop::sample::Index>()) {
        on_both_instruction_sets(|| {
            let mut values = vec![f16::from_f32(3.0).to_bits(); len];
            assert!(scale_and_check(DType::F16, cast_slice_mut(&mut values), 0.5));
            assert_eq!(values, vec![f16::from_f32(1.5).to_bits(); len]);
            values[at.index(len)] = f16::MAX.to_bits();
            assert!(!scale_and_check(DType::F16, cast_slice_mut(&mut values), 2.0));
        });
    }
}

#[test]
fn rounding_after_each_input_loses_what_f32_keeps() {
    let inputs = [2048.0, 1.0, 1.0].map(|value| [f16::from_f32(value).to_bits(); 70]);
    for (rounds_each, expected) in [(false, 2050.0), (true, 2048.0)] {
        let mut out = [0_u16; 70];
        let mut operands: Vec<_> = inputs.iter().map(|input| Operand::In(cast_slice(input))).collect();
        operands.push(Operand::Out(cast_slice_mut(&mut out)));
        Reduction::new(Op::Sum, DType::F16).unwrap().rounding_each(rounds_each).apply(&mut operands);
        assert_eq!(out, [f16::from_f32(expected).to_bits(); 70]);
    }
}

#[test]
fn values_convert_through_every_float_type_and_overflow_shows() {
    let values: Vec<f32> = (0..37).map(|at| at as f32 - 9.5).collect();
    for dtype in [DType::F16, DType::BF16, DType::F32, DType::F64] {
        on_both_instruction_sets(|| {
            let (mut bytes, mut back) = (vec![0; values.len() * dtype.size()], vec![0.0; values.len()]);
            write_from_f32(dtype, &values, &mut bytes);
            read_as_f32(dtype, &bytes, &mut back);
            assert_eq!(back, values, "{dtype}");
            assert!(all_finite(dtype, &bytes));
            write_from_f32(dtype, &[f32::NAN], &mut bytes[36 * dtype.size()..]);
            assert!(!all_finite(dtype, &bytes));
        });
    }
}

#[test]
fn a_nan_wins_min_and_max_from_either_side() {
    for op in [Op::Min, Op::Max] {
        let result = reduce(op, DType::F64, &[vec![f64::NAN, 1.0], vec![1.0, f64::NAN]]);
        assert!(result.iter().all(|value| value.is_nan()), "{op} gave {result:?}");
    }
}

#[test]
fn a_sum_of_booleans_stays_a_boolean() {
    assert_eq!(reduce::<u8>(Op::Sum, DType::Bool, &[vec![1, 1, 0], vec![1, 0, 0]]), [1, 1, 0]);
}

#[test]
fn an_operation_without_meaning_is_refused() {
    assert_eq!(Reduction::new(Op::Xor, DType::F32).unwrap_err().to_string(), "bxor is not defined for float32");
    assert!(Reduction::new(Op::Max, DType::Complex64).is_err());
}
