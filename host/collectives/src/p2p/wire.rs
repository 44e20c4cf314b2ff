//! The byte queues to and from one rank, wherever it is.

use crate::net::Pipe;
use crate::shm::{RingReader, RingWriter, SharedHeader};

pub enum Wire {
    Shared(RingWriter, RingReader),
    Network(Pipe),
}

impl Wire {
    pub fn room(&self) -> usize {
        match self {
            Self::Shared(writer, _) => writer.room(),
            Self::Network(pipe) => pipe.room(),
        }
    }

    /// Writes as much of `bytes` as there is room for, and returns how much that was.
    pub fn write(&mut self, bytes: &[u8]) -> usize {
        match self {
            Self::Shared(writer, _) => writer.write(bytes),
            Self::Network(pipe) => pipe.write(bytes),
        }
    }

    /// Whether all that was written would arrive if this rank went away now.
    pub fn is_flushed(&self) -> bool {
        match self {
            Self::Shared(..) => true,
            Self::Network(pipe) => pipe.is_flushed(),
        }
    }

    pub fn available(&self) -> usize {
        match self {
            Self::Shared(_, reader) => reader.available(),
            Self::Network(pipe) => pipe.available(),
        }
    }

    /// Fills as much of `bytes` as has arrived, and returns how much that was.
    pub fn read(&mut self, bytes: &mut [u8]) -> usize {
        match self {
            Self::Shared(_, reader) => reader.read(bytes),
            Self::Network(pipe) => pipe.read(bytes),
        }
    }

    /// To be called while a receive waits for the peer.
    pub fn watch_for_exit(&mut self) {
        if let Self::Network(pipe) = self {
            pipe.watch_for_exit();
        }
    }

    /// Whether nothing more will come from `peer` than is available.
    pub fn is_dead(&self, header: &SharedHeader, peer: usize) -> bool {
        match self {
            Self::Shared(..) => header.is_gone(peer),
            Self::Network(pipe) => pipe.is_dead(),
        }
    }
}
