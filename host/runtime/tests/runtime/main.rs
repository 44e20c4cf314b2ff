//! The reducer on threads, under native stand-ins for policies that misbehave in ways a sandboxed guest cannot.

mod fakes;
mod job;
mod recipes;
mod restless;
mod reviews;
mod swaps;
