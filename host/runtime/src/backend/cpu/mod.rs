//! The CPU as a backend. Dense buckets lie in memory that the ranks of a host share.

mod policy;

use std::ops::Range;
use std::sync::Arc;

use bucketline_collectives::{self as collectives, Backing, Call, Channel, ChannelQueue, Lease, Segment, SharedPlan};
use bucketline_core::plan::{Bucket, Member};
use bucketline_core::{BucketHeader, DType, Misuse, Parameter, Scaling, Sum};
use bucketline_kernels::{
    self as kernels, Coo, Op, Reduction, Sketch, all_finite, copy_and_measure_on, read_as_f32, scale_and_check, sketch,
    sum_of_squares, write_from_f32,
};
use parking_lot::Mutex;

use self::policy::OnCpu;
use super::for_policy::PolicyBackend;
use super::interface::*;
use super::pool::Pool;
use crate::sparse::{Coalesced, all_reduce_on_cpu};
use crate::{Gradient, Reduced, Result, Trainer};

/// Values are converted in runs of this many, which stay in the first-level cache.
const RUN: usize = 2048;
/// The values from which a conversion's error is taken.
const ERROR_SAMPLE: usize = 256;

pub struct Cpu {
    queue: Arc<ChannelQueue>,
    pool: Arc<Mutex<Pool>>,
    /// How many this rank may use for a large copy.
    threads: usize,
}

struct Dense {
    bucket: Arc<Bucket>,
    segment: Segment,
    /// Where the segment goes afterwards, and under which index.
    home: Option<(Arc<Mutex<Pool>>, usize)>,
    threads: usize,
    encoded: Vec<Range<usize>>,
    wire: DType,
    /// For each member, the sum of its gradient's squares.
    squares: Vec<f64>,
}

struct Sparse {
    dtype: DType,
    tables: Vec<Coalesced>,
}

impl Cpu {
    pub fn new(queue: Arc<ChannelQueue>, threads: usize, in_place: bool, retains_buffers: bool) -> Self {
        Self { queue, pool: Arc::new(Mutex::new(Pool::new(in_place, retains_buffers))), threads }
    }
}

impl Backend for Cpu {
    fn begin_step(&mut self, _: &dyn Trainer, _: usize) -> Result<()> {
        Ok(())
    }

    fn open_dense(&mut self, bucket: &Arc<Bucket>, purpose: Purpose<'_>) -> Result<Box<dyn DenseBuffer>> {
        let (segment, home) = match purpose {
            Purpose::Backward(index, _) | Purpose::Tail(Some(index)) => {
                (self.pool.lock().take(index, bucket, &self.queue)?, Some((Arc::clone(&self.pool), index)))
            }
            Purpose::Tail(None) => (self.queue.allocate(bucket.bytes, Backing::AtOnce)?, None),
        };
        let (threads, wire, squares) = (self.threads, bucket.dtype.real(), vec![0.0; bucket.members.len()]);
        Ok(Box::new(Dense { bucket: Arc::clone(bucket), segment, home, threads, encoded: Vec::new(), wire, squares }))
    }

    fn open_sparse(&mut self, bucket: &Arc<Bucket>, parameters: &[Parameter]) -> Result<Box<dyn SparseBuffer>> {
        let tables =
            bucket.members.iter().map(|member| Coalesced::empty(bucket.dtype, &parameters[member.parameter].shape));
        Ok(Box::new(Sparse { dtype: bucket.dtype, tables: tables.collect() }))
    }

    fn inspect(&mut self, parameters: &[usize], dtype: DType, trainer: &mut dyn Trainer) -> Result<Vec<usize>> {
        let mut not_finite = Vec::new();
        trainer.read(parameters, false, &mut |parameter, gradient| {
            if let Some(Gradient::Dense(values) | Gradient::Sparse(Coo { values, .. })) = gradient {
                not_finite.extend((!all_finite(dtype, values)).then_some(parameter));
            }
            Ok(())
        })?;
        Ok(not_finite)
    }

