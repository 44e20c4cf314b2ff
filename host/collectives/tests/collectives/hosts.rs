//! Several hosts, against the formula written out: a host's ranks in order, then the hosts in order, in f32.

use std::sync::Arc;

use bucketline_collectives::{Backing, ChannelQueue, Network, SharedPlan};
use bucketline_kernels::{DType, Op, Reduction};
use proptest::collection::vec;
use proptest::prelude::*;

use crate::support::numbers::{decode, encode, floats, mean_by_the_formula, sample};
use crate::support::{
    CALL, MemoryCarrier, MemoryStore, SLOT_BYTES, channels_on, in_parallel, join_over, layouts, mut_slices, network,
    noise, noisy_bytes, on_hosts, seeded, slices,
};

/// Small enough for an opening, a few pieces, or enough to fill the pipeline.
fn lengths() -> impl Strategy<Value = usize> {
    prop_oneof![3 => 0..200_usize, 3 => 8_000..70_000_usize, 3 => SLOT_BYTES - 9..SLOT_BYTES + 9, 1 => 0..20 * SLOT_BYTES]
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 24, ..seeded() })]

    #[test]
    fn every_dense_reduction_follows_the_formula(hosts in layouts(), dtype in floats(), len in lengths(), seed: usize) {
        let (size, count) = (hosts.len(), len / dtype.size());
        let inputs: Vec<_> = (0..size).map(|rank| sample(dtype, rank, 0, count)).collect();
        let expected = mean_by_the_formula(&hosts, dtype, &inputs);
        let mean = Reduction::new(Op::mean_of(size), dtype).unwrap();
        let mut cuts: Vec<_> = (1..size).map(|at| noise([seed, at, 0]) as usize % (count + 1) * dtype.size()).collect();
        cuts.extend([0, expected.len()]);
        cuts.sort_unstable();
        let parts: Vec<_> = cuts.windows(2).map(|pair| pair[0]..pair[1]).collect();

        let queues: Vec<_> = channels_on(&hosts).into_iter().map(ChannelQueue::new).collect();
        in_parallel(&queues, |rank, queue| queue.run(|channel| {
            let (own, root) = (&inputs[rank], seed % size);
            let mut data = own.clone();
            channel.all_reduce(CALL, mean, &mut data)?;
            assert!(data == expected, "all_reduce");

            data.clone_from(own);
            channel.reduce(CALL, mean, root, &mut data)?;
            assert!(data == *if rank == root { &expected } else { own }, "reduce");

            let mut output = vec![0; parts[rank].len()];
            channel.reduce_scatter(CALL, mean, &parts.iter().map(|part| &own[part.clone()]).collect::<Vec<_>>(), &mut output)?;
            assert!(output == expected[parts[rank].clone()], "reduce_scatter");

            let mut segment = queue.allocate(own.len(), Backing::AtOnce)?;
            segment.bytes_mut().copy_from_slice(own);
            let plan = |_: &[()]| Ok(SharedPlan { reduction: mean, ranges: parts[1..].to_vec() });
            channel.all_reduce_shared(CALL, &mut segment, (), plan)?;
            assert!(segment.bytes() == [&own[..cuts[1]], &expected[cuts[1]..]].concat(), "all_reduce_shared");
            Ok(())
        }).unwrap());
    }

    #[test]
    fn bytes_reach_the_right_ranks(hosts in layouts(), lengths in vec(lengths(), 5), root: usize) {
        let (size, root) = (hosts.len(), root % hosts.len());
        let bytes = |from: usize, to: usize| noisy_bytes(from, to, lengths[(from * size + to) % 5] / (1 + to));
        on_hosts(&hosts, |rank, channel| {
            let blank = |buffers: &[Vec<u8>]| buffers.iter().map(|buffer| vec![0; buffer.len()]).collect::<Vec<_>>();
            let firsts: Vec<_> = (0..size).map(|from| bytes(from, 0)).collect();
            assert!(channel.gather_messages(CALL, &firsts[rank]).unwrap() == firsts, "gather_messages");

            let mut outputs = blank(&firsts);
            channel.all_gather(CALL, &firsts[rank], &mut mut_slices(&mut outputs)).unwrap();
            assert!(outputs == firsts, "all_gather");

            let mut buffers = if rank == root { firsts.clone() } else { blank(&firsts) };
            channel.broadcast(CALL, root, &mut mut_slices(&mut buffers)).unwrap();
            assert!(buffers == firsts, "broadcast");

            let (inputs, expected): (Vec<_>, Vec<_>) = (0..size).map(|other| (bytes(rank, other), bytes(other, rank))).unzip();
            let mut outputs = blank(&expected);
            channel.all_to_all(CALL, &slices(&inputs), &mut mut_slices(&mut outputs)).unwrap();
            assert!(outputs == expected, "all_to_all");
        });
    }
}

