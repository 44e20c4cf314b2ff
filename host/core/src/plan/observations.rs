//! What the steps have shown about a model. It is the same on every rank.

use serde::{Deserialize, Serialize};

use crate::{Layout, ModelFacts, Parameter, ParameterFacts};

/// When a gradient came in a backward pass. Ordered by position, which is the same in every run.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Arrival {
    /// How many came before it.
    pub position: u32,
    /// From the start of backward.
    pub time_us: u64,
}

/// Assumed of a gradient until it is seen to arrive in a synchronised backward.
const LAST: Arrival = Arrival { position: u32::MAX, time_us: 0 };

/// A model and its job.
#[derive(Clone)]
pub struct Observations {
    /// With the layouts that their gradients have had.
    pub parameters: Vec<Parameter>,
    /// The number of ranks.
    pub ranks: usize,
    /// The number of hosts that they run on.
    pub hosts: usize,
    /// For each parameter that has had a gradient, when that came on the rank where it came latest.
    seen: Vec<Option<Arrival>>,
}

impl Observations {
    /// Before any step.
    pub fn new(parameters: Vec<Parameter>, ranks: usize, hosts: usize) -> Self {
        Self { seen: vec![None; parameters.len()], parameters, ranks, hosts }
    }

    /// Whether no step has shown a gradient yet.
    pub fn is_provisional(&self) -> bool {
        self.seen.iter().all(Option::is_none)
    }

    /// Notes that `parameter` has a gradient in `layout`, and says whether the plan should change for it.
    pub fn learn(&mut self, parameter: usize, layout: Layout) -> bool {
        let (known, seen) = (&mut self.parameters[parameter].layout, &mut self.seen[parameter]);
        let is_news = seen.is_none() || layout > *known;
        if is_news {
            *known = layout;
            seen.get_or_insert(LAST);
        }
        is_news
    }

    /// Takes in each rank's arrivals from one backward.
    pub fn observe(&mut self, arrivals: &[Vec<Option<Arrival>>]) {
        for (parameter, seen) in self.seen.iter_mut().enumerate() {
            if let (Some(seen), Some(latest)) =
                (seen, arrivals.iter().filter_map(|of_rank| *of_rank.get(parameter)?).max())
            {
                *seen = latest;
            }
        }
    }

    /// The trainable parameters, last first, which is roughly how backward meets them.
    pub fn declared(&self) -> Vec<usize> {
        (0..self.parameters.len()).rev().filter(|&at| self.parameters[at].trainable).collect()
    }

    /// The parameters that a plan must place, in arrival order.
    pub fn offered(&self) -> Vec<usize> {
        if self.is_provisional() {
            return self.declared();
        }
        let mut offered: Vec<usize> = (0..self.seen.len()).rev().filter(|&at| self.seen[at].is_some()).collect();
        offered.sort_by_key(|&at| self.seen[at].map(|arrival| arrival.position));
        offered
    }

    /// What a policy is told of the `offered` parameters.
    pub fn facts(&self, offered: &[usize]) -> ModelFacts {
        let facts = |&at: &usize| ParameterFacts {
            parameter: self.parameters[at].clone(),
            arrival_us: self.seen[at].filter(|&arrival| arrival != LAST).map(|arrival| arrival.time_us),
            usage: None,
            bucket: None,
            reported: Vec::new(),
        };
        let parameters = offered.iter().map(facts).collect();
        ModelFacts { parameters, ranks: self.ranks, hosts: self.hosts, timed_steps: Vec::new() }
    }
}
