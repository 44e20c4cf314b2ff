//! A rank's connection to a store.

use std::io::{self, ErrorKind, Write};
use std::net::{Shutdown, SocketAddr, TcpStream};
use std::time::{Duration, Instant};
use std::{process, thread};

use bucketline_collectives::Store;
use parking_lot::Mutex;

use super::Address;
use super::wire::{CHECK, GET, GREETING, GREETING_TIME, IS_SET, SET, frame, read_array, read_frame};
use crate::Error;

const RETRY_EVERY: Duration = Duration::from_millis(20);

pub struct Client {
    stream: Mutex<TcpStream>,
    owner: &'static str,
}

impl Client {
    /// Keeps trying for `timeout`, since rank 0 may start late. That also bounds each later request. `owner` is
    /// what errors call the other side.
    pub fn connect(owner: &'static str, address: &Address, timeout: Duration) -> Result<Self, Error> {
        let (start, mut cause) = (Instant::now(), ErrorKind::AddrNotAvailable.into());
        while start.elapsed() < timeout {
            for &peer in &address.candidates {
                match greet(peer, timeout) {
                    Ok(stream) => return Ok(Self { stream: Mutex::new(stream), owner }),
                    Err(error) => cause = error,
                }
            }
            thread::sleep(RETRY_EVERY);
        }
        Err(Error::Group(format!(
            "forming the group: {owner} did not answer at {address} within {} s ({}); check that it runs, and that all \
             ranks have the same address",
            timeout.as_secs_f32(),
            explain(&cause)
        )))
    }

    fn request<T>(&self, exchange: impl FnOnce(&mut TcpStream) -> io::Result<T>) -> Result<T, String> {
        let mut stream = self.stream.lock();
        exchange(&mut stream).map_err(|error| {
            // A late answer would be taken for the next request's. This fails only if it is closed already.
            _ = stream.shutdown(Shutdown::Both);
            format!("lost the connection to {} ({}); see whether it has failed", self.owner, explain(&error))
        })
    }
}

impl Store for Client {
    fn set(&self, key: &str, value: &[u8]) -> Result<(), String> {
        self.request(|stream| stream.write_all(&[vec![SET], frame(key.as_bytes())?, frame(value)?].concat()))
    }

    fn get(&self, key: &str) -> Result<Option<Vec<u8>>, String> {
        self.request(|stream| {
            let key = frame(key.as_bytes())?;
            stream.write_all(&[&[CHECK][..], &1_u64.to_le_bytes(), &key].concat())?;
            if read_array(stream)? != [IS_SET] {
                return Ok(None);
            }
            stream.write_all(&[vec![GET], key].concat())?;
            read_frame(stream).map(Some)
        })
    }
}

fn greet(peer: SocketAddr, timeout: Duration) -> io::Result<TcpStream> {
    let (briefly, echo) = (timeout.min(GREETING_TIME), process::id().to_le_bytes());
    let mut stream = TcpStream::connect_timeout(&peer, briefly)?;
    stream.set_nodelay(true)?;
    stream.set_write_timeout(Some(timeout))?;
    stream.set_read_timeout(Some(briefly))?;
    stream.write_all(&[&GREETING[..], &echo].concat())?;
    if read_array(&mut stream)? != echo {
        return Err(io::Error::other("what listens there is not a store"));
    }
    stream.set_read_timeout(Some(timeout))?;
    Ok(stream)
}

fn explain(error: &io::Error) -> String {
    match error.kind() {
        ErrorKind::UnexpectedEof => "the connection was closed".into(),
        ErrorKind::WouldBlock => "what listens there is silent".into(),
        _ => error.to_string(),
    }
}
