//! Rank 0's store.

use std::collections::HashMap;
use std::io::{self, ErrorKind, Write};
use std::net::{TcpListener, TcpStream};
use std::sync::Arc;
use std::thread;
use std::time::Duration;

use bucketline_collectives::{MAX_RANKS, Store};
use parking_lot::Mutex;

use super::Address;
use super::wire::{CHECK, GET, GREETING, GREETING_TIME, IS_NOT_SET, IS_SET, SET, frame, read_array, read_frame};
use crate::Error;

/// Beyond this, a connection is closed at once. A rank then tries again.
const MAX_CONNECTIONS: usize = MAX_RANKS + 64;
const MAX_TABLE_BYTES: usize = 64 << 20;
/// What an entry costs beyond its key and its value.
const ENTRY_BYTES: usize = 128;
const PAUSE_AFTER_FAILED_ACCEPT: Duration = Duration::from_millis(20);

/// Takes connections until it is dropped. Those that it has taken are served for as long as their clients stay.
pub struct Server {
    listener: Arc<TcpListener>,
    table: Table,
}

impl Server {
    pub fn start(address: &Address) -> Result<Self, Error> {
        let start = || {
            let server = Self { listener: Arc::new(listen(address)?), table: Table::default() };
            let (listener, table) = (Arc::clone(&server.listener), server.table());
            spawn(move || accept(&listener, &table)).map(|()| server)
        };
        start().map_err(|error: io::Error| {
            let advice = match error.kind() {
                ErrorKind::AddrInUse => "the port is taken; end what holds it, or give all ranks another".into(),
                _ => format!("{error}; give all ranks an address of rank 0's host"),
            };
            Error::Group(format!("forming the group: rank 0 cannot listen on {address}: {advice}"))
        })
    }

    pub fn table(&self) -> Table {
        self.table.clone()
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        // This frees the port and ends the wait in `accept`. It cannot fail on a socket that listens.
        _ = rustix::net::shutdown(&*self.listener, rustix::net::Shutdown::Both);
    }
}

/// The entries, as rank 0 reaches them.
#[derive(Clone, Default)]
pub struct Table(Arc<Mutex<Entries>>);

#[derive(Default)]
struct Entries {
    values: HashMap<String, Vec<u8>>,
    bytes: usize,
}

impl Store for Table {
    fn set(&self, key: &str, value: &[u8]) -> Result<(), String> {
        let (mut entries, cost) = (self.0.lock(), |value: &[u8]| ENTRY_BYTES + key.len() + value.len());
        let bytes = entries.bytes + cost(value) - entries.values.get(key).map_or(0, |replaced| cost(replaced));
        if bytes > MAX_TABLE_BYTES {
            return Err(format!("it is full, at {} MiB", MAX_TABLE_BYTES >> 20));
        }
        entries.values.insert(key.into(), value.into());
        entries.bytes = bytes;
        Ok(())
    }

    fn get(&self, key: &str) -> Result<Option<Vec<u8>>, String> {
        Ok(self.0.lock().values.get(key).cloned())
    }
}

fn listen(address: &Address) -> io::Result<TcpListener> {
    let mut outcome = Err(ErrorKind::AddrNotAvailable.into());
    for candidate in address.to_listen_on() {
        outcome = TcpListener::bind(candidate);
        // The other ranks would reach whatever has taken the port before they tried a later candidate.
        if outcome.as_ref().err().is_none_or(|error| error.kind() == ErrorKind::AddrInUse) {
            break;
        }
    }
    outcome
}

fn spawn(work: impl FnOnce() + Send + 'static) -> io::Result<()> {
    thread::Builder::new().name("bucketline-store".into()).spawn(work).map(drop)
}

fn accept(listener: &TcpListener, table: &Table) {
    let seats = Arc::new(());
    for connection in listener.incoming() {
        match connection {
            Ok(stream) if Arc::strong_count(&seats) <= MAX_CONNECTIONS => {
                let (seat, table) = (Arc::clone(&seats), table.clone());
                // Whatever goes wrong, the connection is closed, and a rank reports that itself.
                _ = spawn(move || drop((serve(stream, &table), seat)));
            }
            Ok(_) => {}
            Err(error) if error.kind() == ErrorKind::InvalidInput => return,
            Err(_) => thread::sleep(PAUSE_AFTER_FAILED_ACCEPT),
        }
    }
}

/// Answers requests until one makes no sense.
fn serve(mut stream: TcpStream, table: &Table) -> io::Result<()> {
    stream.set_nodelay(true)?;
    stream.set_read_timeout(Some(GREETING_TIME))?;
    if read_array(&mut stream)? != GREETING {
        return Ok(());
    }
    let echo: [u8; 4] = read_array(&mut stream)?;
    stream.write_all(&echo)?;
    stream.set_read_timeout(None)?;
    let read_key = |stream: &mut TcpStream| String::from_utf8(read_frame(stream)?).map_err(io::Error::other);
    let look_up = |stream: &mut TcpStream| table.get(&read_key(stream)?).map_err(io::Error::other);
    loop {
        let answer = match read_array(&mut stream)? {
            [SET] => {
                table.set(&read_key(&mut stream)?, &read_frame(&mut stream)?).map_err(io::Error::other)?;
                continue;
            }
            [CHECK] if u64::from_le_bytes(read_array(&mut stream)?) == 1 => {
                vec![if look_up(&mut stream)?.is_some() { IS_SET } else { IS_NOT_SET }]
            }
            [GET] => frame(&look_up(&mut stream)?.ok_or(ErrorKind::NotFound)?)?,
            _ => return Ok(()),
        };
        stream.write_all(&answer)?;
    }
}

#[cfg(test)]
mod tests {
    use super::{MAX_TABLE_BYTES, Store, Table};

    #[test]
    fn the_table_is_bounded_and_a_replaced_value_frees_its_room() {
        let (table, value) = (Table::default(), vec![0; MAX_TABLE_BYTES / 2]);
        table.set("a", &value).unwrap();
        table.set("a", &value).unwrap();
        assert!(table.set("b", &value).unwrap_err().contains("full"));
        table.set("a", b"short").unwrap();
        table.set("b", &value).unwrap();
        assert_eq!(table.get("a").unwrap().unwrap(), b"short");
    }
}
