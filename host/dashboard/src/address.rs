//! From the configured address to a socket, and from that to the page's URL.

use std::io::{self, ErrorKind};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, TcpListener, ToSocketAddrs};

use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};

use crate::error::StartError;

/// A full stop is escaped too: terminals leave a final one out of a link.
const ESCAPED_IN_TOKEN: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'_');

/// Listens on the first usable address that `address` resolves to.
pub(crate) fn listen(address: &str) -> Result<TcpListener, StartError> {
    let failure = |cause| StartError::Address { address: address.to_owned(), cause };
    let mut last_cause = ErrorKind::AddrNotAvailable.into();
    for candidate in address.to_socket_addrs().map_err(failure)? {
        match listen_on_port_or_any(candidate) {
            Ok(listener) => return Ok(listener),
            Err(cause) => last_cause = cause,
        }
    }
    Err(failure(last_cause))
}

fn listen_on_port_or_any(wanted: SocketAddr) -> io::Result<TcpListener> {
    match TcpListener::bind(wanted) {
        Err(error) if error.kind() == ErrorKind::AddrInUse => {
            let mut any_port = wanted;
            any_port.set_port(0);
            let listener = TcpListener::bind(any_port)?;
            let instead = listener.local_addr()?;
            log::warn!("{wanted} is taken, so the dashboard listens on {instead}");
            Ok(listener)
        }
        outcome => outcome,
    }
}

/// The token goes in the fragment, which a browser sends to no server or proxy.
pub(crate) fn page_url(mut bound: SocketAddr, token: &str) -> String {
    match bound.ip() {
        IpAddr::V4(Ipv4Addr::UNSPECIFIED) => bound.set_ip(Ipv4Addr::LOCALHOST.into()),
        IpAddr::V6(Ipv6Addr::UNSPECIFIED) => bound.set_ip(Ipv6Addr::LOCALHOST.into()),
        _ => {}
    }
    format!("http://{bound}/#token={}", utf8_percent_encode(token, ESCAPED_IN_TOKEN))
}

#[cfg(test)]
mod tests {
    use super::page_url;

    #[test]
    fn the_url_names_a_host_that_a_browser_can_open() {
        for (bound, expected) in [
            ("0.0.0.0:7070", "http://127.0.0.1:7070/#token=t"),
            ("[::]:7070", "http://[::1]:7070/#token=t"),
            ("192.0.2.1:80", "http://192.0.2.1:80/#token=t"),
            ("[2001:db8::1]:80", "http://[2001:db8::1]:80/#token=t"),
        ] {
            assert_eq!(page_url(bound.parse().unwrap(), "t"), expected);
        }
    }
}
