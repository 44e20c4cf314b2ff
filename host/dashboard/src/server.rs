//! The server's thread and its connections.

use std::io::{self, ErrorKind};
use std::net::Shutdown;
use std::pin::pin;
use std::thread::{self, JoinHandle};
use std::time::Duration;

use axum::Router;
use axum::serve::Listener;
use hyper::server::conn::http1;
use hyper_util::rt::{TokioIo, TokioTimer};
use hyper_util::service::TowerToHyperService;
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::watch;
use tokio::task::JoinSet;
use tokio::{runtime, select, task, time};

/// Each connection takes one of the training process's file descriptors, of which there may be only 1,024.
const MAX_CONNECTIONS: usize = 256;
/// How long the rest of a refused body is read and thrown away, in all and after its latest byte.
const LINGER_LIMIT: Duration = Duration::from_secs(60);
const LINGER_PAUSE_LIMIT: Duration = Duration::from_secs(2);
/// How long stopping waits for clients to read what is left.
const STOP_GRACE: Duration = Duration::from_millis(500);

/// Tells every connection and event stream that the server is stopping.
#[derive(Clone, Default)]
pub(crate) struct StopSignal(watch::Sender<bool>);

impl StopSignal {
    pub(crate) async fn raised(&self) {
        // This cannot fail, since `self` is a sender.
        let _ = self.0.subscribe().wait_for(|&is_raised| is_raised).await;
    }
}

/// The thread that serves. Dropping this stops it.
pub(crate) struct Server {
    stop: StopSignal,
    thread: Option<JoinHandle<()>>,
}

impl Server {
    pub(crate) fn start(
        listener: std::net::TcpListener,
        router: Router,
        idle: Duration,
        stop: StopSignal,
    ) -> io::Result<Self> {
        let runtime = runtime::Builder::new_current_thread().enable_all().build()?;
        listener.set_nonblocking(true)?;
        let listener = {
            let _context = runtime.enter();
            TcpListener::from_std(listener)?
        };
        let serving = serve(listener, router, idle, stop.clone());
        let thread = thread::Builder::new().name("bucketline-http".into()).spawn(move || runtime.block_on(serving))?;
        Ok(Self { stop, thread: Some(thread) })
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        self.stop.0.send_replace(true);
        if self.thread.take().is_some_and(|thread| thread.join().is_err()) {
            log::warn!("the dashboard's thread panicked");
        }
    }
}

/// Stands in for `axum::serve`, which limits neither the number of connections nor how long one may idle.
async fn serve(mut listener: TcpListener, router: Router, idle: Duration, stop: StopSignal) {
    let mut connections = JoinSet::new();
    loop {
        select! {
            biased;
            () = stop.raised() => break,
            Some(_) = connections.join_next() => {}
            // axum's `accept` backs off after an error, such as running out of file descriptors.
            (socket, _) = Listener::accept(&mut listener) => {
                if connections.len() >= MAX_CONNECTIONS {
                    // After a busy spell, some may have been closed without their tasks having run.
                    task::yield_now().await;
                    while connections.try_join_next().is_some() {}
                }
                if connections.len() < MAX_CONNECTIONS {
                    connections.spawn(serve_connection(socket, router.clone(), idle, stop.clone()));
                }
            }
        }
    }
    drop(listener);
    let _ = time::timeout(STOP_GRACE, async { while connections.join_next().await.is_some() {} }).await;
}

async fn serve_connection(mut socket: TcpStream, router: Router, idle: Duration, stop: StopSignal) {
    let _ = socket.set_nodelay(true);
    // A failure concerns only the client, which sees it for itself.
    if serve_requests(&mut socket, router, idle, &stop).await.is_ok() {
        select! {
            _ = time::timeout(LINGER_LIMIT, discard_input(&socket)) => {}
            () = stop.raised() => {}
        }
    }
    // Dropping is not enough: a DataLoader's worker, forked meanwhile, would keep the connection open and unanswered.
    let _ = socket.into_std().and_then(|socket| socket.shutdown(Shutdown::Both));
}

async fn serve_requests(
    socket: &mut TcpStream,
    router: Router,
    idle: Duration,
    stop: &StopSignal,
) -> hyper::Result<()> {
    let mut builder = http1::Builder::new();
    builder.timer(TokioTimer::new()).header_read_timeout(idle);
    let mut connection = pin!(builder.serve_connection(TokioIo::new(socket), TowerToHyperService::new(router)));
    select! {
        outcome = &mut connection => outcome,
        () = stop.raised() => {
            connection.as_mut().graceful_shutdown();
            connection.await
        }
    }
}

/// Closing a socket with unread input resets it, and a client that is still sending would never read its refusal.
async fn discard_input(socket: &TcpStream) {
    let mut scratch = vec![0; 64 << 10];
    while let Ok(Ok(())) = time::timeout(LINGER_PAUSE_LIMIT, socket.readable()).await {
        match socket.try_read(&mut scratch) {
            Ok(1..) => task::yield_now().await,
            Err(error) if error.kind() == ErrorKind::WouldBlock => {}
            Ok(0) | Err(_) => return,
        }
    }
}
