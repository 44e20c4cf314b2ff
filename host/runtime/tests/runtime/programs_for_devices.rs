//! Writes random programs down with the reference's results, for the tests in tests/gpu, which run without Rust.

use bucketline_kernels::compress::mix;
use serde_json::json;

use crate::random_programs::Writer;
use crate::reference_programs::{self, States};

const FILE: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../../tests/gpu/random_programs.jsonl");
const RANKS: usize = 3;
const STEPS: usize = 2;
/// The stand-in is slow.
const PROGRAMS: usize = 32;
const MOST_VALUES: usize = 1200;

/// As in tests/gpu/test_gpu_programs.py.
fn gradient(step: usize, rank: usize, len: usize) -> Vec<f32> {
    let value = |at: usize| ((at + 7919 * rank + 104_729 * step).pow(2) % 65_521) as f32 / 16_384.0 - 2.0;
    (0..len).map(value).collect()
}

/// The sign of a zero does not count.
fn checksum(values: &[f32]) -> u64 {
    (1..).zip(values).map(|(factor, value)| factor * u64::from((value + 0.0).to_bits())).sum()
}

fn line(seed: u64) -> Option<String> {
    let ((operations, len), mut states) = (Writer::random(mix(seed, 0), RANKS), States::new());
    let run = |step| {
        let gradients = Vec::from_iter((0..RANKS).map(|rank| gradient(step, rank, len)));
        reference_programs::run(&operations, &gradients, &mut states)
    };
    let results: Vec<_> = (0..STEPS).filter(|_| (2..=MOST_VALUES).contains(&len)).map(run).collect();
    let is_telling = results.last()?.iter().any(|&value| value != 0.0);
    let checksums: Vec<_> = results.iter().map(|result| checksum(result)).collect();
    (is_telling && results.iter().flatten().all(|value| value.abs() < 1e15))
        .then(|| format!("{}\n", json!({ "len": len, "checksums": checksums, "operations": operations })))
}

#[test]
fn the_programs_for_devices_have_the_references_results() {
    let lines: String = (0..).filter_map(line).take(PROGRAMS).collect();
    if std::env::var_os("UPDATE_PROGRAMS").is_some() {
        std::fs::write(FILE, &lines).unwrap();
    }
    assert!(std::fs::read_to_string(FILE).unwrap() == lines, "{FILE} is stale: run this test with UPDATE_PROGRAMS=1");
}
