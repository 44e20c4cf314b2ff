//! The parts of a step.

mod bucket;
mod close;
mod context;
mod dense;
mod device;
mod in_step;
mod overlap;
mod pool;
mod shares;
mod step;
mod tail;
mod usage;

pub use bucket::Filling;
pub use close::{Report, verdict};
pub use context::Context;
pub use device::{DeviceStep, Marks};
pub use in_step::in_step;
pub use overlap::{Forecast, Overlap};
pub use pool::{Buffers, Pool};
pub use shares::Shares;
pub use step::{Closed, Step};
pub use tail::Tail;
