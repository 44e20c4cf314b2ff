//! The API for adapting a training framework, on which [`Reducer`](crate::Reducer) and the PyTorch package are built.
//!
//! It works on untyped memory, in main memory or on CUDA devices, and leaves the order of calls to the adapter. Unlike
//! the rest of this crate, it may change with any release.

pub use bucketline_core::checks::NonFinite;
pub use bucketline_core::plan::InPlaceBucket;
pub use bucketline_core::{
    DType, Device, Error as Verdict, Forecast, GradientUse, HookBucket, Layout, Misuse, OnOutput, Owner, Parameter,
    Rivals, Role, StepOptions, World, WrapperId, Wrappers, scaler,
};
pub use bucketline_dashboard::Dashboard;
pub use bucketline_kernels::compress::Floats;
pub use bucketline_kernels::{Buffer, Coo};
pub use bucketline_runtime::{
    Error, Gradient, Moment, Reduced, Reducer as Steps, Result, SavedState, Selected, Selection, Setup, Trainer,
    Visitor, rehearse,
};
pub use bucketline_sandbox::{compiler_main, did_you_mean};
pub use bucketline_telemetry::{Monitor, Recorder, record_report_json, recorded_parameters, summary_json};

pub use crate::dashboards::{start_dashboard, view_record};
pub use crate::model::{Model, Outlets};
pub use crate::policy::{library, select, set_compiler};
pub use crate::sharded::{GroupTimes, Groups, Leg, Sharded, ShardedSetup, StepTimes, start_between_replicas};
pub use crate::trial::{Trial, try_reduction};

/// Groups of ranks, and collectives on main memory.
pub mod collectives {
    pub use bucketline_collectives::{
        Call, Carrier, Channel, ChannelQueue, Error, Lease, MAX_RANKS, Membership, Network, Payload, Pending,
        PointToPoint, Result, Store, Threads, Transfer, check_interrupt, interruptible, set_threads,
    };
    pub use bucketline_kernels::{Op, Reduction};
    pub use bucketline_runtime::sparse::{SparseTensor, all_reduce_coo};
}

/// Memory and collectives on CUDA devices.
pub mod cuda {
    pub use bucketline_cuda::{
        Collective, DeviceCoo, DeviceRows, DeviceSlice, DeviceTable, Event, Gpu, InBackground, Portion, Shutdown,
        StreamId, close_spare_communicators, diagnose, on_out_of_memory,
    };
    pub use bucketline_runtime::sparse::{Travel, all_reduce_on_device};
}
