//! A quantity that was measured in a few steps, some of which may be far off.

/// From the median absolute deviation to the standard error of a median, times the root of the count, for normal noise.
const ERROR_PER_DEVIATION: f64 = 1.4826 * 1.2533;

#[derive(Clone, Copy)]
pub struct Sample {
    pub median: f64,
    /// The median absolute deviation.
    deviation: f64,
    pub count: f64,
}

impl Sample {
    /// There must be a value.
    pub fn of(values: impl Iterator<Item = u64>) -> Self {
        let mut values: Vec<u64> = values.collect();
        let centre = median(&mut values);
        values.iter_mut().for_each(|value| *value = value.abs_diff(centre));
        Self { median: centre as f64, deviation: median(&mut values) as f64, count: values.len() as f64 }
    }

    /// The standard error of the difference between the two medians. A few values can lie close by chance, so the
    /// larger deviation counts for both.
    pub fn error_beside(self, other: Self) -> f64 {
        ERROR_PER_DEVIATION * self.deviation.max(other.deviation) * (1.0 / self.count + 1.0 / other.count).sqrt()
    }
}

fn median(values: &mut [u64]) -> u64 {
    values.sort_unstable();
    values[(values.len() - 1) / 2].midpoint(values[values.len() / 2])
}
