//! Where a rank listens.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, TcpListener, ToSocketAddrs, UdpSocket};

use super::fork::ClosedInForks;
use crate::error::{FORMING, failed_to};
use crate::{Error, MAX_RANKS, Network, Result};

/// A port that the system has picked, so that none is in the way of a restart.
pub struct Listener {
    pub(super) mark: ClosedInForks,
    pub(super) socket: TcpListener,
    pub address: SocketAddr,
}

impl Listener {
    pub fn bind(network: &Network) -> Result<Self> {
        let ip = choose(network)?;
        let bind = || {
            let socket = TcpListener::bind((ip, 0))?;
            // Every other leader may call at once.
            rustix::net::listen(&socket, 2 * MAX_RANKS as i32)?;
            socket.set_nonblocking(true)?;
            std::io::Result::Ok(Self { mark: ClosedInForks::new(&socket), address: socket.local_addr()?, socket })
        };
        bind().map_err(failed_to(&format!("listen on {ip}")))
    }
}

fn choose(network: &Network) -> Result<IpAddr> {
    let mut interfaces = if_addrs::get_if_addrs().map_err(failed_to("list the network interfaces"))?;
    // A link-local IPv6 address means nothing without the caller's own interface.
    interfaces.retain(|interface| !matches!(interface.ip(), IpAddr::V6(ip) if ip.is_unicast_link_local()));
    interfaces.sort_by_key(|interface| interface.ip().is_ipv6());
    let Some(wanted) = &network.interface else {
        let outward = || interfaces.iter().find(|interface| !interface.is_loopback() && interface.is_oper_up());
        let ip = network.store_host.as_deref().and_then(towards).or_else(|| outward().map(|interface| interface.ip()));
        return Ok(ip.unwrap_or(Ipv4Addr::LOCALHOST.into()));
    };
    // Gloo takes a list.
    let named = wanted.split(',').find_map(|name| interfaces.iter().find(|interface| interface.name == name.trim()));
    named.map(|interface| interface.ip()).ok_or_else(|| {
        let known: Vec<_> = interfaces.iter().map(|each| format!("{} ({})", each.name, each.ip())).collect();
        Error::Invalid(format!(
            "{FORMING}: there is no network interface {wanted:?} with an address; set BUCKETLINE_SOCKET_IFNAME to one \
             of {}",
            known.join(", ")
        ))
    })
}

/// The address from which this host reaches the one of that `name`, unless that is a loopback one.
fn towards(name: &str) -> Option<IpAddr> {
    let source = |store: SocketAddr| {
        let any: IpAddr = if store.is_ipv4() { Ipv4Addr::UNSPECIFIED.into() } else { Ipv6Addr::UNSPECIFIED.into() };
        // Connecting a UDP socket only looks up the route, and sends nothing.
        let socket = UdpSocket::bind((any, 0)).ok()?;
        socket.connect(store).ok()?;
        Some(socket.local_addr().ok()?.ip()).filter(|ip| !ip.is_loopback())
    };
    (name.trim_matches(['[', ']']), 1).to_socket_addrs().ok()?.find_map(source)
}
