//! Compiles in a child process, which alone can be bounded in time and memory.
//!
//! The child's stdin, stdout and stderr are files in memory. Pipes would need threads to drain them, and a fork of the
//! trainer could hold them open.

use std::ffi::OsString;
use std::fs::{self, File};
use std::io::{self, Read, Seek, Write};
use std::process::{self, Child, Command, ExitStatus};
use std::sync::LazyLock;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::{Duration, Instant};
use std::{env, thread};

use rustix::fs::{MemfdFlags, memfd_create};
use rustix::process::{self as os, Pid, Resource, Rlimit, Signal};

use crate::engine::{Code, engine_for};
use crate::error::LoadError;
use crate::guest_log::printable;
use crate::limits::{CODE_BYTES, COMPILE_CPU_SECONDS, COMPILE_MEMORY_BYTES, COMPILE_SECONDS, COMPILERS};

/// Holds the parent's process id.
const PARENT: &str = "BUCKETLINE_COMPILER_PARENT";

/// Written once the limits hold; whatever the command prints before it is skipped. Then come an outcome, a length of
/// 8 bytes, and that many bytes.
const STARTED: &[u8] = b"\0bucketline compiler\0";
const COMPILED: u8 = 0;
const INVALID: u8 = 1;
const FAILED: u8 = 2;

/// Leaves training about nine tenths of a core that both want.
const NICENESS: i32 = 10;

const TURN: Duration = Duration::from_millis(5);
const PAUSE: Duration = Duration::from_millis(10);

static CORES: LazyLock<usize> = LazyLock::new(|| thread::available_parallelism().map_or(1, usize::from));

/// Starts compiler processes.
pub struct Compiler {
    command: Vec<OsString>,
    running: AtomicUsize,
}

impl Compiler {
    /// `command` must call [`compiler_main`].
    pub fn new(command: Vec<OsString>) -> Self {
        Self { command, running: AtomicUsize::new(0) }
    }

    /// Compiles `wasm`, and waits for the result.
    pub fn compile(&self, wasm: &[u8]) -> Result<Code, LoadError> {
        let take_slot = |running| (running < COMPILERS).then_some(running + 1);
        self.running.fetch_update(Ordering::Relaxed, Ordering::Relaxed, take_slot).map_err(|_| LoadError::Busy)?;
        let outcome = self.run(wasm);
        self.running.fetch_sub(1, Ordering::Relaxed);
        outcome.map_err(|error| LoadError::Host(format!("the compiler {:?} could not run ({error})", self.command)))?
    }

    fn run(&self, wasm: &[u8]) -> io::Result<Result<Code, LoadError>> {
        let (program, arguments) = self.command.split_first().ok_or(io::ErrorKind::InvalidInput)?;
        let (stdout, stderr) = (memory_file(&[])?, memory_file(&[])?);
        let mut child = Command::new(program)
            .args(arguments)
            .env(PARENT, process::id().to_string())
            .stdin(memory_file(wasm)?)
            .stdout(stdout.try_clone()?)
            .stderr(stderr.try_clone()?)
            .spawn()?;
        // Here and not in the child, to cover its start-up. It fails only if we run lower still, or the child is gone.
        _ = os::setpriority_process(Some(Pid::from_child(&child)), NICENESS);
        let ending = match wait(&mut child) {
            Ending::Exited(status) => status.to_string(),
            Ending::Reaped => "it ended".into(),
            Ending::TimedOut => {
                let cause =
                    format!("the compiler was not done after {COMPILE_SECONDS} s; try again on a less busy host");
                return Ok(Err(LoadError::Host(cause)));
            }
        };
        let (output, errors) = (contents(stdout)?, contents(stderr)?);
        let errors = String::from_utf8_lossy(&errors[errors.len().saturating_sub(512)..]);
        let ending = printable(format!("{ending}; {}", errors.trim()).trim_end_matches("; "));
        match output.windows(STARTED.len()).position(|window| window == STARTED) {
            Some(start) => {
                Ok(read_answer(&output[start + STARTED.len()..]).unwrap_or(Err(LoadError::TooCostly(ending))))
            }
            None => Err(io::Error::other(ending)),
        }
    }
}

enum Ending {
    Exited(ExitStatus),
    /// By the system, because this process ignores SIGCHLD.
    Reaped,
    TimedOut,
}

fn wait(child: &mut Child) -> Ending {
    let start = Instant::now();
    while start.elapsed().as_secs() < COMPILE_SECONDS {
        match child.try_wait() {
            Ok(Some(status)) => return Ending::Exited(status),
            Ok(None) => {
                give_way(child);
                thread::sleep(TURN);
            }
            Err(_) => return Ending::Reaped,
        }
    }
    // These fail only if it has ended meanwhile.
    _ = child.kill();
    _ = child.wait();
    Ending::TimedOut
}

