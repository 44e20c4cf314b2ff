//! The sandbox, with the real components in guest-policies/dist.

mod auto;
mod auto_cuts;
mod by_name;
mod codec;
mod compiler;
mod config;
mod contract;
mod custom_top_k;
mod disk_cache;
mod fine_grained;
mod guest_log;
mod library;
mod limits;
mod loading;
mod median;
mod recipes;
mod simulated;
mod size_cap;
mod support;
mod threads;
mod wasi;
