//! Finds out where a job's ranks run.

use std::collections::BTreeMap;
use std::fs;

use bucketline_collectives::{Channel, Result};
use bucketline_core::HostRecord;

use crate::exchange::gather;

/// A collective call. The hosts are in the order of their lowest ranks.
pub fn gather_hosts(channel: &mut Channel) -> Result<Vec<HostRecord>> {
    let leader = channel.local_ranks()[0];
    let name = (leader == channel.rank()).then(|| fs::read("/proc/sys/kernel/hostname").unwrap_or_default());
    let mut hosts = BTreeMap::<usize, HostRecord>::new();
    for (rank, (leader, name)) in gather(channel, "naming the hosts", &(leader, name))?.into_iter().enumerate() {
        let name = String::from_utf8_lossy(name.unwrap_or_default().trim_ascii()).into_owned();
        hosts.entry(leader).or_insert(HostRecord { name, ranks: Vec::new() }).ranks.push(rank);
    }
    Ok(hosts.into_values().collect())
}
