//! The run record: a file of JSON lines, which a job writes and the viewer serves.

mod file;
mod format;
mod index;
mod lines;
mod reader;
mod row;
mod writer;

pub use reader::{Record, recorded_parameters};
pub use writer::Recorder;
