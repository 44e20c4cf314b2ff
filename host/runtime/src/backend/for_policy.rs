//! What a device offers to a policy's own reduction of one bucket.

use std::ops::Range;

use bucketline_collectives::{Call, Channel, Result};
use bucketline_kernels::compress::{Chain, Dither, Factor, Fold, Packing, Shape};
use bucketline_kernels::{Buffer, DType};

use crate::memory::{Bytes, Memory};

/// A value that starts at a multiple of this is read with whole vectors.
const ALIGNMENT: usize = 16;

/// Where the pieces that an exchange brings go in one new memory. A rank's come in the order in which it sends them.
#[derive(Default)]
pub struct Arrivals {
    /// The sender and the place of each, in ascending order of place.
    pub pieces: Vec<(usize, Range<usize>)>,
    pub len: usize,
}

impl Arrivals {
    /// Starts a value, and returns its place.
    pub fn start_value(&mut self) -> usize {
        self.len = self.len.next_multiple_of(ALIGNMENT);
        self.len
    }

    /// Expects the next `len` bytes of that value from `rank`.
    pub fn expect(&mut self, rank: usize, len: usize) {
        self.pieces.push((rank, self.len..self.len + len));
        self.len += len;
    }

    /// Expects a value of `len` bytes from each of `ranks`. Returns their place, and how far apart they start.
    pub fn expect_each(&mut self, ranks: &[usize], len: usize) -> (Range<usize>, usize) {
        let start = self.start_value();
        for &rank in ranks {
            self.start_value();
            self.expect(rank, len);
        }
        (start..self.len, len.next_multiple_of(ALIGNMENT))
    }
}

/// An exact sum over the ranks, in their order.
pub struct ExactSum {
    /// This rank's values are zeros but for these, each with its offset.
    pub pieces: Vec<(Bytes, usize)>,
    pub len: usize,
    pub dtype: DType,
    pub divisor: usize,
}

/// A device only queues the work, unless a call returns data to the host.
pub trait PolicyBackend {
    fn pack(&mut self, chain: &Chain<Bytes>, packing: Packing, dither: Dither) -> Result<Memory>;

    fn fold(&mut self, chain: &Chain<Bytes>, fold: Fold, block: usize) -> Result<Memory>;

    fn multiply(&mut self, a: Factor<Bytes>, b: Factor<Bytes>) -> Result<Memory>;

    fn orthogonalize(&mut self, matrices: &[(Bytes, Shape)]) -> Result<Vec<Memory>>;

    /// The result may have bytes to spare.
    fn sum(&mut self, channel: &mut Channel, call: Call<'_>, sum: &ExactSum) -> Result<Memory>;

    /// Each rank, this one too, gets the pieces that are `sent` to it.
    fn all_to_all(
        &mut self,
        channel: &mut Channel,
        call: Call<'_>,
        sent: &[Vec<Bytes>],
        arrivals: &Arrivals,
    ) -> Result<Memory>;

    /// All ranks get this one's `own` pieces.
    fn all_gather(
        &mut self,
        channel: &mut Channel,
        call: Call<'_>,
        own: &[Bytes],
        arrivals: &Arrivals,
    ) -> Result<Memory>;

    /// Memory that this device can read, with the same contents.
    fn take_over(&mut self, memory: &Memory) -> Result<Memory>;

    /// `pieces` end to end.
    fn read(&mut self, pieces: &[Bytes]) -> Result<Buffer>;

    /// For each of `chains`, whether a value is NaN or its magnitude exceeds `limit`.
    fn exceed(&mut self, chains: &[Chain<Bytes>], limit: f32) -> Result<Vec<bool>>;

    /// Copies each piece into its place in the bucket.
    fn put_back(&mut self, pieces: &[(Bytes, Range<usize>)]) -> Result<()>;

    /// Writes `chain`, which does not read the bucket, over the member at `position`.
    fn put_result(&mut self, position: usize, chain: &Chain<Bytes>, limit: f32) -> Result<()>;

    /// Shows the bucket to `edit` in main memory.
    fn edit_on_host(&mut self, edit: &mut dyn FnMut(&mut [u8]) -> Result<()>) -> Result<()>;

    /// A collective call that ends the work. Returns the positions whose results exceeded their limits.
    fn finish(&mut self, call: Call<'_>) -> Result<Vec<usize>>;
}
