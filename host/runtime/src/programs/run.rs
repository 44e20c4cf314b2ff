//! One parameter's program on one rank, between its exchanges. An element-wise operation only lengthens a chain, which
//! the backend works out as part of the operation that needs its values.

use bucketline_collectives::{Error, Result};
use bucketline_core::program::{Kind, Operation, Program, RankFold, Slot, SlotKind};
use bucketline_kernels::DType;
use bucketline_kernels::compress::{Binary, Chain, Dither, Factor, Link, MAX_LINKS, Operand, Packing, Shape, mix};

use crate::backend::PolicyBackend;
use crate::memory::{Bytes, Memory};
use crate::state::{ParameterState, start_of};

/// A chain that has to wait for its last use is stored if it has more operands in memory than this. So a run holds at most
/// that many times the values that its program was checked for.
const MOST_KEPT_ALIVE: usize = 2;

#[derive(Clone, Default)]
pub enum Value {
    #[default]
    Gone,
    Matrix(Chain<Bytes>),
    Packed(Bytes),
    /// The packed value of each sender, and how far apart those start.
    Gathered(Bytes, usize),
}

/// What a run is started with.
pub struct Start<'a> {
    pub program: &'a Program,
    /// The parameter's position in its bucket.
    pub position: usize,
    /// The ranks that work out local values and send them, in ascending order.
    pub senders: Vec<usize>,
    /// Without its loss scale. Only a sender has it.
    pub gradient: Option<Chain<Bytes>>,
    /// The one that the program reads, whatever it stores.
    pub state: ParameterState,
    /// Follows from the parameter's name.
    pub seed: u64,
    pub loss_scale: f32,
    /// A residual is kept multiplied by this, so that its mean over all ranks is what the results still lack.
    pub residual_unit: f32,
    /// The greatest magnitude that a result may have.
    pub limit: f32,
    pub rank: usize,
}

pub struct Run<'a> {
    pub start: Start<'a>,
    /// The state that it leaves.
    pub state: ParameterState,
    /// The first sender has them.
    pub reports: Vec<(&'a str, Bytes)>,
    values: Vec<Value>,
    next: usize,
    result: Option<Chain<Bytes>>,
}

fn misfit() -> Error {
    Error::Internal("an operation of a program lacks its input".into())
}

/// `chain` as f32 in memory.
fn stored(backend: &mut dyn PolicyBackend, chain: &Chain<Bytes>) -> Result<Bytes> {
    match chain.bytes_as(Packing::F32) {
        Some(bytes) => Ok(bytes.clone()),
        None => backend.pack(chain, Packing::F32, Dither::default()).map(Bytes::from),
    }
}

/// `chain`, or else its stored values, so that it has room for one more link.
fn with_room(backend: &mut dyn PolicyBackend, chain: Chain<Bytes>) -> Result<Chain<Bytes>> {
    if chain.links.len() < MAX_LINKS {
        Ok(chain)
    } else {
        Ok(Chain::stored(stored(backend, &chain)?, DType::F32, chain.len))
    }
}

impl Value {
    pub fn matrix(bytes: impl Into<Bytes>) -> Self {
        let bytes = bytes.into();
        let len = bytes.range.len() / size_of::<f32>();
        Self::Matrix(Chain::stored(bytes, DType::F32, len))
    }
}

impl<'a> Run<'a> {
    pub fn new(start: Start<'a>) -> Self {
        let (values, mut state) = (vec![Value::Gone; start.program.operations.len()], start.state.clone());
        state.runs += 1;
        Self { start, state, reports: Vec::new(), values, next: 0, result: None }
    }

    pub fn is_sender(&self) -> bool {
        self.start.senders.contains(&self.start.rank)
    }

    /// Runs up to an operation that it makes together with other runs, or to the end.
    pub fn advance(&mut self, backend: &mut dyn PolicyBackend) -> Result<()> {
        while let Some(operation) = self.waiting_at() {
            if operation.last_use.is_none() || !(operation.is_shared || self.is_sender()) {
                self.complete(Value::Gone);
            } else if operation.kind.is_exchange() || operation.kind == Kind::Orthogonalize {
                return Ok(());
            } else {
                let value = self.compute(backend, operation)?;
                let is_bulky = matches!(&value, Value::Matrix(chain) if chain.stored_operands() > MOST_KEPT_ALIVE);
                self.complete(value);
                if is_bulky && operation.last_use != Some(self.next) {
                    self.in_memory(backend, self.next - 1)?;
                }
            }
        }
        // Operations after the result may still have read the gradient, which it replaces.
        let Some(result) = self.result.take() else { return Ok(()) };
        let scaled = with_room(backend, result)?.scaled(Binary::Multiply, self.start.loss_scale);
        backend.put_result(self.start.position, &scaled, self.start.limit)
    }

