//! The reducer on threads, under native stand-ins for policies that misbehave in ways a sandboxed guest cannot.

mod fakes;
mod job;
mod programs;
mod programs_for_devices;
mod random_programs;
mod recipes;
mod reference_programs;
mod restless;
mod reviews;
mod swaps;
