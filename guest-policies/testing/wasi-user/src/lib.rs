//! A policy that calls WASI through the bindings that Rust's standard library uses, for tests of the host.

use bucketline_policy::{Bucketing, Model, Plan, export_bucketing};
use schemars::JsonSchema;
use serde::Deserialize;
use wasip2::cli::{environment, stderr, stdin, stdout, terminal_stdout};
use wasip2::clocks::{monotonic_clock, wall_clock};
use wasip2::filesystem::preopens;
use wasip2::io::streams::StreamError;
use wasip2::random::{insecure_seed, random};

/// Uses WASI as told, and then plans a bucket for each parameter.
#[derive(Deserialize, JsonSchema)]
struct WasiUser {
    /// What it does.
    action: Action,
}

#[derive(Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
enum Action {
    Look,
    Print,
    Sleep,
    Leak,
}

impl Bucketing for WasiUser {
    fn plan(&mut self, model: &Model, plan: &mut Plan) -> Result<(), String> {
        match self.action {
            Action::Look => return Err(look()),
            Action::Print => print().map_err(|_| "a stream failed")?,
            Action::Sleep => monotonic_clock::subscribe_duration(1).block(),
            Action::Leak => loop {
                std::mem::forget(stdout::get_stdout());
            },
        }
        model.parameters().for_each(|parameter| plan.add_bucket(&[parameter.position()]));
        Ok(())
    }
}

fn look() -> String {
    format!(
        "variables={} arguments={} folders={} stdin={} clocks={},{} terminal={} seed={:?} number={} bytes={}",
        environment::get_environment().len(),
        environment::get_arguments().len(),
        preopens::get_directories().len(),
        if matches!(stdin::get_stdin().blocking_read(1), Err(StreamError::Closed)) { "closed" } else { "open" },
        monotonic_clock::now(),
        wall_clock::now().seconds,
        terminal_stdout::get_terminal_stdout().is_some(),
        insecure_seed::insecure_seed(),
        random::get_random_u64(),
        random::get_random_bytes(5).len(),
    )
}

fn print() -> Result<(), StreamError> {
    let out = stdout::get_stdout();
    out.subscribe().block();
    assert_eq!(wasip2::io::poll::poll(&[&out.subscribe()]), [0]);
    out.check_write()?;
    out.write(b"one ")?;
    out.blocking_write_and_flush(b"line\nunfinished \xff")?;
    // More streams than may be held at once.
    (0..2000).try_for_each(|_| stderr::get_stderr().blocking_write_and_flush(b"x"))?;
    stderr::get_stderr().blocking_write_and_flush(b"\n")
}

export_bucketing!(WasiUser);
