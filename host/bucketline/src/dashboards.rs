//! The process's one dashboard, and the numbers of its models.

use std::env;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use bucketline_dashboard::{Config, Dashboard};
use bucketline_reducer::Reducer;
use parking_lot::Mutex;

use crate::policy::library;

/// With the id of the process that started it: a forked child has the value, but not the server's thread.
static DASHBOARD: Mutex<Option<(u32, Arc<Dashboard>)>> = Mutex::new(None);
static MODELS: AtomicUsize = AtomicUsize::new(0);

/// Starts the dashboard on `address`, unless this process has one already.
pub fn start_dashboard(address: &str) -> Result<Arc<Dashboard>, String> {
    let mut running = DASHBOARD.lock();
    if let Some((_, dashboard)) = running.as_ref().filter(|(owner, _)| *owner == std::process::id()) {
        return Ok(Arc::clone(dashboard));
    }
    let token = |variable| env::var(variable).ok().filter(|token| !token.is_empty());
    let config = Config {
        address: address.into(),
        token: token("BUCKETLINE_TOKEN"),
        view_token: token("BUCKETLINE_VIEW_TOKEN"),
    };
    let dashboard =
        Dashboard::start(config, library()).map_err(|error| format!("cannot start the dashboard: {error}"))?;
    Ok(Arc::clone(&running.insert((std::process::id(), Arc::new(dashboard))).1))
}

/// Gives a new model the next number, whether it is shown or not. Returns the page's address if it is.
pub fn enrol_model(dashboard: Option<&Dashboard>, name: &str, reducer: &Reducer) -> Option<String> {
    let number = MODELS.fetch_add(1, Ordering::Relaxed);
    dashboard?.add_model(number, name, reducer.monitor(), &reducer.steering()?);
    dashboard.map(Dashboard::url)
}
