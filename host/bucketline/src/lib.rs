//! Gradient reduction for data-parallel training.
//!
//! Rust trainers get a [`Group`] of ranks and a [`LossScaler`] whose ranks agree on overflow. The reducer itself is
//! offered through the Python package.

mod dashboards;
mod error;
mod group;
mod loss_scaler;
mod policy;

pub use bucketline_collectives::Store;
pub use error::Error;
pub use group::Group;
pub use loss_scaler::{LossScaler, LossScalerState};

/// What the Python binding is built on. It changes without notice.
#[doc(hidden)]
pub mod internal {
    pub use {
        bucketline_collectives as collectives, bucketline_cuda as cuda, bucketline_kernels as kernels,
        bucketline_reducer as reducer,
    };

    pub use crate::dashboards::{enrol_model, start_dashboard, view_record};
    pub use crate::policy::{library, select, set_compiler};
    pub use bucketline_dashboard::{Dashboard, Recorder, recorded_parameters};
    pub use bucketline_sandbox::compiler_main;
}
