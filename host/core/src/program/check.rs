//! Checks a program's names, shapes and sizes, and proves that its result is the same on all ranks.
//!
//! Only the gradient and a rank's own states are local. An exchange gives a shared value, and any other operation does so
//! if all of its inputs are shared. The result, and what is stored in a shared state, must be shared.

use bucketline_kernels::DType;
use bucketline_kernels::compress::{Binary, Fold, GROUP, MAX_TOP_K_BLOCK, Packing, Rounding, Shape, Unary};

use super::operation::{Instruction, Kind, Operation, Program, RankFold, Slot, SlotKind};

const MAX_EXCHANGES: usize = 8;
const MAX_STATES: usize = 8;
const MAX_REPORTS: usize = 8;
const MAX_NAME_BYTES: usize = 64;
const MAX_THIN: usize = 256;
const MAX_QUANTIZE_BLOCK: usize = 1 << 16;
/// A matrix may have twice the gradient's values and this many more, and so may all states together.
const SPARE_VALUES: usize = 1 << 20;
/// The values that are alive at once may take this many times what one matrix may.
const MAX_ALIVE: usize = 4;

type Checked<T> = Result<T, String>;

/// What an input must be.
#[derive(Clone, Copy, Debug, PartialEq)]
enum Form {
    Matrix,
    Packed,
    Gathered,
    Nothing,
}

struct Checker {
    /// The gradient's number of values.
    len: usize,
    ranks: usize,
    program: Program,
}

impl Program {
    /// The most instructions in one.
    pub const MAX_INSTRUCTIONS: usize = 2048;

    /// The program for a gradient of `len` values in a job of that many `ranks`, or what is wrong with it.
    pub fn check(instructions: &[Instruction], len: usize, ranks: usize) -> Result<Self, String> {
        require(instructions.len() <= Self::MAX_INSTRUCTIONS, || {
            format!("it has over {} operations", Self::MAX_INSTRUCTIONS)
        })?;
        require(len > 0, || "its parameter has no values".into())?;
        let mut checker = Checker { len, ranks, program: Self::default() };
        for (at, instruction) in instructions.iter().enumerate() {
            let name: String = instruction.name.chars().take(MAX_NAME_BYTES).collect();
            let operation = checker.check(instruction).map_err(|fault| format!("operation {at}, {name:?}, {fault}"))?;
            checker.program.operations.push(operation);
        }
        require(checker.count(|kind| kind == Kind::Result) == 1, || "it has no result".into())?;
        checker.program.is_between_ranks = checker.count(|kind| matches!(kind, Kind::BetweenRanks | Kind::Part(_))) > 0;
        checker.find_last_uses();
        checker.check_memory().map(|()| checker.program)
    }
}

fn require(holds: bool, fault: impl FnOnce() -> String) -> Checked<()> {
    if holds { Ok(()) } else { Err(fault()) }
}

fn whole(number: f64, what: &str, least: usize, most: usize) -> Checked<usize> {
    let fits = number.fract() == 0.0 && (least as f64..=most as f64).contains(&number);
    require(fits, || format!("needs {what} from {least} to {most}, not {number}")).map(|()| number as usize)
}

fn choose<T: Copy>(label: &str, choices: &[(&str, T)]) -> Checked<T> {
    let names = || choices.iter().map(|(name, _)| *name).collect::<Vec<_>>().join(", ");
    let chosen = choices.iter().find(|(name, _)| *name == label).map(|&(_, choice)| choice);
    chosen.ok_or_else(|| format!("needs one of the labels {}", names()))
}

fn checked_name(label: &str) -> Checked<String> {
    let is_plain = label.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-_".contains(&byte));
    let fault = || format!("needs a label of 1 to {MAX_NAME_BYTES} letters, digits, - and _");
    require(is_plain && (1..=MAX_NAME_BYTES).contains(&label.len()), fault).map(|()| label.into())
}

fn form_of(operation: &Operation) -> Form {
    match (operation.kind, operation.packing) {
        (Kind::Store(_) | Kind::Report(_) | Kind::Result | Kind::BetweenRanks, _) => Form::Nothing,
        (Kind::Gather, _) => Form::Gathered,
        (_, Some(_)) => Form::Packed,
        (_, None) => Form::Matrix,
    }
}

