//! Timings, run records and their analysis.
//!
//! A [`Monitor`] keeps a running model's recent past, a [`Recorder`] writes it to a file, and a [`Record`] reads that
//! back. The monitor's past and a record are both an [`Archive`], from which summaries and traces are made.

mod analysis;
mod archive;
mod clock;
mod error;
mod event;
mod health;
mod monitor;
mod policy_history;
mod process_bound;
mod recent;
mod record;
mod report;
mod totals;

pub use analysis::{Incidents, Norms, RankState, RankStatus, Status, Summary, Tick, Trace};
pub use archive::{Archive, MAX_TICKS, Window};
pub use clock::unix_us;
pub use error::RecordError;
pub use event::Event;
pub use health::JobHealth;
pub use monitor::Monitor;
pub use process_bound::ProcessBound;
pub use record::{Record, Recorder, recorded_parameters};
pub use report::{record_report_json, summary_json};
pub use totals::Totals;
