//! Reduces a bucket by its parameters' programs.

use bucketline_collectives::Result;
use bucketline_core::Fallback;
use bucketline_kernels::compress::mix;
use bucketline_kernels::{Op, Reduction};

use super::policy::RankPolicy;
use super::progress::Work;
use crate::programs::{self, Peers, Run, Start, joined};
use crate::state::seed_of;

/// The ranks' shared states `are_alike` unless some ranks have undone a step or loaded a state that others have not. All
/// then start those again, since the programs' proof rests on them.
pub fn reduce(policy: &RankPolicy, work: Work<'_>, step: u64, are_alike: bool) -> Result<()> {
    let limit = work.limit();
    let Work { channel, call, dtype, fallback, members, buffer, loss_scale, counts, before, progress } = work;
    let (rank, ranks) = (channel.rank(), counts.iter().filter(|&&counts| counts).count());
    let loss_scale = loss_scale.filter(|scale| scale.is_normal()).unwrap_or(1.0);
    let (mut with_programs, mut runs, mut exact) = (Vec::new(), Vec::new(), Vec::new());
    let (mut rest, mut offset) = (buffer, 0);
    for member in members {
        let bytes;
        (bytes, rest) = rest[member.range.start - offset..].split_at_mut(member.range.len());
        offset = member.range.end;
        let Some(Some(program)) = policy.programs.get(&member.parameter) else {
            exact.push(bytes);
            continue;
        };
        let mut state = before.get(&member.parameter).cloned().unwrap_or_default();
        if !are_alike {
            state.forget_shared();
        }
        state.lineage = mix(state.lineage, step);
        runs.push(Run::new(Start {
            program,
            bytes,
            dtype,
            state,
            seed: seed_of(&member.name),
            loss_scale,
            limit,
            rank,
            ranks,
        }));
        with_programs.push(member);
    }

    if !exact.is_empty() {
        let op = if fallback == Some(Fallback::Sum) { Op::Sum } else { Op::mean_of(ranks) };
        let mut all = joined(exact.iter().map(|bytes| &**bytes));
        channel.all_reduce(call, Reduction::new(op, dtype.real())?, &mut all)?;
        let mut rest = &all[..];
        exact.into_iter().for_each(|bytes| bytes.copy_from_slice(rest.split_off(..bytes.len()).unwrap_or_default()));
    }
    programs::finish(&mut runs, &mut Peers { channel, call, counts: &counts })?;
    for (member, run) in with_programs.into_iter().zip(runs) {
        let ending = run.end(counts[rank]);
        ending.not_finite_from.inspect(|&largest| progress.report.note_not_finite(member, largest));
        let reports = ending.reports.into_iter().filter(|_| counts[rank]);
        progress.reports.extend(reports.map(|(name, value)| (member.parameter, name, value)));
        progress.changed.insert(member.parameter, ending.state);
    }
    Ok(())
}
