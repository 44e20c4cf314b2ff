//! Which of a bucket's parameters are reduced in a step, and over how many ranks.

use serde::{Deserialize, Serialize};

use crate::Shares;

/// What a rank brings for one parameter. The greatest over the ranks decides.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Status {
    /// No new gradient. An older one that the rank kept still counts if another rank has a new one.
    Idle,
    /// A new gradient.
    Used,
    /// Not for this bucket: its layout differs, or backward did not get to the end.
    Withheld,
}

/// What a rank sends in the first round of a bucket's collective.
#[derive(Clone, Serialize, Deserialize)]
pub struct BucketHeader {
    /// One for each member.
    pub statuses: Vec<Status>,
    /// The rank's weight in the mean.
    pub weight: f64,
    /// The factor that its loss was scaled by, where that is known.
    pub loss_scale: Option<f32>,
    /// When it came, by its host's clock.
    pub came_us: u64,
}

/// What every rank draws from all ranks' headers.
pub struct Agreement {
    /// The positions of the members to reduce.
    pub positions: Vec<usize>,
    /// Of the ranks' weights.
    pub shares: Shares,
    /// That of any rank, since one that has run out of input scales no loss.
    pub loss_scale: Option<f32>,
    /// When the last rank came, if they share a clock.
    pub last_came_us: u64,
}

impl Agreement {
    /// `headers` has one for each rank.
    pub fn of(headers: &[BucketHeader]) -> Self {
        let greatest = |at: usize| headers.iter().filter_map(|header| header.statuses.get(at)).max();
        let members = headers.iter().map(|header| header.statuses.len()).min().unwrap_or(0);
        Self {
            positions: (0..members).filter(|&at| greatest(at) == Some(&Status::Used)).collect(),
            shares: Shares::of(headers.iter().map(|header| header.weight)),
            loss_scale: headers.iter().find_map(|header| header.loss_scale),
            last_came_us: headers.iter().map(|header| header.came_us).max().unwrap_or(0),
        }
    }
}
