//! Collectives that only move bytes.

use proptest::prelude::*;

use crate::support::{CALL, mut_slices, noisy_bytes, on_ranks, ranks_and_lengths, seeded, slices};

proptest! {
    #![proptest_config(seeded())]

    #[test]
    fn broadcast_packs_any_buffers((size, lengths) in ranks_and_lengths(), root in 0..6_usize) {
        let buffers_of = |rank| (0..size).map(|at| noisy_bytes(rank, at, lengths[at])).collect::<Vec<_>>();
        on_ranks(size, |rank, channel| {
            let mut buffers = buffers_of(rank);
            channel.broadcast(CALL, root % size, &mut mut_slices(&mut buffers)).unwrap();
            assert!(buffers == buffers_of(root % size));
        });
    }

    #[test]
    fn all_gather_takes_unequal_lengths((size, lengths) in ranks_and_lengths()) {
        let inputs: Vec<_> = (0..size).map(|rank| noisy_bytes(rank, 0, lengths[rank])).collect();
        on_ranks(size, |rank, channel| {
            let mut outputs: Vec<_> = inputs.iter().map(|input| vec![0; input.len()]).collect();
            channel.all_gather(CALL, &inputs[rank], &mut mut_slices(&mut outputs)).unwrap();
            assert!(outputs == inputs);
        });
    }

    #[test]
    fn all_to_all_takes_a_length_for_each_pair((size, lengths) in ranks_and_lengths()) {
        let message = |from: usize, to: usize| noisy_bytes(from, to, lengths[from * size + to]);
        on_ranks(size, |rank, channel| {
            let (inputs, expected): (Vec<_>, Vec<_>) =
                (0..size).map(|other| (message(rank, other), message(other, rank))).unzip();
            let mut outputs: Vec<_> = expected.iter().map(|bytes| vec![0; bytes.len()]).collect();
            channel.all_to_all(CALL, &slices(&inputs), &mut mut_slices(&mut outputs)).unwrap();
            assert!(outputs == expected);
        });
    }

    #[test]
    fn messages_may_be_longer_than_a_slot((size, lengths) in ranks_and_lengths()) {
        let messages: Vec<_> = (0..size).map(|rank| noisy_bytes(rank, 0, lengths[rank])).collect();
        on_ranks(size, |rank, channel| assert!(channel.gather_messages(CALL, &messages[rank]).unwrap() == messages));
    }

    #[test]
    fn details_reach_rank_0_alone((size, lengths) in ranks_and_lengths()) {
        let [messages, details] =
            [0, 1].map(|at| (0..size).map(|rank| noisy_bytes(rank, at, lengths[rank * (1 + at)])).collect::<Vec<_>>());
        on_ranks(size, |rank, channel| {
            let gathered = channel.gather_with_details(CALL, &messages[rank], &details[rank]).unwrap();
            assert!(gathered.0 == messages && gathered.1 == if rank == 0 { &details[..] } else { &[] });
        });
    }
}
