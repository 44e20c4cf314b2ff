//! Which parameters share a bucket, how that is decided, and how a policy's answers are checked.

mod buckets;
mod losses;
mod observations;
mod recent;
mod spec;
pub mod validate;

pub use buckets::{Bucket, InPlaceBucket, Launch, Member, Plan};
pub use observations::{Arrival, Observations};
pub use recent::{ArrivalTotals, Recent, Reports};
pub use spec::{FALLBACK, Groups, PlanSpec, Programs};
