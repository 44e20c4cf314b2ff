//! The dashboard as a client sees it, over loopback sockets.

mod events;
mod lifetime;
mod limits;
mod page;
mod routes;
mod support;
mod tokens;
