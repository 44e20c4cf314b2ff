//! Findings on layers that backward spends long in.

use std::collections::BTreeMap;

use bucketline_core::name_ranks;

use super::evidence::Evidence;
use super::finding::Finding;
use crate::analysis::gaps::{self, UsualGap};
use crate::analysis::ranks::RankRow;
use crate::analysis::spread::median;
use crate::analysis::words::{duration, percent};

impl Evidence<'_> {
    pub(super) fn slow_layers(&self) -> Vec<Finding> {
        let gaps = gaps::usual(self.plan, self.steps);
        let mut by_parameter = BTreeMap::<_, Vec<_>>::new();
        for UsualGap { rank, parameter, us } in &gaps {
            // The rows are in rank order.
            if let Ok(at) = self.ranks.binary_search_by_key(rank, |row| row.rank) {
                by_parameter.entry(parameter).or_default().push((&self.ranks[at], *us));
            }
        }
        let finding = |(parameter, gaps): (&String, Vec<(&RankRow, f64)>)| {
            let gap_us = median(gaps.iter().map(|&(_, us)| us))?;
            let share = percent(gap_us / median(gaps.iter().map(|(row, _)| row.backward_us))?);
            let ranks = Vec::from_iter(gaps.iter().map(|(row, _)| row.rank));
            let is_everywhere = ranks.len() == self.ranks.len();
            let place = if is_everywhere { String::new() } else { format!(" on {}", name_ranks(&ranks)) };
            let gap = duration(gap_us);
            Some(Finding {
                kind: "slow-layer",
                text: format!(
                    "Backward{place} spends {gap}, {share} of its time, just before the gradient of {parameter}."
                ),
                advice:
                    "Profile that layer and what follows it in forward. Buckets that are full before it travel for \
                    free meanwhile, so end a bucket there."
                        .into(),
                rank: ranks.first().copied().filter(|_| ranks.len() == 1 && !is_everywhere),
                bucket: self.bucket_of(parameter),
                parameter: Some(parameter.clone()),
                cost_us: gap_us,
                ..Finding::default()
            })
        };
        by_parameter.into_iter().filter_map(finding).collect()
    }
}
