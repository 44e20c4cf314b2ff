//! The operations and exchanges of reduction programs. All are queued on the communication stream.

use std::ops::Range;

use bucketline_collectives::Result;
use bucketline_kernels::compress::{Chain, Dither, Factor, Fold, Packing, Shape};
use bucketline_kernels::{Buffer, DType};

use crate::driver::{Flag, Memory, Span};
use crate::gpu::Gpu;
use crate::kernels::dense::{Change, GROUP_BYTES, Piece, move_values};
use crate::kernels::{chain, matrix};

/// For each rank, the places that its pieces go to, in the order in which it sends them.
pub type Places = [Vec<Range<usize>>];

/// Where pieces lie in a message. Each starts a group, so that it is copied in whole groups.
fn staged<'a>(message: Span<'a>, lengths: impl Iterator<Item = usize> + Clone) -> impl Iterator<Item = Span<'a>> {
    let padded = message.cut(lengths.clone().map(|len| len.next_multiple_of(GROUP_BYTES)));
    padded.into_iter().zip(lengths).map(|(span, len)| span.part(0..len))
}

fn message_bytes(lengths: impl Iterator<Item = usize>) -> usize {
    lengths.map(|len| len.next_multiple_of(GROUP_BYTES)).sum()
}

fn lengths_of<'a>(spans: &'a [Span<'a>]) -> impl Iterator<Item = usize> + Clone {
    spans.iter().map(|span| span.len())
}

impl Gpu {
    /// The values of `chain` in that form.
    pub fn pack_chain(&self, chain: &Chain<Span<'_>>, packing: Packing, dither: Dither) -> Result<Memory> {
        chain::pack(&self.stream, chain, packing, dither)
    }

    /// An f32 for each `block` of its values.
    pub fn fold_chain(&self, chain: &Chain<Span<'_>>, fold: Fold, block: usize) -> Result<Memory> {
        chain::fold(&self.stream, chain, fold, block)
    }

    /// Sets `flag` if a value is NaN or its magnitude exceeds `limit`. The values also go into `target`, if that is given.
    pub fn check_chain(
        &self,
        chain: &Chain<Span<'_>>,
        limit: f32,
        flag: &Flag,
        target: Option<(DType, Span<'_>)>,
    ) -> Result<()> {
        chain::store(&self.stream, chain, target, Some((limit, flag)))
    }

    /// Their product.
    pub fn multiply(&self, a: Factor<Span<'_>>, b: Factor<Span<'_>>) -> Result<Memory> {
        matrix::multiply(&self.stream, a, b)
    }

    /// Orthonormal columns for each.
    pub fn orthogonalize(&self, matrices: &[(Span<'_>, Shape)]) -> Result<Vec<Memory>> {
        matrix::orthogonalize(&self.stream, matrices)
    }

    /// Copies each source into its target, with one launch for many.
    pub fn copy_all<'a>(&self, pairs: impl Iterator<Item = (Span<'a>, Span<'a>)>) -> Result<()> {
        let pieces = pairs.filter(|(source, _)| !source.is_empty()).map(|(source, target)| Piece::new(source, target));
        move_values(&self.stream, Change::NONE, &pieces.collect::<Vec<_>>())
    }

    /// Makes the host wait for the work so far.
    pub fn catch_up(&self) -> Result<()> {
        self.wait(&self.stream.mark()?)
    }

    /// `spans` end to end, in main memory. The host waits for them. It works after a collective has failed too, so that a
    /// policy's state can still be saved.
    pub fn download(&self, spans: &[Span<'_>]) -> Result<Buffer> {
        let all = Memory::new(&self.stream, lengths_of(spans).sum())?;
        self.copy_all(spans.iter().copied().zip(all.span().cut(lengths_of(spans))))?;
        let mut bytes = Buffer::scratch(all.span().len());
        self.on_host_after(Self::wait_despite_failure, &self.stream, all.span(), |values| {
            bytes.copy_from_slice(values);
            Ok(false)
        })?;
        Ok(bytes)
    }

    /// A copy of `bytes` on the device. The host waits for it.
    pub fn upload(&self, bytes: &[u8]) -> Result<Memory> {
        let memory = Memory::new(&self.stream, bytes.len())?;
        self.on_host(&self.stream, memory.span(), |values| {
            values.copy_from_slice(bytes);
            Ok(true)
        })?;
        Ok(memory)
    }

    /// Sums `len` bytes over the ranks as the CPU does. This rank's are zeros but for the `pieces`, each with its offset.
    /// Returns the result, which may be longer, and the bytes sent.
    pub fn sum_pieces(
        &self,
        name: &str,
        pieces: &[(Span<'_>, usize)],
        len: usize,
        dtype: DType,
        divisor: usize,
    ) -> Result<(Memory, u64)> {
        let all = Memory::zeroed(&self.stream, self.in_equal_shares(len))?;
        self.copy_all(pieces.iter().map(|&(span, start)| (span, all.span().part(start..start + span.len()))))?;
        self.collective(name, &self.stream, (), |scope| self.sum_in_order(scope, dtype, all.span(), divisor))?;
        Ok((all, self.all_reduce_traffic(len)))
    }

    /// Sends each rank the pieces that are `sent` to it. Returns `len` bytes with those that came, and the bytes sent.
    pub fn exchange_pieces(
        &self,
        name: &str,
        sent: &[Vec<Span<'_>>],
        places: &Places,
        len: usize,
    ) -> Result<(Memory, u64)> {
        let lengths = sent.iter().map(|pieces| message_bytes(lengths_of(pieces)));
        let outgoing = Memory::new(&self.stream, lengths.clone().sum())?;
        let messages = outgoing.span().cut(lengths);
        let pieces = sent.iter().zip(&messages);
        self.copy_all(pieces.flat_map(|(own, &message)| own.iter().copied().zip(staged(message, lengths_of(own)))))?;
        let all = self.receive(places, len, |incoming| {
            self.collective(name, &self.stream, (), |scope| scope.group(|calls| calls.all_to_all(&messages, incoming)))
        })?;
        Ok((all, (outgoing.span().len() - messages[self.rank].len()) as u64))
    }

    /// The same, with this rank's `own` pieces going to all.
    pub fn gather_pieces(&self, name: &str, own: &[Span<'_>], places: &Places, len: usize) -> Result<(Memory, u64)> {
        let all = self.receive(places, len, |messages| {
            let message = messages[self.rank];
            self.copy_all(own.iter().copied().zip(staged(message, lengths_of(own))))?;
            self.collective(name, &self.stream, (), |scope| scope.group(|calls| calls.all_gather(message, messages)))
        })?;
        Ok((all, (message_bytes(lengths_of(own)) * (self.size - 1)) as u64))
    }

    /// Has `fill` queue a message from each rank, and puts the pieces in their `places`.
    fn receive<T>(&self, places: &Places, len: usize, fill: impl FnOnce(&[Span<'_>]) -> Result<T>) -> Result<Memory> {
        let lengths = places.iter().map(|places| message_bytes(places.iter().map(Range::len)));
        let (incoming, all) = (Memory::new(&self.stream, lengths.clone().sum())?, Memory::new(&self.stream, len)?);
        let messages = incoming.span().cut(lengths);
        fill(&messages)?;
        self.copy_all(places.iter().zip(messages).flat_map(|(places, message)| {
            staged(message, places.iter().map(Range::len))
                .zip(places.iter().map(|place| all.span().part(place.clone())))
        }))?;
        Ok(all)
    }
}
