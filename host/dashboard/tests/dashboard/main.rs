//! The dashboard as a client sees it, over loopback sockets.

mod calls;
mod events;
mod fake;
mod history;
mod lifetime;
mod limits;
mod metrics;
mod page;
mod records;
mod routes;
mod support;
mod swaps;
mod tokens;
mod updates;
mod uploads;
mod waiting;
