//! The programs that several policies share.

use bucketline_policy::{Rounding, Shape, Start, Step, Value};

/// Smaller tensors, such as biases and norms, hold few of a model's bytes.
const FEWEST_VALUES: u64 = 1024;
/// From this width, rounding costs too little loss to be worth a residual's memory.
const BITS_WITHOUT_FEEDBACK: u32 = 4;
const FACTOR_BLOCK: u64 = 64;

/// The mean, with each value sent in `bits`. None for a small tensor.
pub fn quantize(step: &Step, bits: u32) -> Option<Value<'_>> {
    let gradient = step.gradient();
    if gradient.shape().size() < FEWEST_VALUES {
        return None;
    }
    // With few levels, one large value must not set the scale of many others.
    let block = if bits >= 6 { 256 } else { 64 };
    let residual = (bits < BITS_WITHOUT_FEEDBACK).then(|| step.residual());
    let wanted = residual.map_or(gradient, |residual| gradient + residual);
    let sent = wanted.quantize(bits, block, Rounding::Nearest);
    if let Some(residual) = residual {
        // Against the mean, it would also collect this rank's differences from the others, and grow without bound.
        residual.store(wanted - sent.unpack());
    }
    Some(step.mean(sent).unpack())
}

/// A step of [`low_rank`].
pub struct Factored<'step> {
    /// What stands for the mean.
    pub result: Value<'step>,
    /// What this rank holds back.
    pub residual: Value<'step>,
    /// This rank's right factor, which has the norm of what it delivered.
    pub own_factor: Value<'step>,
}

/// PowerSGD (Vogels, Karimireddy and Jaggi, 2019), with one power iteration a step. The factors have `rank` columns, and
/// travel in `bits` or as float32. None for a tensor that they would not halve.
pub fn low_rank(step: &Step, rank: u64, bits: Option<u32>) -> Option<Factored<'_>> {
    let shape = step.gradient().shape();
    let factor_values = (shape.rows + shape.columns) * rank;
    if shape.size() < FEWEST_VALUES.max(2 * factor_values) {
        return None;
    }
    let held_back = step.residual();
    let last_right = step.shared_state("right", Shape::new(shape.columns, rank), Start::Noise);
    let wanted = step.gradient() + held_back;

    let left = average(step, wanted.matmul(last_right), bits).mean.orthogonalize();
    let right = average(step, wanted.transpose().matmul(left), bits);
    // Keeps the next left factor at the gradient's scale, where it would else have that scale's square.
    last_right.store(right.mean.orthogonalize());
    // Against the result, the residual would also collect this rank's differences from the others, without bound.
    // They would swamp a quantised factor, and stop cancelling when a rank skips a batch.
    let residual = wanted - left.matmul(right.sent.transpose());
    held_back.store(residual);
    Some(Factored { result: left.matmul(right.mean.transpose()), residual, own_factor: right.sent })
}

struct Averaged<'step> {
    /// This rank's factor as the others got it.
    sent: Value<'step>,
    mean: Value<'step>,
}

fn average<'step>(step: &'step Step, factor: Value<'step>, bits: Option<u32>) -> Averaged<'step> {
    let Some(bits) = bits else { return Averaged { sent: factor, mean: step.mean(factor) } };
    // The columns differ widely in scale, so blocks run along them.
    let packed = factor.transpose().quantize(bits, FACTOR_BLOCK, Rounding::Nearest);
    Averaged { sent: packed.unpack().transpose(), mean: step.mean(packed).unpack().transpose() }
}

#[cfg(test)]
mod tests {
    use bucketline_policy::Program;

    use super::quantize;

    fn program(bits: u32, dimensions: &[u64]) -> Option<String> {
        Program::record(dimensions, |step| quantize(step, bits)).map(|program| program.to_string())
    }

    #[test]
    fn only_the_narrowest_widths_keep_a_residual() {
        let widths = (2..=8).filter(|&bits| program(bits, &[32, 32]).unwrap().contains("residual"));
        assert_eq!(widths.collect::<Vec<_>>(), [2, 3]);
    }

    #[test]
    fn a_small_tensor_gets_no_program() {
        assert_eq!(program(8, &[1023]), None);
    }
}
