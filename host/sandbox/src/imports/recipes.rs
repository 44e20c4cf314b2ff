//! The interface `recipes`.

use bucketline_core::program::{Instruction, Program};
use bucketline_core::{DType, Fallback, Recipe, SparseStrategy, Total};
use wasmtime::component::Resource;
use wasmtime::{Result, ensure, format_err};

use super::state::{Call, Recipes};
use crate::bindings::bucketline::policy::recipes::{self, Buckets, RecipeBuilder};
use crate::guest_log::printable;
use crate::limits;

/// Over all of a plan's programs, which every rank gets.
const MAX_OPERATIONS: usize = 1 << 20;
/// No operation has longer lists, names or labels.
const MAX_ARGUMENTS: usize = 64;
const FALLBACKS: [(&str, Fallback); 3] = [("mean", Fallback::Mean), ("sum", Fallback::Sum), ("raise", Fallback::Raise)];

impl Recipes {
    /// None yet, for a policy that has `encode` and `combine` or not.
    pub fn new(buckets: &[Vec<usize>], has_codec: bool) -> Self {
        let buckets: Vec<Vec<_>> =
            buckets.iter().map(|bucket| bucket.iter().map(|&position| position as u32).collect()).collect();
        let bucket_of = buckets
            .iter()
            .enumerate()
            .flat_map(|(number, bucket)| bucket.iter().map(move |&at| (at, number)))
            .collect();
        Self { buckets, bucket_of, has_codec, ..Self::default() }
    }
}

impl Call {
    fn last_recipe(&mut self) -> Result<&mut Recipe> {
        self.host_calls.count(0)?;
        self.recipes.written.last_mut().ok_or_else(|| format_err!("it changed a recipe before it added one"))
    }
}

fn choose<T: Copy>(what: &str, name: &str, choices: &[(&str, T)]) -> Result<T> {
    choices.iter().find(|(known, _)| *known == name).map(|&(_, choice)| choice).ok_or_else(|| {
        let known: Vec<&str> = choices.iter().map(|&(known, _)| known).collect();
        format_err!("it asked for the {what} `{}`; give one of {}", printable(name), known.join(", "))
    })
}

impl recipes::Host for Call {}

impl recipes::HostBuckets for Call {
    fn count(&mut self, _: Resource<Buckets>) -> Result<u32> {
        self.number(self.recipes.buckets.len())
    }

    fn parameters(&mut self, _: Resource<Buckets>, bucket: u32) -> Result<Vec<u32>> {
        let buckets = &self.recipes.buckets;
        let missing = || format_err!("it asked about bucket {bucket}, but there are only {}", buckets.len());
        let positions = buckets.get(bucket as usize).ok_or_else(missing)?;
        self.host_calls.count(size_of_val(&positions[..]))?;
        Ok(positions.clone())
    }

    fn drop(&mut self, _: Resource<Buckets>) -> Result<()> {
        Ok(())
    }
}

impl recipes::HostRecipeBuilder for Call {
    fn add_recipe(&mut self, _: Resource<RecipeBuilder>) -> Result<()> {
        let buckets = self.recipes.buckets.len();
        let limit = limits::plan_length(buckets);
        ensure!(
            self.recipes.written.len() < limit,
            "it gave over {limit} recipes for {buckets} buckets; give one each"
        );
        self.recipes.written.push(Recipe::default());
        Ok(())
    }

    fn set_total(&mut self, _: Resource<RecipeBuilder>, total: String) -> Result<()> {
        self.last_recipe()?.total = choose("total", &total, &[("mean", Total::Mean), ("sum", Total::Sum)])?;
        Ok(())
    }

    fn set_wire(&mut self, _: Resource<RecipeBuilder>, element_type: String) -> Result<()> {
        let floats = [DType::BF16, DType::F16, DType::F32, DType::F64].map(|dtype| (dtype.name(), dtype));
        self.last_recipe()?.wire = Some(choose("wire type", &element_type, &floats)?);
        Ok(())
    }

