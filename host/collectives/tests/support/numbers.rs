//! Typed values as bytes, and the f64 reference.

use bucketline_kernels::{DType, Op};
use half::{bf16, f16};
use proptest::prelude::*;

use super::noise;

pub fn dtypes() -> impl Strategy<Value = DType> {
    prop::sample::select(vec![DType::F16, DType::BF16, DType::F32, DType::F64, DType::I8, DType::I32, DType::I64])
}

pub fn encode(dtype: DType, values: impl IntoIterator<Item = f64>) -> Vec<u8> {
    let mut bytes = Vec::new();
    for value in values {
        match dtype {
            DType::F16 => bytes.extend(f16::from_f64(value).to_le_bytes()),
            DType::BF16 => bytes.extend(bf16::from_f64(value).to_le_bytes()),
            DType::F32 => bytes.extend((value as f32).to_le_bytes()),
            DType::F64 => bytes.extend(value.to_le_bytes()),
            _ => bytes.extend(&(value as i64).to_le_bytes()[..dtype.size()]),
        }
    }
    bytes
}

pub fn decode(dtype: DType, bytes: &[u8]) -> Vec<f64> {
    let one = |bytes: &[u8]| match dtype {
        DType::F16 => f16::from_le_bytes(bytes.try_into().unwrap()).to_f64(),
        DType::BF16 => bf16::from_le_bytes(bytes.try_into().unwrap()).to_f64(),
        DType::F32 => f32::from_le_bytes(bytes.try_into().unwrap()).into(),
        DType::F64 => f64::from_le_bytes(bytes.try_into().unwrap()),
        DType::I8 => (bytes[0] as i8).into(),
        DType::I32 => i32::from_le_bytes(bytes.try_into().unwrap()).into(),
        _ => i64::from_le_bytes(bytes.try_into().unwrap()) as f64,
    };
    bytes.chunks(dtype.size()).map(one).collect()
}

/// Values between -2.5 and 2.5, so that six of them overflow no type.
pub fn sample(dtype: DType, rank: usize, part: usize, count: usize) -> Vec<u8> {
    encode(dtype, (0..count).map(|at| (noise([rank, part, at]) % 1_000_003) as f64 / 200_001.0 - 2.5))
}

pub fn reference(op: Op, dtype: DType, inputs: &[Vec<u8>]) -> Vec<f64> {
    let combine = |a: f64, b: f64| match op {
        Op::Product => a * b,
        Op::Min => a.min(b),
        Op::Max => a.max(b),
        _ => a + b,
    };
    let decoded = inputs.iter().map(|input| decode(dtype, input));
    let totals = decoded.reduce(|all, next| all.into_iter().zip(next).map(|(a, b)| combine(a, b)).collect());
    totals.unwrap().into_iter().map(|total| finish(op, dtype, total)).collect()
}

/// A host's ranks in order, then the hosts in order, in f32.
pub fn mean_by_the_formula(hosts: &[usize], dtype: DType, inputs: &[Vec<u8>]) -> Vec<u8> {
    let add = |sum: Vec<f32>, next: Vec<f32>| sum.into_iter().zip(next).map(|(a, b)| a + b).collect();
    let widen = |rank: usize| decode(dtype, &inputs[rank]).into_iter().map(|value| value as f32).collect();
    let leaders = (0..hosts.len()).filter(|&rank| !hosts[..rank].contains(&hosts[rank]));
    let subtotal = |leader: usize| (0..hosts.len()).filter(|&rank| hosts[rank] == hosts[leader]).map(widen).reduce(add);
    let total = leaders.filter_map(subtotal).reduce(add).unwrap();
    let means = total.into_iter().map(|sum| sum / hosts.len() as f32);
    match dtype {
        DType::F16 => means.flat_map(|mean| half::f16::from_f32(mean).to_le_bytes()).collect(),
        DType::BF16 => means.flat_map(|mean| half::bf16::from_f32(mean).to_le_bytes()).collect(),
        _ => encode(dtype, means.map(f64::from)),
    }
}

pub fn floats() -> impl Strategy<Value = DType> {
    prop::sample::select(vec![DType::F16, DType::BF16, DType::F32])
}

pub fn finish(op: Op, dtype: DType, total: f64) -> f64 {
    let mean = if let Op::Mean(count) = op { total / f64::from(count.get()) } else { total };
    if dtype.is_float() { mean } else { mean.trunc() }
}

/// Allows for sums in the accumulator type and for one rounding, not for one a rank.
#[track_caller]
pub fn assert_close(dtype: DType, bytes: &[u8], expected: &[f64]) {
    let (relative, absolute) = match dtype {
        DType::F16 => (f16::EPSILON.to_f64() / 2.0, 1e-4),
        DType::BF16 => (bf16::EPSILON.to_f64() / 2.0, 1e-4),
        DType::F32 => (1e-5, 1e-4),
        DType::F64 => (1e-13, 1e-12),
        _ => (0.0, 0.0),
    };
    let got = decode(dtype, bytes);
    assert_eq!(got.len(), expected.len());
    for (at, (got, expected)) in got.iter().zip(expected).enumerate() {
        assert!((got - expected).abs() <= expected.abs() * relative + absolute, "{got} is not {expected} at {at}");
    }
}
