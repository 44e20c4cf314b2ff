//! Sparse all-reduce: each strategy against an f64 reference, and against the others bit for bit.

#[path = "../../../collectives/tests/support/mod.rs"]
mod support;

use std::collections::BTreeMap;

use bucketline_core::SparseStrategy;
use bucketline_kernels::{Coo, DType, Op};
use bucketline_runtime::sparse::{Coalesced, SparseTensor, Travel, all_reduce_coo, all_reduce_on_cpu};
use bytemuck::cast_slice;
use proptest::collection::vec;
use proptest::prelude::*;

use crate::support::numbers::{assert_close, decode, encode, finish, floats, mean_by_the_formula, sample};
use crate::support::{CALL, assert_fails, layouts, noise, on_hosts, on_ranks, seeded};

const STRATEGIES: [Option<SparseStrategy>; 4] =
    [Some(SparseStrategy::AllGather), Some(SparseStrategy::ByOwner), Some(SparseStrategy::Dense), None];

#[derive(Debug)]
struct Table {
    dtype: DType,
    sparse_shape: Vec<usize>,
    row_shape: Vec<usize>,
    /// Each rank's number of entries.
    counts: Vec<usize>,
}

impl Table {
    fn index(&self, rank: usize, entry: usize) -> Vec<i64> {
        let lengths = self.sparse_shape.iter().enumerate();
        lengths.map(|(dimension, &length)| (noise([rank, dimension, entry]) % length as u64) as i64).collect()
    }

    fn width(&self) -> usize {
        self.row_shape.iter().product()
    }

    fn values(&self, rank: usize) -> Vec<u8> {
        sample(self.dtype, rank, 9, self.counts[rank] * self.width())
    }

    fn with_entries<T>(&self, rank: usize, work: impl FnOnce(&Coo<'_>) -> T) -> T {
        let (dtype, count, sparse_dims) = (self.dtype, self.counts[rank], self.sparse_shape.len());
        let shape = &[&self.sparse_shape[..], &self.row_shape].concat();
        let indices = &by_dimension(sparse_dims, &(0..count).map(|entry| self.index(rank, entry)).collect::<Vec<_>>());
        work(&Coo { dtype, shape, sparse_dims, count, indices, values: &self.values(rank) })
    }

    fn part(&self, rank: usize) -> Coalesced {
        let is_idle = self.counts[rank] == 0 && self.counts.iter().any(|&count| count > 0);
        self.with_entries(rank, |coo| {
            if is_idle { Coalesced::empty(coo.dtype, coo.shape) } else { Coalesced::new("the table", coo) }
        })
    }

    fn check(&self, op: Op, result: &SparseTensor) {
        let (mut rows, width) = (BTreeMap::new(), self.width());
        for (rank, &count) in self.counts.iter().enumerate() {
            let values = decode(self.dtype, &self.values(rank));
            for entry in 0..count {
                let row = rows.entry(self.index(rank, entry)).or_insert_with(|| vec![0.0; width]);
                row.iter_mut().zip(&values[entry * width..]).for_each(|(total, value)| *total += value);
            }
        }
        assert_eq!((result.sparse_dims, result.count), (self.sparse_shape.len(), rows.len()));
        let indices = by_dimension(result.sparse_dims, &rows.keys().cloned().collect::<Vec<_>>());
        assert!(cast_slice::<u8, i64>(&result.indices) == indices);
        let expected: Vec<_> = rows.values().flatten().map(|&total| finish(op, self.dtype, total)).collect();
        assert_close(self.dtype, &result.values, &expected);
    }
}

fn by_dimension(dimensions: usize, indices: &[Vec<i64>]) -> Vec<i64> {
    (0..dimensions).flat_map(|dimension| indices.iter().map(move |index| index[dimension])).collect()
}

fn tables(size: usize) -> impl Strategy<Value = Table> {
    let dtype = prop::sample::select(vec![DType::F16, DType::BF16, DType::F32, DType::F64]);
    let small = (vec(1..7_usize, 0..4), vec(0..6_usize, 0..3), vec(prop_oneof![Just(0), 0..30_usize], size));
    // These take several rounds.
    let large = (vec(500..4000_usize, 1), vec(30..70_usize, 1), vec(prop_oneof![Just(0), 0..2500_usize], size));
    (dtype, prop_oneof![5 => small, 1 => large]).prop_map(|(dtype, (sparse_shape, row_shape, counts))| Table {
        dtype,
        sparse_shape,
        row_shape,
        counts,
    })
}

fn column(dtype: DType, length: usize, indices: &[i64], values: &[f64]) -> Coalesced {
    let values = &encode(dtype, values.iter().copied());
    Coalesced::new("the table", &Coo { dtype, shape: &[length], sparse_dims: 1, count: indices.len(), indices, values })
}

proptest! {
    #![proptest_config(seeded())]

    #[test]
    fn every_strategy_gives_the_same_bits(
        (size, tables) in (1..=6_usize).prop_flat_map(|size| (Just(size), vec(tables(size), 0..7))),
        averages: bool,
    ) {
        let op = if averages { Op::mean_of(size) } else { Op::Sum };
        let results = on_ranks(size, |rank, channel| {
            let parts: Vec<_> = tables.iter().map(|table| table.part(rank)).collect();
            let parts: Vec<_> = parts.iter().collect();
            let mut results = STRATEGIES.map(|strategy| all_reduce_on_cpu(channel, CALL, op, strategy.into(), &parts).unwrap()).into_iter().collect::<Vec<_>>();
            let alone = |table: &Table| table.with_entries(rank, |coo| all_reduce_coo(channel, CALL, op, coo).unwrap());
            results.push(tables.iter().map(alone).collect());
            results
        });
        for (at, table) in tables.iter().enumerate() {
            let first = &results[0][0][at];
            table.check(op, first);
            for other in results.iter().flatten() {
                prop_assert!(*other[at].indices == *first.indices && *other[at].values == *first.values);
            }
        }
    }
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 24, ..seeded() })]

    #[test]
    fn on_several_hosts_every_strategy_follows_the_formula(hosts in layouts(), dtype in floats(), rows in prop_oneof![1..20_usize, 3000..6000_usize]) {
        const WIDTH: usize = 33;
        let (size, row_bytes) = (hosts.len(), WIDTH * dtype.size());
        let touches = |rank: usize, row: usize| noise([rank, row, 1]) % 5 < rank as u64 % 4;
        let mut tables: Vec<_> = (0..size).map(|rank| sample(dtype, rank, 0, rows * WIDTH)).collect();
        let nothing = encode(dtype, [-0.0; WIDTH]);
        for (rank, table) in tables.iter_mut().enumerate() {
            let untouched = table.chunks_mut(row_bytes).enumerate().filter(|&(row, _)| !touches(rank, row));
            untouched.for_each(|(_, values)| values.copy_from_slice(&nothing));
        }
        let pick = |table: &[u8], is_wanted: &dyn Fn(usize) -> bool| -> (Vec<i64>, Vec<u8>) {
            let picked: BTreeMap<_, _> = table.chunks(row_bytes).enumerate().filter(|&(row, _)| is_wanted(row)).collect();
            (picked.keys().map(|&row| row as i64).collect(), picked.into_values().flatten().copied().collect())
        };
        let means = mean_by_the_formula(&hosts, dtype, &tables);
        let expected = pick(&means, &|row| (0..size).any(|rank| touches(rank, row)));

        on_hosts(&hosts, |rank, channel| {
            let (indices, values) = &pick(&tables[rank], &|row| touches(rank, row));
            let own = Coalesced::new("it", &Coo { dtype, shape: &[rows, WIDTH], sparse_dims: 1, count: indices.len(), indices, values });
            for strategy in [SparseStrategy::AllGather, SparseStrategy::ByOwner, SparseStrategy::Dense] {
                for result in all_reduce_on_cpu(channel, CALL, Op::mean_of(size), Travel::By(strategy), &[&own, &own]).unwrap() {
                    assert!(bytemuck::cast_slice::<u8, i64>(&result.indices) == expected.0, "{strategy:?}");
                    assert!(*result.values == expected.1, "{strategy:?}");
                }
            }
        });
    }
}