#[test]
fn an_integer_mean_is_exact_where_a_hosts_sum_would_wrap() {
    on_hosts(&[0, 0, 1, 1, 2], |rank, channel| {
        for count in [3, 100_000] {
            let mut data = vec![250 + rank as u8; count];
            channel.all_reduce(CALL, Reduction::new(Op::mean_of(5), DType::U8).unwrap(), &mut data).unwrap();
            assert!(data.iter().all(|&mean| mean == 252));
        }
    });
}

#[test]
fn a_sum_that_rounds_each_time_does_so_on_both_levels() {
    on_hosts(&[0, 0, 1], |rank, channel| {
        for (rounds_each, expected) in [(true, 256.0), (false, 258.0)] {
            let mut data = encode(DType::BF16, vec![[256.0, 1.0, 1.0][rank]; 100_000]);
            let sum = Reduction::new(Op::Sum, DType::BF16).unwrap().rounding_each(rounds_each);
            channel.all_reduce(CALL, sum, &mut data).unwrap();
            assert!(decode(DType::BF16, &data).iter().all(|&total| total == expected));
        }
    });
}

#[test]
fn details_cross_only_the_links_to_the_host_of_rank_0() {
    // The carrier sees every payload of 1 KiB or more.
    const MESSAGE: usize = 2_000;
    const DETAILS: usize = 100_000;
    let (hosts, store, carrier) = ([0, 1, 0, 2, 1], MemoryStore::default(), Arc::new(MemoryCarrier::default()));
    let mut channels = in_parallel(hosts, |rank, host| {
        join_over(&Network { carrier: Some(carrier.clone()), ..network(host) }, &store, rank, hosts.len()).unwrap()
    });
    let [messages, details] =
        [MESSAGE, DETAILS].map(|len| (0..hosts.len()).map(|rank| noisy_bytes(rank, len, len)).collect::<Vec<_>>());
    in_parallel(&mut channels, |rank, channel| {
        let gathered = channel.gather_with_details(CALL, &messages[rank], &details[rank]).unwrap();
        assert!(gathered.0 == messages && gathered.1 == if rank == 0 { &details[..] } else { &[] });
    });
    for (leader, payloads) in [(0, 3 * (MESSAGE + DETAILS)), (1, 3 * MESSAGE), (3, 4 * MESSAGE)] {
        let frames = carrier.lengths_sent_to(leader);
        assert_eq!(frames.len(), 2, "each other host sends one frame");
        assert!((payloads..payloads + 200).contains(&frames.iter().sum()), "rank {leader} got {frames:?}");
    }
}

#[test]
fn many_hosts_fill_the_pipeline() {
    let (size, hosts) = (48, 12);
    on_hosts(&(0..size).map(|rank| rank % hosts).collect::<Vec<_>>(), |rank, channel| {
        assert_eq!(channel.hosts(), hosts);
        let mut data = vec![rank as u8 % 4; (5 * hosts + 1) * SLOT_BYTES];
        channel.all_reduce(CALL, Reduction::new(Op::Sum, DType::U8).unwrap(), &mut data).unwrap();
        assert!(data.iter().all(|&sum| sum == 72));
        assert!(channel.gather_messages(CALL, &rank).unwrap().into_iter().eq(0..size));
    });
}
