//! Where hosts have several ranks, those first sum their gradients exactly, so that a host sends what one rank would.
//! Each parameter has one sender on each host, and thus the ranks share the work and the state.

use std::ops::Range;

use bucketline_collectives::{Channel, Result};
use bucketline_kernels::DType;
use bucketline_kernels::compress::{Binary, Chain, Dither, GROUP, Operand, Packing};

use super::exchanges::{Peers, share_of};
use crate::backend::Arrivals;
use crate::memory::Bytes;

pub struct Hosts<'a> {
    /// The ranks of each host, and of this one.
    all: Vec<Vec<usize>>,
    local: Vec<usize>,
    /// Which ranks have a weight.
    counts: &'a [bool],
}

impl<'a> Hosts<'a> {
    /// None unless there are several, and some have several ranks.
    pub fn of(channel: &Channel, counts: &'a [bool]) -> Option<Self> {
        let all = (0..channel.hosts()).map(|host| channel.ranks_of(host).to_vec());
        let is_shared = (2..channel.size()).contains(&channel.hosts());
        is_shared.then(|| Self { all: all.collect(), local: channel.local_ranks().to_vec(), counts })
    }

    /// Those of the parameter with that `seed`, in ascending order.
    pub fn senders(&self, seed: u64) -> Vec<usize> {
        let mut senders: Vec<_> = self.all.iter().filter_map(|ranks| self.sender(ranks, seed)).collect();
        senders.sort_unstable();
        senders
    }

    /// Its sender on this host while all ranks have a weight.
    pub fn usual_sender(&self, seed: u64) -> usize {
        self.local[seed as usize % self.local.len()]
    }

    /// Another stands in for a rank without a weight, which may not hear that a step is to be undone.
    fn sender(&self, ranks: &[usize], seed: u64) -> Option<usize> {
        let in_turn = ranks.iter().cycle().skip(seed as usize % ranks.len()).take(ranks.len());
        in_turn.copied().find(|&rank| self.counts[rank])
    }
}

/// A collective call. Each of `gradients` is a parameter's place in the bucket, with its seed. Returns this host's sums of
/// those that this rank is the sender of. Every rank adds up a share of each, so none holds all ranks' copies.
pub fn sum_on_hosts(
    peers: &mut Peers<'_>,
    hosts: &Hosts<'_>,
    dtype: DType,
    gradients: &[(Range<usize>, u64)],
) -> Result<Vec<Option<Chain<Bytes>>>> {
    let Peers { channel, call, backend } = peers;
    let (rank, local) = (channel.rank(), &hosts.local);
    let local_counting = &Vec::from_iter(local.iter().copied().filter(|&other| hosts.counts[other]));
    // A rank that is alone on its host has the sum already, and a host without a weight has none.
    let moved = if local.len() > 1 && !local_counting.is_empty() { gradients } else { &[] };
    let share = |place: &Range<usize>, number: usize| share_of(place.len() / dtype.size(), GROUP, number, local.len());
    let own_number = local.partition_point(|&other| other < rank);

    let (mut sent, mut arrivals, mut places) = (vec![Vec::new(); channel.size()], Arrivals::default(), Vec::new());
    for (place, _) in moved {
        places.push(arrivals.expect_each(local_counting, share(place, own_number).len() * dtype.size()));
        for (number, &other) in local.iter().enumerate().filter(|_| local_counting.contains(&rank)) {
            let Range { start, end } = share(place, number);
            sent[other].push(Bytes::in_bucket(place.clone()).part(start * dtype.size()..end * dtype.size()));
        }
    }
    let copies = Bytes::from(backend.all_to_all(channel, *call, &sent, &arrivals)?);

    let (mut sent, mut arrivals, mut sums) = (vec![Vec::new(); channel.size()], Arrivals::default(), Vec::new());
    for ((place, seed), (parts, stride)) in moved.iter().zip(places) {
        let (bytes, packing, parts) = (copies.part(parts), Packing::Cast(dtype), local_counting.len());
        let sum = Operand::Packed { bytes, packing, parts, stride, fold: Binary::Add };
        let sum = backend.pack(&Chain::new(share(place, own_number).len(), sum), Packing::F32, Dither::default())?;
        let sender = hosts.sender(local, *seed).unwrap_or(rank);
        sent[sender].push(sum.into());
        sums.push((sender == rank).then(|| {
            let start = arrivals.start_value();
            for (number, &other) in local.iter().enumerate() {
                arrivals.expect(other, Packing::F32.bytes(share(place, number).len()));
            }
            start..arrivals.len
        }));
    }
    drop(copies);
    let all = Bytes::from(backend.all_to_all(channel, *call, &sent, &arrivals)?);

    let sum_of = |(at, (place, _)): (usize, &(Range<usize>, u64))| {
        let len = place.len() / dtype.size();
        match sums.get(at) {
            Some(sum) => sum.clone().map(|sum| Chain::stored(all.part(sum), DType::F32, len)),
            None => local_counting.contains(&rank).then(|| Chain::stored(Bytes::in_bucket(place.clone()), dtype, len)),
        }
    };
    Ok(gradients.iter().enumerate().map(sum_of).collect())
}
