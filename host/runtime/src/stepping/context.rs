//! What all collectives of one step on one rank have in common.

use std::sync::Arc;
use std::time::Instant;

use parking_lot::Mutex;

use super::device::DeviceStep;
use crate::custom::{CustomReport, CustomStep};

#[derive(Clone)]
pub struct Context {
    pub step: u64,
    pub started: Instant,
    /// Since the step before began.
    pub interval_us: Option<u64>,
    /// This rank's in the mean.
    pub weight: f64,
    /// A device is given a bucket before the ranks' weights are known, and multiplies it by its own over this one.
    pub unit_weight: f64,
    pub loss_scale: Option<f32>,
    /// Given if the plan has custom recipes.
    pub custom: Option<Arc<CustomStep>>,
    /// How many this rank may use for a large copy.
    pub threads: usize,
    pub devices: Arc<[DeviceStep]>,
    pub checks_results: bool,
    pub findings: Arc<Mutex<Findings>>,
}

/// Parameters on the CPU with values that are infinite or NaN.
#[derive(Default)]
pub struct Findings {
    /// In this rank's own gradient.
    pub own: Vec<usize>,
    /// In the result, if results are checked.
    pub results: Vec<usize>,
}

impl Context {
    pub fn now_us(&self) -> u64 {
        self.us_at(Instant::now())
    }

    pub fn us_at(&self, instant: Instant) -> u64 {
        (instant - self.started).as_micros() as u64
    }

    pub fn custom_report(&self) -> CustomReport {
        let Some(custom) = &self.custom else { return CustomReport::default() };
        if self.devices.iter().any(|device| device.gpu.wait_for_all().is_err() || device.has_overflowed()) {
            custom.note_overflow();
        }
        custom.report()
    }
}
