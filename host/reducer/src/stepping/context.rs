//! What all collectives of one step on one rank have in common.

use std::sync::Arc;
use std::time::Instant;

use super::device::DeviceStep;
use crate::custom::{CustomReport, CustomStep};

#[derive(Clone)]
pub struct Context {
    pub step: u64,
    pub started: Instant,
    /// Since the step before began.
    pub interval_us: Option<u64>,
    /// Whether this rank counts towards the mean's divisor; one that has run out of input may not.
    pub counts: bool,
    pub loss_scale: Option<f32>,
    /// Given if the plan has custom recipes.
    pub custom: Option<Arc<CustomStep>>,
    /// How many this rank may use for a large copy.
    pub threads: usize,
    pub devices: Arc<[DeviceStep]>,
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
        if self.devices.iter().any(|device| device.gpu.wait_for_all().is_err() || device.overflow.is_set()) {
            custom.note_overflow();
        }
        custom.report()
    }
}
