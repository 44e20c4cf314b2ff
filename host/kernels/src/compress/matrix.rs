//! Products with a thin matrix, and orthogonal columns.

use super::floats::Floats;
use super::noise::fill_with_noise;
use super::simd::{vectorised, vectorised_widest};

/// A tile of a product has this many rows and columns, which stay in registers.
const ROWS: usize = 4;
const COLUMNS: usize = 16;
/// A column that keeps less of its length than this, once the earlier ones are taken out, is only rounding.
const LEAST_KEPT: f64 = 1e-6;

/// That of a matrix whose rows lie one after another.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[allow(missing_docs)]
pub struct Shape {
    pub rows: usize,
    pub columns: usize,
}

#[allow(clippy::len_without_is_empty)]
impl Shape {
    /// That of one number.
    pub const SCALAR: Self = Self { rows: 1, columns: 1 };

    /// Its number of values, which is never 0.
    pub fn len(self) -> usize {
        self.rows.saturating_mul(self.columns)
    }

    /// With rows and columns exchanged.
    pub fn transposed(self) -> Self {
        Self { rows: self.columns, columns: self.rows }
    }
}

impl std::fmt::Display for Shape {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(formatter, "{} x {}", self.rows, self.columns)
    }
}

/// One side of a product.
#[derive(Clone, Copy)]
pub struct Factor<V> {
    /// Its values.
    pub values: V,
    /// Its shape in the product.
    pub shape: Shape,
    /// Whether the values are those of its transpose.
    pub is_transposed: bool,
}

impl<V> Factor<V> {
    /// From one row to the next, and from one column to the next.
    pub fn strides(&self) -> (usize, usize) {
        if self.is_transposed { (1, self.shape.rows) } else { (self.shape.columns, 1) }
    }

    /// The same with another handle on its values.
    pub fn with<W>(&self, values: W) -> Factor<W> {
        Factor { values, shape: self.shape, is_transposed: self.is_transposed }
    }
}

/// Each value of `out` is summed in the order of the inner dimension.
pub fn matmul(a: Factor<&[f32]>, b: Factor<&[f32]>, out: &mut [f32]) {
    let (Shape { rows, columns: inner }, columns) = (a.shape, b.shape.columns);
    // `b` in strips of a tile's width, so that a tile reads it in order.
    let strips = Floats::filled(columns.next_multiple_of(COLUMNS) * inner, |strips| {
        let strips = strips.as_chunks_mut::<COLUMNS>().0.chunks_mut(inner);
        strips.zip((0..columns).step_by(COLUMNS)).for_each(|(strip, first)| copy_strip(b, first, strip));
    });
    let (strips, mut band) = (strips.as_chunks::<COLUMNS>().0, Vec::new());
    vectorised_widest(
        #[inline(always)]
        || {
            for (first, out) in (0..rows).step_by(ROWS).zip(out.chunks_mut(ROWS * columns)) {
                if !a.is_transposed {
                    let row = |row: usize| &a.values[(first + row).min(rows - 1) * inner..][..inner];
                    let rows = row(0).iter().zip(row(1)).zip(row(2)).zip(row(3));
                    write_tiles(rows.map(|(((&a, &b), &c), &d)| [a, b, c, d]), strips, columns, out);
                    continue;
                }
                // These rows lie side by side in memory, so several tiles' are fetched together.
                if first % COLUMNS == 0 {
                    band.resize(inner, [0.0; COLUMNS]);
                    copy_strip(Factor { shape: a.shape.transposed(), is_transposed: false, ..a }, first, &mut band);
                }
                let part = first % COLUMNS / ROWS;
                write_tiles(band.iter().map(|run| run.as_chunks::<ROWS>().0[part]), strips, columns, out);
            }
        },
    );
}

