//! One parameter's program on one rank, between its exchanges.

use std::sync::Arc;

use bucketline_core::program::{Kind, Operation, Program, RankFold, SlotKind};
use bucketline_kernels::compress::{self, Binary, Factor, Floats, Packing, fill_with_noise, mix};
use bucketline_kernels::{Buffer, DType, read_as_f32, write_from_f32};

use crate::state::{ParameterState, is_within};

/// Gathered values are folded in runs of about this many, which stay in the cache.
pub const TILE: usize = 8192;

#[derive(Clone, Default)]
pub enum Value {
    #[default]
    Gone,
    /// The gradient, which is read where it lies.
    InBucket,
    Matrix(Arc<Floats>),
    Packed(Arc<Buffer>),
    /// The packed value of each rank that counts.
    Gathered(Arc<Vec<Option<Buffer>>>),
}

/// What a run is started with.
pub struct Start<'a> {
    pub program: &'a Program,
    /// The parameter's place in its bucket, which has the gradient and then the result.
    pub bytes: &'a mut [u8],
    pub dtype: DType,
    pub state: ParameterState,
    /// Follows from the parameter's name.
    pub seed: u64,
    pub loss_scale: f32,
    /// The greatest magnitude that a result may have.
    pub limit: f32,
    pub rank: usize,
    /// How many ranks count in this step.
    pub ranks: usize,
}

pub struct Run<'a> {
    start: Start<'a>,
    values: Vec<Value>,
    next: usize,
    stored: Vec<(usize, Arc<Floats>)>,
    reports: Vec<(String, f32)>,
    result: Value,
}

/// What a run has come to.
pub struct Ending {
    pub state: ParameterState,
    pub reports: Vec<(String, f32)>,
    /// If its result is not finite, the greatest magnitude in its gradient.
    pub not_finite_from: Option<f32>,
}

/// Fills `out` with the fold of `parts`, each of which is packed alike. With none it is zeros.
pub fn fold_parts<'a>(packing: Packing, parts: impl Iterator<Item = &'a [u8]>, fold: Binary, out: &mut [f32]) {
    let (mut parts, mut other) = (parts, vec![0.0; out.len()]);
    match parts.next() {
        Some(first) => packing.unpack(first, out),
        None => out.fill(0.0),
    }
    for part in parts {
        packing.unpack(part, &mut other);
        fold.apply_in_place(out, &other);
    }
}

impl<'a> Run<'a> {
    pub fn new(start: Start<'a>) -> Self {
        let values = vec![Value::Gone; start.program.operations.len()];
        Self { start, values, next: 0, stored: Vec::new(), reports: Vec::new(), result: Value::Gone }
    }

    /// Runs up to the next exchange, or to the end.
    pub fn advance(&mut self) {
        while let Some(operation) = self.start.program.operations.get(self.next) {
            match operation.last_use {
                None => self.next += 1,
                Some(_) if operation.kind.is_exchange() => return,
                Some(_) => {
                    let value = self.compute(operation);
                    self.complete(value);
                }
            }
        }
    }

