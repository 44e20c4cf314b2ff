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
    /// The index of its open bucket.
    open: Option<usize>,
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
        // In the order of their first parameters, as PyTorch lists them.
        let mut buckets: Vec<Vec<u32>> = Vec::new();
        let mut fillings: Vec<Filling> = Vec::new();
        for parameter in model.parameters() {
            if parameter.is_sparse() {
                buckets.push(vec![parameter.position()]);
                continue;
            }
            let kind = parameter.kind();
            fillings.resize(fillings.len().max(kind + 1), Filling::default());
            let filling = &mut fillings[kind];
            let open = *filling.open.get_or_insert_with(|| {
                buckets.push(Vec::new());
                buckets.len() - 1
            });
            buckets[open].push(parameter.position());
            filling.bytes = filling.bytes.saturating_add(parameter.bytes());
            if filling.bytes >= caps[filling.closed.min(caps.len() - 1)].bytes() {
                *filling = Filling { open: None, bytes: 0, closed: filling.closed + 1 };
            }
        }
        buckets.iter().for_each(|bucket| plan.add_bucket(bucket));
        Ok(())
    }
}

export_bucketing!(SizeCap);
