//! What a plan's lossy buckets should save and lose, before it has run.

use bucketline_kernels::DType;
use bucketline_kernels::compress::{Dither, Packing, fill_with_noise};

use super::observations::Observations;
use super::spec::PlanSpec;
use crate::program::{Kind, Operation, Program};
use crate::{ExpectedLoss, Layout, Recipe};

const TRIAL_VALUES: usize = 4096;

impl PlanSpec {
    /// One for each dense bucket that is cast or has programs. What a guest's own `encode` will send is not known.
    pub fn expected_losses(&self, known: &Observations) -> Vec<ExpectedLoss> {
        let mut forecast = Forecast { ranks: known.ranks as f64, errors: Vec::new() };
        let loss = |(bucket, (group, recipe)): (usize, (&Vec<usize>, &Recipe))| {
            let has_programs = group.iter().any(|at| self.programs.contains_key(at));
            let cast = recipe.wire.filter(|_| recipe.custom.is_none());
            if known.parameters[*group.first()?].layout != Layout::Dense || (cast.is_none() && !has_programs) {
                return None;
            }
            let (mut bytes_saved, mut squares, mut values) = (0.0, Some(0.0), 0.0);
            for (at, parameter) in group.iter().map(|at| (at, &known.parameters[*at])) {
                let (len, exact_bytes) = (parameter.values(), forecast.summed(parameter.bytes()));
                let (bytes, error) = match (self.programs.get(at), cast) {
                    (Some(program), _) => forecast.of_program(&Program::check(program, len, known.ranks).ok()?),
                    (None, Some(wire)) => (forecast.summed(len * wire.size()), Some(forecast.of_cast(wire))),
                    (None, None) => (exact_bytes, Some(0.0)),
                };
                bytes_saved += exact_bytes - bytes;
                squares = squares.zip(error).map(|(sum, error)| sum + error * error * len as f64);
                values += len as f64;
            }
            let error = squares.map(|sum| (sum / values.max(1.0)).sqrt());
            Some(ExpectedLoss { bucket, bytes_saved: bytes_saved.round(), error })
        };
        self.groups.iter().zip(&self.recipes).enumerate().filter_map(loss).collect()
    }
}

struct Forecast {
    ranks: f64,
    /// Those of the packings that have been tried.
    errors: Vec<(Packing, f64)>,
}

impl Forecast {
    /// What a rank sends to sum that many bytes.
    fn summed(&self, bytes: usize) -> f64 {
        2.0 * (self.ranks - 1.0) / self.ranks * bytes as f64
    }

    /// Values are rounded before their sum, and after it.
    fn of_cast(&mut self, wire: DType) -> f64 {
        2_f64.sqrt() * self.error_of(Packing::Cast(wire))
    }

    /// The bytes that a rank sends, and the error if the program only packs its values. What factors or reshaped
    /// values lose depends on the gradient.
    fn of_program(&mut self, program: &Program) -> (f64, Option<f64>) {
        let running = || program.operations.iter().filter(|operation| operation.last_use.is_some());
        let (mut bytes, mut squares) = (0.0, 0.0);
        for exchange in running().filter(|operation| operation.kind.is_exchange()) {
            let Operation { shape, packing, .. } = program.operations[exchange.inputs[0]];
            let sent = packing.map_or(shape.len() * size_of::<f32>(), |packing| packing.bytes(shape.len()));
            let is_gather = exchange.kind == Kind::Gather;
            bytes += if is_gather { (self.ranks - 1.0) * sent as f64 } else { self.summed(sent) };
            let roundings = if is_gather { 1.0 } else { 2.0 };
            squares += roundings * packing.map_or(0.0, |packing| self.error_of(packing)).powi(2);
        }
        let changes_values = |operation: &Operation| {
            matches!(operation.kind, Kind::Matmul { .. } | Kind::Unary(_) | Kind::Fold(..) | Kind::Noise)
                || matches!(operation.packing, Some(Packing::TopK { .. }))
        };
        (bytes, (!running().any(changes_values)).then(|| squares.sqrt()))
    }

    /// On bell-shaped values.
    fn error_of(&mut self, packing: Packing) -> f64 {
        if let Some(&(_, error)) = self.errors.iter().find(|(tried, _)| *tried == packing) {
            return error;
        }
        let (mut values, mut results) = (vec![0.0; TRIAL_VALUES], vec![0.0; TRIAL_VALUES]);
        let mut packed = vec![0; packing.bytes(TRIAL_VALUES)];
        fill_with_noise(0, &mut values);
        packing.pack(&values, Dither::default(), &mut packed);
        packing.unpack(&packed, &mut results);
        // The noise has a variance of 1.
        let squares: f64 = values.iter().zip(results).map(|(value, result)| f64::from(result - value).powi(2)).sum();
        let error = (squares / TRIAL_VALUES as f64).sqrt();
        self.errors.push((packing, error));
        error
    }
}
