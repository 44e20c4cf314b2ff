//! A plan as a step uses it: which gradient goes where in which buffer.

use std::ops::Range;
use std::sync::Arc;

use bucketline_cuda::Passage;
use bucketline_kernels::DType;

use crate::{Device, Layout, Parameter, Recipe, Total};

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
            recipe: recipe.settled(first, layout),
            bytes,
        }
    }

    /// Whether a device reduces it without the host, which needs no counts of rows and no input for a guest.
    pub fn is_queued_on_device(&self) -> bool {
        self.device != Device::Cpu && self.layout == Layout::Dense && self.recipe.custom.is_none()
    }

    /// How a dense bucket travels between devices. `in_place` holds only if its recipe allows that.
    pub fn passage(&self, in_place: bool) -> Passage {
        let Self { dtype, recipe, .. } = *self;
        let passage = Passage {
            dtype,
            wire: recipe.wire.unwrap_or(dtype.real()),
            predivide: recipe.predivide,
            is_mean: recipe.total == Total::Mean,
            accumulate_f32: !recipe.rounds_each(),
            in_place: false,
            weight: 1.0,
        };
        Passage { in_place: in_place && self.is_queued_on_device() && passage.can_be_in_place(), ..passage }
    }

    pub fn parameters(&self) -> Vec<usize> {
        self.members.iter().map(|member| member.parameter).collect()
    }
}

/// A bucket on a device whose memory the trainer gives, so that its gradients can be views of it.
#[derive(PartialEq)]
pub struct InPlaceBucket {
    pub(crate) index: usize,
    /// Its length.
    pub bytes: usize,
    /// Each parameter, with the offset of its first byte.
    pub members: Vec<(usize, usize)>,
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

    /// The parameters that travel between devices in f16, whose range is narrow.
    pub fn in_f16_on_devices(&self) -> impl Iterator<Item = usize> {
        let is_f16 = |bucket: &&Arc<Bucket>| bucket.is_queued_on_device() && bucket.passage(false).wire == DType::F16;
        self.buckets.iter().filter(is_f16).flat_map(|bucket| bucket.parameters())
    }

    /// The buckets on devices that can be summed where they lie. Those in f16 cannot if the ranks have weights, since
    /// they may then have to be summed again.
    pub fn in_place_buckets(&self, has_weights: bool) -> Vec<InPlaceBucket> {
        let describe = |(index, bucket): (usize, &Arc<Bucket>)| {
            let members = bucket.members.iter().map(|member| (member.parameter, member.range.start)).collect();
            let Passage { in_place, wire, .. } = bucket.passage(true);
            (in_place && !(has_weights && wire == DType::F16)).then_some(InPlaceBucket {
                index,
                bytes: bucket.bytes,
                members,
            })
        };
        self.buckets.iter().enumerate().filter_map(describe).collect()
    }

    /// Whether `parameter` is kept out of the CPU's buffers even when those are used in place.
    pub fn is_copied(&self, parameter: usize) -> bool {
        let bucket = self.place_of(parameter).map(|(bucket, _)| &self.buckets[bucket]);
        bucket.is_some_and(|bucket| bucket.recipe.custom.is_some() || bucket.device != Device::Cpu)
    }

    pub fn is_queued_on_device(&self, parameter: usize) -> bool {
        self.place_of(parameter).is_some_and(|(bucket, _)| self.buckets[bucket].is_queued_on_device())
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
