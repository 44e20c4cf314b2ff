//! What the host needs of policies. The sandbox implements it.

pub mod contract;
pub mod library;
