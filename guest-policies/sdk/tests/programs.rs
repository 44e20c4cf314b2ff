//! Programs are recorded without a host.

use bucketline_policy::{Fold, Program, Rounding, Shape, Start};

#[test]
fn a_gradient_is_a_matrix_whose_rows_are_its_first_dimension() {
    let shape = |dimensions| Program::record(dimensions, |step| Some(step.gradient())).map(|program| program.shapes[0]);
    assert_eq!(shape(&[]), Some(Shape::new(1, 1)));
    assert_eq!(shape(&[7]), Some(Shape::new(1, 7)));
    assert_eq!(shape(&[8, 3, 5, 5]), Some(Shape::new(8, 75)));
    assert_eq!(shape(&[4, 0]), None);
}

#[test]
fn each_call_records_its_operation_and_shape() {
    let program = Program::record(&[6, 20], |step| {
        let gradient = step.gradient();
        let peaks = (1.0 - -gradient / 2.0).abs().block_max(64).sqrt().spread(64, gradient);
        let basis = step.shared_state("basis", Shape::new(20, 2), Start::Noise);
        let left = step.mean(peaks.matmul(basis)).orthogonalize().transpose().reshape(Shape::new(12, 1));
        let kept = step.state("kept", Shape::new(12, 3));
        kept.store(left.maximum(step.noise(Shape::new(1, 3))).minimum(step.ranks()));
        let gathered = step.gather(step.residual().top_k(4, 32));
        let votes = step.sum(gradient.sign().quantize(3, 64, Rounding::Stochastic)).unpack();
        let scale = votes.block_sum(50).max() + gathered.part(1).cast("float16").unpack().sum();
        step.report("scale", scale);
        Some(gathered.fold(Fold::Min) * scale)
    });
    assert_eq!(program.unwrap().to_string(), include_str!("every-operation.txt"));
}
