//! Buckets on a CUDA device. They hold the trainer's gradients themselves until they are packed.

use std::ops::Range;
use std::sync::Arc;

use bucketline_collectives::{self as collectives, Call, Channel};
use bucketline_core::plan::Bucket;
use bucketline_core::{BucketHeader, DType, Misuse, Parameter, Scaling, Sum};
use bucketline_cuda::{DeviceCoo, DeviceSlice, DeviceTable, Event, PackedBucket, Packing, Part};

use super::later::{BucketEvents, DeviceStep};
use super::policy::OnDevice;
use super::squares;
use crate::backend::for_policy::PolicyBackend;
use crate::backend::interface::*;
use crate::sparse::{DeviceReduction, all_reduce_on_device};
use crate::{Gradient, Reduced, Result};

pub struct Dense {
    step: DeviceStep,
    bucket: Arc<Bucket>,
    gradients: Vec<Option<DeviceSlice>>,
    /// Whether the ranks sum it in place, and the trainer's memory for that.
    in_place: bool,
    memory: Option<DeviceSlice>,
    first: Option<Event>,
    packed: Option<PackedBucket>,
}

pub struct Sparse {
    step: DeviceStep,
    bucket: Arc<Bucket>,
    tables: Vec<DeviceCoo>,
    first: Option<Event>,
    ready: Option<Event>,
}

fn not_packed() -> collectives::Error {
    collectives::Error::Internal("a bucket was used before it was packed".into())
}

impl Dense {
    pub fn new(step: DeviceStep, bucket: &Arc<Bucket>, memory: Option<&DeviceSlice>) -> Self {
        let (gradients, in_place) = (vec![None; bucket.members.len()], memory.is_some());
        Self {
            step,
            bucket: Arc::clone(bucket),
            gradients,
            in_place,
            memory: memory.cloned(),
            first: None,
            packed: None,
        }
    }
}

impl Buffer for Dense {
    fn put(&mut self, position: usize, parameter: &Parameter, gradient: Option<Gradient<'_>>) -> Result<bool> {
        self.gradients[position] = match gradient {
            None => None,
            Some(Gradient::DeviceDense(slice)) if slice.bytes() == parameter.bytes() => Some(slice.clone()),
            Some(_) => return Err(Misuse::Misfit(parameter.name.clone()).into()),
        };
        if let (None, Some(slice)) = (&self.first, &self.gradients[position]) {
            self.first = Some(self.step.gpu.mark(slice.stream())?);
        }
        Ok(true)
    }

    fn squares(&self, step: u64) -> Option<Box<dyn Later<f64>>> {
        squares::queue(&self.step.gpu, step, self.bucket.dtype.real(), &self.gradients)
    }
}

impl DenseBuffer for Dense {
    fn spare_trainers_memory(&mut self) {
        self.memory = None;
    }

    /// The whole bucket is packed in one launch, whatever the ranges.
    fn encode(&mut self, _: &[Range<usize>], scaling: Scaling, wire: DType) -> collectives::Result<()> {
        let members = self.gradients.iter().zip(&self.bucket.members);
        let parts: Vec<_> = members
            .map(|(held, member)| Part { gradient: held.as_ref(), bytes: member.range.clone(), word: member.parameter })
            .collect();
        let packing = Packing { dtype: self.bucket.dtype, wire, scaling, in_place: self.in_place };
        self.packed = Some(self.step.gpu.pack(packing, &parts, self.memory.as_ref(), &self.step.overflows)?);
        self.gradients.clear();
        Ok(())
    }

    fn sum(&mut self, _: Option<&mut Channel>, name: &str, sum: Sum) -> collectives::Result<()> {
        self.packed.as_mut().ok_or_else(not_packed)?.all_reduce(&self.step.gpu, name, sum)
    }

