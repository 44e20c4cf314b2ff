//! Prints how fast two custom reductions run on one core, beside a plain copy.
//!
//! Run it with `cargo bench --workspace --bench codec_throughput`.

use std::error::Error;
use std::hint::black_box;
use std::time::Instant;

use bucketline_core::{Chunk, Encoding, Library, MAX_CHUNK_VALUES, Span};
use bucketline_sandbox::{Options, Sandbox, component};
use serde_json::json;

const CUSTOM_TOP_K: &[u8] = include_bytes!("../../../guest-policies/dist/testing/custom-top-k.wasm");
const RANKS: usize = 4;
/// A bucket of 25 MiB, so that the values come from beyond the core's own caches, as in training.
const CHUNKS: usize = 25;
const STEPS: u64 = 11;
const CHUNK: Chunk =
    Chunk { step: 0, spans: &[Span { parameter: "weight", offset: 0, len: MAX_CHUNK_VALUES }], len: MAX_CHUNK_VALUES };

/// Seeded, and roughly normal.
fn bucket(rank: usize) -> Vec<Vec<f32>> {
    let mut state = rank as u64;
    let mut uniform = || {
        state = state.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1_442_695_040_888_963_407);
        (state >> 32) as i32 as f32 / i32::MAX as f32
    };
    (0..CHUNKS).map(|_| (0..CHUNK.len).map(|_| uniform() + uniform() + uniform()).collect()).collect()
}

/// The median step's GB/s of one rank's gradient. `step` returns the seconds that count.
fn throughput<const N: usize>(
    mut step: impl FnMut() -> Result<[f64; N], Box<dyn Error>>,
) -> Result<[f64; N], Box<dyn Error>> {
    let steps = (0..STEPS).map(|_| step()).collect::<Result<Vec<_>, _>>()?;
    Ok(std::array::from_fn(|column| {
        let mut seconds: Vec<f64> = steps.iter().map(|step| step[column]).collect();
        seconds.sort_by(f64::total_cmp);
        (4 * CHUNKS * CHUNK.len) as f64 / seconds[seconds.len() / 2] / 1e9
    }))
}

fn main() -> Result<(), Box<dyn Error>> {
    let zeros = vec![vec![0.0; CHUNK.len]; CHUNKS];
    let gradients: Vec<_> = (0..RANKS).map(bucket).collect();
    let mut results = zeros.clone();
    println!("GB/s of one rank's float32 gradient: {CHUNKS} chunks of 1 MiB, {RANKS} ranks, median of {STEPS} steps");

    let [copy] = throughput(|| {
        let start = Instant::now();
        results.iter_mut().zip(&gradients[0]).for_each(|(to, from)| black_box(to).copy_from_slice(from));
        Ok([start.elapsed().as_secs_f64()])
    })?;
    println!("copy         {copy:.2}");

    let sandbox = Sandbox::new(Options::default());
    let (top_k, median) = (component("custom-top-k", CUSTOM_TOP_K.into()), sandbox.find("median", None)?);
    for (guest, config) in [(&top_k, json!({ "fraction": 0.01 })), (&top_k, json!({})), (&median, json!({}))] {
        let mut codec = sandbox.codec(guest, &config)?;
        let mut states = vec![zeros.clone(); RANKS];
        let [encode, combine, both] = throughput(|| {
            let (mut encode, mut combine) = (0.0, 0.0);
            for (index, result) in results.iter_mut().enumerate() {
                let start = Instant::now();
                let parts = states.iter_mut().enumerate().map(|(rank, state)| {
                    let (values, state) = (&gradients[rank][index], &mut state[index]);
                    codec.encode(CHUNK, Encoding { rank, values, loss_scale: None, state })
                });
                let parts = parts.collect::<Result<Vec<_>, _>>()?;
                encode += start.elapsed().as_secs_f64() / RANKS as f64;
                let start = Instant::now();
                codec.combine(CHUNK, &parts.iter().map(Vec::as_slice).collect::<Vec<_>>(), result)?;
                combine += start.elapsed().as_secs_f64();
            }
            Ok([encode, combine, encode + combine])
        })?;
        println!("{:12} encode {encode:.2}  combine {combine:.2}  both {both:.2}  {config}", guest.name);
    }
    Ok(())
}
