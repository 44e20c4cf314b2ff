//! The public API, with threads as the ranks.

mod group;
mod loss_scaler;
mod support;
