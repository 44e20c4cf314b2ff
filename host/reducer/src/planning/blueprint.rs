//! A plan as data: what rank 0 sends to the others, and what the host makes of it when a policy is missing.

use std::collections::HashMap;

use serde::{Deserialize, Serialize};

use super::knowledge::Knowledge;
use crate::{BucketRecord, Parameter, PlanRecord, Recipe, Total};

/// The size at which a bucket that the host makes by itself is closed.
const HOST_CAP_BYTES: usize = 25 << 20;
/// Stands for a policy that was taken out.
pub const FALLBACK: &str = "fallback";

/// Buckets in launch order, each as indices of parameters.
pub type Groups = Vec<Vec<usize>>;

#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Blueprint {
    pub bucketing: String,
    pub reduction: String,
    pub groups: Groups,
    pub recipes: Vec<Recipe>,
    /// Identifies the guest and config that every rank must run, if a recipe is custom.
    pub codec: Option<String>,
}

impl Blueprint {
    /// These buckets, less what no longer belongs in them, and then new ones for the rest.
    pub fn extended_groups(&self, known: &Knowledge) -> Groups {
        let offered = known.offered();
        let is_offered = membership(&offered, known);
        let keep = |group: &Vec<usize>| {
            let mut kept: Vec<usize> = group.iter().copied().filter(|&at| is_offered[at]).collect();
            let kind = known.parameters[*kept.first()?].kind();
            kept.retain(|&at| known.parameters[at].kind() == kind);
            Some(kept)
        };
        let mut groups: Groups = self.groups.iter().filter_map(keep).collect();
        groups.extend(group_the_rest(&groups, &offered, known));
        groups
    }

    /// Lossless recipes for `groups` that keep each parameter a mean or a sum, and a name for them.
    pub fn fallback_recipes(&self, groups: &Groups) -> (&'static str, Vec<Recipe>) {
        let placed = self.groups.iter().zip(&self.recipes);
        let before: HashMap<usize, &Recipe> =
            placed.flat_map(|(group, recipe)| group.iter().map(move |&at| (at, recipe))).collect();
        let recipe = |group: &Vec<usize>| before.get(&group[0]).copied().or(self.recipes.last());
        let recipes: Vec<Recipe> =
            groups.iter().map(|group| recipe(group).copied().unwrap_or_default().lossless()).collect();
        let all = |total| recipes.iter().all(|recipe| recipe.total == total);
        (
            if all(Total::Mean) {
                "mean"
            } else if all(Total::Sum) {
                "sum"
            } else {
                FALLBACK
            },
            recipes,
        )
    }

    /// The plan for people, with a tail that lists the trainable parameters which it does not place.
    pub fn record(&self, version: u64, known: &Knowledge) -> PlanRecord {
        let tail = group_the_rest(&self.groups, &known.declared(), known);
        let (_, tail_recipes) = self.fallback_recipes(&tail);
        let record = |(index, (group, &recipe)): (usize, (&Vec<usize>, &Recipe))| {
            let members = || group.iter().map(|&at| &known.parameters[at]);
            let Parameter { dtype, layout, .. } = known.parameters[group[0]];
            let parameters = members().map(|member| member.name.clone()).collect();
            let bytes = members().fold(0, |bytes: u64, member| bytes.saturating_add(member.bytes() as u64));
            BucketRecord { parameters, bytes, dtype, layout, recipe, tail: index >= self.groups.len() }
        };
        let buckets = self.groups.iter().chain(&tail).zip(self.recipes.iter().chain(&tail_recipes));
        let (bucketing, reduction) = (self.bucketing.clone(), self.reduction.clone());
        PlanRecord { version, bucketing, reduction, buckets: buckets.enumerate().map(record).collect() }
    }
}

fn membership<'a>(members: impl IntoIterator<Item = &'a usize>, known: &Knowledge) -> Vec<bool> {
    let mut is_member = vec![false; known.parameters.len()];
    members.into_iter().for_each(|&at| is_member[at] = true);
    is_member
}

/// Groups those of `wanted` that are not in `placed`, by kind and in bounded sizes.
fn group_the_rest(placed: &Groups, wanted: &[usize], known: &Knowledge) -> Groups {
    let is_placed = membership(placed.iter().flatten(), known);
    let (mut groups, mut open) = (Groups::new(), HashMap::new());
    for &index in wanted.iter().filter(|&&at| !is_placed[at]) {
        let parameter = &known.parameters[index];
        let (group, bytes) = open.entry(parameter.kind()).or_insert_with(|| {
            groups.push(Vec::new());
            (groups.len() - 1, 0_usize)
        });
        groups[*group].push(index);
        *bytes = bytes.saturating_add(parameter.bytes());
        if *bytes >= HOST_CAP_BYTES {
            open.remove(&parameter.kind());
        }
    }
    groups
}