/// Gives `strip` the columns of `matrix` from `first` on, and zeros where there are none.
#[inline(always)]
fn copy_strip(matrix: Factor<&[f32]>, first: usize, strip: &mut [[f32; COLUMNS]]) {
    let ((row_step, column_step), count) = (matrix.strides(), COLUMNS.min(matrix.shape.columns - first));
    for (row, run) in strip.iter_mut().enumerate() {
        let values = &matrix.values[row * row_step + first * column_step..];
        *run = match values.first_chunk() {
            Some(whole) if (column_step, count) == (1, COLUMNS) => *whole,
            _ => std::array::from_fn(|column| if column < count { values[column * column_step] } else { 0.0 }),
        };
    }
}

/// Fills a few rows of `out`, given the same rows of the left factor side by side.
#[inline(always)]
fn write_tiles(
    panel: impl ExactSizeIterator<Item = [f32; ROWS]> + Clone,
    strips: &[[f32; COLUMNS]],
    columns: usize,
    out: &mut [f32],
) {
    for (left, strip) in (0..columns).step_by(COLUMNS).zip(strips.chunks(panel.len())) {
        for (out, row) in out.chunks_mut(columns).zip(tile(panel.clone(), strip)) {
            match out[left..].first_chunk_mut() {
                Some(whole) => *whole = row,
                None => out[left..].copy_from_slice(&row[..columns - left]),
            }
        }
    }
}

#[inline(always)]
fn tile(panel: impl Iterator<Item = [f32; ROWS]>, strip: &[[f32; COLUMNS]]) -> [[f32; COLUMNS]; ROWS] {
    #[inline(always)]
    fn add(totals: &mut [f32; COLUMNS], factor: f32, values: &[f32; COLUMNS]) {
        for column in 0..COLUMNS {
            totals[column] += factor * values[column];
        }
    }
    let [mut first, mut second, mut third, mut fourth] = [[0.0; COLUMNS]; ROWS];
    for (factors, values) in panel.zip(strip) {
        add(&mut first, factors[0], values);
        add(&mut second, factors[1], values);
        add(&mut third, factors[2], values);
        add(&mut fourth, factors[3], values);
    }
    [first, second, third, fourth]
}

/// Gram-Schmidt in f64. A column that adds nothing is replaced by noise, so that a power iteration which meets a
/// gradient of zeros does not stay at zero for good.
pub fn orthogonalize(values: &[f32], shape: Shape, out: &mut [f32]) {
    let mut columns: Vec<Vec<f64>> = Vec::with_capacity(shape.columns);
    vectorised(
        #[inline(always)]
        || {
            for at in 0..shape.columns {
                let mut column: Vec<f64> =
                    values.iter().skip(at).step_by(shape.columns).map(|&value| value.into()).collect();
                if !normalize(&mut column, &columns) {
                    let noise = Floats::filled(shape.rows, |noise| fill_with_noise(at as u64, noise));
                    column = noise.iter().map(|&value| value.into()).collect();
                    if !normalize(&mut column, &columns) {
                        column.fill(0.0);
                    }
                }
                out.iter_mut()
                    .skip(at)
                    .step_by(shape.columns)
                    .zip(&column)
                    .for_each(|(out, &value)| *out = value as f32);
                columns.push(column);
            }
        },
    );
}

/// Takes the `earlier` columns out of `column`, and gives it length 1. Says whether anything was left. A NaN stays.
#[inline(always)]
fn normalize(column: &mut [f64], earlier: &[Vec<f64>]) -> bool {
    let before = dot(column, column).sqrt();
    for other in earlier {
        let along = dot(column, other);
        for (value, other) in column.iter_mut().zip(other) {
            *value -= along * other;
        }
    }
    let length = dot(column, column).sqrt();
    for value in column {
        *value *= length.recip();
    }
    length > LEAST_KEPT * before || !before.is_finite()
}

#[inline(always)]
fn dot(a: &[f64], b: &[f64]) -> f64 {
    let ((a_runs, a_rest), (b_runs, b_rest), mut lanes) = (a.as_chunks::<8>(), b.as_chunks::<8>(), [0.0; 8]);
    for (a, b) in a_runs.iter().zip(b_runs) {
        for lane in 0..8 {
            lanes[lane] += a[lane] * b[lane];
        }
    }
    lanes.into_iter().chain(a_rest.iter().zip(b_rest).map(|(a, b)| a * b)).sum()
}
