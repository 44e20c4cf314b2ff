//! What a program means, written as plainly as can be: one number at a time, for all ranks at once.

use std::collections::HashMap;

use bucketline_core::program::Instruction;

#[derive(Clone, Debug, Default)]
pub struct Matrix {
    pub rows: usize,
    pub values: Vec<f32>,
}

/// A packed value is kept as what it unpacks to, with the instruction that packed it.
#[derive(Clone, Default)]
struct Value<'a> {
    of_ranks: Vec<Matrix>,
    packed_by: Option<&'a Instruction>,
}

/// By name, for each rank.
pub type States = HashMap<String, Vec<Vec<f32>>>;

impl Matrix {
    fn from_fn(rows: usize, columns: usize, value: impl Fn(usize, usize) -> f32) -> Self {
        Self { rows, values: (0..rows * columns).map(|at| value(at / columns, at % columns)).collect() }
    }

    fn columns(&self) -> usize {
        self.values.len() / self.rows
    }

    /// A dimension of 1 is repeated.
    fn at(&self, row: usize, column: usize) -> f32 {
        self.values[row % self.rows * self.columns() + column % self.columns()]
    }

    fn map(&self, change: impl Fn(f32) -> f32) -> Self {
        Self { rows: self.rows, values: self.values.iter().map(|&value| change(value)).collect() }
    }

    fn zip(&self, other: &Self, combine: impl Fn(f32, f32) -> f32) -> Self {
        let (rows, columns) = (self.rows.max(other.rows), self.columns().max(other.columns()));
        Self::from_fn(rows, columns, |row, column| combine(self.at(row, column), other.at(row, column)))
    }
}

fn to_bfloat16(value: f32, added: u32) -> f32 {
    f32::from_bits((value.to_bits() + added) & 0xffff_0000)
}

fn sum(values: impl Iterator<Item = f32>) -> f64 {
    values.map(f64::from).sum()
}

fn packed(how: &Instruction, matrix: &Matrix) -> Matrix {
    let number = |at: usize| how.numbers[at] as usize;
    let pack_block = |block: &[f32]| -> Vec<f32> {
        let magnitudes = || block.iter().map(|value| value.abs());
        if how.name == "top-k" {
            let mut order: Vec<usize> = (0..block.len()).collect();
            order.sort_by(|&a, &b| block[b].abs().total_cmp(&block[a].abs()));
            order.truncate((number(0) * block.len()).div_ceil(number(1)));
            (0..block.len()).map(|at| if order.contains(&at) { block[at] } else { 0.0 }).collect()
        } else if number(0) == 1 {
            let scale = to_bfloat16((sum(magnitudes()) / block.len() as f64) as f32, 0x8000);
            block.iter().map(|&value| if value >= 0.0 { scale } else { -scale }).collect()
        } else {
            let scale = to_bfloat16(magnitudes().fold(0.0, f32::max) / ((1 << (number(0) - 1)) - 1) as f32, 0xffff);
            block
                .iter()
                .map(|value| if scale == 0.0 { 0.0 } else { (value * scale.recip()).round_ties_even() * scale })
                .collect()
        }
    };
    match &*how.name {
        "cast" if how.label == "float32" => matrix.clone(),
        "cast" => matrix.map(|value| to_bfloat16(value, 0x7fff + (value.to_bits() >> 16 & 1))),
        _ => Matrix { rows: matrix.rows, values: matrix.values.chunks(number(1)).flat_map(pack_block).collect() },
    }
}

fn fold(how: &str, of_ranks: &[Matrix]) -> Matrix {
    let combine = match how {
        "max" => f32::max,
        "min" => f32::min,
        _ => |a, b| a + b,
    };
    let total = of_ranks.iter().cloned().reduce(|total, next| total.zip(&next, combine)).unwrap();
    total.map(|value| if how.ends_with("mean") { value / of_ranks.len() as f32 } else { value })
}