/// The forms of an operation's inputs, and how many numbers it takes.
fn signature(name: &str, first: Option<Form>, numbers: usize) -> Option<(&'static [Form], usize)> {
    use Form::{Gathered, Matrix, Packed};
    Some(match name {
        "ranks" | "between-ranks" => (&[], 0),
        "gradient" | "constant" | "residual" => (&[], 1),
        "noise" | "state" => (&[], 2),
        "shared-state" => (&[], 3),
        "add" | "subtract" | "multiply" | "divide" | "maximum" | "minimum" | "matmul" | "store" => {
            (&[Matrix, Matrix], 0)
        }
        "negate" | "abs" | "sign" | "sqrt" | "transpose" | "orthogonalize" | "cast" | "report" | "result" => {
            (&[Matrix], 0)
        }
        "sum" | "max" => (&[Matrix], numbers.min(1)),
        "spread" => (&[Matrix, Matrix], 1),
        "reshape" | "top-k" => (&[Matrix], 2),
        "quantize" => (&[Matrix], 3),
        "all-sum" | "all-mean" if first != Some(Packed) => (&[Matrix], 0),
        "all-sum" | "all-mean" | "unpack" | "gather" => (&[Packed], 0),
        "fold" => (&[Gathered], 0),
        "part" => (&[Gathered], 1),
        _ => return None,
    })
}

impl Checker {
    fn most_values(&self) -> usize {
        self.len.saturating_mul(2).saturating_add(SPARE_VALUES)
    }

    fn count(&self, is_one: impl Fn(Kind) -> bool) -> usize {
        self.program.operations.iter().filter(|operation| is_one(operation.kind)).count()
    }

    fn check(&mut self, Instruction { name, inputs, numbers, label }: &Instruction) -> Checked<Operation> {
        let earlier = &self.program.operations;
        let read = |&at: &u32| {
            earlier.get(at as usize).cloned().ok_or_else(|| format!("reads operation {at}, which is not before it"))
        };
        let values: Vec<Operation> = inputs.iter().take(3).map(read).collect::<Checked<_>>()?;
        let forms: Vec<Form> = values.iter().map(form_of).collect();
        let (wanted, count) = signature(name, forms.first().copied(), numbers.len()).ok_or("is not known")?;
        require(forms == wanted, || format!("needs the inputs {wanted:?}, not {forms:?}").to_lowercase())?;
        require(numbers.len() == count, || format!("needs {count} numbers, not {}", numbers.len()))?;

        let (kind, shape, packing) = self.describe(name, &values, numbers, label)?;
        require(shape.len() <= self.most_values(), || {
            format!("gives a {shape} matrix, over the limit of {} values", self.most_values())
        })?;
        require(!kind.is_exchange() || self.count(Kind::is_exchange) < MAX_EXCHANGES, || {
            format!("is one of over {MAX_EXCHANGES} exchanges")
        })?;
        let is_shared = match kind {
            Kind::Gradient => false,
            Kind::State(slot) => matches!(self.program.slots[slot].kind, SlotKind::Shared { .. }),
            // Its second input gives only a shape.
            Kind::Spread(_) => values[0].is_shared,
            _ => kind.is_exchange() || values.iter().all(|value| value.is_shared),
        };
        let mut inputs: Vec<usize> = inputs.iter().map(|&at| at as usize).collect();
        match kind {
            Kind::Spread(_) => inputs.truncate(1),
            Kind::Store(_) => _ = inputs.remove(0),
            Kind::Matmul { is_transposed } => {
                (0..2).filter(|&side| is_transposed[side]).for_each(|side| inputs[side] = values[side].inputs[0]);
            }
            _ => {}
        }
        Ok(Operation { kind, inputs, shape, packing, is_shared, last_use: None })
    }

