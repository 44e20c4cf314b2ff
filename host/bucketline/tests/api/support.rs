//! Runs a test's closure in several processes.

use std::any::type_name_of_val;
use std::fmt::Debug;
use std::net::{Ipv4Addr, SocketAddr};
use std::os::fd::OwnedFd;
use std::path::{Path, PathBuf};
use std::process::{self, Command, ExitStatus, Stdio};
use std::time::Duration;
use std::{env, fs};

use bucketline::{Error, Group, Reducer};
use rustix::net::{self, AddressFamily, SocketFlags, SocketType};
use rustix::process::{Signal, set_parent_process_death_signal};

pub const RANKS: usize = 3;
pub const PATIENCE: Duration = Duration::from_secs(120);
pub const BRIEFLY: Duration = Duration::from_millis(200);
/// A rank's exit code once its closure has returned. A run that matched no test would give 0.
pub const PASSED: i32 = 42;
pub const ONE_EACH: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../../guest-policies/dist/testing/one-each.wasm");

/// Set for the ranks: a folder that is the test's own.
const SCRATCH: &str = "BUCKETLINE_TEST_SCRATCH";

/// A port that the system gives to nobody else, and that rank 0 can still listen on.
pub struct Port {
    pub address: SocketAddr,
    _reservation: OwnedFd,
}

impl Port {
    pub fn reserve() -> Self {
        let socket = net::socket_with(AddressFamily::INET, SocketType::STREAM, SocketFlags::CLOEXEC, None).unwrap();
        net::sockopt::set_socket_reuseaddr(&socket, true).unwrap();
        net::bind(&socket, &SocketAddr::from((Ipv4Addr::LOCALHOST, 0))).unwrap();
        Self { address: net::getsockname(&socket).unwrap().try_into().unwrap(), _reservation: socket }
    }
}

/// Runs the calling test again in a process for each rank, with torchrun's variables, and there calls `body` with the
/// rank. `adjust` may change each command. Returns how the processes ended.
pub fn launch(adjust: impl Fn(usize, &mut Command), body: impl FnOnce(usize)) -> Vec<ExitStatus> {
    start(test_of(&body), adjust, body)
}

/// The same, for ranks that must all pass.
pub fn on_processes(body: impl FnOnce(usize)) {
    assert_all_passed(&launch(|_, _| (), body));
}

/// The same, for ranks that start as a group.
pub fn on_ranks(body: impl FnOnce(&Group)) {
    assert_all_passed(&start(test_of(&body), |_, _| (), |_| body(&join())));
}

pub fn assert_all_passed(endings: &[ExitStatus]) {
    assert_eq!(endings.iter().map(ExitStatus::code).collect::<Vec<_>>(), [Some(PASSED); RANKS]);
}

/// The name of the test that `closure` is written in.
fn test_of<F>(closure: &F) -> &'static str {
    type_name_of_val(closure).trim_start_matches("api::").trim_end_matches("::{{closure}}")
}

fn start(test: &str, adjust: impl Fn(usize, &mut Command), body: impl FnOnce(usize)) -> Vec<ExitStatus> {
    if env::var_os(SCRATCH).is_some() {
        set_parent_process_death_signal(Some(Signal::KILL)).unwrap();
        body(env::var("BUCKETLINE_TEST_RANK").unwrap().parse().unwrap());
        process::exit(PASSED);
    }
    let (port, temporary) = (Port::reserve(), Path::new(env!("CARGO_TARGET_TMPDIR")).join("api"));
    let scratch = temporary.join(test.replace("::", "-"));
    _ = fs::remove_dir_all(&scratch);
    fs::create_dir_all(&scratch).unwrap();
    let spawn = |rank: usize| {
        let mut command = Command::new(env::current_exe().unwrap());
        command.args(["--exact", test, "--nocapture"]).stdout(Stdio::null()).env_clear();
        command
            .env(SCRATCH, &scratch)
            .env("BUCKETLINE_TEST_RANK", rank.to_string())
            .env("BUCKETLINE_CACHE", &temporary);
        command.env("RANK", rank.to_string()).env("WORLD_SIZE", RANKS.to_string());
        command.env("MASTER_ADDR", "127.0.0.1").env("MASTER_PORT", port.address.port().to_string());
        adjust(rank, &mut command);
        command.spawn().unwrap()
    };
    let ranks: Vec<_> = (0..RANKS).map(spawn).collect();
    ranks.into_iter().map(|mut rank| rank.wait().unwrap()).collect()
}

pub fn scratch() -> PathBuf {
    env::var_os(SCRATCH).unwrap().into()
}

/// Where the ranks of this test meet.
pub fn address() -> String {
    format!("127.0.0.1:{}", env::var("MASTER_PORT").unwrap())
}

pub fn join() -> Group {
    Group::from_env(PATIENCE).unwrap()
}

pub fn barrier(group: &Group) {
    group.broadcast::<f32>(&mut []).unwrap();
}

/// A builder for the parameters "a" and "b", of two f32 each.
pub fn two_parameters(group: &Group) -> bucketline::ReducerBuilder<'_> {
    Reducer::builder(group).dense::<f32>("a", &[2]).dense::<f32>("b", &[2])
}

/// Runs a step of [`two_parameters`], "b" first, and checks the means.
pub fn assert_step_works(reducer: &mut Reducer, group: &Group) {
    let rank = group.rank() as f32;
    let (mut a, mut b) = ([rank, 3.0 * rank], [-rank, 5.0]);
    let mut step = reducer.step().unwrap();
    step.dense("b", &mut b).unwrap();
    step.dense("a", &mut a).unwrap();
    step.finish().unwrap();
    assert_eq!((a, b), ([1.0, 3.0], [-1.0, 5.0]));
}

pub fn buckets(reducer: &Reducer) -> Vec<Vec<String>> {
    reducer.plan().buckets.into_iter().map(|bucket| bucket.parameters).collect()
}

/// Checks that `outcome` is an error of the variant named `kind`, with `words` in its text.
#[track_caller]
pub fn assert_fails<T: Debug>(outcome: Result<T, Error>, kind: &str, words: &str) {
    let error = outcome.unwrap_err();
    assert!(format!("{error:?}").starts_with(kind) && error.to_string().contains(words), "{error:?}");
}
