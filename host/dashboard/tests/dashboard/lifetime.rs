//! Starting and stopping.

use std::net::TcpListener;
use std::thread;

use bucketline_dashboard::{Config, StartError};
use log::{Level, LevelFilter, Log, Metadata, Record};
use parking_lot::Mutex;

use crate::records::step;
use crate::support::{Client, config, serve_one_model, start};

struct Warnings(Mutex<Vec<String>>);

impl Log for Warnings {
    fn enabled(&self, metadata: &Metadata) -> bool {
        metadata.level() == Level::Warn
    }

    fn log(&self, record: &Record) {
        if self.enabled(record.metadata()) {
            self.0.lock().push(record.args().to_string());
        }
    }

    fn flush(&self) {}
}

#[test]
fn a_taken_port_gives_a_warning_and_a_free_one() {
    static WARNINGS: Warnings = Warnings(Mutex::new(Vec::new()));
    log::set_logger(&WARNINGS).unwrap();
    log::set_max_level(LevelFilter::Warn);
    let holder = TcpListener::bind("127.0.0.1:0").unwrap();
    let taken = holder.local_addr().unwrap().to_string();

    let dashboard = start(Config { address: taken.clone(), ..config() }).unwrap();
    let client = Client::of(&dashboard);
    assert_ne!(client.address, taken);
    assert_eq!(client.get("/api/v1/models").status(), 200);
    assert!(WARNINGS.0.lock().iter().any(|warning| warning.contains(&taken) && warning.contains(&client.address)));
}

#[test]
fn a_malformed_address_is_refused() {
    for address in ["", "7070", "127.0.0.1", "127.0.0.1:70000", "127.0.0.1:port"] {
        let error = start(Config { address: address.into(), ..config() }).err().unwrap();
        assert!(matches!(error, StartError::Address { .. }));
        assert!(error.to_string().contains(&format!("{address:?}")), "{error}");
    }
}

#[test]
fn dropping_the_dashboard_ends_the_streams_and_frees_the_port() {
    let (dashboard, monitor, client) = serve_one_model();
    let events = client.follow();
    monitor.publish(step(0, 0, 1));
    drop(dashboard);
    TcpListener::bind(&client.address).expect("the port is free");
    assert_eq!(Vec::from_iter(events.map(|(name, _)| name)), ["step", "end"]);

    monitor.publish(step(1, 0, 1));
    assert_eq!(monitor.steps(2).len(), 2);
}

#[test]
fn a_client_that_does_not_read_cannot_keep_the_server_running() {
    let (dashboard, monitor, client) = serve_one_model();
    let _stuck = client.follow();
    (0..64).for_each(|number| monitor.publish(step(number, 0, 20_000)));
    drop(dashboard);
    TcpListener::bind(&client.address).expect("the port is free");
}

#[test]
fn a_dashboard_can_be_shared_with_and_moved_to_other_threads() {
    let (dashboard, monitor, client) = serve_one_model();
    thread::scope(|scope| {
        scope.spawn(|| dashboard.add_model(1, "Other", &monitor, &client.steering()));
    });
    assert_eq!(client.json("/api/v1/models")[1]["name"], "Other");
    thread::spawn(move || drop(dashboard)).join().unwrap();
}
