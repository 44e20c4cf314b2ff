//! Reduces a bucket by its parameters' programs.

use bucketline_collectives::Result;
use bucketline_core::Fallback;
use bucketline_core::plan::Member;
use bucketline_core::program::Program;
use bucketline_kernels::compress::{Binary, mix};

use super::policy::RankPolicy;
use super::progress::{Work, values_of};
use crate::backend::{ExactSum, PolicyBackend};
use crate::memory::Bytes;
use crate::programs::{self, Hosts, Peers, Run, Start, sum_on_hosts};
use crate::state::seed_of;

/// The ranks' shared states `are_alike` unless some ranks have undone a step or loaded a state that others have not. All
/// then start those again, since the programs' proof rests on them.
pub fn reduce(
    policy: &RankPolicy,
    backend: &mut dyn PolicyBackend,
    work: &mut Work<'_>,
    step: u64,
    are_alike: bool,
) -> Result<()> {
    let (mut with_programs, mut exact) = (Vec::new(), Vec::new());
    for (&position, &member) in work.positions.iter().zip(&work.members) {
        match policy.programs.get(&member.parameter) {
            Some(Some(program)) => with_programs.push((position, member, program)),
            _ => exact.push(member),
        }
    }
    reduce_losslessly(backend, work, &exact)?;
    let mut starts = start(backend, work, &with_programs)?;
    for Start { state, .. } in &mut starts {
        if !are_alike {
            state.forget_shared();
        }
        state.lineage = mix(state.lineage, step);
    }
    let mut runs: Vec<_> = starts.into_iter().map(Run::new).collect();
    programs::finish(&mut runs, &mut Peers { channel: work.channel, call: work.call, backend })?;

    let reported: Vec<Bytes> = runs.iter().flat_map(|run| &run.reports).map(|(_, bytes)| bytes.clone()).collect();
    let reported = backend.read(&reported)?;
    let mut reported = reported.as_chunks().0.iter().map(|&bytes| f32::from_ne_bytes(bytes));
    for ((_, member, _), Run { reports, state, .. }) in with_programs.into_iter().zip(runs) {
        let reports = reports.into_iter().zip(&mut reported);
        work.progress.report.scalars.extend(reports.map(|((name, _), value)| (member.parameter, name.into(), value)));
        work.progress.changed.insert(member.parameter, state);
    }
    Ok(())
}

fn reduce_losslessly(backend: &mut dyn PolicyBackend, work: &mut Work<'_>, members: &[&Member]) -> Result<()> {
    let (mut pieces, mut len) = (Vec::new(), 0);
    for member in members {
        pieces.push((Bytes::in_bucket(member.range.clone()), len));
        len += member.range.len();
    }
    if len == 0 {
        return Ok(());
    }
    let divisor = if work.fallback == Some(Fallback::Sum) { 1 } else { work.counting().len().max(1) };
    let sum = ExactSum { pieces, len, dtype: work.dtype.real(), divisor };
    let all = Bytes::from(backend.sum(work.channel, work.call, &sum)?);
    let result = |(own, start): (Bytes, usize)| (all.part(start..start + own.range.len()), own.range);
    backend.put_back(&sum.pieces.into_iter().map(result).collect::<Vec<_>>())
}

/// A collective call, which sums the gradients of each host where that saves bytes.
fn start<'a>(
    backend: &mut dyn PolicyBackend,
    work: &mut Work<'_>,
    members: &[(usize, &Member, &'a Program)],
) -> Result<Vec<Start<'a>>> {
    let (rank, size, counting, limit) = (work.channel.rank(), work.channel.size(), work.counting(), work.limit());
    let loss_scale = work.loss_scale.filter(|scale| scale.is_normal()).unwrap_or(1.0);
    let (is_sum, all_hosts) = (work.fallback == Some(Fallback::Sum), work.channel.hosts());
    let hosts = Hosts::of(work.channel, &work.counts);
    let by_host = members.iter().filter(|(.., program)| !program.is_between_ranks);
    let by_host: Vec<_> = by_host.map(|(_, member, _)| (member.range.clone(), seed_of(&member.name))).collect();
    let mut peers = Peers { channel: work.channel, call: work.call, backend };
    let sums = hosts.as_ref().filter(|_| !by_host.is_empty());
    let sums = sums.map(|hosts| sum_on_hosts(&mut peers, hosts, work.dtype.real(), &by_host)).transpose()?;
    let mut sums = sums.into_iter().flatten();

    let start = |&(position, member, program): &(usize, &Member, &'a Program)| {
        let (seed, mut state) =
            (seed_of(&member.name), work.before.get(&member.parameter).cloned().unwrap_or_default());
        let (senders, gradient, parties) = match hosts.as_ref().filter(|_| !program.is_between_ranks) {
            None => (counting.clone(), Some(values_of(member, work.dtype)), size),
            Some(hosts) => {
                let senders = hosts.senders(seed);
                if hosts.usual_sender(seed) != rank && !senders.contains(&rank) {
                    state.give_up_local();
                }
                // The mean over the hosts must be that over the ranks, however many each host has.
                let divisor = if is_sum { 1.0 } else { counting.len() as f32 / senders.len() as f32 };
                (senders, sums.next().flatten().map(|sum| sum.scaled(Binary::Divide, divisor)), all_hosts)
            }
        };
        let gradient = gradient.map(|gradient| gradient.scaled(Binary::Divide, loss_scale));
        let residual_unit = size as f32 / if is_sum { 1.0 } else { parties as f32 };
        Start { program, position, senders, gradient, state, seed, loss_scale, residual_unit, limit, rank }
    };
    Ok(members.iter().map(start).collect())
}
