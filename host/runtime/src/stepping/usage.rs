//! Which of a bucket's parameters are reduced in a step, and over how many ranks.

use std::ops::Range;
use std::time::{Instant, SystemTime};

use serde::{Deserialize, Serialize};

use super::shares::Shares;
use crate::plan::{Bucket, Member};

/// What a rank brings for one parameter. The greatest over the ranks decides.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Status {
    /// No new gradient. An older one that the rank kept still counts if another rank has a new one.
    Idle,
    Used,
    /// Not for this bucket: its layout differs, or backward did not get to the end.
    Withheld,
}

/// What a rank says before a bucket is reduced.
#[derive(Serialize, Deserialize)]
pub struct Note {
    pub statuses: Vec<Status>,
    pub weight: f64,
    pub loss_scale: Option<f32>,
    pub came: SystemTime,
}

impl Note {
    /// That of a rank which has multiplied its bucket by its share already.
    pub fn evened(&self) -> Self {
        Self { statuses: self.statuses.clone(), weight: f64::from(self.weight > 0.0), ..*self }
    }
}

pub struct Usage {
    /// The positions of the members to reduce.
    pub positions: Vec<usize>,
    pub shares: Shares,
    /// That of any rank, since one that has run out of input scales no loss.
    pub loss_scale: Option<f32>,
    /// When this rank noticed that all had come.
    pub agreed_at: Instant,
    /// When the last came, if they share a clock.
    pub last_came: SystemTime,
}

impl Usage {
    pub fn agreed(notes: &[Note]) -> Self {
        let is_used = |&at: &usize| notes.iter().map(|note| note.statuses[at]).max() == Some(Status::Used);
        let positions = (0..notes[0].statuses.len()).filter(is_used).collect();
        let last_came = notes.iter().map(|note| note.came).max().unwrap_or(SystemTime::UNIX_EPOCH);
        let loss_scale = notes.iter().find_map(|note| note.loss_scale);
        Self {
            positions,
            shares: Shares::of(notes.iter().map(|note| note.weight)),
            loss_scale,
            agreed_at: Instant::now(),
            last_came,
        }
    }

    pub fn members<'a>(&self, bucket: &'a Bucket) -> impl Iterator<Item = &'a Member> {
        self.positions.iter().map(|&position| &bucket.members[position])
    }

    /// Their bytes. Neighbours are joined over the padding between them, so that small gradients go as one range.
    pub fn ranges(&self, bucket: &Bucket) -> Vec<Range<usize>> {
        let span = |run: &[usize]| bucket.members[run[0]].range.start..bucket.members[run[run.len() - 1]].range.end;
        self.positions.chunk_by(|&a, &b| a + 1 == b).map(span).collect()
    }
}
