//! A model's parameters, and the checks of what a trainer says about them.

use std::collections::HashMap;

use bucketline_core::{DType, Layout, Parameter};

pub struct Declared {
    pub parameters: Vec<Parameter>,
    positions: HashMap<String, usize>,
}

impl Declared {
    pub fn new(parameters: Vec<Parameter>) -> Result<Self, String> {
        if parameters.is_empty() {
            return Err("no parameter is declared; call `dense` or `sparse` on the builder".into());
        }
        let mut positions = HashMap::new();
        for (position, Parameter { name, shape, dtype, layout, .. }) in parameters.iter().enumerate() {
            if positions.insert(name.clone(), position).is_some() {
                return Err(format!("{name:?} is declared twice"));
            }
            if *layout == Layout::Sparse && shape.is_empty() {
                return Err(format!("{name:?} is sparse, so its shape must start with its number of rows"));
            }
            // A length of 0 counts as 1, so that no product of some of the lengths overflows either.
            let bytes = shape.iter().try_fold(dtype.size(), |bytes, &length| bytes.checked_mul(length.max(1)));
            if bytes.is_none_or(|bytes| isize::try_from(bytes).is_err()) {
                return Err(format!("{name:?} has the shape {shape:?}, which is 2^63 bytes or more"));
            }
        }
        Ok(Self { parameters, positions })
    }

    /// One line a parameter, with all that the ranks must agree on.
    pub fn describe(&self) -> Vec<String> {
        let line =
            |Parameter { name, shape, dtype, layout, .. }: &Parameter| format!("{name:?} ({layout} {dtype}{shape:?})");
        self.parameters.iter().map(line).collect()
    }

    /// The position of the parameter that a gradient is reported for.
    pub fn find(&self, name: &str, layout: Layout, dtype: DType) -> Result<usize, String> {
        let &position = self.positions.get(name).ok_or("no parameter of that name is declared")?;
        let declared = &self.parameters[position];
        if (declared.layout, declared.dtype) != (layout, dtype) {
            return Err(format!("it is {layout} {dtype}, but was declared {} {}", declared.layout, declared.dtype));
        }
        Ok(position)
    }
}

/// Compares every rank's lines from [`Declared::describe`], or its fault, with rank 0's.
pub fn check_same(ranks: Vec<Result<Vec<String>, String>>) -> Result<(), String> {
    let on_its_rank = |(rank, lines): (usize, Result<_, _>)| lines.map_err(|fault| format!("on rank {rank}, {fault}"));
    let ranks: Vec<Vec<String>> = ranks.into_iter().enumerate().map(on_its_rank).collect::<Result<_, _>>()?;
    for (rank, lines) in ranks.iter().enumerate() {
        if let Some(at) = (0..lines.len().max(ranks[0].len())).find(|&at| lines.get(at) != ranks[0].get(at)) {
            let [expected, found] = [&ranks[0], lines].map(|lines| lines.get(at).map_or("nothing", String::as_str));
            return Err(format!(
                "at position {at}, rank 0 declares {expected} and rank {rank} declares {found}; all ranks must declare \
                 the same parameters in the same order"
            ));
        }
    }
    Ok(())
}
