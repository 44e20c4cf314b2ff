//! The native module of the Python package. It links no part of PyTorch, and reaches tensors through their methods.

mod arming;
mod device;
mod device_group;
mod dlpack;
mod errors;
mod gradient_hook;
mod gradients;
mod group;
mod hand_over;
mod logs;
mod policies;
mod policy_state;
mod reducer;
mod request;
mod scaler;
mod sharded;
mod sparse;
mod store;
mod tensor;
mod trainer;
mod viewer;
mod views;
mod waiting;
mod work;

#[pyo3::pymodule(gil_used = true)]
mod _native {
    use pyo3::prelude::*;

    #[pymodule_export]
    use crate::arming::Arming;
    #[pymodule_export]
    use crate::device::{close_spare_communicators, diagnose_cuda};
    #[pymodule_export]
    use crate::device_group::{DeviceGroup, count_device_collectives};
    #[pymodule_export]
    use crate::group::Group;
    #[pymodule_export]
    use crate::policies::{check_policy, compiler_main, did_you_mean, set_compiler};
    #[pymodule_export]
    use crate::reducer::Reducer;
    #[pymodule_export]
    use crate::scaler::{ballot, count_ballots, next_scale};
    #[pymodule_export]
    use crate::sharded::ShardedModel;
    #[pymodule_export]
    use crate::viewer::{Viewer, record_report, recorded_parameters};
    #[pymodule_export]
    use crate::work::Work;

    #[pymodule_init]
    fn init(module: &Bound<'_, PyModule>) -> PyResult<()> {
        crate::logs::install();
        crate::waiting::show_threads();
        crate::device::share_memory_with_torch();
        module.add("__version__", env!("CARGO_PKG_VERSION"))
    }
}