    /// The exchange that it has come to.
    pub fn exchange(&self) -> Option<&'a Operation> {
        self.start.program.operations.get(self.next)
    }

    /// The bytes of that exchange's input.
    pub fn sent(&self) -> &[u8] {
        match self.exchange().map(|operation| &self.values[operation.inputs[0]]) {
            Some(Value::Packed(bytes)) => bytes,
            Some(value) => bytemuck::cast_slice(self.floats_of(value)),
            None => &[],
        }
    }

    /// Gives the present operation its value, and frees those that nothing reads any more.
    pub fn complete(&mut self, value: Value) {
        let operations = &self.start.program.operations;
        for &input in
            operations[self.next].inputs.iter().filter(|&&input| operations[input].last_use == Some(self.next))
        {
            self.values[input] = Value::Gone;
        }
        self.values[self.next] = value;
        self.next += 1;
    }

    /// That of the present operation in this step. It is the same on all ranks if the operation is shared.
    pub fn seed(&self) -> u64 {
        let Start { seed, rank, state, program, .. } = &self.start;
        let seed = mix(mix(*seed, state.runs), self.next as u64);
        if program.operations[self.next].is_shared { seed } else { mix(seed, *rank as u64) }
    }

    /// Writes the result over the gradient. Only a rank that `counts` changes its own states.
    pub fn end(mut self, counts: bool) -> Ending {
        let result = std::mem::take(&mut self.result);
        let mut result = self.own(result);
        let Start { program, bytes, dtype, mut state, loss_scale, limit, .. } = self.start;
        if loss_scale != 1.0 {
            Binary::Multiply.apply_in_place(&mut result, &[loss_scale]);
        }
        let not_finite_from = (!is_within(&result, limit)).then(|| {
            let gradient = Floats::filled(result.len(), |values| read_as_f32(dtype, bytes, values));
            gradient.iter().fold(0.0, |largest, value| value.abs().max(largest))
        });
        write_from_f32(dtype, &result, bytes);
        for (slot, values) in self.stored.into_iter().map(|(slot, values)| (&program.slots[slot], values)) {
            if counts || matches!(slot.kind, SlotKind::Shared { .. }) {
                state.store(slot, values);
            }
        }
        state.runs += 1;
        Ending { state, reports: self.reports, not_finite_from }
    }

    fn floats_of<'b>(&'b self, value: &'b Value) -> &'b [f32] {
        match value {
            Value::InBucket => bytemuck::cast_slice(self.start.bytes),
            Value::Matrix(values) => values,
            _ => &[],
        }
    }

    fn own(&self, value: Value) -> Floats {
        match value {
            Value::Matrix(values) => Arc::try_unwrap(values).unwrap_or_else(|shared| Floats::copy_of(&shared)),
            other => Floats::copy_of(self.floats_of(&other)),
        }
    }

    /// The first input, with no other reference to it if this is its last use.
    fn take_first(&mut self, operation: &Operation) -> Value {
        let input = operation.inputs[0];
        let is_last =
            self.start.program.operations[input].last_use == Some(self.next) && operation.inputs.get(1) != Some(&input);
        if is_last { std::mem::take(&mut self.values[input]) } else { self.values[input].clone() }
    }

    fn compute(&mut self, operation: &Operation) -> Value {
        let Start { program, dtype, loss_scale, ranks, .. } = self.start;
        let (len, shape) = (operation.shape.len(), operation.shape);
        let input = |at: usize| &program.operations[operation.inputs[at]];
        let first = if operation.inputs.is_empty() { Value::Gone } else { self.take_first(operation) };
        let second = || self.floats_of(&self.values[operation.inputs[1]]);
        let floats = match (operation.kind, first) {
            (Kind::Gradient, _) if dtype.real() == DType::F32 && loss_scale == 1.0 => return Value::InBucket,
            (Kind::Gradient, _) => Floats::filled(len, |values| {
                read_as_f32(dtype, self.start.bytes, values);
                Binary::Divide.apply_in_place(values, &[loss_scale]);
            }),
            (Kind::Constant(value), _) => Floats::copy_of(&[value]),
            (Kind::Ranks, _) => Floats::copy_of(&[ranks as f32]),
            (Kind::Noise, _) => Floats::filled(len, |values| fill_with_noise(self.seed(), values)),
            (Kind::State(slot), _) => {
                return Value::Matrix(self.start.state.load(&program.slots[slot], self.start.seed));
            }
            (Kind::Binary(binary), Value::Matrix(values))
                if Arc::strong_count(&values) == 1 && input(0).shape == shape && [len, 1].contains(&second().len()) =>
            {
                let mut values = self.own(Value::Matrix(values));
                binary.apply_in_place(&mut values, second());
                values
            }
            (Kind::Binary(binary), first) => Floats::filled(len, |out| {
                binary.apply((self.floats_of(&first), input(0).shape), (second(), input(1).shape), out, shape);
            }),
            (Kind::Unary(unary), first) => {
                let mut values = self.own(first);
                unary.apply_in_place(&mut values);
                values
            }
            (Kind::Fold(fold, block), first) => {
                Floats::filled(len, |out| fold.apply(self.floats_of(&first), block, out))
            }
            (Kind::Spread(block), first) => Floats::filled(len, |out| {
                out.chunks_mut(block).zip(self.floats_of(&first)).for_each(|(out, &value)| out.fill(value));
            }),
            (Kind::Transpose, first) => {
                Floats::filled(len, |out| compress::transpose(self.floats_of(&first), input(0).shape, out))
            }
            (Kind::Matmul { is_transposed }, first) => {
                let factor = |side: usize, values| {
                    let (stored, is_transposed) = (input(side).shape, is_transposed[side]);
                    Factor { values, shape: if is_transposed { stored.transposed() } else { stored }, is_transposed }
                };
                Floats::filled(len, |out| compress::matmul(factor(0, self.floats_of(&first)), factor(1, second()), out))
            }
            (Kind::Orthogonalize, first) => {
                Floats::filled(len, |out| compress::orthogonalize(self.floats_of(&first), shape, out))
            }
            (Kind::Pack, first) => {
                let mut bytes = Buffer::scratch(operation.packing.map_or(0, |packing| packing.bytes(len)));
                operation.packing.inspect(|packing| packing.pack(self.floats_of(&first), self.seed(), 0, &mut bytes));
                return Value::Packed(Arc::new(bytes));
            }
            (Kind::Unpack, Value::Packed(bytes)) => fold(input(0), &[&bytes], RankFold::By(Binary::Add)),
            (Kind::FoldRanks(how), Value::Gathered(parts)) => {
                fold(input(0), &parts.iter().flatten().map(|part| &part[..]).collect::<Vec<_>>(), how)
            }
            (Kind::Part(rank), Value::Gathered(parts)) => {
                fold(input(0), parts.get(rank).and_then(Option::as_deref).as_slice(), RankFold::By(Binary::Add))
            }
            (Kind::Store(slot), first) => {
                let values = if let Value::Matrix(values) = first { values } else { Arc::new(self.own(first)) };
                self.stored.push((slot, values));
                return Value::Gone;
            }
            (Kind::Report(name), first) => {
                self.reports.push((program.reports[name].clone(), self.floats_of(&first)[0]));
                return Value::Gone;
            }
            // Later operations may still read the gradient, so the result is written last.
            (Kind::Result, first) => {
                self.result = first;
                return Value::Gone;
            }
            (_, first) => return first,
        };
        Value::Matrix(Arc::new(floats))
    }
}

/// `parts` are values of the operation `packed`.
fn fold(packed: &Operation, parts: &[&[u8]], how: RankFold) -> Floats {
    Floats::filled(packed.shape.len(), |out| {
        let Some(packing) = packed.packing else { return };
        if let ([only], RankFold::By(_)) = (parts, how) {
            return packing.unpack(only, out);
        }
        let tile = TILE.next_multiple_of(packing.block());
        for (number, out) in out.chunks_mut(tile).enumerate() {
            let (start, len) = (packing.bytes(number * tile), packing.bytes(out.len()));
            let by = if let RankFold::By(binary) = how { binary } else { Binary::Add };
            fold_parts(packing, parts.iter().map(|part| &part[start..start + len]), by, out);
            if how == RankFold::Mean {
                Binary::Divide.apply_in_place(out, &[parts.len().max(1) as f32]);
            }
        }
    })
}
