//! A dashboard to test, and an HTTP client.

use std::io::{BufRead, BufReader, Read, Write};
use std::net::{Shutdown, TcpStream};
use std::sync::Arc;

use bucketline_core::Steering;
use bucketline_dashboard::{Config, Dashboard, StartError};
use bucketline_telemetry::Monitor;
use serde_json::Value;
use ureq::http::{Request, Response};
use ureq::{Agent, Body, BodyReader};

use crate::fake::Fake;
use crate::records::plan;
use crate::waiting::HANG_TIMEOUT;

pub const TOKEN: &str = "full-token";
pub const VIEW_TOKEN: &str = "view-token";
pub const EVENTS: &str = "/api/v1/models/0/events";
pub const POLICY: &str = "/api/v1/models/0/policy";
pub const PREVIEW: &str = "/api/v1/models/0/preview";
pub const UPLOAD: &str = "/api/v1/policies/mine";

pub fn config() -> Config {
    Config { address: "127.0.0.1:0".into(), token: Some(TOKEN.into()), view_token: Some(VIEW_TOKEN.into()) }
}

pub fn start(config: Config) -> Result<Dashboard, StartError> {
    Dashboard::start(config, Arc::new(Fake::default()))
}

/// A dashboard with one model, number 0, and a client of it.
pub fn serve_one_model() -> (Dashboard, Arc<Monitor>, Client) {
    let fake = Arc::new(Fake::default());
    let dashboard = Dashboard::start(config(), fake.clone()).unwrap();
    let monitor = Arc::new(Monitor::new(plan(0)));
    let client = Client { fake, ..Client::of(&dashboard) };
    dashboard.add_model(0, "Net", &monitor, &client.steering());
    (dashboard, monitor, client)
}

pub struct Client {
    /// The dashboard's `host:port`.
    pub address: String,
    /// From [`serve_one_model`], the dashboard's library and model 0's steering.
    pub fake: Arc<Fake>,
}

impl Client {
    pub fn of(dashboard: &Dashboard) -> Self {
        Self { address: dashboard.url().split('/').nth(2).unwrap().to_owned(), fake: Arc::default() }
    }

    pub fn steering(&self) -> Arc<dyn Steering> {
        self.fake.clone()
    }

    /// Sends one request on a connection of its own.
    pub fn send(&self, method: &str, path: &str, authorization: Option<&str>) -> Result<Response<Body>, ureq::Error> {
        let mut request = Request::builder().method(method).uri(format!("http://{}{path}", self.address));
        if let Some(authorization) = authorization {
            request = request.header("Authorization", authorization);
        }
        agent().run(request.body(()).unwrap())
    }

    /// Sends all of `body`, and only then reads the answer.
    pub fn submit_as(&self, token: &str, method: &str, path: &str, body: &[u8]) -> Response<Body> {
        let request = Request::builder().method(method).uri(format!("http://{}{path}", self.address));
        agent().run(request.header("Authorization", format!("Bearer {token}")).body(body).unwrap()).unwrap()
    }

    pub fn submit(&self, method: &str, path: &str, body: &[u8]) -> Response<Body> {
        self.submit_as(TOKEN, method, path, body)
    }

    /// Sends only the head of a request.
    pub fn begin_as(&self, token: &str, method: &str, path: &str, headers: &str) -> Wire {
        let mut wire = Wire(TcpStream::connect(&self.address).unwrap());
        wire.0.set_read_timeout(Some(HANG_TIMEOUT)).unwrap();
        let common = format!("Host: {}\r\nConnection: close\r\nAuthorization: Bearer {token}", self.address);
        wire.send(format!("{method} {path} HTTP/1.1\r\n{common}\r\n{headers}\r\n\r\n").as_bytes());
        wire
    }

    pub fn begin(&self, method: &str, path: &str, headers: &str) -> Wire {
        self.begin_as(TOKEN, method, path, headers)
    }

    pub fn send_as(&self, token: &str, method: &str, path: &str) -> Response<Body> {
        self.send(method, path, Some(&format!("Bearer {token}"))).unwrap()
    }

    pub fn get(&self, path: &str) -> Response<Body> {
        self.send_as(TOKEN, "GET", path)
    }

    pub fn json(&self, path: &str) -> Value {
        json_of(self.get(path), 200)
    }

    /// The events of model 0 that come after the opening plan.
    pub fn follow(&self) -> Events {
        let mut events = Events::of(self.get(EVENTS));
        assert_eq!(events.next().unwrap().0, "plan");
        events
    }
}

fn agent() -> Agent {
    Agent::config_builder()
        .proxy(None)
        .http_status_as_error(false)
        .timeout_global(Some(HANG_TIMEOUT))
        .build()
        .new_agent()
}

/// A request in progress, for a test that decides when each byte goes.
pub struct Wire(TcpStream);

impl Wire {
    pub fn send(&mut self, bytes: &[u8]) {
        self.0.write_all(bytes).unwrap();
    }

    pub fn stop_sending(&self) {
        self.0.shutdown(Shutdown::Write).unwrap();
    }

    /// Waits until the server has begun to read the body.
    pub fn await_continue(&mut self) {
        let mut interim = [0; 25];
        self.0.read_exact(&mut interim).unwrap();
        assert_eq!(&interim, b"HTTP/1.1 100 Continue\r\n\r\n");
    }

    /// The status and the JSON.
    pub fn answer(mut self) -> (u16, Value) {
        let mut text = String::new();
        self.0.read_to_string(&mut text).unwrap();
        let (head, body) = text.split_once("\r\n\r\n").unwrap();
        (head.split(' ').nth(1).unwrap().parse().unwrap(), serde_json::from_str(body).unwrap())
    }
}

pub fn json_of(response: Response<Body>, status: u16) -> Value {
    assert_eq!(response.status(), status);
    assert_eq!(response.headers()["content-type"], "application/json");
    serde_json::from_reader(response.into_body().into_reader()).unwrap()
}

#[track_caller]
pub fn assert_refused(response: Response<Body>, status: u16, cause: &str) {
    let body = json_of(response, status);
    assert!(body["error"].as_str().unwrap().contains(cause), "{body} does not mention {cause:?}");
}

/// A stream's events, as names with data. A stream that breaks off rather than ends is a panic.
pub struct Events(BufReader<BodyReader<'static>>);

impl Events {
    pub fn of(response: Response<Body>) -> Self {
        assert_eq!(response.status(), 200);
        assert_eq!(response.headers()["content-type"], "text/event-stream");
        Self(BufReader::new(response.into_body().into_reader()))
    }

    fn next_field(&mut self, prefix: &str) -> Option<String> {
        (&mut self.0).lines().find_map(|line| line.unwrap().strip_prefix(prefix).map(str::to_owned))
    }
}

impl Iterator for Events {
    type Item = (String, Value);

    fn next(&mut self) -> Option<Self::Item> {
        let name = self.next_field("event: ")?;
        Some((name, serde_json::from_str(&self.next_field("data: ").unwrap()).unwrap()))
    }
}
