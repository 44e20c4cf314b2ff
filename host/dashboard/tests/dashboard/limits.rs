//! What keeps clients from using up the job's resources.

use std::io::Read;
use std::net::TcpStream;

use crate::support::{EVENTS, assert_refused, serve_one_model};
use crate::waiting::{HANG_TIMEOUT, wait_until};

#[test]
fn event_clients_beyond_the_limit_are_refused_until_one_leaves() {
    let (_dashboard, _monitor, client) = serve_one_model();
    let mut streams: Vec<_> = (0..128).map(|_| client.follow()).collect();
    assert_refused(client.get(EVENTS), 503, "128 clients");
    assert_eq!(client.get("/api/v1/models").status(), 200);

    streams.pop();
    wait_until("the place is free", || client.get(EVENTS).status() == 200);
}

#[test]
fn connections_beyond_the_limit_are_closed_and_silent_ones_expire() {
    let (_dashboard, _monitor, client) = serve_one_model();
    let mut silent: Vec<_> = (0..256).map(|_| TcpStream::connect(&client.address).unwrap()).collect();
    assert!(client.send("GET", "/", None).is_err());

    silent[0].set_read_timeout(Some(HANG_TIMEOUT)).unwrap();
    silent[0].read_to_end(&mut Vec::new()).expect("the server closes a silent connection");
    wait_until("the server answers again", || client.send("GET", "/", None).is_ok());
}
