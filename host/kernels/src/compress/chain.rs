//! Operations on each element, one after another. They run together on a tile that stays in the cache, so the values
//! between them are never stored.

use super::arithmetic::{Binary, Fold, Unary};
use super::noise::fill_with_noise_from;
use super::packing::{Dither, Packing};
use crate::{DType, write_from_f32};

/// About this many values make a tile.
const TILE: usize = 2048;

/// Where a chain gets one value for each position. `B` is bytes on some device.
#[derive(Clone, Debug)]
#[allow(missing_docs)]
pub enum Operand<B> {
    Constant(f32),
    /// With its seed.
    Noise(u64),
    /// Values of f32 that are repeated or transposed. Positions run through rows of that many `columns`, and `strides`
    /// lead from one row to the next and from one column to the next.
    Strided {
        bytes: B,
        columns: usize,
        strides: [usize; 2],
    },
    /// The `fold` of one or more `parts`, which are packed alike and start `stride` bytes apart.
    Packed {
        bytes: B,
        packing: Packing,
        parts: usize,
        stride: usize,
        fold: Binary,
    },
}

/// What happens to a chain's values next.
#[derive(Clone, Debug)]
#[allow(missing_docs)]
pub enum Link<B> {
    Unary(Unary),
    /// The operand is the right one, unless the link `is_reversed`.
    Binary {
        operation: Binary,
        operand: Operand<B>,
        is_reversed: bool,
    },
}

/// Values that are worked out when they are read.
#[derive(Clone, Debug)]
#[allow(missing_docs)]
pub struct Chain<B> {
    pub len: usize,
    pub first: Operand<B>,
    /// At most [`MAX_LINKS`].
    pub links: Vec<Link<B>>,
}

/// As many as a device's kernels take.
pub const MAX_LINKS: usize = 7;

impl<B> Operand<B> {
    /// The values that `bytes` hold in that form.
    pub fn packed(bytes: B, packing: Packing) -> Self {
        Self::Packed { bytes, packing, parts: 1, stride: 0, fold: Binary::Add }
    }

    fn try_map<'a, C, E>(&'a self, change: &mut impl FnMut(&'a B) -> Result<C, E>) -> Result<Operand<C>, E> {
        Ok(match *self {
            Self::Constant(value) => Operand::Constant(value),
            Self::Noise(seed) => Operand::Noise(seed),
            Self::Strided { ref bytes, columns, strides } => {
                Operand::Strided { bytes: change(bytes)?, columns, strides }
            }
            Self::Packed { ref bytes, packing, parts, stride, fold } => {
                Operand::Packed { bytes: change(bytes)?, packing, parts, stride, fold }
            }
        })
    }
}

impl<B> Chain<B> {
    /// The first `len` values of `first`, as they are.
    pub fn new(len: usize, first: Operand<B>) -> Self {
        Self { len, first, links: Vec::new() }
    }

    /// The `len` values that `bytes` hold as that real `dtype`.
    pub fn stored(bytes: B, dtype: DType, len: usize) -> Self {
        Self::new(len, Operand::packed(bytes, Packing::Cast(dtype)))
    }

    /// Its bytes, if it only reads them as `packing`.
    pub fn bytes_as(&self, packing: Packing) -> Option<&B> {
        match &self.first {
            Operand::Packed { bytes, packing: own, parts: 1, .. } if *own == packing && self.links.is_empty() => {
                Some(bytes)
            }
            _ => None,
        }
    }

    /// How many of its operands lie in memory, which it keeps alive.
    pub fn stored_operands(&self) -> usize {
        self.operands().filter(|operand| matches!(operand, Operand::Strided { .. } | Operand::Packed { .. })).count()
    }

    fn operands(&self) -> impl Iterator<Item = &Operand<B>> {
        let later = self.links.iter().filter_map(|link| match link {
            Link::Binary { operand, .. } => Some(operand),
            Link::Unary(_) => None,
        });
        later.chain([&self.first])
    }

    /// Multiplies or divides by `number`, unless that is 1.
    pub fn scaled(mut self, operation: Binary, number: f32) -> Self {
        let link = Link::Binary { operation, operand: Operand::Constant(number), is_reversed: false };
        self.links.extend((number != 1.0).then_some(link));
        self
    }

    /// The same with other handles on its bytes.
    pub fn try_map<'a, C, E>(&'a self, mut change: impl FnMut(&'a B) -> Result<C, E>) -> Result<Chain<C>, E> {
        let first = self.first.try_map(&mut change)?;
        let link = |link: &'a Link<B>| {
            Ok(match *link {
                Link::Unary(unary) => Link::Unary(unary),
                Link::Binary { operation, ref operand, is_reversed } => {
                    Link::Binary { operation, operand: operand.try_map(&mut change)?, is_reversed }
                }
            })
        };
        Ok(Chain { len: self.len, first, links: self.links.iter().map(link).collect::<Result<_, E>>()? })
    }
}

