//! A send or a receive, as the thread for messages gets it.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use bucketline_kernels::DType;

use crate::pending::Promise;

/// The memory that a message is read from or written to, owned until it is done.
pub trait Payload: Send {
    /// The type of its elements.
    fn dtype(&self) -> DType;
    /// Its bytes.
    fn bytes(&mut self) -> &mut [u8];
}

#[derive(Clone, Copy, PartialEq)]
pub enum Direction {
    To(usize),
    /// From one rank, or from any.
    From(Option<usize>),
}

pub struct Request {
    pub direction: Direction,
    pub tag: i64,
    pub payload: Box<dyn Payload>,
    /// Gets the other rank.
    pub promise: Promise<usize>,
    pub withdrawn: Arc<AtomicBool>,
}

impl Request {
    pub fn is_withdrawn(&self) -> bool {
        self.withdrawn.load(Ordering::Relaxed)
    }
}

impl Direction {
    pub fn describe(self, tag: i64) -> String {
        match self {
            Self::To(peer) => format!("send to rank {peer} with tag {tag}"),
            Self::From(Some(peer)) => format!("recv from rank {peer} with tag {tag}"),
            Self::From(None) => format!("recv from any rank with tag {tag}"),
        }
    }
}
