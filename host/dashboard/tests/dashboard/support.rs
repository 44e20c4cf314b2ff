//! A dashboard to test, records to publish, and an HTTP client.

use std::io::{BufRead, BufReader};
use std::sync::Arc;
use std::thread;
use std::time::{Duration, Instant};

use bucketline_dashboard::{Config, Dashboard};
use bucketline_reducer::{
    BucketRecord, BucketTiming, DType, Event, Layout, Monitor, PlanRecord, RankTiming, StepRecord,
};
use serde_json::Value;
use ureq::http::{Request, Response};
use ureq::{Agent, Body, BodyReader};

pub const TOKEN: &str = "full-token";
pub const VIEW_TOKEN: &str = "view-token";
pub const EVENTS: &str = "/api/v1/models/0/events";
/// Only turns a hang into a failure.
pub const PATIENCE: Duration = Duration::from_secs(120);

pub fn config() -> Config {
    Config { address: "127.0.0.1:0".into(), token: Some(TOKEN.into()), view_token: Some(VIEW_TOKEN.into()) }
}

/// A dashboard with one model, number 0, and a client of it.
pub fn serve_one_model() -> (Dashboard, Arc<Monitor>, Client) {
    let dashboard = Dashboard::start(config()).unwrap();
    let monitor = Arc::new(Monitor::new(plan(0)));
    dashboard.add_model(0, "Net", &monitor);
    let client = Client::of(&dashboard);
    (dashboard, monitor, client)
}

pub fn plan(version: u64) -> PlanRecord {
    let parameters = vec!["embedding.weight".into()];
    let bucket = BucketRecord { parameters, bytes: 4096, dtype: DType::F32, layout: Layout::Sparse, tail: false };
    PlanRecord { version, bucketing: "size-cap".into(), reduction: "mean".into(), buckets: vec![bucket] }
}

pub fn step(step: u64, plan_version: u64, bucket_count: usize) -> Event {
    let buckets = vec![BucketTiming { ready_us: 10, start_us: 20, end_us: 50, bytes_sent: 64 }; bucket_count];
    let ranks = vec![RankTiming { rank: 0, backward_us: 30, exposed_us: 20, buckets }];
    Event::Step(Arc::new(StepRecord { step, plan_version, ranks }))
}

pub fn wait_until(what: &str, mut holds: impl FnMut() -> bool) {
    let deadline = Instant::now() + PATIENCE;
    while !holds() {
        assert!(Instant::now() < deadline, "gave up waiting until {what}");
        thread::sleep(Duration::from_millis(10));
    }
}

pub struct Client {
    /// The dashboard's `host:port`.
    pub address: String,
}

impl Client {
    pub fn of(dashboard: &Dashboard) -> Self {
        Self { address: dashboard.url().split('/').nth(2).unwrap().to_owned() }
    }

    /// Sends one request on a connection of its own.
    pub fn send(&self, method: &str, path: &str, authorization: Option<&str>) -> Result<Response<Body>, ureq::Error> {
        let mut request = Request::builder().method(method).uri(format!("http://{}{path}", self.address));
        if let Some(authorization) = authorization {
            request = request.header("Authorization", authorization);
        }
        let config = Agent::config_builder().proxy(None).http_status_as_error(false).timeout_global(Some(PATIENCE));
        config.build().new_agent().run(request.body(()).unwrap())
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

fn json_of(response: Response<Body>, status: u16) -> Value {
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
