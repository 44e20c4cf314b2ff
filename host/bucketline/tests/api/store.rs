//! Rank 0's store, and what else may be on its port.

use std::io::{ErrorKind, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::process::Command;
use std::time::Duration;
use std::{env, fs, thread};

use bucketline::Group;

use crate::support::{
    BRIEFLY, PATIENCE, RANKS, address, assert_all_passed, assert_fails, assert_step_works, barrier, join, launch,
    on_processes, two_parameters,
};

/// As PyTorch's client opens a connection.
const GREETING: &[u8] = b"\x00\xCE\xF7\x85\x3C\x0Dping";

fn connect_once_listening(address: &str) -> TcpStream {
    let attempt = |_| TcpStream::connect(address).inspect_err(|_| thread::sleep(Duration::from_millis(10))).ok();
    (0..10_000).find_map(attempt).unwrap()
}

#[test]
fn strays_and_garbage_are_dropped_and_hold_nobody_up() {
    on_processes(|rank| {
        let _silent = (rank == 1).then(|| connect_once_listening(&address()));
        let endless_key = [GREETING, &[1], &u64::MAX.to_le_bytes()].concat();
        let unset_key = [GREETING, &[3], &1_u64.to_le_bytes(), b"k"].concat();
        let unknown_request = [GREETING, &[200]].concat();
        for garbage in [&b"GET / HTTP/1.1\r\n\r\n"[..], &endless_key, &unset_key, &unknown_request] {
            if rank == 1 {
                let (mut stray, mut answer) = (connect_once_listening(&address()), Vec::new());
                stray.set_read_timeout(Some(PATIENCE / 2)).unwrap();
                stray.write_all(garbage).unwrap();
                let ending = stray.read_to_end(&mut answer).map_err(|error| error.kind());
                assert!(matches!(ending, Ok(_) | Err(ErrorKind::ConnectionReset)), "{ending:?}");
                assert_eq!(answer, if garbage.starts_with(GREETING) { &b"ping"[..] } else { &[] });
            }
        }
        barrier(&join());
    });
}

#[test]
fn a_taken_port_is_an_error_on_both_sides() {
    let other_program = TcpListener::bind("127.0.0.1:0").unwrap();
    let address = other_program.local_addr().unwrap().to_string();
    assert_fails(Group::connect(&address, 0, 2, PATIENCE), "Group", &format!("{address}: the port is taken"));
    assert_fails(Group::connect(&address, 1, 2, BRIEFLY), "Group", "what listens there is silent");
}

#[test]
fn a_new_job_takes_the_port_of_one_that_still_runs_and_sees_none_of_its_keys() {
    on_processes(|rank| {
        let old = join();
        assert_eq!(TcpStream::connect(address()).unwrap_err().kind(), ErrorKind::ConnectionRefused);
        barrier(&old);
        // Its rank 0 is another process, and comes last.
        thread::sleep(if rank == 2 { BRIEFLY } else { Duration::ZERO });
        let new = Group::connect(&address(), 2 - rank, 3, PATIENCE).unwrap();
        for group in [new, old] {
            assert_step_works(&mut two_parameters(&group).build().unwrap(), &group);
        }
    });
}

/// The addresses on which this test's port is listened on, in the kernel's notation.
fn listeners() -> Vec<String> {
    let port = format!(":{:04X}", env::var("MASTER_PORT").unwrap().parse::<u16>().unwrap());
    let tables = ["/proc/net/tcp", "/proc/net/tcp6"].map(|path| fs::read_to_string(path).unwrap_or_default()).concat();
    let rows = tables.lines().map(|line| line.split_whitespace().collect::<Vec<_>>());
    rows.filter(|row| row[3] == "0A").filter_map(|row| row[1].strip_suffix(&port).map(String::from)).collect()
}

#[test]
fn a_job_on_one_host_listens_on_the_loopback_only() {
    let on_one_host = |_, command: &mut Command| {
        command.env("MASTER_ADDR", "0.0.0.0").env("LOCAL_WORLD_SIZE", RANKS.to_string());
    };
    assert_all_passed(&launch(on_one_host, |rank| {
        let seen = (rank == 2).then(|| (connect_once_listening(&address()), listeners()).1);
        let group = join();
        assert_step_works(&mut two_parameters(&group).build().unwrap(), &group);
        let loopback = format!("{:08X}", u32::from_ne_bytes([127, 0, 0, 1]));
        assert!(seen.iter().all(|seen| *seen == [loopback.clone()]), "{seen:?}");
    }));
}

#[test]
fn under_torchrun_even_rank_0_only_connects() {
    let as_under_torchrun = |_, command: &mut Command| _ = command.env("TORCHELASTIC_USE_AGENT_STORE", "True");
    assert_all_passed(&launch(as_under_torchrun, |_| {
        assert_fails(Group::from_env(BRIEFLY), "Group", "torchrun's store did not answer");
    }));
}
