//! Buckets that the reduction policy reduces in its own way: by programs, or by its `encode` and `combine`.

mod by_programs;
mod chunks;
mod codec;
mod error_sample;
mod policy;
mod progress;
mod step;

pub use codec::try_once;
pub use policy::{Guest, RankPolicy};
pub use progress::CustomReport;
pub use step::CustomStep;
