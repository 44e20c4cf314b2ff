//! The handle that a job holds.

use std::sync::Arc;

use axum::Extension;
use bucketline_core::{Library, Steering};
use bucketline_telemetry::{Monitor, ProcessBound, Record};

use crate::error::StartError;
use crate::models::Models;
use crate::server::{Server, StopSignal};
use crate::timeouts::ClientTimeouts;
use crate::tokens::Tokens;
use crate::{address, routes};

/// Where a dashboard listens and whom it lets in. It is not `Debug`, to keep the tokens out of logs.
#[derive(Clone)]
pub struct Config {
    /// `host:port`, with an IPv6 host in brackets. Port 0 is any free port.
    pub address: String,
    /// The token that allows everything; random if `None`.
    pub token: Option<String>,
    /// A second token, which can only read.
    pub view_token: Option<String>,
}

/// A running HTTP server.
///
/// Dropping it ends the event streams and frees the port, waiting half a second at most for clients to read what is
/// left, and not at all for calls to the library or a steering. In a forked child, dropping it does nothing.
pub struct Dashboard {
    url: String,
    models: Arc<Models>,
    _server: ProcessBound<Server>,
}

impl Dashboard {
    /// Starts serving. If the port is taken, it logs a warning and takes a free one.
    pub fn start(config: Config, library: Arc<dyn Library>) -> Result<Self, StartError> {
        Self::start_with_timeouts(config, library, ClientTimeouts::default())
    }

    /// The same, with other times to wait for a client.
    pub fn start_with_timeouts(
        config: Config,
        library: Arc<dyn Library>,
        timeouts: ClientTimeouts,
    ) -> Result<Self, StartError> {
        Self::serve(config, Models::default(), Some(library), timeouts)
    }

    /// Starts serving `record` as model 0, read-only.
    pub fn view(config: Config, record: Record) -> Result<Self, StartError> {
        Self::serve(config, Models::of_record(record), None, ClientTimeouts::default())
    }

    fn serve(
        config: Config,
        models: Models,
        library: Option<Arc<dyn Library>>,
        timeouts: ClientTimeouts,
    ) -> Result<Self, StartError> {
        let tokens = Tokens::new(config.token, config.view_token)?;
        let listener = address::listen(&config.address)?;
        let url = address::page_url(listener.local_addr()?, tokens.full());
        let models = Arc::new(models);
        let stop = StopSignal::default();
        let router = routes::router(Arc::clone(&models), library, tokens, stop.clone()).layer(Extension(timeouts));
        Ok(Self { url, models, _server: ProcessBound::new(Server::start(listener, router, timeouts.idle, stop)?) })
    }

    /// Serves `monitor` as model `number`, in place of any earlier model of that number.
    ///
    /// Both are held weakly: once the monitor is dropped, the model is listed as ended and its event streams end.
    /// A preview or a proposal holds `steering` only for the length of that call, and never holds the monitor.
    pub fn add_model(&self, number: usize, name: &str, monitor: &Arc<Monitor>, steering: &Arc<dyn Steering>) {
        self.models.add(number, name, monitor, steering);
    }

    /// The page's address, with the token in its fragment. If the server listens everywhere, it names the loopback.
    pub fn url(&self) -> String {
        self.url.clone()
    }
}