    fn sketch(&self, dtype: DType, runs: &[(Gradient<'_>, Range<usize>)]) -> Option<Box<dyn Later<Vec<Sketch>>>> {
        let of_run = |(tensor, bytes): &(Gradient<'_>, Range<usize>)| match tensor {
            Gradient::Dense(values) => Some(sketch(dtype, values.get(bytes.clone())?)),
            _ => None,
        };
        Some(Box::new(Ready(runs.iter().map(of_run).collect::<Option<Vec<_>>>()?)))
    }

    fn release_spare_memory(&mut self) {
        self.queue.trim();
    }

    fn forget_buffers(&mut self) {
        self.pool.lock().clear();
    }

    fn is_kept(&self, parameter: usize) -> bool {
        self.pool.lock().is_kept(parameter)
    }
}

impl Buffer for Dense {
    fn put(&mut self, position: usize, parameter: &Parameter, gradient: Option<Gradient<'_>>) -> Result<bool> {
        let range = self.bucket.members[position].range.clone();
        self.squares[position] = match gradient {
            None => {
                self.segment.bytes_mut()[range].fill(0);
                0.0
            }
            // A gradient that is a view of the bucket is there already.
            Some(Gradient::Dense(bytes)) if std::ptr::eq(bytes, &self.segment.bytes()[range.clone()]) => {
                sum_of_squares(parameter.dtype, bytes)
            }
            Some(Gradient::Dense(bytes)) if bytes.len() == range.len() => {
                copy_and_measure_on(self.threads, parameter.dtype, bytes, &mut self.segment.bytes_mut()[range])
            }
            Some(_) => return Err(Misuse::Misfit(parameter.name.clone()).into()),
        };
        Ok(!self.squares[position].is_nan())
    }

    fn squares(&self, _: u64) -> Option<Box<dyn Later<f64>>> {
        Some(Box::new(Ready(self.squares.iter().sum::<f64>())))
    }
}

impl DenseBuffer for Dense {
    fn lease(&self, position: usize) -> Option<Lease> {
        Some(self.segment.lease(self.bucket.members[position].range.clone()))
    }

    /// The conversion is left to `sum`, so that only one range at a time needs a copy.
    fn encode(&mut self, ranges: &[Range<usize>], scaling: Scaling, wire: DType) -> collectives::Result<()> {
        (self.encoded, self.wire) = (ranges.to_vec(), wire);
        self.scale(scaling);
        Ok(())
    }

    fn rounding_error(&self) -> Option<f32> {
        let (dtype, bytes) = (self.bucket.dtype.real(), self.segment.bytes());
        let is_encoded = |member: &&Member| self.encoded.iter().any(|range| range.contains(&member.range.start));
        // An odd stride meets every column of a matrix whose width is a power of two.
        let stride = (self.bucket.bytes / dtype.size() / ERROR_SAMPLE) | 1;
        let places = |member: &Member| member.range.start / dtype.size()..member.range.end / dtype.size();
        let places = self.bucket.members.iter().filter(is_encoded).flat_map(places).step_by(stride);
        let sample: Vec<u8> = places.flat_map(|at| &bytes[at * dtype.size()..][..dtype.size()]).copied().collect();
        let count = sample.len() / dtype.size();
        let (mut exact, mut rounded, mut sent) =
            (vec![0.0; count], vec![0.0; count], vec![0; count * self.wire.size()]);
        read_as_f32(dtype, &sample, &mut exact);
        write_from_f32(self.wire, &exact, &mut sent);
        read_as_f32(self.wire, &sent, &mut rounded);
        let difference: f64 =
            exact.iter().zip(rounded).map(|(exact, rounded)| f64::from(rounded - exact).powi(2)).sum();
        let norm: f64 = exact.iter().map(|&exact| f64::from(exact).powi(2)).sum();
        Some((difference / norm).sqrt() as f32).filter(|error| error.is_finite())
    }

    fn sum(&mut self, channel: Option<&mut Channel>, name: &str, sum: Sum) -> collectives::Result<()> {
        let channel = channel.ok_or_else(|| collectives::Error::Internal("the CPU sums only on a channel".into()))?;
        let (call, dtype, reduction) = (Call::named(name), self.bucket.dtype.real(), reduction(sum, self.wire)?);
        if self.wire == dtype {
            let plan = SharedPlan { reduction, ranges: self.encoded.clone() };
            return channel.all_reduce_shared(call, &mut self.segment, (), |_| Ok(plan)).map(drop);
        }
        for range in &self.encoded {
            let values = &mut self.segment.bytes_mut()[range.clone()];
            let mut travelling = kernels::Buffer::scratch(values.len() / dtype.size() * self.wire.size());
            convert(dtype, values, self.wire, &mut travelling);
            channel.all_reduce(call, reduction, &mut travelling)?;
            convert(self.wire, &travelling, dtype, values);
        }
        Ok(())
    }

    fn sum_with_headers(
        &mut self,
        channel: &mut Channel,
        name: &str,
        header: BucketHeader,
        decide: &mut Decide<'_>,
    ) -> collectives::Result<Vec<BucketHeader>> {
        channel.all_reduce_shared(Call::named(name), &mut self.segment, header, |headers| {
            let (sum, ranges) = decide(headers);
            Ok(SharedPlan { reduction: reduction(sum, self.wire)?, ranges })
        })
    }

    fn for_policy(&mut self) -> collectives::Result<Box<dyn PolicyBackend + '_>> {
        Ok(Box::new(OnCpu::new(&self.bucket, self.segment.bytes_mut())))
    }

    fn decode(
        mut self: Box<Self>,
        positions: &[usize],
        scaling: Scaling,
        checks: bool,
    ) -> collectives::Result<Results> {
        self.scale(scaling);
        let Self { bucket, segment, home, .. } = *self;
        let range = |at: usize| bucket.members[positions[at]].range.clone();
        let is_not_finite = |&at: &usize| checks && !all_finite(bucket.dtype, &segment.bytes()[range(at)]);
        let not_finite = (0..positions.len()).filter(is_not_finite).collect();
        let values = (0..positions.len()).map(|at| Reduced::Dense(segment.lease(range(at)))).collect();
        if let Some((pool, index)) = home {
            pool.lock().give_back(index, segment);
        }
        Ok(Results { values, not_finite, bytes_sent: 0, times: None })
    }
}

impl Dense {
    fn scale(&mut self, Scaling { multiplier, divisor }: Scaling) {
        for range in self.encoded.iter().filter(|_| multiplier != divisor) {
            scale_and_check(
                self.bucket.dtype.real(),
                &mut self.segment.bytes_mut()[range.clone()],
                multiplier / divisor,
            );
        }
    }
}

impl Buffer for Sparse {
    fn put(&mut self, position: usize, parameter: &Parameter, gradient: Option<Gradient<'_>>) -> Result<bool> {
        match gradient {
            None => self.tables[position] = Coalesced::empty(parameter.dtype, &parameter.shape),
            Some(Gradient::Sparse(rows)) if (rows.dtype, rows.shape) == (parameter.dtype, &parameter.shape) => {
                self.tables[position] = Coalesced::new(&format!("the gradient of {}", parameter.name), &rows);
                return Ok(all_finite(rows.dtype, rows.values));
            }
            Some(_) => return Err(Misuse::Misfit(parameter.name.clone()).into()),
        }
        Ok(true)
    }

