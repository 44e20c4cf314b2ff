//! A plan as data: what rank 0 sends to the others, and what the host makes of it when a policy is missing.

use std::collections::{BTreeMap, HashMap};

use serde::{Deserialize, Serialize};

use super::observations::Observations;
use crate::program::Instruction;
use crate::{BucketRecord, Parameter, PlanRecord, Recipe, Total};

/// The size at which a bucket that the host makes by itself is closed.
const HOST_CAP_BYTES: usize = 25 << 20;
/// Stands for a policy that was taken out.
pub const FALLBACK: &str = "fallback";

/// Buckets in launch order, each as indices of parameters.
pub type Groups = Vec<Vec<usize>>;

/// By parameter.
pub type Programs = BTreeMap<usize, Vec<Instruction>>;

/// A plan as rank 0 sends it.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct PlanSpec {
    /// The bucketing policy's name.
    pub bucketing: String,
    /// The reduction policy's name.
    pub reduction: String,
    /// Tells its builds and configs apart. It is empty after a fallback.
    pub reduction_key: String,
    /// The buckets.
    pub groups: Groups,
    /// One for each bucket.
    pub recipes: Vec<Recipe>,
    /// A bucket with any of these has a custom recipe, and needs no guest.
    pub programs: Programs,
    /// Identifies the guest and config that every rank must run, if another recipe is custom.
    pub codec: Option<String>,
    /// Whether the buckets came of timings, and so may differ from run to run.
    pub is_tuned: bool,
}

impl PlanSpec {
    /// These buckets, less what no longer belongs in them, and then new ones for the rest.
    pub fn extended_groups(&self, known: &Observations) -> Groups {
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

    /// Whether a step under it is the same as under the `other`.
    pub fn reduces_as(&self, other: &Self) -> bool {
        (&self.groups, &self.recipes, &self.programs) == (&other.groups, &other.recipes, &other.programs)
    }

    /// The first bucket that a guest's `encode` and `combine` reduce.
    pub fn first_for_guest(&self, known: &Observations) -> Option<&[usize]> {
        let is_guests = |&(group, recipe): &(&Vec<usize>, &Recipe)| {
            let has_values = group.iter().any(|&at| known.parameters[at].values() > 0);
            recipe.custom.is_some() && has_values && !group.iter().any(|at| self.programs.contains_key(at))
        };
        self.groups.iter().zip(&self.recipes).find(is_guests).map(|(group, _)| &group[..])
    }

    /// A spec that needs no reduction policy: it is lossless, and keeps each parameter a mean or a sum as it is
    /// here, which may split `groups`.
    pub fn with_fallback_recipes(&self, bucketing: &str, groups: &Groups) -> Self {
        let placed = self.groups.iter().zip(&self.recipes);
        let before: HashMap<usize, &Recipe> =
            placed.flat_map(|(group, recipe)| group.iter().map(move |&at| (at, recipe))).collect();
        let total_of = |at: &usize| {
            before.get(at).copied().or(self.recipes.last()).map_or(Total::Mean, |recipe| recipe.lossless().total)
        };
        let part = |group: &Vec<usize>, total| {
            let part: Vec<usize> = group.iter().copied().filter(|at| total_of(at) == total).collect();
            (!part.is_empty()).then_some((part, Recipe { total, ..Recipe::default() }))
        };
        let (groups, recipes): (Groups, Vec<Recipe>) =
            groups.iter().flat_map(|group| [part(group, Total::Mean), part(group, Total::Sum)]).flatten().unzip();
        let all = |total| recipes.iter().all(|recipe| recipe.total == total);
        let reduction = if all(Total::Mean) {
            "mean"
        } else if all(Total::Sum) {
            "sum"
        } else {
            FALLBACK
        };
        Self { bucketing: bucketing.into(), reduction: reduction.into(), groups, recipes, ..Self::default() }
    }

    /// The plan for people, with a tail that lists the trainable parameters which it does not place.
    pub fn record(&self, version: u64, known: &Observations) -> PlanRecord {
        let tail = self.with_fallback_recipes(FALLBACK, &group_the_rest(&self.groups, &known.declared(), known));
        let record = |(index, (group, &recipe)): (usize, (&Vec<usize>, &Recipe))| {
            let members = || group.iter().map(|&at| &known.parameters[at]);
            let first @ &Parameter { dtype, layout, .. } = &known.parameters[group[0]];
            let recipe = recipe.settled(first, layout);
            let parameters = members().map(|member| member.name.clone()).collect();
            let bytes = members().fold(0, |bytes: u64, member| bytes.saturating_add(member.bytes() as u64));
            BucketRecord { parameters, bytes, dtype, layout, recipe, tail: index >= self.groups.len() }
        };
        let buckets = self.groups.iter().chain(&tail.groups).zip(self.recipes.iter().chain(&tail.recipes));
        let (bucketing, reduction) = (self.bucketing.clone(), self.reduction.clone());
        PlanRecord { version, bucketing, reduction, buckets: buckets.enumerate().map(record).collect() }
    }
}

fn membership<'a>(members: impl IntoIterator<Item = &'a usize>, known: &Observations) -> Vec<bool> {
    let mut is_member = vec![false; known.parameters.len()];
    members.into_iter().for_each(|&at| is_member[at] = true);
    is_member
}

/// Groups those of `wanted` that are not in `placed`, by kind and in bounded sizes.
fn group_the_rest(placed: &Groups, wanted: &[usize], known: &Observations) -> Groups {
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

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Fallback;

    #[test]
    fn the_fallback_splits_a_bucket_of_former_means_and_sums() {
        let recipes = vec![Recipe::default(), Recipe { custom: Some(Fallback::Sum), ..Recipe::default() }];
        let before = PlanSpec { groups: vec![vec![0, 1], vec![2]], recipes, ..PlanSpec::default() };
        let after = before.with_fallback_recipes("regrouped", &vec![vec![2, 0], vec![1]]);
        let totals: Vec<_> = after.recipes.iter().map(|recipe| (recipe.total, recipe.custom)).collect();
        assert_eq!(after.groups, [[0], [2], [1]]);
        assert_eq!(totals, [(Total::Mean, None), (Total::Sum, None), (Total::Mean, None)]);
    }
}
