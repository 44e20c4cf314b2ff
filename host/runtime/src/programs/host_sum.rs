//! Where hosts have several ranks, those first sum their gradients exactly, so that a host sends what one rank would.
//! Each parameter has one sender on each host, and thus the ranks share the work and the state.

use std::ops::Range;

use bucketline_collectives::{Channel, Result};
use bucketline_kernels::DType;
use bucketline_kernels::compress::{Binary, Chain, Dither, GROUP, Operand, Packing};

use super::exchanges::{Peers, share_of};
use crate::backend::Arrivals;
use crate::memory::Bytes;

pub struct Hosts {
    /// The ranks of each host on which some rank has a weight.
    counting: Vec<Vec<usize>>,
    /// Those of this host, and the ones among them that have a weight.
    local: Vec<usize>,
    local_counting: Vec<usize>,
}

fn sender(ranks: &[usize], seed: u64) -> usize {
    ranks[(seed % ranks.len() as u64) as usize]
}

impl Hosts {
    /// None unless there are several, and some have several ranks. `counts` says which ranks have a weight.
    pub fn of(channel: &Channel, counts: &[bool]) -> Option<Self> {
        (2..channel.size()).contains(&channel.hosts()).then(|| {
            let (all, local) = ((0..channel.hosts()).map(|host| channel.ranks_of(host)), channel.local_ranks());
            Self {
                counting: all.filter(|ranks| ranks.iter().any(|&rank| counts[rank])).map(Vec::from).collect(),
                local: local.to_vec(),
                local_counting: local.iter().copied().filter(|&rank| counts[rank]).collect(),
            }
        })
    }

    /// Those of the parameter with that `seed`, in ascending order.
    pub fn senders(&self, seed: u64) -> Vec<usize> {
        let mut senders: Vec<_> = self.counting.iter().map(|ranks| sender(ranks, seed)).collect();
        senders.sort_unstable();
        senders
    }

    /// That parameter's sender on this host, also in a step in which no rank here has a weight.
    pub fn local_sender(&self, seed: u64) -> usize {
        sender(&self.local, seed)
    }
}

/// A collective call. Each of `gradients` is a parameter's place in the bucket, with its seed. Returns this host's sums of
/// those that this rank is the sender of. Every rank adds up a share of each, so none holds all ranks' copies.
pub fn sum_on_hosts(
    peers: &mut Peers<'_>,
    hosts: &Hosts,
    dtype: DType,
    gradients: &[(Range<usize>, u64)],
) -> Result<Vec<Option<Chain<Bytes>>>> {
    let Peers { channel, call, backend } = peers;
    let (rank, Hosts { local, local_counting, .. }) = (channel.rank(), hosts);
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
        sent[hosts.local_sender(*seed)].push(sum.into());
        sums.push((hosts.local_sender(*seed) == rank).then(|| {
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
