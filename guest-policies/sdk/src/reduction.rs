//! What a reduction policy implements.

use schemars::JsonSchema;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::bindings::base::bucketline::policy::recipes::RecipeBuilder;
use crate::{Model, Operation, Parameter, Program, Step, Value};

/// Decides how each bucket is reduced. The type is its own config, as for [`Bucketing`](crate::Bucketing).
pub trait Reduction: DeserializeOwned + JsonSchema + 'static {
    /// Runs once, after the config is read. An error refuses the config.
    fn start(&mut self) -> Result<(), String> {
        Ok(())
    }

    /// One recipe for each of `buckets`, in order. An error is shown to the user.
    fn recipes(&mut self, model: &Model, buckets: &[Bucket]) -> Result<Vec<Recipe>, String>;

    /// Runs after `recipes`. A number asks for one more call of that, with [timings](Model::timed_steps) and
    /// [reports](Parameter::reported), once the plan has run for so many steps.
    fn call_again_after(&self) -> Option<u32> {
        None
    }
}

/// A bucket of the plan.
pub struct Bucket<'call>(pub(crate) Vec<Parameter<'call>>);

impl<'call> Bucket<'call> {
    /// Its parameters: at least one, and all of one kind.
    pub fn parameters(&self) -> &[Parameter<'call>] {
        &self.0
    }

    /// The size of its gradients when dense.
    pub fn bytes(&self) -> u64 {
        self.0.iter().fold(0, |bytes, parameter| bytes.saturating_add(parameter.bytes()))
    }

    /// The type of its gradients as PyTorch names it, such as `float32`.
    pub fn element_type(&self) -> String {
        self.0[0].element_type()
    }

    /// Whether its gradients hold only the entries that a step touched.
    pub fn is_sparse(&self) -> bool {
        self.0[0].is_sparse()
    }
}

/// What the ranks' gradients become.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "kebab-case")]
#[non_exhaustive]
#[allow(missing_docs)]
pub enum Total {
    #[default]
    Mean,
    Sum,
}

/// How the rows of a sparse bucket travel. All give the same result.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "kebab-case")]
#[non_exhaustive]
#[allow(missing_docs)]
pub enum SparseStrategy {
    AllGather,
    ByOwner,
    Dense,
}

/// What becomes of a step in which a program, `encode` or `combine` fails: it is redone as a mean or a sum, or it raises.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "kebab-case")]
#[non_exhaustive]
#[allow(missing_docs)]
pub enum Fallback {
    #[default]
    Mean,
    Sum,
    Raise,
}

impl Fallback {
    fn name(self) -> &'static str {
        match self {
            Self::Mean => "mean",
            Self::Sum => "sum",
            Self::Raise => "raise",
        }
    }
}

/// How one bucket is reduced. The default is the lossless mean.
#[derive(Clone, Debug, Default, PartialEq)]
#[must_use]
pub struct Recipe {
    total: Total,
    wire: Option<String>,
    accumulate_f32: Option<bool>,
    predivide: Option<f64>,
    sparse: Option<SparseStrategy>,
    sparse_bits: Option<u32>,
    custom: bool,
    programs: Vec<ParameterProgram>,
    fallback: Fallback,
}

#[derive(Clone, Debug, PartialEq)]
struct ParameterProgram {
    position: u32,
    operations: Vec<Operation>,
}

impl Recipe {
    /// The lossless mean.
    pub fn mean() -> Self {
        Self::default()
    }

    /// Has the policy's own [`encode` and `combine`](crate::CustomReduction) reduce a dense bucket.
    pub fn custom(fallback: Fallback) -> Self {
        Self { custom: true, fallback, ..Self::default() }
    }

    /// Gives each parameter of `bucket` the program that `write` [records](Program::record) for it.
    ///
    /// A parameter for which it returns `None` travels exactly. So do sparse and empty ones, for which it is not called.
    pub fn programs(
        bucket: &Bucket,
        mut write: impl for<'step> FnMut(Parameter, &'step Step) -> Option<Value<'step>>,
    ) -> Self {
        let mut recipe = Self::default();
        for &parameter in bucket.parameters().iter().filter(|parameter| !parameter.is_sparse()) {
            let mut dimensions = parameter.shape();
            // The host sees a complex number as two values.
            if parameter.element_type().starts_with("complex") {
                dimensions.push(2);
            }
            if let Some(program) = Program::record(&dimensions, |step| write(parameter, step)) {
                recipe = recipe.program(parameter, program.operations);
            }
        }
        recipe
    }

    /// Gives one dense parameter of the bucket a program, as a plain list.
    pub fn program(mut self, parameter: Parameter, operations: Vec<Operation>) -> Self {
        self.programs.push(ParameterProgram { position: parameter.position(), operations });
        self
    }

    /// Sets what becomes of a step in which a program fails. By default it is redone as a mean.
    pub fn fallback(self, fallback: Fallback) -> Self {
        Self { fallback, ..self }
    }

    /// Sets what the ranks' gradients become.
    pub fn total(self, total: Total) -> Self {
        Self { total, ..self }
    }

    /// Sets the float type that the values travel in, as PyTorch names it, such as `bfloat16`.
    pub fn wire(self, element_type: &str) -> Self {
        Self { wire: Some(element_type.into()), ..self }
    }

    /// Sets whether 16-bit values are summed in f32 and rounded once, as by default on the CPU, and not after each rank.
    pub fn accumulate_f32(self, accumulate: bool) -> Self {
        Self { accumulate_f32: Some(accumulate), ..self }
    }

    /// Has a dense bucket divided by `factor` before it travels, and the result multiplied by it.
    pub fn predivide(self, factor: f64) -> Self {
        Self { predivide: Some(factor), ..self }
    }

    /// Sets how a sparse bucket travels. By default the host chooses in each step.
    pub fn sparse(self, strategy: SparseStrategy) -> Self {
        Self { sparse: Some(strategy), ..self }
    }

    /// Has a sparse bucket's values quantised to that many `bits`, from 2 to 8.
    pub fn sparse_bits(self, bits: u32) -> Self {
        Self { sparse_bits: Some(bits), ..self }
    }

    pub(crate) fn write(&self, out: &RecipeBuilder) {
        out.add_recipe();
        out.set_total(match self.total {
            Total::Mean => "mean",
            Total::Sum => "sum",
        });
        if let Some(element_type) = &self.wire {
            out.set_wire(element_type);
        }
        if let Some(accumulate) = self.accumulate_f32 {
            out.set_accumulate_f32(accumulate);
        }
        if let Some(factor) = self.predivide {
            out.set_predivide(factor);
        }
        if let Some(strategy) = self.sparse {
            out.set_sparse(match strategy {
                SparseStrategy::AllGather => "all-gather",
                SparseStrategy::ByOwner => "by-owner",
                SparseStrategy::Dense => "dense",
            });
        }
        if let Some(bits) = self.sparse_bits {
            out.set_sparse_bits(bits);
        }
        if self.custom {
            out.set_custom(self.fallback.name());
        }
        for program in &self.programs {
            out.add_program(program.position, self.fallback.name());
            for operation in &program.operations {
                out.add_operation(&operation.name, &operation.inputs, &operation.numbers, &operation.label);
            }
        }
    }
}
