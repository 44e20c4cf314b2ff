//! The process's one dashboard, and the numbers of its models.

use std::env;
use std::path::Path;
use std::sync::Arc;

use bucketline_collectives::{RankObservation, RankObserver, RankState as ObservedState};
use bucketline_core::{Library, Steering};
use bucketline_dashboard::{Config, Dashboard, StartError};
use bucketline_telemetry::{Monitor, RankState, RankStatus, Record};
use parking_lot::Mutex;

use crate::policy::library;

/// With the id of the process that started it: a forked child has the value, but not the server's thread.
static DASHBOARD: Mutex<Option<(u32, Arc<Dashboard>)>> = Mutex::new(None);
/// How many it has numbered, again with its id, so that a forked child's first model is 0.
static MODELS: Mutex<(u32, usize)> = Mutex::new((0, 0));

/// Starts the dashboard on `address`, unless this process has one already.
pub fn start_dashboard(address: &str) -> Result<Arc<Dashboard>, String> {
    start_dashboard_with(address, library())
}

/// The same, with the library that its clients are to see.
pub fn start_dashboard_with(address: &str, library: Arc<dyn Library>) -> Result<Arc<Dashboard>, String> {
    let mut running = DASHBOARD.lock();
    if let Some((_, dashboard)) = running.as_ref().filter(|(owner, _)| *owner == std::process::id()) {
        return Ok(Arc::clone(dashboard));
    }
    let dashboard = Dashboard::start(config(address), library).map_err(cannot_start)?;
    Ok(Arc::clone(&running.insert((std::process::id(), Arc::new(dashboard))).1))
}

/// Starts a dashboard of its own for the run record at `path`.
pub fn view_record(path: &Path, address: &str) -> Result<Dashboard, String> {
    Dashboard::view(config(address), Record::open(path).map_err(|error| error.to_string())?).map_err(cannot_start)
}

fn config(address: &str) -> Config {
    // One that is not UTF-8 must be refused like any other that is not ASCII, and not count as unset.
    let token =
        |variable| Some(env::var_os(variable)?.to_string_lossy().into_owned()).filter(|token| !token.is_empty());
    Config { address: address.into(), token: token("BUCKETLINE_TOKEN"), view_token: token("BUCKETLINE_VIEW_TOKEN") }
}

fn cannot_start(error: StartError) -> String {
    format!("cannot start the dashboard: {error}")
}

fn next_number() -> usize {
    let (mut models, process) = (MODELS.lock(), std::process::id());
    let number = if models.0 == process { models.1 } else { 0 };
    *models = (process, number + 1);
    number
}

/// Gives a new model the next number, whether it is shown or not. Returns the page's address if it is.
pub fn enrol_model(
    dashboard: Option<&Dashboard>,
    name: &str,
    monitor: &Arc<Monitor>,
    observer: RankObserver,
    steering: Option<&Arc<dyn Steering>>,
) -> Option<String> {
    let number = next_number();
    let observe = move || observer.observations().into_iter().enumerate().map(rank_status).collect();
    monitor.health().observe_ranks(observe);
    dashboard?.add_model(number, name, monitor, steering?);
    dashboard.map(Dashboard::url)
}

fn rank_status((rank, observation): (usize, RankObservation)) -> RankStatus {
    let state = match observation.state {
        ObservedState::Working => RankState::Working,
        ObservedState::Waiting => RankState::Waiting,
        ObservedState::GaveUp => RankState::GaveUp,
        ObservedState::Left => RankState::Left,
        ObservedState::Dead => RankState::Dead,
    };
    RankStatus { rank, state, place: observation.place, since_us: observation.since.as_micros() as u64 }
}
