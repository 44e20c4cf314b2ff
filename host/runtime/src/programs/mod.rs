//! Runs the programs of a bucket's parameters, on any backend. The same stage of all of them shares one exchange.

mod exchanges;
mod host_sum;
mod run;

pub use exchanges::{Peers, finish};
pub use host_sum::{Hosts, sum_on_hosts};
pub use run::{Run, Start};