    /// `values` and `numbers` fit the operation's signature.
    fn describe(
        &mut self,
        name: &str,
        values: &[Operation],
        numbers: &[f64],
        label: &str,
    ) -> Checked<(Kind, Shape, Option<Packing>)> {
        let (len, most) = (self.len, self.most_values());
        let shape = |at: usize| values[at].shape;
        let size = |at: usize, what| whole(numbers[at], what, 1, most);
        let given_shape = || Checked::Ok(Shape { rows: size(0, "rows")?, columns: size(1, "columns")? });
        let gradient_shape = || {
            let rows = size(0, "rows")?;
            require(len % rows == 0, || format!("cannot lay {len} values out in {rows} rows"))
                .map(|()| Shape { rows, columns: len / rows })
        };
        let binary = |binary| {
            let (a, b) = (shape(0), shape(1));
            let both = |a: usize, b: usize| (a == b || a == 1 || b == 1).then_some(a.max(b));
            let (rows, columns) =
                both(a.rows, b.rows).zip(both(a.columns, b.columns)).ok_or(format!("cannot combine {a} with {b}"))?;
            Checked::Ok((Kind::Binary(binary), Shape { rows, columns }))
        };
        let packed = |packing| Ok((Kind::Pack, shape(0), Some(packing)));
        let (kind, shape) = match name {
            "gradient" => (Kind::Gradient, gradient_shape()?),
            "constant" => {
                require((numbers[0] as f32).is_finite(), || format!("needs a finite float32, not {}", numbers[0]))?;
                (Kind::Constant(numbers[0] as f32), Shape::SCALAR)
            }
            "ranks" => (Kind::Ranks, Shape::SCALAR),
            "between-ranks" => (Kind::BetweenRanks, Shape::SCALAR),
            "noise" => (Kind::Noise, given_shape()?),
            "state" => self.add_slot(label, SlotKind::Local, given_shape()?)?,
            "residual" => self.add_slot(label, SlotKind::Residual, gradient_shape()?)?,
            "shared-state" => {
                let starts_as_noise = whole(numbers[2], "a start", 0, 1)? == 1;
                self.add_slot(label, SlotKind::Shared { starts_as_noise }, given_shape()?)?
            }
            "add" => binary(Binary::Add)?,
            "subtract" => binary(Binary::Subtract)?,
            "multiply" => binary(Binary::Multiply)?,
            "divide" => binary(Binary::Divide)?,
            "maximum" => binary(Binary::Maximum)?,
            "minimum" => binary(Binary::Minimum)?,
            "negate" => (Kind::Unary(Unary::Negate), shape(0)),
            "abs" => (Kind::Unary(Unary::Abs), shape(0)),
            "sign" => (Kind::Unary(Unary::Sign), shape(0)),
            "sqrt" => (Kind::Unary(Unary::Sqrt), shape(0)),
            "sum" | "max" => {
                let block = if numbers.is_empty() { shape(0).len() } else { size(0, "a block")? };
                let fold = if name == "sum" { Fold::Sum } else { Fold::Max };
                (Kind::Fold(fold, block), Shape { rows: 1, columns: shape(0).len().div_ceil(block) })
            }
            "spread" => {
                let block = size(0, "a block")?;
                let (found, blocks) = (shape(0).len(), shape(1).len().div_ceil(block));
                require(found == blocks, || format!("has {found} values for {blocks} blocks"))?;
                (Kind::Spread(block), shape(1))
            }
            "reshape" => {
                let wanted = given_shape()?;
                require(wanted.len() == shape(0).len(), || format!("cannot make {wanted} of {}", shape(0)))?;
                (Kind::Reshape, wanted)
            }
            "transpose" => (Kind::Transpose, shape(0).transposed()),
            "matmul" => {
                let (a, b) = (shape(0), shape(1));
                require(a.columns == b.rows, || format!("cannot multiply {a} by {b}"))?;
                let is_thin = a.rows.min(a.columns).min(b.columns) <= MAX_THIN;
                require(is_thin, || format!("multiplies {a} by {b}, but one dimension must be at most {MAX_THIN}"))?;
                let is_transposed = [0, 1].map(|side| values[side].kind == Kind::Transpose);
                (Kind::Matmul { is_transposed }, Shape { rows: a.rows, columns: b.columns })
            }
            "orthogonalize" => {
                require(shape(0).columns <= MAX_THIN, || {
                    format!("takes at most {MAX_THIN} columns, not {}", shape(0))
                })?;
                (Kind::Orthogonalize, shape(0))
            }
            "cast" => {
                return packed(Packing::Cast(choose(
                    label,
                    &[DType::BF16, DType::F16, DType::F32].map(|it| (it.name(), it)),
                )?));
            }
            "quantize" => {
                let (bits, block) =
                    (whole(numbers[0], "bits", 1, 8)?, whole(numbers[1], "a block", GROUP, MAX_QUANTIZE_BLOCK)?);
                require(block % GROUP == 0, || format!("needs a block that is a multiple of {GROUP}, not {block}"))?;
                let rounding = [Rounding::Nearest, Rounding::Stochastic][whole(numbers[2], "a rounding", 0, 1)?];
                return packed(Packing::Quantize { bits, block, rounding });
            }
            "top-k" => {
                let block = whole(numbers[1], "a block", 1, MAX_TOP_K_BLOCK)?;
                return packed(Packing::TopK { k: whole(numbers[0], "k", 1, block)?, block });
            }
            "unpack" => (Kind::Unpack, shape(0)),
            "all-sum" | "all-mean" => {
                return Ok((Kind::AllSum { is_mean: name == "all-mean" }, shape(0), values[0].packing));
            }
            "gather" => return Ok((Kind::Gather, shape(0), values[0].packing)),
            "fold" => {
                let [sum, max, min] = [Binary::Add, Binary::Maximum, Binary::Minimum].map(RankFold::By);
                (
                    Kind::FoldRanks(choose(
                        label,
                        &[("sum", sum), ("mean", RankFold::Mean), ("max", max), ("min", min)],
                    )?),
                    shape(0),
                )
            }
            "part" => (Kind::Part(whole(numbers[0], "a rank", 0, self.ranks.saturating_sub(1))?), shape(0)),
            "store" => {
                let Kind::State(slot) = values[0].kind else { return Err("needs a state as its first input".into()) };
                require(shape(0).len() == shape(1).len(), || {
                    format!("cannot store {} in a state of {}", shape(1), shape(0))
                })?;
                require(self.count(|kind| kind == Kind::Store(slot)) == 0, || {
                    "stores that state a second time".into()
                })?;
                require(values[1].is_shared || !values[0].is_shared, || {
                    "stores a local value in a shared state".into()
                })?;
                (Kind::Store(slot), shape(0))
            }
            "report" => {
                require(shape(0) == Shape::SCALAR, || format!("needs one value, not {}", shape(0)))?;
                require(self.program.reports.len() < MAX_REPORTS, || format!("is one of over {MAX_REPORTS} reports"))?;
                self.program.reports.push(checked_name(label)?);
                (Kind::Report(self.program.reports.len() - 1), Shape::SCALAR)
            }
            _ => {
                require(self.count(|kind| kind == Kind::Result) == 0, || "is a second result".into())?;
                require(shape(0).len() == len, || format!("is {}, but the gradient has {len} values", shape(0)))?;
                let local =
                    || "is local, so the replicas would differ; it must come from exchanges and shared values".into();
                require(values[0].is_shared, local)?;
                (Kind::Result, shape(0))
            }
        };
        Ok((kind, shape, None))
    }

