//! Serves a world's exports from a policy's type.

use std::any::Any;
use std::cell::RefCell;
use std::marker::PhantomData;

use serde::de::DeserializeOwned;

use crate::bindings::base::bucketline::policy::{chunks, facts, plans, recipes};
use crate::bindings::base::exports::bucketline::policy::configuration;
use crate::bindings::coding::exports::bucketline::policy::codec;
use crate::bindings::planning::exports::bucketline::policy::planner;
use crate::bindings::reducing::exports::bucketline::policy::reducer;
use crate::{Bucket, Bucketing, Chunk, CustomReduction, Encoding, Model, Plan, Reduction, config, log};

/// Makes a type that implements [`Bucketing`] the policy of this component. Use it once, in a `cdylib` crate.
#[macro_export]
macro_rules! export_bucketing {
    ($policy:ty) => {
        const _: () = {
            type Exported = $crate::export::BucketingExports<$policy>;
    $crate::bindings::base::export_configuration!(Exported with_types_in $crate::bindings::base);
    $crate::bindings::planning::export_planner!(Exported with_types_in $crate::bindings::planning);
        };
    };
}

/// Makes a type that implements [`Reduction`] the policy of this component. Use it once, in a `cdylib` crate.
#[macro_export]
macro_rules! export_reduction {
    ($policy:ty) => {
        const _: () = {
            type Exported = $crate::export::ReductionExports<$policy>;
    $crate::bindings::base::export_configuration!(Exported with_types_in $crate::bindings::base);
    $crate::bindings::reducing::export_reducer!(Exported with_types_in $crate::bindings::reducing);
        };
    };
}

/// Makes a type that implements [`CustomReduction`] the policy of this component. Use it once, in a `cdylib` crate.
#[macro_export]
macro_rules! export_custom_reduction {
    ($policy:ty) => {
        $crate::export_reduction!($policy);
        const _: () = {
            type Exported = $crate::export::ReductionExports<$policy>;
    $crate::bindings::coding::export_codec!(Exported with_types_in $crate::bindings::coding);
        };
    };
}

thread_local! {
    // Boxed as `Any` because a static cannot be generic.
    static POLICY: RefCell<Option<Box<dyn Any>>> = const { RefCell::new(None) };
}

fn configure<P: DeserializeOwned + 'static>(
    config: &str,
    start: impl FnOnce(&mut P) -> Result<(), String>,
) -> Result<(), String> {
    // A panic is a bare trap, and there may be no stderr to tell its message.
    std::panic::set_hook(Box::new(|panic| log::error(&panic.to_string())));
    let mut policy: P = config::parse(config)?;
    start(&mut policy)?;
    POLICY.set(Some(Box::new(policy)));
    Ok(())
}

fn with_policy<P: 'static, T>(call: impl FnOnce(&mut P) -> Result<T, String>) -> Result<T, String> {
    POLICY.with_borrow_mut(|policy| {
        let policy = policy.as_mut().and_then(|policy| policy.downcast_mut());
        call(policy.ok_or("the host put the policy to work before it gave the config")?)
    })
}

/// The exports of a component whose bucketing policy is `P`.
pub struct BucketingExports<P>(PhantomData<P>);

impl<P: Bucketing> configuration::Guest for BucketingExports<P> {
    fn schema() -> String {
        config::schema::<P>().to_string()
    }

    fn configure(config: String) -> Result<(), String> {
        configure(&config, P::start)
    }
}

impl<P: Bucketing> planner::Guest for BucketingExports<P> {
    fn plan(model: &facts::Model, out: &plans::PlanBuilder) -> Result<(), String> {
        with_policy(|policy: &mut P| policy.plan(&Model(model), &mut Plan(out)))
    }
}

/// The exports of a component whose reduction policy is `P`.
pub struct ReductionExports<P>(PhantomData<P>);

impl<P: Reduction> configuration::Guest for ReductionExports<P> {
    fn schema() -> String {
        config::schema::<P>().to_string()
    }

    fn configure(config: String) -> Result<(), String> {
        configure(&config, P::start)
    }
}

impl<P: Reduction> reducer::Guest for ReductionExports<P> {
    fn write_recipes(
        model: &facts::Model,
        buckets: &recipes::Buckets,
        out: &recipes::RecipeBuilder,
    ) -> Result<(), String> {
        let model = Model(model);
        let bucket = |index| Bucket(buckets.parameters(index).into_iter().map(|at| model.parameter(at)).collect());
        let buckets: Vec<Bucket> = (0..buckets.count()).map(bucket).collect();
        with_policy(|policy: &mut P| {
            policy.recipes(&model, &buckets)?.iter().for_each(|recipe| recipe.write(out));
            if let Some(steps) = policy.call_again_after() {
                out.call_again_after(steps);
            }
            Ok(())
        })
    }
}

impl<P: CustomReduction> codec::Guest for ReductionExports<P> {
    fn encode(
        chunk: &chunks::Chunk,
        encoding: &chunks::Encoding,
        values: Vec<f32>,
        state: Vec<f32>,
    ) -> Result<Vec<u8>, String> {
        with_policy(|policy: &mut P| policy.encode(&Chunk(chunk), Encoding { values, state, host: encoding }))
    }

    fn combine(chunk: &chunks::Chunk, parts: Vec<Vec<u8>>) -> Result<Vec<f32>, String> {
        with_policy(|policy: &mut P| policy.combine(&Chunk(chunk), &parts))
    }
}