    fn sum_with_headers(
        &mut self,
        channel: &mut Channel,
        name: &str,
        header: BucketHeader,
        decide: &mut Decide<'_>,
    ) -> collectives::Result<Vec<BucketHeader>> {
        let headers = channel.gather_messages(Call::named(name), &header)?;
        let (sum, ranges) = decide(&headers);
        if !ranges.is_empty() {
            self.encode(&ranges, Scaling::NONE, self.bucket.dtype.real())?;
            self.sum(None, name, sum)?;
        }
        Ok(headers)
    }

    fn for_policy(&mut self) -> collectives::Result<Box<dyn PolicyBackend + '_>> {
        Ok(Box::new(OnDevice::new(&self.step.gpu, &self.bucket, self.packed.as_mut().ok_or_else(not_packed)?)?))
    }

    /// The results are unpacked when they are delivered, and the host does not see them.
    fn decode(self: Box<Self>, positions: &[usize], scaling: Scaling, _: bool) -> collectives::Result<Results> {
        let packed = self.packed.ok_or_else(not_packed)?;
        let (ready, collective, bytes_sent) = (Some(packed.packed.clone()), packed.interval.clone(), packed.bytes_sent);
        let portions = packed.into_portions(positions.iter().map(|&at| self.bucket.members[at].range.clone()), scaling);
        Ok(Results {
            values: portions.into_iter().map(Reduced::DeviceDense).collect(),
            not_finite: Vec::new(),
            bytes_sent,
            times: Some(Box::new(BucketEvents { origin: self.step.origin, first: self.first, ready, collective })),
        })
    }
}

impl Sparse {
    pub fn new(step: DeviceStep, bucket: &Arc<Bucket>, parameters: &[Parameter]) -> Self {
        let tables =
            bucket.members.iter().map(|member| DeviceCoo::empty(bucket.dtype, &parameters[member.parameter].shape));
        Self { step, bucket: Arc::clone(bucket), tables: tables.collect(), first: None, ready: None }
    }
}

impl Buffer for Sparse {
    fn put(&mut self, position: usize, parameter: &Parameter, gradient: Option<Gradient<'_>>) -> Result<bool> {
        self.tables[position] = match gradient {
            None => DeviceCoo::empty(parameter.dtype, &parameter.shape),
            Some(Gradient::DeviceSparse(rows)) if (rows.dtype, &rows.shape) == (parameter.dtype, &parameter.shape) => {
                rows.clone()
            }
            Some(_) => return Err(Misuse::Misfit(parameter.name.clone()).into()),
        };
        if let Some((_, values)) = &self.tables[position].parts {
            let now = self.ready.insert(self.step.gpu.mark(values.stream())?);
            self.first.get_or_insert_with(|| now.clone());
        }
        Ok(true)
    }
}

impl SparseBuffer for Sparse {
    fn reduce(
        self: Box<Self>,
        channel: &mut Channel,
        call: Call<'_>,
        sum: SparseSum<'_>,
    ) -> collectives::Result<SparseResults> {
        let Self { step, bucket, tables, first, ready } = *self;
        let names: Vec<_> =
            sum.positions.iter().map(|&at| format!("the gradient of {}", bucket.members[at].name)).collect();
        let table = |(name, &at): (_, &usize)| {
            let overflow = Some(step.overflows.flag(bucket.members[at].parameter));
            DeviceTable { name, entries: &tables[at], weight: sum.factor, overflow }
        };
        let wanted: Vec<_> = names.iter().map(String::as_str).zip(sum.positions).map(table).collect();
        let DeviceReduction { tables, strategy, bytes_sent, interval } =
            all_reduce_on_device(&step.gpu, channel, call, sum.op, sum.travel, &wanted)?;
        let (rows, strategy) =
            (tables.iter().map(|table| table.count() as u64).sum(), tables.first().map(|_| strategy));
        let results = Results {
            values: tables.into_iter().map(Reduced::DeviceSparse).collect(),
            not_finite: Vec::new(),
            bytes_sent,
            times: Some(Box::new(BucketEvents { origin: step.origin, first, ready, collective: interval })),
        };
        Ok(SparseResults { results, rows, strategy })
    }
}