/// Pauses `child` for a turn if no core is free. Niceness alone is not enough: the scheduler may still leave it a core
/// of its own, and put two ranks on another.
fn give_way(child: &Child) {
    let runnable = || fs::read_to_string("/proc/loadavg").ok()?.split([' ', '/']).nth(3)?.parse::<usize>().ok();
    // This thread is one of the runnable.
    if runnable().is_some_and(|runnable| runnable > *CORES + 1) {
        // These fail only if it has ended meanwhile, and its id is not reused before it has been waited for.
        _ = os::kill_process(Pid::from_child(child), Signal::STOP);
        thread::sleep(PAUSE);
        _ = os::kill_process(Pid::from_child(child), Signal::CONT);
    }
}

fn memory_file(contents: &[u8]) -> io::Result<File> {
    let mut file = File::from(memfd_create("bucketline-compiler", MemfdFlags::CLOEXEC)?);
    file.write_all(contents)?;
    file.rewind()?;
    Ok(file)
}

fn contents(mut file: File) -> io::Result<Vec<u8>> {
    let mut bytes = Vec::new();
    file.rewind()?;
    file.take(CODE_BYTES).read_to_end(&mut bytes)?;
    Ok(bytes)
}

/// Nothing if the answer breaks off.
fn read_answer(answer: &[u8]) -> Option<Result<Code, LoadError>> {
    let (&outcome, rest) = answer.split_first()?;
    let (length, rest) = rest.split_first_chunk()?;
    let body = rest.get(..u64::from_le_bytes(*length).try_into().ok()?)?;
    let text = || printable(&String::from_utf8_lossy(body));
    Some(match outcome {
        COMPILED => Ok(Code(body.into())),
        INVALID => Err(LoadError::Invalid(text())),
        _ => Err(LoadError::Host(text())),
    })
}

/// The whole work of the process that [`Options::compiler`](crate::Options::compiler) starts: it limits itself, and
/// compiles stdin to stdout. Returns the exit code.
pub fn compiler_main() -> i32 {
    match serve() {
        Ok(()) => 0,
        Err(error) => {
            eprintln!("bucketline's compiler: {error}");
            1
        }
    }
}

fn serve() -> io::Result<()> {
    confine()?;
    let mut stdout = io::stdout().lock();
    stdout.write_all(STARTED)?;
    stdout.flush()?;
    let mut wasm = Vec::new();
    io::stdin().read_to_end(&mut wasm)?;
    let (outcome, body) = match engine_for(&wasm).and_then(|engine| Code::compile(&engine, &wasm)) {
        Ok(code) => (COMPILED, code.0),
        Err(LoadError::Invalid(cause)) => (INVALID, cause.into_bytes()),
        Err(LoadError::Host(cause)) => (FAILED, cause.into_bytes()),
        Err(other) => (FAILED, other.to_string().into_bytes()),
    };
    stdout.write_all(&[outcome])?;
    stdout.write_all(&(body.len() as u64).to_le_bytes())?;
    stdout.write_all(&body)?;
    stdout.flush()
}

fn confine() -> io::Result<()> {
    // It fires when the thread that started us ends, and that thread waits for us.
    os::set_parent_process_death_signal(Some(Signal::KILL))?;
    let parent: Option<i32> = env::var(PARENT).ok().and_then(|id| id.parse().ok());
    let parent = parent.and_then(Pid::from_raw).ok_or_else(|| io::Error::other("only bucketline can start it"))?;
    os::test_kill_process(parent)?;
    // If the host runs out of memory, the compiler should go and not the trainer. Not every container allows this.
    _ = fs::write("/proc/self/oom_score_adj", "1000");

    let limits = [
        (Resource::Cpu, COMPILE_CPU_SECONDS),
        // On top of what the command has loaded, which for an interpreter can be much.
        (Resource::Data, data_bytes()? + COMPILE_MEMORY_BYTES),
        (Resource::Fsize, CODE_BYTES),
        (Resource::Core, 0),
    ];
    for (resource, limit) in limits {
        let limit = Some(os::getrlimit(resource).current.map_or(limit, |current| current.min(limit)));
        os::setrlimit(resource, Rlimit { current: limit, maximum: limit })?;
    }
    Ok(())
}

fn data_bytes() -> io::Result<u64> {
    let status = fs::read_to_string("/proc/self/status")?;
    let line = status.lines().find_map(|line| line.strip_prefix("VmData:"));
    let kib: Option<u64> = line.and_then(|line| line.split_whitespace().next()?.parse().ok());
    Ok(kib.unwrap_or(0) << 10)
}

/// Whether this process was started to be the compiler, and so should call [`compiler_main`].
pub fn is_compiler() -> bool {
    env::var_os(PARENT).is_some()
}
