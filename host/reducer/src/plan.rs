//! A plan as a step uses it: which gradient goes where in which buffer.

use std::ops::Range;
use std::sync::Arc;

use bucketline_kernels::DType;

use crate::{Device, Layout, Parameter, Recipe};

/// A gradient starts on a cache line, which is also how PyTorch aligns a tensor.
const ALIGNMENT: usize = 64;

#[derive(PartialEq)]
pub struct Member {
    pub parameter: usize,
    pub name: String,
    /// Its bytes in a dense bucket's buffer.
    pub range: Range<usize>,
}

pub struct Bucket {
    /// Such as "bucket 3 (layer4.conv2.weight and 5 more)".
    pub label: String,
    pub device: Device,
    pub dtype: DType,
    pub layout: Layout,
    pub recipe: Recipe,
    pub members: Vec<Member>,
    /// The length of its buffer.
    pub bytes: usize,
}

impl Bucket {
    /// `group` must be valid: not empty, and of one type.
    pub fn new(title: &str, group: &[usize], layout: Layout, recipe: Recipe, parameters: &[Parameter]) -> Self {
        let first = &parameters[group[0]];
        let label = match group.len() - 1 {
            0 => format!("{title} ({})", first.name),
            more => format!("{title} ({} and {more} more)", first.name),
        };
        let mut bytes = 0_usize;
        let place = |&parameter: &usize| {
            let start = bytes.next_multiple_of(ALIGNMENT);
            bytes = start + if layout == Layout::Dense { parameters[parameter].bytes() } else { 0 };
            Member { parameter, name: parameters[parameter].name.clone(), range: start..bytes }
        };
        Self {
            members: group.iter().map(place).collect(),
            label,
            device: first.device,
            dtype: first.dtype,
            layout,
            recipe,
            bytes,
        }
    }

    /// Whether reducing it makes the host wait for a device, for counts of rows or for a guest's input.
    pub fn waits_for_device(&self) -> bool {
        self.device != Device::Cpu && (self.layout == Layout::Sparse || self.recipe.custom.is_some())
    }

    pub fn parameters(&self) -> Vec<usize> {
        self.members.iter().map(|member| member.parameter).collect()
    }
}

#[derive(Default)]
pub struct Plan {
    pub buckets: Vec<Arc<Bucket>>,
    /// For each parameter, its bucket and its position there.
    places: Vec<Option<(usize, usize)>>,
}

impl Plan {
    /// The groups and their recipes must be valid.
    pub fn new(groups: &[Vec<usize>], recipes: &[Recipe], parameters: &[Parameter]) -> Self {
        let mut plan = Self { buckets: Vec::new(), places: vec![None; parameters.len()] };
        for (index, (group, &recipe)) in groups.iter().zip(recipes).enumerate() {
            let layout = parameters[group[0]].layout;
            plan.buckets.push(Arc::new(Bucket::new(&format!("bucket {index}"), group, layout, recipe, parameters)));
            for (position, &parameter) in group.iter().enumerate() {
                plan.places[parameter] = Some((index, position));
            }
        }
        plan
    }

    pub fn place_of(&self, parameter: usize) -> Option<(usize, usize)> {
        self.places.get(parameter).copied().flatten()
    }

    /// Whether `parameter` is reduced in a copy even when buffers are used in place: by a guest, or on a device.
    pub fn is_copied(&self, parameter: usize) -> bool {
        let bucket = self.place_of(parameter).map(|(bucket, _)| &self.buckets[bucket]);
        bucket.is_some_and(|bucket| bucket.recipe.custom.is_some() || bucket.device != Device::Cpu)
    }

    /// Whether gradients can lie in the last bucket. A guest's failure must find all of them still local.
    pub fn can_hold_last(&self) -> bool {
        self.buckets.last().is_some_and(|last| (last.device, last.layout) == (Device::Cpu, Layout::Dense))
            && self.buckets.iter().all(|bucket| bucket.recipe.custom.is_none())
    }

    /// Whether the buffers of one plan fit the other.
    pub fn has_layout_of(&self, other: &Self) -> bool {
        self.buckets.iter().map(|bucket| &bucket.members).eq(other.buckets.iter().map(|bucket| &bucket.members))
    }
}
