//! A model that predicts a text's next character from those before it.

use candle_core::{DType, Device, Module, Result, Tensor, Var};
use candle_nn::{Embedding, Linear, VarBuilder, VarMap};

const TEXT: &[u8] = b"every rank works out the gradient of its own share of the batch. the ranks then agree on the \
    mean of those gradients, and each takes the same step. so every rank keeps the same weights, and they are the \
    weights that one process would reach on the whole batch.";
const ALPHABET: usize = 128;
const CONTEXT: usize = 4;
const WIDTH: usize = 8;
const HIDDEN: usize = 32;

pub struct Model {
    /// By name, so that every rank has them in one order.
    pub parameters: Vec<(String, Var)>,
    characters: Embedding,
    hidden: Linear,
    output: Linear,
}

impl Model {
    /// With random weights, which differ from process to process.
    pub fn new() -> Result<Self> {
        let variables = VarMap::new();
        let builder = VarBuilder::from_varmap(&variables, DType::F32, &Device::Cpu);
        let characters = candle_nn::embedding(ALPHABET, WIDTH, builder.pp("characters"))?;
        let hidden = candle_nn::linear(CONTEXT * WIDTH, HIDDEN, builder.pp("hidden"))?;
        let output = candle_nn::linear(HIDDEN, ALPHABET, builder.pp("output"))?;
        let mut parameters: Vec<_> = variables.data().lock().expect("no thread shares it").drain().collect();
        parameters.sort_by(|(one, _), (other, _)| one.cmp(other));
        Ok(Self { parameters, characters, hidden, output })
    }

    /// The mean loss on the examples of those numbers.
    pub fn loss(&self, examples: impl Iterator<Item = usize>) -> Result<Tensor> {
        let starts: Vec<_> = examples.map(|example| example * 37 % (TEXT.len() - CONTEXT)).collect();
        let inputs = starts.iter().flat_map(|&start| &TEXT[start..start + CONTEXT]).map(|&byte| u32::from(byte));
        let targets = starts.iter().map(|&start| u32::from(TEXT[start + CONTEXT]));
        let embedded = self.characters.forward(&Tensor::from_iter(inputs, &Device::Cpu)?)?;
        let hidden = self.hidden.forward(&embedded.reshape((starts.len(), CONTEXT * WIDTH))?)?.tanh()?;
        candle_nn::loss::cross_entropy(&self.output.forward(&hidden)?, &Tensor::from_iter(targets, &Device::Cpu)?)
    }
}

pub fn values(tensor: &Tensor) -> Result<Vec<f32>> {
    tensor.flatten_all()?.to_vec1()
}

pub fn shaped_like(tensor: &Tensor, values: Vec<f32>) -> Result<Tensor> {
    Tensor::from_vec(values, tensor.shape(), tensor.device())
}
