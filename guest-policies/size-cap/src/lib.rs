//! The `size-cap` policy.

use bucketline_policy::{Bucketing, Model, Plan, Size, export_bucketing};
use schemars::JsonSchema;
use serde::Deserialize;

/// PyTorch's rule: each type and device fills a bucket of its own, which closes once it holds the cap.
#[derive(Deserialize, JsonSchema)]
struct SizeCap {
    /// The size in MiB at which a bucket closes. The default is 25.
    cap_mb: Option<Size>,
    /// The cap of the first bucket of each type and device. The default is `cap_mb` if that is given, else 1.
    first_cap_mb: Option<Size>,
    /// Successive caps, of which the last repeats. Unless empty, it overrides the other keys.
    cap_mb_list: Option<Vec<Size>>,
}

/// The progress of one kind of parameter through the caps.
#[derive(Clone, Default)]
struct Filling {
    open: Vec<u32>,
    bytes: u64,
    closed: usize,
}

impl SizeCap {
    /// Never empty.
    fn caps(&self) -> Vec<Size> {
        match &self.cap_mb_list {
            Some(caps) if !caps.is_empty() => caps.clone(),
            _ => vec![self.first_cap_mb.or(self.cap_mb).unwrap_or(Size::mib(1)), self.cap_mb.unwrap_or(Size::mib(25))],
        }
    }
}

impl Bucketing for SizeCap {
    fn plan(&mut self, model: &Model, plan: &mut Plan) -> Result<(), String> {
        let caps = self.caps();
        let mut fillings: Vec<Filling> = Vec::new();
        // Buckets launch in the order in which they close, so that none waits for one that is still filling.
        for parameter in model.parameters() {
            if parameter.is_sparse() {
                plan.add_bucket(&[parameter.position()]);
                continue;
            }
            let kind = parameter.kind();
            fillings.resize(fillings.len().max(kind + 1), Filling::default());
            let filling = &mut fillings[kind];
            filling.open.push(parameter.position());
            filling.bytes = filling.bytes.saturating_add(parameter.bytes());
            if filling.bytes >= caps[filling.closed.min(caps.len() - 1)].bytes() {
                plan.add_bucket(&filling.open);
                *filling = Filling { open: Vec::new(), bytes: 0, closed: filling.closed + 1 };
            }
        }
        fillings.retain(|filling| !filling.open.is_empty());
        fillings.sort_by_key(|filling| filling.open.last().copied());
        fillings.iter().for_each(|filling| plan.add_bucket(&filling.open));
        Ok(())
    }
}

export_bucketing!(SizeCap);
