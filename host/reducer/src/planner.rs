//! What the steps have shown about the parameters, and the plans made from it. It is the same on every rank.

use bucketline_collectives::{Call, Channel};
use serde::{Deserialize, Serialize};

use crate::plan::{self, Groups, Plan};
use crate::{Bucketing, Error, Layout, ModelFacts, Parameter, ParameterFacts, PlanRecord, Result};

const REDUCTION: &str = "mean";

/// When a gradient came in a backward pass. Ordered by position, which is the same in every run.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Arrival {
    pub position: u32,
    pub time_us: u64,
}

pub struct Planner {
    pub parameters: Vec<Parameter>,
    /// For each parameter that has had a gradient, when that came on the rank where it came latest.
    seen: Vec<Option<Arrival>>,
    /// On rank 0.
    policy: Option<Box<dyn Bucketing>>,
    policy_name: String,
    groups: Groups,
    version: u64,
}

impl Planner {
    /// Makes plan 0 from the declared parameters. No step runs under it, but it shows at once whether the policy
    /// works. `load` is called on rank 0 alone, and its failure is raised on all.
    pub fn new(
        channel: &mut Channel,
        parameters: Vec<Parameter>,
        load: impl FnOnce() -> Result<Box<dyn Bucketing>, String>,
    ) -> Result<Self> {
        let seen = vec![None; parameters.len()];
        let mut planner =
            Self { parameters, seen, policy: None, policy_name: String::new(), groups: Vec::new(), version: 0 };
        let answer = (channel.rank() == 0).then(|| {
            planner.policy = Some(load()?);
            let name = String::new();
            // Backward meets parameters roughly in the reverse of their order in the model.
            let offered: Vec<_> =
                (0..planner.parameters.len()).rev().filter(|&at| planner.parameters[at].trainable).collect();
            Ok((name, planner.ask(&offered, channel.size())?, planner.parameters.clone()))
        });
        // Rank 0's names and guesses hold for all, since the ranks' collectives are labelled with them.
        let (policy_name, groups, parameters) = from_rank_0(channel, answer)?.map_err(Error::Policy)?;
        Ok(Self { parameters, policy_name, groups, ..planner })
    }

    pub fn version(&self) -> u64 {
        self.version
    }

    /// Notes that `parameter` was reduced in `layout`, and says whether the plan should change for it.
    pub fn learn(&mut self, parameter: usize, layout: Layout) -> bool {
        let (known, seen) = (&mut self.parameters[parameter].layout, &mut self.seen[parameter]);
        let is_news = seen.is_none() || layout > *known;
        if is_news {
            *known = layout;
            // Until it is seen to arrive in a synchronised backward, it is assumed to come last.
            seen.get_or_insert(Arrival { position: u32::MAX, time_us: 0 });
        }
        is_news
    }

    /// Makes the next plan, for the parameters seen so far. `arrivals` are this rank's from the last backward. Unless
    /// `ask_policy`, or if the policy fails, the buckets stay as they are and new ones follow them.
    pub fn replan(&mut self, channel: &mut Channel, arrivals: Vec<Option<Arrival>>, ask_policy: bool) -> Result<Plan> {
        let arrivals = channel.gather_messages(Call::named("observing"), &arrivals)?;
        for (parameter, seen) in self.seen.iter_mut().enumerate() {
            if let (Some(seen), Some(latest)) = (seen, arrivals.iter().filter_map(|of_rank| of_rank[parameter]).max()) {
                *seen = latest;
            }
        }
        let mut offered: Vec<usize> = (0..self.seen.len()).rev().filter(|&at| self.seen[at].is_some()).collect();
        offered.sort_by_key(|&at| self.seen[at].map(|arrival| arrival.position));

        let answer = (channel.rank() == 0).then(|| {
            let answer = ask_policy.then(|| self.ask(&offered, channel.size()));
            let warn = |fault| log::warn!("{fault}. Training goes on with the buckets that it gave before");
            answer.and_then(|answer| answer.map_err(warn).ok()).unwrap_or_else(|| self.extended(&offered))
        });
        self.groups = from_rank_0(channel, answer)?;
        self.version += 1;
        Ok(Plan::new(&self.groups, &self.parameters))
    }

    /// The plan for people, with a tail that lists the trainable parameters which it does not place.
    pub fn record(&self) -> PlanRecord {
        let trainable: Vec<_> = (0..self.parameters.len()).rev().filter(|&at| self.parameters[at].trainable).collect();
        let tail = self.group_the_rest(&self.groups, &trainable);
        let buckets = self.groups.iter().map(|group| (group, false)).chain(tail.iter().map(|group| (group, true)));
        PlanRecord {
            version: self.version,
            bucketing: self.policy_name.clone(),
            reduction: REDUCTION.to_owned(),
            buckets: buckets.map(|(group, tail)| plan::record(group, tail, &self.parameters)).collect(),
        }
    }

    fn ask(&mut self, offered: &[usize], ranks: usize) -> Result<Groups, String> {
        let facts = |&at: &usize| ParameterFacts {
            parameter: self.parameters[at].clone(),
            arrival_us: self.seen[at].filter(|arrival| arrival.position != u32::MAX).map(|arrival| arrival.time_us),
        };
        let model = ModelFacts { parameters: offered.iter().map(facts).collect(), ranks, hosts: 1 };
        let policy = self.policy.as_mut().ok_or("only rank 0 has the bucketing policy")?;
        let answer = policy.plan(&model).map_err(|error| error.to_string());
        let groups = answer.and_then(|answer| plan::validate(answer, offered, &self.parameters));
        groups.map_err(|fault| format!("the bucketing policy {} gave no usable plan: {fault}", self.policy_name))
    }

    /// The present buckets, less what no longer fits in them, and then new ones for the rest of `offered`.
    fn extended(&self, offered: &[usize]) -> Groups {
        let keep = |group: &Vec<usize>| {
            let mut kept: Vec<usize> = group.iter().copied().filter(|&at| self.seen[at].is_some()).collect();
            let layout = kept.first().map(|&first| self.parameters[first].layout)?;
            kept.retain(|&at| self.parameters[at].layout == layout);
            Some(kept)
        };
        let mut groups: Groups = self.groups.iter().filter_map(keep).collect();
        groups.extend(self.group_the_rest(&groups, offered));
        groups
    }

    fn group_the_rest(&self, groups: &Groups, wanted: &[usize]) -> Groups {
        let mut placed = vec![false; self.parameters.len()];
        groups.iter().flatten().for_each(|&at| placed[at] = true);
        let rest = wanted.iter().filter(|&&at| !placed[at]).map(|&at| (at, self.parameters[at].layout));
        plan::group_by_kind(rest, &self.parameters).into_iter().map(|(_, group)| group).collect()
    }
}

fn from_rank_0<T: Serialize + for<'de> Deserialize<'de>>(channel: &mut Channel, answer: Option<T>) -> Result<T> {
    let answers = channel.gather_messages(Call::named("planning"), &answer)?;
    answers.into_iter().flatten().next().ok_or_else(|| Error::Policy("rank 0 sent no plan".into()))
}
