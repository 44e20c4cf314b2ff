//! Point-to-point messages.

use std::sync::mpsc::{Receiver, Sender, channel};
use std::time::Duration;

use bucketline_collectives::{Mailbox, Payload, Result, Transfer};
use bucketline_kernels::DType;
use proptest::prelude::*;

use crate::support::{assert_fails, channels, in_parallel, noisy_bytes, ranks_and_lengths, seeded};

/// Hands its bytes back when the mailbox is done with it.
struct Letter(Vec<u8>, Sender<Vec<u8>>);

impl Payload for Letter {
    fn dtype(&self) -> DType {
        DType::U8
    }

    fn bytes(&mut self) -> &mut [u8] {
        &mut self.0
    }
}

impl Drop for Letter {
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

fn send(mailbox: &Mailbox, to: usize, tag: i64, bytes: &[u8]) -> Transfer {
    mailbox.send(to, tag, Box::new(Letter(bytes.to_vec(), channel().0))).unwrap()
}

fn expect(mailbox: &Mailbox, from: Option<usize>, tag: i64, len: usize) -> Expected {
    let (sender, receiver) = channel();
    Expected(mailbox.receive(from, tag, Box::new(Letter(vec![0; len], sender))).unwrap(), receiver)
}

fn with_mailboxes(size: usize, body: impl FnOnce(&[Mailbox])) {
    let (_lanes, mailboxes): (Vec<_>, Vec<_>) = channels(size).into_iter().map(Mailbox::beside).unzip();
    body(&mailboxes);
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 24, ..seeded() })]

    #[test]
    fn tags_may_be_received_in_any_order_and_each_keeps_its_own((size, lengths) in ranks_and_lengths()) {
        const TAGS: [i64; 3] = [7, 7, -1];
        let message = |from, to, at| noisy_bytes(from, to * 3 + at, lengths[(from * size + to + at) % lengths.len()]);
        with_mailboxes(size, |mailboxes| {
            in_parallel(mailboxes, |rank, mailbox| {
                let all = (0..size).flat_map(|to| (0..3).map(move |at| (to, at)));
                let sends: Vec<_> = all.map(|(to, at)| send(mailbox, to, TAGS[at], &message(rank, to, at))).collect();
                for (from, at) in (0..size).flat_map(|from| [(from, 2), (from, 0), (from, 1)]) {
                    let bytes = message(from, rank, at);
                    assert!(expect(mailbox, Some(from), TAGS[at], bytes.len()).take().unwrap() == (from, bytes));
                }
                sends.iter().for_each(|transfer| transfer.wait(None).unwrap());
            });
        });
    }
}

#[test]
fn a_receive_from_any_rank_names_the_sender() {
    with_mailboxes(3, |mailboxes| {
        for from in [2, 1] {
            let expected = expect(&mailboxes[0], None, 0, 1);
            send(&mailboxes[from], 0, 0, &[from as u8]);
            assert_eq!(expected.take().unwrap(), (from, vec![from as u8]));
        }
    });
}

#[test]
fn a_message_of_the_wrong_length_spoils_no_later_one() {
    with_mailboxes(2, |mailboxes| {
        send(&mailboxes[1], 0, 0, &[1, 2, 3]);
        send(&mailboxes[1], 0, 0, &[4, 5]);
        assert_fails(expect(&mailboxes[0], Some(1), 0, 2).take(), "expects 2 elements of uint8, but rank 1 sent 3");
        assert_eq!(expect(&mailboxes[0], Some(1), 0, 2).take().unwrap().1, [4, 5]);
    });
}

#[test]
fn a_receive_that_timed_out_takes_no_message() {
    with_mailboxes(2, |mailboxes| {
        let given_up = expect(&mailboxes[0], Some(1), 5, 1);
        assert_fails(given_up.0.wait(Some(Duration::from_millis(1))), "rank 1 did not send it");
        assert_fails(given_up.take(), "recv from rank 1 with tag 5 was withdrawn");
        send(&mailboxes[1], 0, 5, &[9]);
        assert_eq!(expect(&mailboxes[0], Some(1), 5, 1).take().unwrap().1, [9]);
    });
}

#[test]
fn closing_ends_receives_and_refuses_more() {
    with_mailboxes(2, |mailboxes| {
        let letter = || Box::new(Letter(Vec::new(), channel().0));
        assert_fails(mailboxes[0].send(2, 0, letter()), "only 2 ranks");
        let expected = expect(&mailboxes[0], None, 0, 1);
        mailboxes[0].close(Duration::ZERO);
        assert_fails(expected.take(), "shut down");
        assert_fails(mailboxes[0].send(1, 0, letter()), "shut down");
    });
}
