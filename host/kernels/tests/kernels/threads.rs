use bucketline_kernels::{DType, Op, Operand, Reduction, copy_and_measure_on};

fn numbers(seed: u32, count: usize) -> Vec<f32> {
    (0..count as u32).map(|at| (at ^ seed).wrapping_mul(2_654_435_761) as f32 / 7.0).collect()
}

#[test]
fn any_number_of_threads_gives_the_bits_of_one() {
    let mean = Reduction::new(Op::mean_of(3), DType::F32).unwrap();
    for (threads, count) in [(1, 1 << 21), (3, 0), (3, 1000), (3, (3 << 19) + 5), (8, (1 << 20) + 1)] {
        let (mut parts, mut expected) = ([1, 2, 3].map(|seed| numbers(seed, count)), vec![0.0_f32; count]);
        let inputs = parts.iter().map(|part| Operand::In(bytemuck::cast_slice(part)));
        mean.apply(&mut inputs.chain([Operand::Out(bytemuck::cast_slice_mut(&mut expected))]).collect::<Vec<_>>());
        mean.apply_on(threads, parts.iter_mut().map(|part| bytemuck::cast_slice_mut(part)).collect());
        assert!(parts.iter().all(|part| *part == expected));

        let mut copy = vec![0.0_f32; count];
        let squares = copy_and_measure_on(
            threads,
            DType::F32,
            bytemuck::cast_slice(&expected),
            bytemuck::cast_slice_mut(&mut copy),
        );
        let exact: f64 = expected.iter().map(|&value| f64::from(value).powi(2)).sum();
        assert!((squares - exact).abs() <= 1e-4 * exact);
        assert!(copy == expected);
        expected.last_mut().into_iter().for_each(|last| *last = f32::INFINITY);
        let (source, target) = (bytemuck::cast_slice(&expected), bytemuck::cast_slice_mut(&mut copy));
        assert_eq!(copy_and_measure_on(threads, DType::F32, source, target).is_nan(), count > 0);
    }
}
