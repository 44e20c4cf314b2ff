//! Point-to-point messages.

use std::sync::mpsc::{Receiver, Sender, channel};
use std::time::Duration;

use bucketline_collectives::{Payload, PointToPoint, Result, Transfer};
use bucketline_kernels::DType;
use proptest::prelude::*;

use crate::support::{assert_fails, channels, in_parallel, noisy_bytes, ranks_and_lengths, seeded};

/// Hands its bytes back when the message thread is done with it.
struct Bytes(Vec<u8>, Sender<Vec<u8>>);

impl Payload for Bytes {
    fn dtype(&self) -> DType {
        DType::U8
    }

    fn bytes(&mut self) -> &mut [u8] {
        &mut self.0
    }
}

impl Drop for Bytes {
    fn drop(&mut self) {
        let _nobody_asks = self.1.send(std::mem::take(&mut self.0));
    }
}

struct Expected(Transfer, Receiver<Vec<u8>>);

impl Expected {
    /// The sender and the bytes.
    fn take(&self) -> Result<(usize, Vec<u8>)> {
        self.0.wait(None)?;
        Ok((self.0.pending.take()?, self.1.recv().unwrap()))
    }
}

fn send(p2p: &PointToPoint, to: usize, tag: i64, bytes: &[u8]) -> Transfer {
    p2p.send(to, tag, Box::new(Bytes(bytes.to_vec(), channel().0))).unwrap()
}

fn expect(p2p: &PointToPoint, from: Option<usize>, tag: i64, len: usize) -> Expected {
    let (sender, receiver) = channel();
    Expected(p2p.receive(from, tag, Box::new(Bytes(vec![0; len], sender))).unwrap(), receiver)
}

fn with_ranks(size: usize, body: impl FnOnce(&[PointToPoint])) {
    let (_queues, ranks): (Vec<_>, Vec<_>) = channels(size).into_iter().map(PointToPoint::beside).unzip();
    body(&ranks);
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 24, ..seeded() })]

    #[test]
    fn tags_may_be_received_in_any_order_and_each_keeps_its_own((size, lengths) in ranks_and_lengths()) {
        const TAGS: [i64; 3] = [7, 7, -1];
        let message = |from, to, at| noisy_bytes(from, to * 3 + at, lengths[(from * size + to + at) % lengths.len()]);
        with_ranks(size, |ranks| {
            in_parallel(ranks, |rank, p2p| {
                let all = (0..size).flat_map(|to| (0..3).map(move |at| (to, at)));
                let sends: Vec<_> = all.map(|(to, at)| send(p2p, to, TAGS[at], &message(rank, to, at))).collect();
                for (from, at) in (0..size).flat_map(|from| [(from, 2), (from, 0), (from, 1)]) {
                    let bytes = message(from, rank, at);
                    assert!(expect(p2p, Some(from), TAGS[at], bytes.len()).take().unwrap() == (from, bytes));
                }
                sends.iter().for_each(|transfer| transfer.wait(None).unwrap());
            });
        });
    }
}

#[test]
fn a_receive_from_any_rank_names_the_sender() {
    with_ranks(3, |ranks| {
        for from in [2, 1] {
            let expected = expect(&ranks[0], None, 0, 1);
            send(&ranks[from], 0, 0, &[from as u8]);
            assert_eq!(expected.take().unwrap(), (from, vec![from as u8]));
        }
    });
}

#[test]
fn a_message_of_the_wrong_length_spoils_no_later_one() {
    with_ranks(2, |ranks| {
        send(&ranks[1], 0, 0, &[1, 2, 3]);
        send(&ranks[1], 0, 0, &[4, 5]);
        assert_fails(expect(&ranks[0], Some(1), 0, 2).take(), "expects 2 elements of uint8, but rank 1 sent 3");
        assert_eq!(expect(&ranks[0], Some(1), 0, 2).take().unwrap().1, [4, 5]);
    });
}

#[test]
fn a_receive_that_timed_out_takes_no_message() {
    with_ranks(2, |ranks| {
        let given_up = expect(&ranks[0], Some(1), 5, 1);
        assert_fails(given_up.0.wait(Some(Duration::from_millis(1))), "rank 1 did not send it");
        assert_fails(given_up.take(), "recv from rank 1 with tag 5 was withdrawn");
        send(&ranks[1], 0, 5, &[9]);
        assert_eq!(expect(&ranks[0], Some(1), 5, 1).take().unwrap().1, [9]);
    });
}

#[test]
fn closing_ends_receives_and_refuses_more() {
    with_ranks(2, |ranks| {
        let payload = || Box::new(Bytes(Vec::new(), channel().0));
        assert_fails(ranks[0].send(2, 0, payload()), "only 2 ranks");
        let expected = expect(&ranks[0], None, 0, 1);
        ranks[0].close(Duration::ZERO);
        assert_fails(expected.take(), "shut down");
        assert_fails(ranks[0].send(1, 0, payload()), "shut down");
    });
}