impl Operand<&[u8]> {
    /// Tiles must start at a multiple of this.
    fn block(&self) -> usize {
        match self {
            Self::Packed { packing: packing @ (Packing::Quantize { .. } | Packing::TopK { .. }), .. } => {
                packing.block()
            }
            _ => 1,
        }
    }

    /// The values from `first` on, if they can be read where they lie.
    fn in_place(&self, first: usize, count: usize) -> Option<&[f32]> {
        match self {
            Self::Packed { bytes, packing: Packing::F32, parts: 1, .. } => {
                bytemuck::try_cast_slice(&bytes[4 * first..4 * (first + count)]).ok()
            }
            _ => None,
        }
    }

    fn read(&self, first: usize, out: &mut [f32], spare: &mut Vec<f32>) {
        match *self {
            Self::Constant(value) => out.fill(value),
            Self::Noise(seed) => fill_with_noise_from(seed, first, out),
            Self::Strided { bytes, columns, strides } => read_strided(bytes, columns, strides, first, out),
            Self::Packed { bytes, packing, parts, stride, fold } => {
                let (start, len) = (packing.bytes(first), packing.bytes(out.len()));
                packing.unpack(&bytes[start..][..len], out);
                for part in 1..parts {
                    spare.resize(out.len(), 0.0);
                    packing.unpack(&bytes[part * stride + start..][..len], spare);
                    fold.apply(out, spare, false);
                }
            }
        }
    }
}

fn read_strided(bytes: &[u8], columns: usize, strides: [usize; 2], mut position: usize, mut out: &mut [f32]) {
    let values = bytes.as_chunks::<4>().0;
    while !out.is_empty() {
        let (row, column, run) = (position / columns, position % columns, out.len().min(columns - position % columns));
        let (now, values) = (out.split_off_mut(..run).unwrap_or_default(), &values[row * strides[0]..]);
        match strides[1] {
            0 => now.fill(f32::from_ne_bytes(values[0])),
            1 => now.iter_mut().zip(&values[column..]).for_each(|(out, &value)| *out = f32::from_ne_bytes(value)),
            step => (column..).zip(now).for_each(|(column, out)| *out = f32::from_ne_bytes(values[column * step])),
        }
        position += run;
    }
}

fn least_common_multiple(a: usize, b: usize) -> usize {
    let (mut divisor, mut rest) = (a, b);
    while rest != 0 {
        (divisor, rest) = (rest, divisor % rest);
    }
    (a / divisor).saturating_mul(b)
}

/// It does not stop early, so that it is vectorised.
pub fn is_within(values: &[f32], limit: f32) -> bool {
    values.iter().fold(true, |all, value| all & (value.abs() <= limit))
}

impl Chain<&[u8]> {
    /// `out` has the [`bytes`](Packing::bytes) of its values.
    pub fn pack(&self, packing: Packing, dither: Dither, out: &mut [u8]) {
        self.for_each_tile(packing.block(), |first, values| {
            let out = &mut out[packing.bytes(first)..][..packing.bytes(values.len())];
            packing.pack(values, Dither { first: dither.first + first, ..dither }, out);
        });
    }

    /// Gives `out` one value for each `block`.
    pub fn fold(&self, fold: Fold, block: usize, out: &mut [f32]) {
        self.for_each_tile(block, |first, values| fold.apply(values, block, &mut out[first / block..]));
    }

    /// Whether no magnitude exceeds `limit`, and none is NaN. The values are also written to `out`, if that is given.
    pub fn check(&self, limit: f32, mut out: Option<(DType, &mut [u8])>) -> bool {
        let mut all = true;
        self.for_each_tile(1, |first, values| {
            all &= is_within(values, limit);
            out.iter_mut().for_each(|(dtype, out)| write_from_f32(*dtype, values, &mut out[first * dtype.size()..]));
        });
        all
    }

    /// Shows `visit` the first position and the values of each tile. A tile has whole blocks of that length.
    fn for_each_tile(&self, block: usize, mut visit: impl FnMut(usize, &[f32])) {
        let unit = self.operands().map(Operand::block).fold(block, least_common_multiple);
        let tile = TILE.next_multiple_of(unit.clamp(1, self.len.max(1)));
        let [mut values, mut other, mut spare] = Default::default();
        for first in (0..self.len).step_by(tile) {
            let count = tile.min(self.len - first);
            if let Some(values) = self.first.in_place(first, count).filter(|_| self.links.is_empty()) {
                visit(first, values);
                continue;
            }
            Vec::resize(&mut values, count, 0.0);
            self.first.read(first, &mut values, &mut spare);
            for link in &self.links {
                match *link {
                    Link::Unary(unary) => unary.apply(&mut values),
                    Link::Binary { operation, operand: Operand::Constant(value), is_reversed } => {
                        operation.apply(&mut values, &[value], is_reversed);
                    }
                    Link::Binary { operation, ref operand, is_reversed } => {
                        let right = operand.in_place(first, count).unwrap_or_else(|| {
                            other.resize(count, 0.0);
                            operand.read(first, &mut other, &mut spare);
                            &other
                        });
                        operation.apply(&mut values, right, is_reversed);
                    }
                }
            }
            visit(first, &values);
        }
    }
}
