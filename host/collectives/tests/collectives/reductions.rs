//! Dense reductions against an f64 reference.

use bucketline_collectives::{Backing, ChannelQueue, SharedPlan};
use bucketline_kernels::{DType, Op, Reduction};
use proptest::prelude::*;

use crate::support::numbers::{assert_close, dtypes, reference, sample};
use crate::support::{CALL, channels, in_parallel, on_ranks, ranks_and_lengths, seeded, slices};

#[derive(Debug)]
struct Case {
    size: usize,
    op: Op,
    dtype: DType,
    /// The elements in each part.
    counts: Vec<usize>,
}

impl Case {
    fn reduction(&self) -> Reduction {
        Reduction::new(self.op, self.dtype).unwrap()
    }

    fn input(&self, rank: usize, part: usize) -> Vec<u8> {
        sample(self.dtype, rank, part, self.counts[part])
    }

    fn check(&self, part: usize, result: &[u8]) {
        let inputs: Vec<_> = (0..self.size).map(|rank| self.input(rank, part)).collect();
        assert_close(self.dtype, result, &reference(self.op, self.dtype, &inputs));
    }
}

fn cases() -> impl Strategy<Value = Case> {
    (ranks_and_lengths(), dtypes(), 0..5_usize).prop_map(|((size, lengths), dtype, op)| Case {
        size,
        op: [Op::Sum, Op::mean_of(size), Op::Product, Op::Min, Op::Max][op],
        dtype,
        counts: lengths.iter().map(|length| length / dtype.size()).collect(),
    })
}

proptest! {
    #![proptest_config(seeded())]

    #[test]
    fn all_reduce_gives_every_rank_the_same_bits(case in cases()) {
        // Several in a row, since each reuses the slots of the one before.
        let parts = 0..case.size.min(3);
        let results = on_ranks(case.size, |rank, channel| {
            let mut tensors: Vec<_> = parts.clone().map(|part| case.input(rank, part)).collect();
            tensors.iter_mut().for_each(|data| channel.all_reduce(CALL, case.reduction(), data).unwrap());
            tensors
        });
        parts.for_each(|part| case.check(part, &results[0][part]));
        prop_assert!(results.iter().all(|result| *result == results[0]));
    }

    #[test]
    fn reduce_changes_the_root_alone(case in cases(), root in 0..6_usize) {
        on_ranks(case.size, |rank, channel| {
            let (root, mut data) = (root % case.size, case.input(rank, 0));
            channel.reduce(CALL, case.reduction(), root, &mut data).unwrap();
            if rank == root { case.check(0, &data) } else { assert!(data == case.input(rank, 0)) }
        });
    }

    #[test]
    fn reduce_scatter_takes_unequal_parts(case in cases()) {
        on_ranks(case.size, |rank, channel| {
            let inputs: Vec<_> = (0..case.size).map(|part| case.input(rank, part)).collect();
            let mut output = vec![0xff; inputs[rank].len()];
            channel.reduce_scatter(CALL, case.reduction(), &slices(&inputs), &mut output).unwrap();
            case.check(rank, &output);
        });
    }

    #[test]
    fn all_reduce_shared_equals_all_reduce_within_its_ranges(case in cases(), cuts in any::<[usize; 4]>()) {
        let mut cuts = cuts.map(|cut| cut % (case.counts[0] + 1) * case.dtype.size());
        cuts.sort_unstable();
        let ranges = [cuts[0]..cuts[1], cuts[2]..cuts[3]];
        let queues: Vec<_> = channels(case.size).into_iter().map(ChannelQueue::new).collect();
        in_parallel(&queues, |rank, queue| {
            let (mut expected, mut reduced) = (case.input(rank, 0), case.input(rank, 0));
            queue.run(|channel| channel.all_reduce(CALL, case.reduction(), &mut reduced)).unwrap();
            case.check(0, &reduced);
            ranges.iter().for_each(|range| expected[range.clone()].copy_from_slice(&reduced[range.clone()]));
            // The second segment follows one that was freed.
            for backing in [Backing::AtOnce, Backing::OnTouch] {
                let mut segment = queue.allocate(expected.len(), backing).unwrap();
                segment.bytes_mut().copy_from_slice(&case.input(rank, 0));
                let plan = |_: &[usize]| Ok(SharedPlan { reduction: case.reduction(), ranges: ranges.to_vec() });
                let messages = queue.run(|channel| channel.all_reduce_shared(CALL, &mut segment, rank, plan)).unwrap();
                assert!(messages.into_iter().eq(0..case.size));
                assert!(segment.bytes() == expected);
            }
        });
    }
}
