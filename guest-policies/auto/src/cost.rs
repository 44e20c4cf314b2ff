//! What a bucket costs: α + β · bytes.

/// What a bucket costs outside its transfer: the wake-up of the thread that reduces it, and the ranks' meeting.
const WAKE_UP_US: f64 = 100.0;
/// The size of a bucket that is taken to spend half its time on α, until the measured sizes differ enough to tell.
const HALF_SPEED_BYTES: f64 = 128.0 * 1024.0;

/// A measured bucket.
#[derive(Clone, Copy)]
pub struct Point {
    pub bytes: f64,
    pub us: f64,
}

#[derive(Clone, Copy)]
pub struct Cost {
    /// α
    pub fixed_us: f64,
    /// β
    pub us_a_byte: f64,
}

impl Cost {
    /// Least squares, in which a long transfer is allowed a larger error. There must be a point.
    pub fn fit(points: &[Point]) -> Self {
        let weight = |point: &Point| 1.0 / (point.us + WAKE_UP_US);
        let total: f64 = points.iter().map(weight).sum();
        let mean = |of: &dyn Fn(&Point) -> f64| points.iter().map(|at| weight(at) * of(at)).sum::<f64>() / total;
        let (bytes, us) = (mean(&|point| point.bytes), mean(&|point| point.us));
        let sizes = points.iter().map(|point| point.bytes);
        let (least, most) = (sizes.clone().fold(f64::MAX, f64::min), sizes.fold(0.0, f64::max));
        let us_a_byte = if most >= 2.0 * least + HALF_SPEED_BYTES {
            let slope = mean(&|point| (point.bytes - bytes) * (point.us - us))
                / mean(&|point| (point.bytes - bytes) * (point.bytes - bytes));
            slope.min(us / bytes).max(0.0)
        } else {
            us / (bytes + HALF_SPEED_BYTES)
        };
        Self { fixed_us: us - us_a_byte * bytes + WAKE_UP_US, us_a_byte }
    }
}
