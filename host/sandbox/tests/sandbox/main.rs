//! The sandbox, with the real components in guest-policies/dist.

mod config;
mod contract;
mod fine_grained;
mod guest_log;
mod limits;
mod loading;
mod size_cap;
mod support;
mod threads;
