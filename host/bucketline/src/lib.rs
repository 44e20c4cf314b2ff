//! Gradient reduction for data-parallel training.