    fn squares(&self, _: u64) -> Option<Box<dyn Later<f64>>> {
        Some(Box::new(Ready(self.tables.iter().map(|table| table.squares(self.dtype)).sum::<f64>())))
    }
}

impl SparseBuffer for Sparse {
    fn reduce(
        self: Box<Self>,
        channel: &mut Channel,
        call: Call<'_>,
        sum: SparseSum<'_>,
    ) -> collectives::Result<SparseResults> {
        let Self { dtype, mut tables } = *self;
        if sum.factor != 1.0 {
            tables.iter_mut().for_each(|table| table.scale(dtype, sum.factor));
        }
        let wanted: Vec<_> = sum.positions.iter().map(|&position| &tables[position]).collect();
        let tables = all_reduce_on_cpu(channel, call, sum.op, sum.travel, &wanted)?;
        let (rows, strategy) =
            (tables.iter().map(|table| table.count as u64).sum(), tables.first().map(|table| table.strategy));
        let not_finite = (0..tables.len()).filter(|&at| sum.checks && !all_finite(dtype, &tables[at].values)).collect();
        let values = tables.into_iter().map(Reduced::Sparse).collect();
        Ok(SparseResults { results: Results { values, not_finite, bytes_sent: 0, times: None }, rows, strategy })
    }
}

fn reduction(Sum { divisor, rounds_each }: Sum, wire: DType) -> collectives::Result<Reduction> {
    Ok(Reduction::new(if divisor > 1 { Op::mean_of(divisor) } else { Op::Sum }, wire)?.rounding_each(rounds_each))
}

fn convert(from: DType, source: &[u8], to: DType, target: &mut [u8]) {
    let mut run = [0.0; RUN];
    for (source, target) in source.chunks(RUN * from.size()).zip(target.chunks_mut(RUN * to.size())) {
        let run = &mut run[..source.len() / from.size()];
        read_as_f32(from, source, run);
        write_from_f32(to, run, target);
    }
}
