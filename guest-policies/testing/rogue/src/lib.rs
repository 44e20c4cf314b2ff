//! A custom reduction that misbehaves on request, for tests of the host.

use std::hash::{BuildHasher, RandomState};
use std::hint::black_box;
use std::sync::atomic::{AtomicU32, Ordering};

use bucketline_policy::{
    Bucket, Chunk, CustomReduction, Encoding, Fallback, Model, Recipe, Reduction, export_custom_reduction, log,
};
use schemars::JsonSchema;
use serde::Deserialize;

/// What `encode` tries to tell `combine` behind the host's back.
static LEAKED_RANK: AtomicU32 = AtomicU32::new(0);

/// Misbehaves as told. Otherwise it is a plain mean.
#[derive(Deserialize, JsonSchema)]
struct Rogue {
    /// The fallback of its recipes.
    #[serde(default)]
    fallback: Fallback,
    /// What it does.
    #[serde(default)]
    behaviour: Behaviour,
    /// The call in which it does so; `encode` by default. `zero-out` and `diverge` ignore it.
    #[serde(default, rename = "in")]
    call: Call,
    /// The one rank on which it does so. Only `encode` knows its rank.
    rank: Option<u32>,
    /// The one step in which it does so.
    step: Option<u64>,
    /// It does so only for chunks that hold some of this parameter.
    chunk_of: Option<String>,
    #[serde(skip)]
    leaked_rank: u32,
}

#[derive(Clone, Copy, Default, PartialEq, Deserialize, JsonSchema)]
#[serde(rename_all = "kebab-case")]
enum Behaviour {
    #[default]
    None,
    Trap,
    Loop,
    EatMemory,
    OverflowStack,
    HugeResult,
    WrongLength,
    Refuse,
    Print,
    ZeroOut,
    Diverge,
    Nan,
    Infinity,
    Magnify,
}

#[derive(Clone, Copy, Default, PartialEq, Deserialize, JsonSchema)]
#[serde(rename_all = "kebab-case")]
enum Call {
    #[default]
    Encode,
    Combine,
}

impl Rogue {
    /// Does what is the same in both calls, and returns the behaviour that is due.
    #[inline(never)]
    fn misbehave(&self, call: Call, chunk: &Chunk, rank: Option<u32>) -> Result<Behaviour, String> {
        let is_due = (self.call == call || matches!(self.behaviour, Behaviour::ZeroOut | Behaviour::Diverge))
            && self.rank.zip(rank).is_none_or(|(wanted, rank)| wanted == rank)
            && self.step.is_none_or(|step| step == chunk.step())
            && self.chunk_of.as_ref().is_none_or(|name| chunk.spans().any(|span| span.parameter == *name));
        match if is_due { self.behaviour } else { Behaviour::None } {
            Behaviour::Trap => panic!("told to trap"),
            Behaviour::Loop => loop {
                black_box(());
            },
            Behaviour::EatMemory => loop {
                black_box(Vec::<u8>::with_capacity(16 << 20).leak());
            },
            Behaviour::Refuse => Err("told to refuse".into()),
            behaviour => {
                match behaviour {
                    Behaviour::OverflowStack => recurse(),
                    Behaviour::Print => print(chunk),
                    _ => {}
                }
                Ok(behaviour)
            }
        }
    }

    /// Differs between ranks if `encode` or the host has left any trace of the rank in this instance.
    fn noise(&self) -> f32 {
        let address = black_box(Box::new(0_u8));
        let traces = (LEAKED_RANK.load(Ordering::Relaxed), self.leaked_rank, &raw const *address as usize);
        (RandomState::new().hash_one((traces, std::arch::wasm32::memory_size(0))) % 1024) as f32 / 1e6
    }
}

fn print(chunk: &Chunk) {
    let spans: Vec<_> = chunk.spans().map(|span| format!("{}[{}+{}]", span.parameter, span.offset, span.len)).collect();
    log::info(&format!("told to print: step {}, {}", chunk.step(), spans.join(" ")));
}

#[inline(never)]
#[expect(unconditional_recursion)]
fn recurse() {
    recurse();
    log::debug("returned");
}

impl Reduction for Rogue {
    fn start(&mut self) -> Result<(), String> {
        if self.rank.is_some() && self.call == Call::Combine {
            return Err("`rank`: combine is not told its rank; remove the key, or misbehave in encode".into());
        }
        Ok(())
    }

    fn recipes(&mut self, _: &Model, buckets: &[Bucket]) -> Result<Vec<Recipe>, String> {
        let recipe = |bucket: &Bucket| if bucket.is_sparse() { Recipe::mean() } else { Recipe::custom(self.fallback) };
        Ok(buckets.iter().map(recipe).collect())
    }
}

impl CustomReduction for Rogue {
    fn encode(&mut self, chunk: &Chunk, encoding: Encoding) -> Result<Vec<u8>, String> {
        match self.misbehave(Call::Encode, chunk, Some(encoding.rank()))? {
            Behaviour::HugeResult => return Ok(vec![0; chunk.max_encoded_bytes() + 1]),
            Behaviour::WrongLength => encoding.set_state(&encoding.state[1..]),
            Behaviour::Diverge => {
                self.leaked_rank = encoding.rank();
                LEAKED_RANK.store(encoding.rank(), Ordering::Relaxed);
                black_box(vec![0_u8; 1024 * encoding.rank() as usize].leak());
            }
            _ => {}
        }
        Ok(encoding.values.iter().flat_map(|value| value.to_le_bytes()).collect())
    }

    fn combine(&mut self, chunk: &Chunk, parts: &[Vec<u8>]) -> Result<Vec<f32>, String> {
        let mut means = vec![0.0; chunk.value_count()];
        for part in parts {
            means.iter_mut().zip(part.as_chunks().0).for_each(|(sum, &bytes)| *sum += f32::from_le_bytes(bytes));
        }
        means.iter_mut().for_each(|sum| *sum /= parts.len() as f32);
        match self.misbehave(Call::Combine, chunk, None)? {
            Behaviour::HugeResult => means = vec![0.0; 3 << 20],
            Behaviour::WrongLength => means.push(0.0),
            Behaviour::ZeroOut => means.fill(0.0),
            Behaviour::Nan => means[0] = f32::NAN,
            Behaviour::Infinity => means[0] = f32::INFINITY,
            Behaviour::Magnify => means[0] = 1e6,
            Behaviour::Diverge => means[0] += self.noise(),
            _ => {}
        }
        Ok(means)
    }
}

export_custom_reduction!(Rogue);