#[test]
fn rows_that_sum_to_zero_are_kept_with_their_sign() {
    on_ranks(3, |rank, channel| {
        let own = column(DType::F32, 9, &[4, 6 + rank as i64], &[[1.0, -1.0, 0.0][rank], -0.0]);
        for strategy in STRATEGIES {
            let result = all_reduce_on_cpu(channel, CALL, Op::Sum, strategy.into(), &[&own]).unwrap().remove(0);
            assert_eq!(cast_slice::<u8, i64>(&result.indices), [4, 6, 7, 8]);
            assert_eq!(*result.values, encode(DType::F32, [0.0, -0.0, -0.0, -0.0]));
        }
    });
}

#[test]
fn a_huge_table_takes_no_memory() {
    on_ranks(3, |rank, channel| {
        let own = column(DType::I64, 1 << 62, &[(1 << 62) - 1, rank as i64], &[1.0, 5.0]);
        let result = all_reduce_on_cpu(channel, CALL, Op::Sum, Travel::Chosen, &[&own]).unwrap().remove(0);
        assert_eq!(cast_slice::<u8, i64>(&result.indices), [0, 1, 2, (1 << 62) - 1]);
        assert_eq!(cast_slice::<u8, i64>(&result.values), [5, 5, 5, 3]);
    });
}

#[test]
fn one_ranks_bad_table_fails_on_all() {
    on_ranks(3, |rank, channel| {
        for (length, index, words) in [(9, 9, "on rank 1, the table: index 9"), (9, -1, "index -1"), (8, 0, "[8]")] {
            let (length, index) = if rank == 1 { (length, index) } else { (9, 0) };
            let own = column(DType::F32, length, &[index], &[1.0]);
            assert_fails(all_reduce_on_cpu(channel, CALL, Op::Sum, Travel::Chosen, &[&own]), words);
        }
        channel.barrier(CALL).unwrap();
    });
}

#[test]
fn a_tensor_of_several_slots_is_summed_window_by_window() {
    for (dtype, counts) in
        [(DType::F32, vec![9000, 2500]), (DType::BF16, vec![0, 7000]), (DType::F32, vec![3000, 0, 500])]
    {
        let table = Table { dtype, sparse_shape: vec![20_000], row_shape: vec![50], counts };
        on_ranks(table.counts.len(), |rank, channel| {
            let result = table.with_entries(rank, |coo| all_reduce_coo(channel, CALL, Op::Sum, coo).unwrap());
            assert_eq!(result.strategy, SparseStrategy::AllGather);
            table.check(Op::Sum, &result);
        });
    }
}
