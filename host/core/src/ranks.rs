//! Ranks in messages.

/// "rank 2", or "rank 1, rank 2 and rank 5"; a long list is cut short.
pub fn name_ranks(ranks: &[usize]) -> String {
    const NAMED: usize = 8;
    let mut names: Vec<String> = ranks.iter().take(NAMED).map(|rank| format!("rank {rank}")).collect();
    if ranks.len() > NAMED {
        names.push(format!("{} more", ranks.len() - NAMED));
    }
    match names.split_last() {
        Some((last, others)) if !others.is_empty() => format!("{} and {last}", others.join(", ")),
        _ => names.concat(),
    }
}
