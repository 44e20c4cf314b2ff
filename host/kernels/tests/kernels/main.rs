//! The kernels against plain scalar references, on both instruction sets.

mod buffer;
mod dense;
mod halves;
mod packing;
mod sparse;
mod threads;

use bucketline_kernels::with_portable_kernels;
use proptest::test_runner::{Config, RngSeed};

fn seeded() -> Config {
    Config { cases: 128, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() }
}

/// Runs `check` with this CPU's best kernels, then with the portable ones.
fn on_both_instruction_sets(check: impl Fn()) {
    check();
    with_portable_kernels(check);
}
