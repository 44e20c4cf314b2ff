//! Broadcast of many tensors at once.

use bucketline_collectives::Result;

use crate::driver::{DeviceSlice, Memory, Span};
use crate::kernels::dense::{Change, GROUP_BYTES, Piece, move_values};
use crate::{Gpu, Interval};

/// Tensors are packed into a buffer of at most this length, again and again.
const WINDOW_BYTES: usize = 32 << 20;

impl Gpu {
    /// Queues the copying of `root`'s `tensors` over every other rank's. All ranks must give the same lengths.
    /// Returns the intervals of its collectives.
    pub fn broadcast(&self, name: &str, root: usize, tensors: &[DeviceSlice]) -> Result<Vec<Interval>> {
        let (stream, others) = self.streams_of(tensors.iter())?;
        others.iter().try_for_each(|other| stream.follow(other))?;
        let windows = windows(tensors.iter().map(DeviceSlice::span));
        let filled = |window: &[(usize, Span<'_>)]| window.last().map_or(0, |(offset, span)| offset + span.len());
        let memory = Memory::new(&stream, windows.iter().map(|window| filled(window)).max().unwrap_or(0))?;
        let mut intervals = Vec::new();
        for window in &windows {
            let copy = |memory: &Memory| {
                let both = window.iter().map(|&(offset, span)| (memory.span().part(offset..offset + span.len()), span));
                let pieces: Vec<_> = match self.rank == root {
                    true => both.map(|(packed, own)| Piece::new(own, packed)).collect(),
                    false => both.map(|(packed, own)| Piece::new(packed, own)).collect(),
                };
                move_values(&stream, Change::NONE, &pieces)
            };
            if self.rank == root {
                copy(&memory)?;
            }
            let data = memory.span().part(0..filled(window));
            intervals.push(
                self.collective(name, &stream, (), |scope| scope.group(|calls| calls.broadcast(root, data, data)))?,
            );
            if self.rank != root {
                self.poison_if_aborted(&stream, &[data])?;
                copy(&memory)?;
            }
        }
        others.iter().try_for_each(|other| other.follow(&stream)).map(|()| intervals)
    }
}

/// Lays `spans` end to end, each aligned, and cuts that into windows. Each piece comes with its offset in its window.
fn windows<'a>(spans: impl Iterator<Item = Span<'a>>) -> Vec<Vec<(usize, Span<'a>)>> {
    let (mut windows, mut offset) = (Vec::new(), WINDOW_BYTES);
    for mut rest in spans {
        while !rest.is_empty() {
            if offset == WINDOW_BYTES {
                windows.push(Vec::new());
                offset = 0;
            }
            let len = rest.len().min(WINDOW_BYTES - offset);
            windows.last_mut().into_iter().for_each(|window| window.push((offset, rest.part(0..len))));
            (rest, offset) = (rest.part(len..rest.len()), (offset + len).next_multiple_of(GROUP_BYTES));
        }
    }
    windows
}
