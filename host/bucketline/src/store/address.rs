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

    /// The same port on the loopback, for a job whose ranks are all on this host.
    pub fn on_loopback(self) -> Self {
        match self.candidates.first() {
            Some(first) if !self.to_listen_on().all(|candidate| candidate.ip().is_loopback()) => {
                let loopback = SocketAddr::from((Ipv4Addr::LOCALHOST, first.port()));
                Self { text: loopback.to_string(), candidates: vec![loopback] }
            }
            _ => self,
        }
    }

    pub fn host(&self) -> &str {
        self.text.rsplit_once(':').map_or(&self.text, |(host, _port)| host)
    }

    pub fn is_any_port(&self) -> bool {
        self.candidates.iter().any(|candidate| candidate.port() == 0)
    }

    /// A host's name means every interface, since the host itself may resolve it to a loopback that no other reaches.
    pub fn to_listen_on(&self) -> impl Iterator<Item = SocketAddr> {
        let is_exact = self.text.parse::<SocketAddr>().is_ok() || is_name_of_loopback(self.host());
        self.candidates.iter().map(move |&candidate| match candidate {
            _ if is_exact => candidate,
            SocketAddr::V4(_) => (Ipv4Addr::UNSPECIFIED, candidate.port()).into(),
            SocketAddr::V6(_) => (Ipv6Addr::UNSPECIFIED, candidate.port()).into(),
        })
    }
}

/// Whether `host` leads every machine to itself, so that no rank elsewhere can be using it.
fn is_name_of_loopback(host: &str) -> bool {
    let name = host.trim_end_matches('.').to_ascii_lowercase();
    let first_label = name.split('.').next().unwrap_or_default();
    matches!(first_label, "localhost" | "localhost4" | "localhost6" | "ip6-localhost" | "ip6-loopback")
        || name.ends_with(".localhost")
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
            ("LocalHost.localdomain:7", "127.0.0.1:7", "127.0.0.1:7"),
            ("job.localhost.:7", "127.0.0.1:7", "127.0.0.1:7"),
            ("ip6-localhost:7", "[::1]:7", "[::1]:7"),
            ("node0:7", "127.0.1.1:7", "0.0.0.0:7"),
            ("node0:7", "[2001:db8::1]:7", "[::]:7"),
        ] {
            let address = Address { text: text.into(), candidates: vec![resolved.parse().unwrap()] };
            assert_eq!(address.to_listen_on().collect::<Vec<_>>(), [expected.parse().unwrap()]);
        }
    }

    #[test]
    fn a_job_on_one_host_listens_and_connects_on_the_loopback() {
        for (text, resolved, expected) in [
            ("node0:7", "127.0.1.1:7", "127.0.0.1:7"),
            ("node0:7", "[2001:db8::1]:7", "127.0.0.1:7"),
            ("192.0.2.1:7", "192.0.2.1:7", "127.0.0.1:7"),
            ("[::1]:7", "[::1]:7", "[::1]:7"),
        ] {
            let address = Address { text: text.into(), candidates: vec![resolved.parse().unwrap()] }.on_loopback();
            assert_eq!(address.to_listen_on().collect::<Vec<_>>(), [expected.parse().unwrap()]);
            assert_eq!(address.candidates, [expected.parse().unwrap()]);
        }
    }
}
