//! Collectives on CUDA devices, through NCCL. The driver, NCCL and NVRTC are found at run time.
//!
//! A [`Gpu`] is one rank's device with a communicator and a stream of its own. Its calls only queue work, and must be
//! made in one order on all ranks. What ranks have to agree on goes over a CPU channel beside it.

mod backend;
mod broadcast;
mod causes;
mod confirm;
mod connect;
mod dense;
mod diagnosis;
mod driver;
mod gpu;
mod inspect;
mod kernels;
mod library;
mod nccl;
mod programs;
mod sparse;
mod watchdog;

pub use backend::{CallSignature, Collective, InBackground};
pub use dense::{PackedBucket, Packing, Part, Portion};
pub use diagnosis::diagnose;
pub use driver::{DeviceSlice, Event, Flag, Memory, Span, StreamId, Words, on_out_of_memory};
pub use gpu::{Gpu, Interval, Shutdown};
pub use inspect::Sketches;
pub use kernels::sparse::KeyedRows;
pub use nccl::spare::close_spare_communicators;
pub use sparse::{DeviceCoo, DeviceRows, DeviceTable, RowExchange};