fn local(instruction: &Instruction, a: &Matrix, b: &Matrix) -> Matrix {
    let number = |at: usize| instruction.numbers[at] as usize;
    let blocks = |fold: fn(&[f32]) -> f32| {
        let block = if instruction.numbers.is_empty() { a.values.len() } else { number(0) };
        Matrix { rows: 1, values: a.values.chunks(block).map(fold).collect() }
    };
    match &*instruction.name {
        "constant" => Matrix { rows: 1, values: vec![instruction.numbers[0] as f32] },
        "add" => a.zip(b, |a, b| a + b),
        "subtract" => a.zip(b, |a, b| a - b),
        "multiply" => a.zip(b, |a, b| a * b),
        "divide" => a.zip(b, |a, b| a / b),
        "maximum" => a.zip(b, f32::max),
        "minimum" => a.zip(b, f32::min),
        "negate" => a.map(|value| -value),
        "abs" => a.map(f32::abs),
        "sqrt" => a.map(f32::sqrt),
        "sign" => a.map(|value| f32::from(i8::from(value > 0.0) - i8::from(value < 0.0))),
        "sum" => blocks(|block| sum(block.iter().copied()) as f32),
        "max" => blocks(|block| block.iter().copied().fold(f32::MIN, f32::max)),
        "spread" => {
            Matrix::from_fn(b.rows, b.columns(), |row, column| a.values[(row * b.columns() + column) / number(0)])
        }
        "reshape" => Matrix { rows: number(0), values: a.values.clone() },
        "transpose" => Matrix::from_fn(a.columns(), a.rows, |row, column| a.at(column, row)),
        "matmul" => Matrix::from_fn(a.rows, b.columns(), |row, column| {
            (0..b.rows).fold(0.0, |total, inner| total + a.at(row, inner) * b.at(inner, column))
        }),
        "cast" | "quantize" | "top-k" => packed(instruction, a),
        "unpack" | "gather" => a.clone(),
        other => panic!("the reference has no {other}"),
    }
}

/// One step of `program`, given each rank's gradient. Returns rank 0's result.
pub fn run(program: &[Instruction], gradients: &[Vec<f32>], states: &mut States) -> Vec<f32> {
    let (ranks, len, before) = (gradients.len(), gradients[0].len(), states.clone());
    let (mut values, mut result, nothing) = (Vec::<Value<'_>>::new(), Vec::new(), Matrix::default());
    for instruction @ Instruction { name, inputs, numbers, label } in program {
        let input = |at: usize| &values[inputs[at] as usize];
        let of_rank = |rank: usize| {
            let operand = |at: usize| inputs.get(at).map_or(&nothing, |&from| &values[from as usize].of_ranks[rank]);
            let state = |len| before.get(label).map_or(vec![0.0; len], |of_ranks| of_ranks[rank].clone());
            let rows = numbers.first().map_or(0, |&rows| rows as usize);
            match &**name {
                "gradient" => Matrix { rows, values: gradients[rank].clone() },
                "ranks" => Matrix { rows: 1, values: vec![ranks as f32] },
                "residual" => Matrix { rows, values: state(len) },
                "state" | "shared-state" => Matrix { rows, values: state(rows * numbers[1] as usize) },
                "all-sum" | "all-mean" => {
                    let total = fold(name, &input(0).of_ranks);
                    input(0).packed_by.map_or(total.clone(), |how| packed(how, &total))
                }
                "fold" => fold(label, &input(0).of_ranks),
                "part" => input(0).of_ranks[rows].clone(),
                "store" | "result" => operand(inputs.len() - 1).clone(),
                _ => local(instruction, operand(0), operand(1)),
            }
        };
        let of_ranks: Vec<_> = (0..ranks).map(of_rank).collect();
        let packed_by = match &**name {
            "cast" | "quantize" | "top-k" => Some(instruction),
            "all-sum" | "all-mean" => input(0).packed_by,
            _ => None,
        };
        match &**name {
            "store" => {
                _ = states.insert(
                    program[inputs[0] as usize].label.clone(),
                    of_ranks.iter().map(|it| it.values.clone()).collect(),
                )
            }
            "result" => result = of_ranks[0].values.clone(),
            _ => {}
        }
        values.push(Value { of_ranks, packed_by });
    }
    result
}
