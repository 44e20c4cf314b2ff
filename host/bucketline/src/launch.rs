//! Reads the variables that torchrun sets.

use std::env;
use std::net::Ipv6Addr;
use std::str::FromStr;

use crate::Error;

/// A process's place in a job, and where the job meets.
pub struct Launch {
    pub address: String,
    pub rank: usize,
    pub size: usize,
    /// Whether the launcher has a store at `address` already, so that rank 0 must start none.
    pub has_store: bool,
}

impl Launch {
    pub fn from_env() -> Result<Self, Error> {
        let (rank, size) = (variable("RANK", "a whole number")?, variable("WORLD_SIZE", "a whole number")?);
        let (host, port): (String, u16) = (variable("MASTER_ADDR", "a host")?, variable("MASTER_PORT", "a port")?);
        let address =
            if host.parse::<Ipv6Addr>().is_ok() { format!("[{host}]:{port}") } else { format!("{host}:{port}") };
        let has_store = env::var_os("TORCHELASTIC_USE_AGENT_STORE").is_some_and(|value| value == "True");
        Ok(Self { address, rank, size, has_store })
    }
}

/// Whether a group of `size` ranks is known to be on this host alone. Rank 0 cannot find that out by itself, as a rank
/// that is late looks like one that is elsewhere.
pub fn is_on_one_host(size: usize) -> bool {
    let is_size = |name| variable(name, "a whole number").is_ok_and(|count: usize| count == size);
    size == 1 || is_size("LOCAL_WORLD_SIZE") && is_size("WORLD_SIZE")
}

fn variable<T: FromStr>(name: &str, kind: &str) -> Result<T, Error> {
    let value = env::var_os(name).filter(|value| !value.is_empty()).ok_or_else(|| {
        Error::Invalid(format!(
            "{name} is not set; start the program with `torchrun --no-python`, or set RANK, WORLD_SIZE, MASTER_ADDR \
             and MASTER_PORT"
        ))
    })?;
    let parsed = value.to_str().and_then(|text| text.trim().parse().ok());
    parsed.ok_or_else(|| Error::Invalid(format!("{name} must be {kind}, not {value:?}")))
}
