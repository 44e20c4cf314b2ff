//! What a site can choose about the network.

use std::env;
use std::ops::RangeInclusive;
use std::sync::Arc;
use std::time::Duration;

use crate::{Error, Result};

/// After much longer, the kernel gives up on the connections by itself.
const LINK_TIMEOUTS_S: RangeInclusive<f64> = 2.0..=600.0;

/// Another library's way of moving bytes between two ranks. Both calls block, and several threads make them at once.
/// Errors are text for the user.
pub trait Carrier: Send + Sync {
    /// Sends `bytes` to `rank`, which receives them under the same `tag`.
    fn send(&self, rank: usize, tag: u32, bytes: &[u8]) -> Result<(), String>;

    /// The `len` bytes that `rank` sends under `tag`.
    fn receive(&self, rank: usize, tag: u32, len: usize) -> Result<Vec<u8>, String>;
}

/// How a rank reaches those on other hosts.
#[derive(Clone)]
pub struct Network {
    /// Ranks with different labels count as different hosts, even where they could share memory.
    pub host: String,
    /// The network interface to listen on; with none, the one that leads to `store_host`.
    pub interface: Option<String>,
    /// The name or address of the host that has the job's store.
    pub store_host: Option<String>,
    /// How long another host may leave this one without an answer, before their link counts as cut.
    pub link_timeout: Duration,
    /// How long a leader that leaves, and whose last bytes have left its host, waits for the others to have read them.
    pub close_timeout: Duration,
    /// Carries the collectives' bytes in place of TCP.
    pub carrier: Option<Arc<dyn Carrier>>,
}

impl Default for Network {
    fn default() -> Self {
        Self {
            host: String::new(),
            interface: None,
            store_host: None,
            link_timeout: Duration::from_secs(30),
            close_timeout: Duration::from_secs(2),
            carrier: None,
        }
    }
}

impl Network {
    /// Reads `BUCKETLINE_HOST`, `BUCKETLINE_SOCKET_IFNAME` or else `GLOO_SOCKET_IFNAME`, `MASTER_ADDR` and
    /// `BUCKETLINE_LINK_TIMEOUT`.
    pub fn from_environment() -> Result<Self> {
        let variable = |name| env::var(name).ok().filter(|value| !value.is_empty());
        let mut network = Self {
            host: variable("BUCKETLINE_HOST").unwrap_or_default(),
            interface: variable("BUCKETLINE_SOCKET_IFNAME").or_else(|| variable("GLOO_SOCKET_IFNAME")),
            store_host: variable("MASTER_ADDR"),
            ..Self::default()
        };
        if let Some(text) = variable("BUCKETLINE_LINK_TIMEOUT") {
            let seconds = text.parse().ok().filter(|seconds| LINK_TIMEOUTS_S.contains(seconds)).ok_or_else(|| {
                let (least, most) = LINK_TIMEOUTS_S.into_inner();
                Error::Invalid(format!("BUCKETLINE_LINK_TIMEOUT must be from {least} to {most} seconds, not {text:?}"))
            })?;
            network.link_timeout = Duration::from_secs_f64(seconds);
        }
        Ok(network)
    }
}
