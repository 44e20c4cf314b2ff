//! Where a store is.

use std::fmt;
use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr, ToSocketAddrs};

use crate::Error;

pub struct Address {
    text: String,
    /// In the order to try them.
    pub candidates: Vec<SocketAddr>,
}

impl Address {
    pub fn resolve(text: &str) -> Result<Self, Error> {
        let unusable = |cause| {
            Error::Invalid(format!("the address {text:?} is unusable ({cause}); give one such as 127.0.0.1:29500"))
        };
        Ok(Self { text: text.into(), candidates: text.to_socket_addrs().map_err(unusable)?.collect() })
    }

    pub fn host(&self) -> &str {
        self.text.rsplit_once(':').map_or(&self.text, |(host, _port)| host)
    }

    pub fn is_any_port(&self) -> bool {
        self.candidates.iter().any(|candidate| candidate.port() == 0)
    }

    /// A host's name means every interface, since the host itself may resolve it to a loopback that no other reaches.
    pub fn to_listen_on(&self) -> impl Iterator<Item = SocketAddr> {
        let is_exact = self.text.parse::<SocketAddr>().is_ok() || self.host() == "localhost";
        self.candidates.iter().map(move |&candidate| match candidate {
            _ if is_exact => candidate,
            SocketAddr::V4(_) => (Ipv4Addr::UNSPECIFIED, candidate.port()).into(),
            SocketAddr::V6(_) => (Ipv6Addr::UNSPECIFIED, candidate.port()).into(),
        })
    }
}

impl fmt::Display for Address {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(&self.text)
    }
}

#[cfg(test)]
mod tests {
    use super::Address;

    #[test]
    fn only_a_hosts_name_opens_every_interface() {
        for (text, resolved, expected) in [
            ("127.0.0.1:7", "127.0.0.1:7", "127.0.0.1:7"),
            ("localhost:7", "[::1]:7", "[::1]:7"),
            ("node0:7", "127.0.1.1:7", "0.0.0.0:7"),
            ("node0:7", "[2001:db8::1]:7", "[::]:7"),
        ] {
            let address = Address { text: text.into(), candidates: vec![resolved.parse().unwrap()] };
            assert_eq!(address.to_listen_on().collect::<Vec<_>>(), [expected.parse().unwrap()]);
        }
    }
}
