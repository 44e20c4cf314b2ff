//! Checks what policies answer.

use super::spec::{Groups, Programs};
use crate::program::{Instruction, Program};
use crate::{Device, Layout, Parameter, Recipe};

const NAMES_IN_AN_ERROR: usize = 8;

/// Turns a policy's answer, in positions of `offered`, into groups of parameters, or says what is wrong with it.
pub fn groups(answer: Groups, offered: &[usize], parameters: &[Parameter]) -> Result<Groups, String> {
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
            && let Some(other) = members.find(|other| other.kind() != first.kind())
        {
            let [first, other] =
                [first, other].map(|p| format!("{} ({} {} on {})", p.name, p.layout, p.dtype, p.device));
            return Err(format!(
                "its bucket {index} mixes {first} with {other}; a bucket has one device, type and layout"
            ));
        }
    }
    let filled = answer.into_iter().filter(|group| !group.is_empty());
    let mut groups: Groups =
        filled.map(|group| group.into_iter().map(|position| offered[position]).collect()).collect();
    // On a device a sparse bucket is reduced after backward, and would hold up all buckets behind it.
    groups.sort_by_key(|group| matches!(parameters[group[0]].kind(), (Device::Cuda(_), _, Layout::Sparse)));
    Ok(groups)
}

/// Checks that there is a fitting recipe for each of `groups`.
pub fn recipes(answer: Vec<Recipe>, groups: &Groups, parameters: &[Parameter]) -> Result<Vec<Recipe>, String> {
    if answer.len() != groups.len() {
        return Err(format!("it gave {} recipes for {} buckets; every bucket needs one", answer.len(), groups.len()));
    }
    let check = |(index, (recipe, group)): (usize, (Recipe, &Vec<usize>))| {
        let Parameter { name, dtype, layout, .. } = &parameters[group[0]];
        recipe.checked(*dtype, *layout).map_err(|fault| format!("for bucket {index}, which holds {name}, {fault}"))
    };
    answer.into_iter().zip(groups).enumerate().map(check).collect()
}

/// Turns a policy's programs, for positions of `offered`, into those of parameters, or says what is wrong with one.
pub fn programs(
    answer: Vec<(usize, Vec<Instruction>)>,
    offered: &[usize],
    parameters: &[Parameter],
    ranks: usize,
) -> Result<Programs, String> {
    let mut programs = Programs::new();
    for (position, instructions) in answer {
        let at = *offered
            .get(position)
            .ok_or_else(|| format!("it gave a program for parameter {position}, which there is not"))?;
        let (name, len) = (&parameters[at].name, parameters[at].values());
        // A parameter without values has nothing to compress.
        if len > 0 {
            Program::check(&instructions, len, ranks).map_err(|fault| format!("in its program for {name}, {fault}"))?;
            programs.insert(at, instructions).map_or(Ok(()), |_| Err(format!("it gave two programs for {name}")))?;
        }
    }
    Ok(programs)
}
