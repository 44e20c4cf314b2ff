//! The `by-name` policy.

use std::collections::BTreeMap;

use bucketline_policy::{Bucketing, Model, Plan, Size, export_bucketing, log};
use schemars::JsonSchema;
use serde::Deserialize;

/// Parameters whose names match a group's patterns share a bucket. The rest fill buckets up to a cap.
#[derive(Deserialize, JsonSchema)]
struct ByName {
    /// Lists of patterns, in which `*` is any text and `?` one character. The first group that matches counts.
    #[serde(default)]
    groups: Vec<Vec<String>>,
    /// The size in MiB at which a bucket of parameters in no group closes. The default is 25.
    cap_mb: Option<Size>,
}

/// A bucket that is still filling.
#[derive(Default)]
struct Open {
    positions: Vec<u32>,
    bytes: u64,
}

impl Bucketing for ByName {
    fn plan(&mut self, model: &Model, plan: &mut Plan) -> Result<(), String> {
        let cap = self.cap_mb.unwrap_or(Size::mib(25)).bytes();
        let mut open: BTreeMap<(Option<usize>, usize), Open> = BTreeMap::new();
        let mut buckets = Vec::new();
        for parameter in model.parameters() {
            let name = parameter.name();
            let group = self.groups.iter().position(|group| group.iter().any(|pattern| matches(pattern, &name)));
            let bucket = open.entry((group, parameter.kind())).or_default();
            bucket.positions.push(parameter.position());
            bucket.bytes = bucket.bytes.saturating_add(parameter.bytes());
            if group.is_none() && (bucket.bytes >= cap || parameter.is_sparse()) {
                buckets.push(std::mem::take(bucket).positions);
            }
        }
        for (index, patterns) in self.groups.iter().enumerate() {
            if open.range((Some(index), 0)..=(Some(index), usize::MAX)).next().is_none() {
                log::warn(&format!("no parameter falls in groups[{index}] ({})", patterns.join(", ")));
            }
        }
        buckets.extend(open.into_values().map(|bucket| bucket.positions).filter(|positions| !positions.is_empty()));
        buckets.sort_unstable_by_key(|positions| positions.last().copied());
        buckets.iter().for_each(|positions| plan.add_bucket(positions));
        Ok(())
    }
}

/// Whether all of `name` fits `pattern`.
fn matches(pattern: &str, name: &str) -> bool {
    let (mut pattern, mut name) = (pattern.chars(), name.chars());
    // What follows the latest `*`, and the rest of the name after what that `*` has taken.
    let mut retry = None;
    loop {
        match pattern.next() {
            Some('*') => retry = Some((pattern.clone(), name.clone())),
            wanted => match (wanted, name.next()) {
                (None, None) => return true,
                (Some(wanted), Some(found)) if wanted == '?' || wanted == found => {}
                _ => {
                    let Some((after_star, rest)) = &mut retry else { return false };
                    if rest.next().is_none() {
                        return false;
                    }
                    (pattern, name) = (after_star.clone(), rest.clone());
                }
            },
        }
    }
}

export_bucketing!(ByName);