    /// The operation that it has come to.
    pub fn waiting_at(&self) -> Option<&'a Operation> {
        self.start.program.operations.get(self.next)
    }

    /// The bytes of that operation's input.
    pub fn input(&mut self, backend: &mut dyn PolicyBackend) -> Result<Bytes> {
        let at = self.waiting_at().ok_or_else(misfit)?.inputs[0];
        if let Value::Packed(bytes) = &self.values[at] { Ok(bytes.clone()) } else { self.in_memory(backend, at) }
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

    fn chain(&self, at: usize) -> Result<Chain<Bytes>> {
        if let Value::Matrix(chain) = &self.values[at] { Ok(chain.clone()) } else { Err(misfit()) }
    }

    /// Later readers of that value get it from there too.
    fn in_memory(&mut self, backend: &mut dyn PolicyBackend, at: usize) -> Result<Bytes> {
        let bytes = stored(backend, &self.chain(at)?)?;
        self.values[at] = Value::matrix(bytes.clone());
        Ok(bytes)
    }

    /// The value `at`, repeated to fill that `shape`.
    fn operand(&mut self, backend: &mut dyn PolicyBackend, at: usize, shape: Shape) -> Result<Operand<Bytes>> {
        let (chain, own) = (self.chain(at)?, self.start.program.operations[at].shape);
        if chain.links.is_empty() && (own == shape || matches!(chain.first, Operand::Constant(_))) {
            return Ok(chain.first);
        }
        let (bytes, strides) =
            (self.in_memory(backend, at)?, [usize::from(own.rows > 1) * own.columns, (own.columns > 1).into()]);
        Ok(match own == shape {
            true => Operand::packed(bytes, Packing::F32),
            false => Operand::Strided { bytes, columns: shape.columns, strides },
        })
    }

    /// The longer chain of the two goes on, and the other input is its operand.
    fn combine(&mut self, backend: &mut dyn PolicyBackend, binary: Binary, of: &Operation) -> Result<Chain<Bytes>> {
        let (operations, shape) = (&self.start.program.operations, of.shape);
        let links = |at: usize| (operations[at].shape == shape).then(|| self.chain(at).map_or(0, |it| it.links.len()));
        let is_reversed = links(of.inputs[1]) > links(of.inputs[0]);
        let (main, other) = (of.inputs[usize::from(is_reversed)], of.inputs[usize::from(!is_reversed)]);
        let operand = self.operand(backend, other, shape)?;
        let mut chain = match operations[main].shape == shape {
            true => with_room(backend, self.chain(main)?)?,
            false => Chain::new(shape.len(), self.operand(backend, main, shape)?),
        };
        chain.links.push(Link::Binary { operation: binary, operand, is_reversed });
        Ok(chain)
    }

    fn unit_of(&self, slot: &Slot) -> f32 {
        if slot.kind == SlotKind::Residual { self.start.residual_unit } else { 1.0 }
    }

    fn load(&mut self, backend: &mut dyn PolicyBackend, slot: usize) -> Result<Chain<Bytes>> {
        let slot = &self.start.program.slots[slot];
        let Some(kept) = self.start.state.get(slot) else {
            return Ok(Chain::new(slot.len, start_of(slot, self.start.seed)));
        };
        let chain = Chain::stored(backend.take_over(kept)?.into(), DType::F32, slot.len);
        Ok(chain.scaled(Binary::Divide, self.unit_of(slot)))
    }

    fn store(&mut self, backend: &mut dyn PolicyBackend, slot: usize, at: usize) -> Result<()> {
        let slot = &self.start.program.slots[slot];
        let unit = self.unit_of(slot);
        let chain = with_room(backend, self.chain(at)?)?.scaled(Binary::Multiply, unit);
        // A part of an exchange's memory would keep all of that alive.
        let memory: Memory = match chain.bytes_as(Packing::F32).and_then(Bytes::whole) {
            Some(memory) => memory.clone(),
            None => backend.pack(&chain, Packing::F32, Dither::default())?,
        };
        if unit == 1.0 {
            self.values[at] = Value::matrix(memory.clone());
        }
        self.state.store(slot, memory);
        Ok(())
    }

    /// The fold of the senders' values that have been gathered, or the value of one `rank`.
    fn unpack(&self, at: usize, how: RankFold, rank: Option<usize>) -> Result<Chain<Bytes>> {
        let (Operation { shape, packing, .. }, senders) = (&self.start.program.operations[at], &self.start.senders);
        let (packing, zeros) = (packing.ok_or_else(misfit)?, Chain::new(shape.len(), Operand::Constant(0.0)));
        let (bytes, parts, stride) = match (&self.values[at], rank.map(|rank| senders.binary_search(&rank))) {
            (Value::Packed(bytes), _) => (bytes.clone(), 1, 0),
            (Value::Gathered(bytes, stride), None) if !senders.is_empty() => (bytes.clone(), senders.len(), *stride),
            (Value::Gathered(bytes, stride), Some(Ok(part))) => {
                (bytes.part(part * stride..part * stride + packing.bytes(shape.len())), 1, 0)
            }
            _ => return Ok(zeros),
        };
        let (fold, divisor) = if let RankFold::By(fold) = how { (fold, 1) } else { (Binary::Add, parts) };
        let folded = Chain::new(shape.len(), Operand::Packed { bytes, packing, parts, stride, fold });
        Ok(folded.scaled(Binary::Divide, divisor as f32))
    }

    fn compute(&mut self, backend: &mut dyn PolicyBackend, operation: &Operation) -> Result<Value> {
        let (program, len) = (self.start.program, operation.shape.len());
        let first = operation.inputs.first().copied().unwrap_or_default();
        Ok(Value::Matrix(match operation.kind {
            Kind::Gradient => self.start.gradient.clone().ok_or_else(misfit)?,
            Kind::Constant(value) => Chain::new(1, Operand::Constant(value)),
            Kind::Ranks => Chain::new(1, Operand::Constant(self.start.senders.len() as f32)),
            Kind::Noise => Chain::new(len, Operand::Noise(self.seed())),
            Kind::State(slot) => self.load(backend, slot)?,
            Kind::Binary(binary) => self.combine(backend, binary, operation)?,
            Kind::Unary(unary) => {
                let mut chain = with_room(backend, self.chain(first)?)?;
                chain.links.push(Link::Unary(unary));
                chain
            }
            Kind::Spread(columns) => {
                Chain::new(len, Operand::Strided { bytes: self.in_memory(backend, first)?, columns, strides: [1, 0] })
            }
            Kind::Transpose => {
                let (bytes, Shape { rows, columns }) = (self.in_memory(backend, first)?, operation.shape);
                Chain::new(len, Operand::Strided { bytes, columns, strides: [1, rows] })
            }
            Kind::Reshape => self.chain(first)?,
            Kind::Unpack => self.unpack(first, RankFold::Mean, None)?,
            Kind::FoldRanks(how) => self.unpack(first, how, None)?,
            Kind::Part(rank) => self.unpack(first, RankFold::Mean, Some(rank))?,
            _ => return self.compute_at_once(backend, program, operation),
        }))
    }

    /// The operations that end a chain.
    fn compute_at_once(
        &mut self,
        backend: &mut dyn PolicyBackend,
        program: &'a Program,
        of: &Operation,
    ) -> Result<Value> {
        let first = of.inputs.first().copied().unwrap_or_default();
        match of.kind {
            Kind::Fold(fold, block) => return backend.fold(&self.chain(first)?, fold, block).map(Value::matrix),
            Kind::Matmul { is_transposed } => {
                let mut factor = |side: usize| {
                    let (at, is_transposed) = (of.inputs[side], is_transposed[side]);
                    let stored = program.operations[at].shape;
                    let shape = if is_transposed { stored.transposed() } else { stored };
                    self.in_memory(backend, at).map(|values| Factor { values, shape, is_transposed })
                };
                let (a, b) = (factor(0)?, factor(1)?);
                return backend.multiply(a, b).map(Value::matrix);
            }
            Kind::Pack => {
                let (packing, dither) = (of.packing.ok_or_else(misfit)?, Dither { seed: self.seed(), first: 0 });
                return Ok(Value::Packed(backend.pack(&self.chain(first)?, packing, dither)?.into()));
            }
            Kind::Store(slot) => self.store(backend, slot, first)?,
            Kind::Report(name) if self.start.senders.first() == Some(&self.start.rank) => {
                // Not where it lies, since a gradient of one value is replaced before it is read.
                let value = backend.pack(&self.chain(first)?, Packing::F32, Dither::default())?;
                self.reports.push((&program.reports[name], value.into()));
            }
            Kind::Result => self.result = Some(self.chain(first)?),
            _ => {}
        }
        Ok(Value::Gone)
    }
}
