//! The `fine-grained` policy.

use bucketline_policy::{Bucketing, Model, Plan, Size, export_bucketing};
use schemars::JsonSchema;
use serde::Deserialize;

/// One byte count runs over all types. At the cap every open bucket closes, so a rare type is not held back.
#[derive(Deserialize, JsonSchema)]
struct FineGrained {
    /// The size in MiB, over all open buckets, at which they close. The default is 25.
    cap_mb: Option<Size>,
}

/// A bucket that is still filling.
struct Open {
    kind: usize,
    positions: Vec<u32>,
}

impl Bucketing for FineGrained {
    fn plan(&mut self, model: &Model, plan: &mut Plan) -> Result<(), String> {
        let cap = self.cap_mb.unwrap_or(Size::mib(25)).bytes();
        // In the order of their latest parameters, which is the order in which they become ready.
        let mut open: Vec<Open> = Vec::new();
        let mut bytes = 0_u64;
        for parameter in model.parameters() {
            // Its dense size says little about what it sends, so it does not count towards the cap.
            if parameter.is_sparse() {
                plan.add_bucket(&[parameter.position()]);
                continue;
            }
            let kind = parameter.kind();
            let mut bucket = match open.iter().position(|bucket| bucket.kind == kind) {
                Some(index) => open.remove(index),
                None => Open { kind, positions: Vec::new() },
            };
            bucket.positions.push(parameter.position());
            open.push(bucket);
            bytes = bytes.saturating_add(parameter.bytes());
            if bytes >= cap {
                open.drain(..).for_each(|bucket| plan.add_bucket(&bucket.positions));
                bytes = 0;
            }
        }
        open.iter().for_each(|bucket| plan.add_bucket(&bucket.positions));
        Ok(())
    }
}

export_bucketing!(FineGrained);