    fn add_slot(&mut self, name: &str, kind: SlotKind, shape: Shape) -> Checked<(Kind, Shape)> {
        let (most, slots) = (self.most_values(), &mut self.program.slots);
        require(name != Slot::OF_CODEC, || format!("names a state {name}, which is kept for `encode`"))?;
        require(slots.iter().all(|slot| slot.name != name), || format!("names the state {name} a second time"))?;
        require(kind != SlotKind::Residual || slots.iter().all(|slot| slot.kind != kind), || {
            "is a second residual".into()
        })?;
        slots.push(Slot { name: checked_name(name)?, kind, len: shape.len() });
        let values = slots.iter().fold(0, |values: usize, slot| values.saturating_add(slot.len));
        require(slots.len() <= MAX_STATES && values <= most, || {
            format!("goes beyond {MAX_STATES} states of {most} values in all")
        })?;
        Ok((Kind::State(slots.len() - 1), shape))
    }

    fn find_last_uses(&mut self) {
        let operations = &mut self.program.operations;
        for at in (0..operations.len()).rev() {
            if form_of(&operations[at]) == Form::Nothing {
                operations[at].last_use = Some(at);
            }
            for input in operations[at].last_use.map(|_| operations[at].inputs.clone()).unwrap_or_default() {
                operations[input].last_use.get_or_insert(at);
            }
        }
    }

    /// Gathered values are left out, since they grow with the number of ranks.
    fn check_memory(&self) -> Checked<()> {
        let (operations, limit) = (&self.program.operations, self.most_values().saturating_mul(MAX_ALIVE));
        let (mut alive, mut freed) = (0_usize, vec![0_usize; operations.len()]);
        for (at, operation) in operations.iter().enumerate() {
            let Some(last_use) = operation.last_use else { continue };
            let values =
                operation.packing.map_or(operation.shape.len(), |packing| packing.bytes(operation.shape.len()) / 4);
            (alive, freed[last_use]) = (alive.saturating_add(values), freed[last_use].saturating_add(values));
            require(alive <= limit, || format!("at operation {at} it holds over {limit} values at once"))?;
            alive -= freed[at];
        }
        Ok(())
    }
}
