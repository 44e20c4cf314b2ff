//! Runs the programs of a bucket's parameters in main memory. The same stage of all of them shares one exchange.

mod exchanges;
mod run;

pub use exchanges::{Peers, finish, joined};
pub use run::{Run, Start};