    fn set_accumulate_f32(&mut self, _: Resource<RecipeBuilder>, accumulate: bool) -> Result<()> {
        self.last_recipe()?.accumulate_f32 = Some(accumulate);
        Ok(())
    }

    fn set_predivide(&mut self, _: Resource<RecipeBuilder>, factor: f64) -> Result<()> {
        self.last_recipe()?.predivide = factor;
        Ok(())
    }

    fn set_sparse(&mut self, _: Resource<RecipeBuilder>, strategy: String) -> Result<()> {
        use SparseStrategy::{AllGather, ByOwner, Dense};
        let choices = [("all-gather", AllGather), ("by-owner", ByOwner), ("dense", Dense)];
        self.last_recipe()?.sparse = Some(choose("sparse strategy", &strategy, &choices)?);
        Ok(())
    }

    fn set_sparse_bits(&mut self, _: Resource<RecipeBuilder>, bits: u32) -> Result<()> {
        self.last_recipe()?.sparse_bits = Some(bits);
        Ok(())
    }

    fn set_custom(&mut self, _: Resource<RecipeBuilder>, fallback: String) -> Result<()> {
        ensure!(
            self.recipes.has_codec,
            "it gave a custom recipe, but has no encode and combine; build it for the world custom-reduction"
        );
        self.last_recipe()?.custom = Some(choose("fallback", &fallback, &FALLBACKS)?);
        Ok(())
    }

    fn add_program(&mut self, _: Resource<RecipeBuilder>, parameter: u32, fallback: String) -> Result<()> {
        let (fallback, recipe) = (choose("fallback", &fallback, &FALLBACKS)?, self.last_recipe()?);
        // Or else a parameter without a program would get another result in a bucket where no other has one.
        ensure!(
            recipe.wire.is_none()
                && recipe.predivide == 1.0
                && (recipe.total == Total::Sum) == (fallback == Fallback::Sum),
            "a recipe with programs takes no wire type or pre-divide factor, and its total and its fallback must both be the sum, or neither"
        );
        recipe.custom = Some(fallback);
        let Recipes { bucket_of, written, programs, .. } = &mut self.recipes;
        let bucket = written.len() - 1;
        let is_member = bucket_of.get(&parameter) == Some(&bucket);
        ensure!(is_member, "it gave a program for parameter {parameter}, which is not in bucket {bucket}");
        ensure!(programs.len() < MAX_OPERATIONS, "it gave over {MAX_OPERATIONS} programs");
        programs.push((parameter as usize, Vec::new()));
        Ok(())
    }

    fn add_operation(
        &mut self,
        _: Resource<RecipeBuilder>,
        name: String,
        inputs: Vec<u32>,
        numbers: Vec<f64>,
        label: String,
    ) -> Result<()> {
        self.host_calls.count(0)?;
        let Recipes { programs, operations, .. } = &mut self.recipes;
        let (_, program) =
            programs.last_mut().ok_or_else(|| format_err!("it gave an operation before it began a program"))?;
        let (at, longest) = (program.len(), name.len().max(label.len()).max(inputs.len()).max(numbers.len()));
        ensure!(
            longest <= MAX_ARGUMENTS,
            "its operation {at} has a name, a label or a list that is longer than {MAX_ARGUMENTS}"
        );
        ensure!(at < Program::MAX_INSTRUCTIONS, "it gave a program of over {} operations", Program::MAX_INSTRUCTIONS);
        ensure!(*operations < MAX_OPERATIONS, "its programs have over {MAX_OPERATIONS} operations in all");
        *operations += 1;
        program.push(Instruction { name, inputs, numbers, label });
        Ok(())
    }

    fn call_again_after(&mut self, _: Resource<RecipeBuilder>, steps: u32) -> Result<()> {
        self.recipes.again_after = Some(steps);
        self.host_calls.count(0)
    }

    fn drop(&mut self, _: Resource<RecipeBuilder>) -> Result<()> {
        Ok(())
    }
}
