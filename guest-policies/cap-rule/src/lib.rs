//! PyTorch's bucketing rule, which is all of `size-cap` and where `auto` starts.

use bucketline_policy::{Model, Size};

/// The first cap of each kind of parameter, and the later ones.
pub const DEFAULT_CAPS: [Size; 2] = [Size::mib(1), Size::mib(25)];

/// The progress of one kind of parameter through the caps.
#[derive(Clone, Default)]
struct Filling {
    open: Vec<u32>,
    bytes: u64,
    closed: usize,
}

/// The buckets under successive `caps`, of which there must be one at least. They are in the order in which they
/// close, so that none waits for one that is still filling.
pub fn buckets(model: &Model, caps: &[Size]) -> Vec<Vec<u32>> {
    let (mut buckets, mut fillings) = (Vec::new(), Vec::<Filling>::new());
    for parameter in model.parameters() {
        if parameter.is_sparse() {
            buckets.push(vec![parameter.position()]);
            continue;
        }
        let kind = parameter.kind();
        fillings.resize(fillings.len().max(kind + 1), Filling::default());
        let filling = &mut fillings[kind];
        filling.open.push(parameter.position());
        filling.bytes = filling.bytes.saturating_add(parameter.bytes());
        if filling.bytes >= caps[filling.closed.min(caps.len() - 1)].bytes() {
            let next = Filling { closed: filling.closed + 1, ..Filling::default() };
            buckets.push(std::mem::replace(filling, next).open);
        }
    }
    fillings.retain(|filling| !filling.open.is_empty());
    fillings.sort_by_key(|filling| filling.open.last().copied());
    buckets.extend(fillings.into_iter().map(|filling| filling.open));
    buckets
}
