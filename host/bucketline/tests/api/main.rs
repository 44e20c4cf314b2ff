//! The public API, on real processes: this binary starts itself once for each rank.

mod dashboard;
mod deadlocks;
mod faults;
mod group;
mod hosts;
mod loss_scaler;
mod misuse;
mod policies;
mod steps;
mod store;
mod support;
mod surface;
