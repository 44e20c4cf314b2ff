//! A plan as a step uses it: which gradient goes where in which buffer.

use std::ops::Range;
use std::sync::Arc;

use bucketline_kernels::DType;

use crate::{Device, Layout, Parameter, Recipe};

/// A gradient starts on a cache line, which is also how PyTorch aligns a tensor.
const ALIGNMENT: usize = 64;

/// A parameter in a bucket.
#[derive(Debug, PartialEq)]
pub struct Member {
    /// Its index in the model.
    pub parameter: usize,
    /// Its name.
    pub name: String,
    /// Its bytes in a dense bucket's buffer.
    pub range: Range<usize>,
}

/// When a bucket's collective starts, and on which thread.
///
/// NCCL needs its calls in one order with those of the trainer's own communicators, which only the trainer's thread can
/// promise.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Launch {
    /// When it is full, on the progress thread. The ranks first agree on which members were used.
    InBackground,
    /// When it is full, on the trainer's thread, with no word between the hosts. All of it is summed, and the close
    /// says which members were used.
    Ahead,
    /// When backward has ended, on the trainer's thread. The host needs its counts of rows, or its values for a guest.
    AfterBackward,
}

/// Gradients that are reduced together.
#[derive(Debug)]
#[allow(missing_docs)]
pub struct Bucket {
    /// Such as "bucket 3 (layer4.conv2.weight and 5 more)".
    pub label: String,
    pub device: Device,
    pub dtype: DType,
    pub layout: Layout,
    pub recipe: Recipe,
    pub launch: Launch,
    pub members: Vec<Member>,
    /// The length of its buffer.
    pub bytes: usize,
}

impl Bucket {
    /// `group` must be valid: not empty, and of one type.
    pub(crate) fn new(title: &str, group: &[usize], layout: Layout, recipe: Recipe, parameters: &[Parameter]) -> Self {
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
        let launch = match (first.device, layout, recipe.custom) {
            (Device::Cpu, ..) => Launch::InBackground,
            (Device::Cuda(_), Layout::Dense, None) => Launch::Ahead,
            (Device::Cuda(_), ..) => Launch::AfterBackward,
        };
        let (members, recipe) = (group.iter().map(place).collect(), recipe.settled(first, layout));
        Self { label, device: first.device, dtype: first.dtype, layout, recipe, launch, members, bytes }
    }

    /// The real type that a dense bucket travels in.
    pub fn wire(&self) -> DType {
        self.recipe.wire.unwrap_or(self.dtype.real())
    }

    /// Whether its values are summed in a wider type than they travel in.
    pub(crate) fn is_summed_wider(&self) -> bool {
        !self.recipe.rounds_each() && self.wire().accumulator() != self.wire()
    }

    /// Its members' indices.
    pub fn parameters(&self) -> Vec<usize> {
        self.members.iter().map(|member| member.parameter).collect()
    }

    /// The bytes of the members at `positions`. Neighbours are joined over the padding between them, so that small
    /// gradients go as one range.
    pub fn ranges(&self, positions: &[usize]) -> Vec<Range<usize>> {
        let span = |run: &[usize]| self.members[run[0]].range.start..self.members[run[run.len() - 1]].range.end;
        positions.chunk_by(|&a, &b| a + 1 == b).map(span).collect()
    }
}

/// A bucket on a device whose memory the trainer gives, so that its gradients can be views of it.
#[derive(PartialEq)]
pub struct InPlaceBucket {
    /// Its position in the plan.
    pub index: usize,
    /// Its length.
    pub bytes: usize,
    /// Each parameter, with the offset of its first byte.
    pub members: Vec<(usize, usize)>,
}

/// The buckets of a step.
#[derive(Debug, Default)]
pub struct Plan {
    /// In launch order.
    pub buckets: Vec<Arc<Bucket>>,
    /// For each parameter, its bucket and its position there.
    places: Vec<Option<(usize, usize)>>,
}

impl Plan {
    /// The groups and their recipes must be valid.
    pub(crate) fn new(groups: &[Vec<usize>], recipes: &[Recipe], parameters: &[Parameter]) -> Self {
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

    /// The bucket of `parameter`, and its position there.
    pub fn place_of(&self, parameter: usize) -> Option<(usize, usize)> {
        self.places.get(parameter).copied().flatten()
    }

    pub(crate) fn bucket_of(&self, parameter: usize) -> Option<&Bucket> {
        self.place_of(parameter).map(|(bucket, _)| &*self.buckets[bucket])
    }

    /// The parameters that travel between devices in f16, whose range is narrow.
    pub(crate) fn in_f16_on_devices(&self) -> impl Iterator<Item = usize> {
        let is_f16 = |bucket: &&Arc<Bucket>| bucket.launch == Launch::Ahead && bucket.wire() == DType::F16;
        self.buckets.iter().filter(is_f16).flat_map(|bucket| bucket.parameters())
    }

    /// The buckets on devices that can be summed where they lie. Those in f16 cannot if the ranks have weights, since
    /// they may then have to be summed again.
    pub(crate) fn in_place_buckets(&self, has_weights: bool) -> Vec<InPlaceBucket> {
        let fits = |(_, bucket): &(usize, &Arc<Bucket>)| {
            let is_unchanged = bucket.wire() == bucket.dtype.real() && !bucket.is_summed_wider();
            bucket.launch == Launch::Ahead && is_unchanged && !(has_weights && bucket.wire() == DType::F16)
        };
        let describe = |(index, bucket): (usize, &Arc<Bucket>)| {
            let members = bucket.members.iter().map(|member| (member.parameter, member.range.start)).collect();
            InPlaceBucket { index, bytes: bucket.bytes, members }
        };
        self.buckets.iter().enumerate().filter(fits).map(describe).collect()
    }

    /// Whether `parameter` is kept out of the CPU's buffers even when those are used in place.
    pub(crate) fn is_copied(&self, parameter: usize) -> bool {
        self.bucket_of(parameter).is_some_and(|bucket| bucket.recipe.custom.is_some() || bucket.device != Device::Cpu)
    }

    /// Whether gradients can lie in the last bucket. A guest's failure must find all of them still local.
    pub(crate) fn can_hold_last(&self) -> bool {
        self.buckets.last().is_some_and(|last| (last.device, last.layout) == (Device::Cpu, Layout::Dense))
            && self.buckets.iter().all(|bucket| bucket.recipe.custom.is_none())
    }

    /// Whether the buffers of one plan fit the other.
    pub fn has_layout_of(&self, other: &Self) -> bool {
        self.buckets.iter().map(|bucket| &bucket.members).eq(other.buckets.iter().map(|bucket| &bucket.members))
    }
}
