//! Compiling in a child process.

use std::ffi::OsString;
use std::io::{BufRead, BufReader};
use std::os::unix::process::ExitStatusExt;
use std::path::Path;
use std::process::{Command, Stdio};
use std::time::Duration;
use std::{env, fs, process, thread};

use bucketline_core::{Library, Refusal};
use bucketline_sandbox::{Options, Sandbox, compiler_main};
use serde_json::json;

use crate::support::{ONE_EACH, assert_mentions, builtin, invalid, mine, scratch, uniform, variant};

const AS_COMPILER: [&str; 4] = ["--exact", "compiler::child", "--ignored", "--nocapture"];

/// Runs `script` in a shell, where `"$@"` is this binary acting as the compiler.
fn with_compiler(script: &str) -> Sandbox {
    let shell = ["sh", "-c", script, "sh"].map(OsString::from);
    let child = AS_COMPILER.map(OsString::from);
    let command = [&shell[..], &[env::current_exe().unwrap().into()], &child].concat();
    Sandbox::new(Options { compiler: Some(command), cache: None })
}

fn wait_until(mut condition: impl FnMut() -> bool) {
    for _ in 0..6000 {
        if condition() {
            return;
        }
        thread::sleep(Duration::from_millis(10));
    }
    panic!("it did not happen within a minute");
}

#[test]
#[ignore = "not a test: the others run it as their compiler"]
fn child() {
    if env::var_os("BUCKETLINE_COMPILER_PARENT").is_some() {
        let code = compiler_main();
        eprintln!("{}", fs::read_to_string("/proc/self/limits").unwrap());
        process::exit(code);
    }
}

#[test]
fn it_compiles_once_within_limits_at_low_priority_whatever_else_the_command_prints() {
    let report = scratch("compiler-limits").join("report");
    let sandbox = with_compiler(&format!(r#"echo before; "$@" 2>>{report:?}; nice >>{report:?}; echo after"#));
    for _ in 0..2 {
        assert_eq!(sandbox.bucketing(&mine(ONE_EACH), &json!({})).unwrap().plan(&uniform(1, 4)).unwrap(), [[0]]);
    }
    let report = fs::read_to_string(report).unwrap();
    let limit = |name: &str| -> Vec<u64> {
        report.lines().filter_map(|line| line.strip_prefix(name)?.split_whitespace().next()?.parse().ok()).collect()
    };
    assert_eq!(limit("Max cpu time"), [120]);
    assert!((2 << 30..3 << 30).contains(&limit("Max data size")[0]));
    assert!(report.lines().last().unwrap().parse::<i32>().unwrap() >= 10);
}

#[test]
fn it_says_why_a_component_is_invalid() {
    let outcome = with_compiler(r#"exec "$@""#).describe(&mine(&ONE_EACH[..1000]));
    assert_mentions(invalid(outcome), &["not a valid component", "out of bounds"]);
}

#[test]
fn a_compiler_that_runs_into_a_limit_blames_the_component() {
    // A lower limit on its output ends it by a signal, as the limits on time and memory do.
    let outcome = with_compiler(r#"ulimit -f 8; exec "$@""#).describe(&mine(&variant(&builtin("mean").bytes, 0)));
    assert_mentions(invalid(outcome), &["could not be compiled within 120 s", "2 GiB"]);
}

#[test]
fn a_compiler_that_does_not_start_is_the_hosts_fault_and_spares_the_builtins() {
    let missing = Sandbox::new(Options { compiler: Some(vec!["/no/such/compiler".into()]), cache: None });
    for (sandbox, cause) in [(missing, "No such file"), (with_compiler("echo no module >&2; exit 3"), "3; no module")] {
        assert!(matches!(sandbox.describe(&mine(ONE_EACH)), Err(Refusal::Host(text)) if text.contains(cause)));
        sandbox.describe(&builtin("mean")).unwrap();
    }
}

#[test]
fn a_fifth_compilation_at_once_is_turned_away_and_nothing_else_waits() {
    let folder = scratch("compiler-busy");
    let script =
        format!(r#"cd {folder:?}; touch $$; for _ in $(seq 600); do [ -e go ] && break; sleep 0.1; done; exec "$@""#);
    let sandbox = with_compiler(&script);
    let upload = |number| sandbox.upload("mine", variant(&builtin("mean").bytes, number));
    let files = |folder: &Path| fs::read_dir(folder).unwrap().count();
    thread::scope(|scope| {
        (0..4).for_each(|number| _ = scope.spawn(move || upload(number).unwrap()));
        wait_until(|| files(&folder) == 4);
        assert!(matches!(upload(4), Err(Refusal::Busy(_))));
        sandbox.describe(&builtin("mean")).unwrap();
        fs::write(folder.join("go"), "").unwrap();
    });
    upload(4).unwrap();
}

#[test]
fn it_dies_with_the_thread_that_started_it() {
    let start = || {
        let mut command = Command::new(env::current_exe().unwrap());
        command.args(AS_COMPILER).env("BUCKETLINE_COMPILER_PARENT", process::id().to_string());
        let mut child = command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
        let mut output = BufReader::new(child.stdout.as_mut().unwrap()).split(0);
        assert!(output.any(|piece| piece.unwrap() == b"bucketline compiler"));
        child
    };
    let mut child = thread::spawn(start).join().unwrap();
    wait_until(|| child.try_wait().unwrap().is_some());
    assert_eq!(child.wait().unwrap().signal(), Some(9));
}
