//! Which parameter goes where.

use std::collections::HashMap;
use std::ops::Range;
use std::sync::Arc;

use bucketline_kernels::DType;

use crate::{BucketRecord, Device, Layout, Parameter};

/// A gradient starts on a cache line, which is also how PyTorch aligns a tensor.
const ALIGNMENT: usize = 64;
/// The size at which a bucket that the host makes by itself is closed.
const HOST_CAP_BYTES: usize = 25 << 20;
const NAMES_IN_AN_ERROR: usize = 8;

/// Buckets in launch order, each as indices of parameters.
pub type Groups = Vec<Vec<usize>>;

pub struct Member {
    pub parameter: usize,
    /// Its bytes in a dense bucket's buffer.
    pub range: Range<usize>,
}

pub struct Bucket {
    /// Such as "bucket 3 (layer4.conv2.weight and 5 more)".
    pub label: String,
    pub dtype: DType,
    pub layout: Layout,
    pub members: Vec<Member>,
    /// The length of its buffer.
    pub bytes: usize,
}

impl Bucket {
    /// `group` must be valid: not empty, and of one type.
    pub fn new(title: &str, group: &[usize], layout: Layout, parameters: &[Parameter]) -> Self {
        let first = &parameters[group[0]];
        let label = match group.len() - 1 {
            0 => format!("{title} ({})", first.name),
            more => format!("{title} ({} and {more} more)", first.name),
        };
        let mut bytes = 0_usize;
        let place = |&parameter: &usize| {
            let start = bytes.next_multiple_of(ALIGNMENT);
            bytes = start + if layout == Layout::Dense { parameters[parameter].bytes() } else { 0 };
            Member { parameter, range: start..bytes }
        };
        Self { members: group.iter().map(place).collect(), label, dtype: first.dtype, layout, bytes }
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
    /// `groups` must have passed [`validate`].
    pub fn new(groups: &Groups, parameters: &[Parameter]) -> Self {
        let mut plan = Self { buckets: Vec::new(), places: vec![None; parameters.len()] };
        for (index, group) in groups.iter().enumerate() {
            let layout = parameters[group[0]].layout;
            plan.buckets.push(Arc::new(Bucket::new(&format!("bucket {index}"), group, layout, parameters)));
            for (position, &parameter) in group.iter().enumerate() {
                plan.places[parameter] = Some((index, position));
            }
        }
        plan
    }

    pub fn place_of(&self, parameter: usize) -> Option<(usize, usize)> {
        self.places.get(parameter).copied().flatten()
    }
}

fn kind(parameter: &Parameter) -> (Device, DType, Layout) {
    (parameter.device, parameter.dtype, parameter.layout)
}

/// Turns a policy's answer, in positions of `offered`, into groups of parameters, or says what is wrong with it.
pub fn validate(answer: Groups, offered: &[usize], parameters: &[Parameter]) -> Result<Groups, String> {
    let names = |positions: &[usize]| {
        let named = positions.iter().take(NAMES_IN_AN_ERROR).map(|&position| &*parameters[offered[position]].name);
        let named = named.collect::<Vec<_>>().join(", ");
        match positions.len().saturating_sub(NAMES_IN_AN_ERROR) {
            0 => named,
            more => format!("{named} and {more} more"),
        }
    };
    let mut placed = vec![0_usize; offered.len()];
    for &position in answer.iter().flatten() {
        let unknown = || format!("its plan has parameter {position}, but there are only {}", offered.len());
        *placed.get_mut(position).ok_or_else(unknown)? += 1;
    }
    let those = |wrong: fn(usize) -> bool| (0..offered.len()).filter(|&at| wrong(placed[at])).collect::<Vec<_>>();
    for (positions, fault) in [(those(|times| times == 0), "leaves out"), (those(|times| times > 1), "repeats")] {
        if !positions.is_empty() {
            return Err(format!(
                "its plan {fault} {}; every parameter must be in exactly one bucket",
                names(&positions)
            ));
        }
    }
    for (index, group) in answer.iter().enumerate() {
        let mut members = group.iter().map(|&position| &parameters[offered[position]]);
        if let Some(first) = members.next()
            && let Some(other) = members.find(|other| kind(other) != kind(first))
        {
            let [first, other] =
                [first, other].map(|p| format!("{} ({} {} on {})", p.name, p.layout, p.dtype, p.device));
            return Err(format!(
                "its bucket {index} mixes {first} with {other}; a bucket has one device, type and layout"
            ));
        }
    }
    let filled = answer.into_iter().filter(|group| !group.is_empty());
    Ok(filled.map(|group| group.into_iter().map(|position| offered[position]).collect()).collect())
}

/// Groups parameters that no policy has placed, each given with its layout, by kind and in bounded sizes.
pub fn group_by_kind(
    unplaced: impl IntoIterator<Item = (usize, Layout)>,
    parameters: &[Parameter],
) -> Vec<(Layout, Vec<usize>)> {
    let mut groups: Vec<(Layout, Vec<usize>)> = Vec::new();
    let mut open = HashMap::new();
    for (index, layout) in unplaced {
        let parameter = &parameters[index];
        let key = (parameter.device, parameter.dtype, layout);
        let (group, bytes) = open.entry(key).or_insert_with(|| {
            groups.push((layout, Vec::new()));
            (groups.len() - 1, 0_usize)
        });
        groups[*group].1.push(index);
        *bytes = bytes.saturating_add(parameter.bytes());
        if *bytes >= HOST_CAP_BYTES {
            open.remove(&key);
        }
    }
    groups
}

pub fn record(group: &[usize], tail: bool, parameters: &[Parameter]) -> BucketRecord {
    let members = || group.iter().map(|&index| &parameters[index]);
    let Parameter { dtype, layout, .. } = parameters[group[0]];
    let bytes = members().fold(0, |bytes: u64, member| bytes.saturating_add(member.bytes() as u64));
    BucketRecord {
        parameters: members().map(|member| member.name.clone()).collect(),
        bytes,
        dtype,
        layout,
        recipe: crate::Recipe::default(),
        tail,
    }
}
