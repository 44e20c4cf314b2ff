//! The kernels' throughput, in bytes of one input, beside that of a memory copy of the same length.

use std::hint::black_box;
use std::time::Duration;

use bucketline_kernels::compress::{Dither, Floats, Packing, Rounding, fill_with_noise};
use bucketline_kernels::{
    Buffer, Coo, DType, Op, Reduction, RowFormat, all_finite, copy_and_measure_on, scale_and_check,
};
use criterion::{Criterion, Throughput};

/// One that fits a core's cache, and one that does not fit a processor's.
const LENGTHS: [(&str, usize); 2] = [("256 KiB", 256 << 10), ("100 MiB", 100 << 20)];
const TABLE: [usize; 2] = [1_000_000, 64];

/// A small, normal number in every float type.
fn filled(len: usize) -> Buffer {
    let mut buffer = Buffer::zeroed(len);
    buffer.fill(0x3c);
    buffer
}

fn at_length(criterion: &mut Criterion, title: &str, len: usize) {
    let mut group = criterion.benchmark_group(title);
    group.throughput(Throughput::Bytes(len as u64));
    let (mut first, mut second) = (filled(len), filled(len));
    group.bench_function("copy", |bencher| bencher.iter(|| black_box(&mut second).copy_from_slice(&first)));
    for dtype in [DType::F32, DType::BF16, DType::F16] {
        let mean = Reduction::new(Op::mean_of(2), dtype).expect("floats have a mean");
        group.bench_function(format!("mean of two, in place, {dtype}"), |bencher| {
            bencher.iter(|| mean.apply_on(1, vec![&mut first, &mut second]));
        });
    }
    group.bench_function("finite check", |bencher| bencher.iter(|| all_finite(DType::F32, black_box(&first))));
    group.bench_function("scale", |bencher| bencher.iter(|| scale_and_check(DType::F32, &mut first, black_box(1.0))));

    let values = Floats::filled(len / size_of::<f32>(), |values| fill_with_noise(1, values));
    let quantize =
        |bits, block| (format!("{bits} bits"), Packing::Quantize { bits, block, rounding: Rounding::Nearest });
    let top_k = ("top 1%".into(), Packing::TopK { k: 655, block: 1 << 16 });
    for (title, packing) in [top_k, quantize(8, 256), quantize(4, 64), quantize(3, 64)] {
        let (mut packed, mut unpacked) = (Buffer::zeroed(packing.bytes(values.len())), Floats::zeroed(values.len()));
        group.bench_function(format!("pack, {title}"), |bencher| {
            bencher.iter(|| packing.pack(black_box(&values), Dither::default(), &mut packed))
        });
        group.bench_function(format!("unpack, {title}"), |bencher| {
            bencher.iter(|| packing.unpack(black_box(&packed), &mut unpacked))
        });
    }

    let count = len / (TABLE[1] * size_of::<f32>());
    let scattered = |salt: i64| (0..count as i64).map(|at| (at * at + salt * at) % TABLE[0] as i64).collect::<Vec<_>>();
    let coalesce = |indices: &[i64]| {
        let tensor = Coo { dtype: DType::F32, shape: &TABLE, sparse_dims: 1, count, indices, values: &first };
        tensor.coalesce().expect("the indices are in range")
    };
    let indices = [scattered(7919), scattered(104_729)];
    group.bench_function("coalesce rows", |bencher| bencher.iter(|| coalesce(&indices[0])));
    let (format, parts) = (RowFormat::new(DType::F32, TABLE[1], Op::mean_of(2)), indices.map(|each| coalesce(&each)));
    let format = format.expect("floats have a mean");
    group.bench_function("merge two ranks' rows", |bencher| {
        bencher.iter(|| format.merge(&[parts[0].view(), parts[1].view()]))
    });
    group.finish();
}

/// As in backward: a gradient that has just been made goes into a bucket that no cache holds.
fn filling_a_bucket(criterion: &mut Criterion) {
    let (gradient, mut bucket) = (filled(1 << 20), filled(100 << 20));
    let mut group = criterion.benchmark_group("filling a bucket");
    group.throughput(Throughput::Bytes(bucket.len() as u64));
    group.bench_function("copy", |bencher| {
        bencher
            .iter(|| bucket.chunks_mut(gradient.len()).for_each(|place| black_box(place).copy_from_slice(&gradient)));
    });
    for dtype in [DType::F32, DType::BF16, DType::F16] {
        group.bench_function(format!("copy with the norm, {dtype}"), |bencher| {
            let copy = |place: &mut [u8]| copy_and_measure_on(1, dtype, &gradient, place);
            bencher.iter(|| bucket.chunks_mut(gradient.len()).map(copy).sum::<f64>());
        });
    }
    group.finish();
}

fn main() {
    let second = Duration::from_secs(1);
    let mut criterion =
        Criterion::default().sample_size(10).warm_up_time(second / 4).measurement_time(second).configure_from_args();
    LENGTHS.into_iter().for_each(|(title, len)| at_length(&mut criterion, title, len));
    filling_a_bucket(&mut criterion);
}
