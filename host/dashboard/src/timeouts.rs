//! How long the server waits for a client.

use std::time::Duration;

/// Tests shorten these.
#[derive(Clone, Copy)]
pub struct ClientTimeouts {
    /// How long a connection may stay open without sending a request.
    pub idle: Duration,
    /// The longest pause within a body. It frees the place of a client that vanished.
    pub pause: Duration,
}

impl Default for ClientTimeouts {
    fn default() -> Self {
        Self { idle: Duration::from_secs(10), pause: Duration::from_secs(20) }
    }
}
