//! Random programs that are valid by the way in which they are built.

use bucketline_core::program::Instruction;
use bucketline_kernels::compress::mix;

#[derive(Clone, Copy)]
struct Value {
    at: u32,
    is_shared: bool,
}

/// All of its values have the gradient's shape. Others occur on the way from one to the next.
pub struct Writer {
    seed: u64,
    rows: usize,
    columns: usize,
    ranks: usize,
    exchanges: usize,
    values: Vec<Value>,
    program: Vec<Instruction>,
}

impl Writer {
    pub fn below(&mut self, end: usize) -> usize {
        self.seed = mix(self.seed, 1);
        (self.seed % end as u64) as usize
    }

    fn pick<T: Copy>(&mut self, choices: &[T]) -> T {
        choices[self.below(choices.len())]
    }

    fn add(&mut self, name: &str, inputs: &[u32], numbers: &[usize], label: &str) -> u32 {
        let numbers = numbers.iter().map(|&number| number as f64).collect();
        self.program.push(Instruction { name: name.into(), inputs: inputs.into(), numbers, label: label.into() });
        self.program.len() as u32 - 1
    }

    fn apply(&mut self, name: &str, inputs: &[u32]) -> u32 {
        self.add(name, inputs, &[], "")
    }

    fn any(&mut self) -> Value {
        let at = self.below(self.values.len()).max(self.below(self.values.len()));
        self.values[at]
    }

    fn pack(&mut self, value: u32) -> u32 {
        let (bits, block, label) = (1 + self.below(8), 1 + self.below(300), self.pick(&["bfloat16", "float32"]));
        let (k, groups) = (1 + self.below(block), 1 + self.below(3));
        match self.below(3) {
            0 => self.add("cast", &[value], &[], label),
            1 => self.add("quantize", &[value], &[bits, 64 * groups, 0], ""),
            _ => self.add("top-k", &[value], &[k, block], ""),
        }
    }

    fn exchange(&mut self, value: u32) -> Value {
        self.exchanges += 1;
        let (sum, fold, rank) =
            (self.pick(&["all-sum", "all-mean"]), self.pick(&["sum", "mean", "max", "min"]), self.below(self.ranks));
        let at = match self.below(4) {
            0 => self.apply(sum, &[value]),
            way => {
                let packed = self.pack(value);
                let sent = self.apply(if way == 1 { sum } else { "gather" }, &[packed]);
                match way {
                    1 => self.apply("unpack", &[sent]),
                    2 => self.add("fold", &[sent], &[], fold),
                    _ => self.add("part", &[sent], &[rank], ""),
                }
            }
        };
        Value { at, is_shared: true }
    }

    /// A value of another shape that can be combined with one of the gradient's.
    fn narrower(&mut self, value: u32) -> u32 {
        let (fold, (rows, columns)) = (self.pick(&["sum", "max"]), (self.rows, self.columns));
        match self.below(4) {
            0 => self.apply(fold, &[value]),
            1 => {
                let of_rows = self.add(fold, &[value], &[columns], "");
                self.add("reshape", &[of_rows], &[rows, 1], "")
            }
            2 => {
                let transposed = self.apply("transpose", &[value]);
                self.add(fold, &[transposed], &[rows], "")
            }
            _ => {
                let block = 1 + self.below(100);
                let of_blocks = self.add(fold, &[value], &[block], "");
                self.add("spread", &[of_blocks, value], &[block], "")
            }
        }
    }

    fn next(&mut self) -> Value {
        let (a, b) = (self.any(), self.any());
        let binary = self.pick(&["add", "subtract", "multiply", "maximum", "minimum"]);
        let at = match self.below(8) {
            0 if self.exchanges < 6 => return self.exchange(a.at),
            0 | 1 => self.apply(binary, &[a.at, b.at]),
            2 => {
                let narrow = self.narrower(b.at);
                let inputs = self.pick(&[[a.at, narrow], [narrow, a.at]]);
                self.apply(binary, &inputs)
            }
            3 => {
                let unary = self.pick(&["negate", "abs", "sign"]);
                return Value { at: self.apply(unary, &[a.at]), ..a };
            }
            4 => {
                let (magnitude, ranks) = (self.apply("abs", &[b.at]), self.apply("ranks", &[]));
                let root = self.apply("sqrt", &[magnitude]);
                let positive = self.apply("add", &[root, ranks]);
                self.apply("divide", &[a.at, positive])
            }
            5 => {
                let (transposed, hundred) = (self.apply("transpose", &[b.at]), self.add("constant", &[], &[100], ""));
                let is_left = self.below(2) == 0;
                let square = self.apply("matmul", &if is_left { [a.at, transposed] } else { [transposed, a.at] });
                let product = self.apply("matmul", &if is_left { [square, a.at] } else { [a.at, square] });
                self.apply("divide", &[product, hundred])
            }
            _ => {
                let packed = self.pack(a.at);
                return Value { at: self.apply("unpack", &[packed]), ..a };
            }
        };
        Value { at, is_shared: a.is_shared && b.is_shared }
    }

    fn shared(&mut self) -> u32 {
        let value = self.any();
        if value.is_shared { value.at } else { self.exchange(value.at).at }
    }

    /// A program, and the number of values that it is for.
    pub fn random(seed: u64, ranks: usize) -> (Vec<Instruction>, usize) {
        let mut writer =
            Self { seed, rows: 1, columns: 1, ranks, exchanges: 0, values: Vec::new(), program: Vec::new() };
        let (rows, columns) = (writer.pick(&[1, 3, 8, 37]), writer.pick(&[1, 5, 32, 250]));
        (writer.rows, writer.columns) = (rows, columns);
        let shared = writer.add("shared-state", &[], &[rows, columns, 0], "shared");
        let own = writer.add("state", &[], &[rows, columns], "own");
        let residual = writer.add("residual", &[], &[rows], "left");
        let gradient = writer.add("gradient", &[], &[rows], "");
        writer.values =
            [shared, own, residual, gradient, gradient].map(|at| Value { at, is_shared: at == shared }).into();
        for _ in 0..writer.below(10) {
            let next = writer.next();
            writer.values.push(next);
        }
        let (result, for_shared, for_own, left) = (writer.shared(), writer.shared(), writer.any().at, writer.any().at);
        writer.apply("result", &[result]);
        [[shared, for_shared], [own, for_own], [residual, left]]
            .iter()
            .for_each(|inputs| _ = writer.apply("store", inputs));
        (writer.program, rows * columns)
    }
}
