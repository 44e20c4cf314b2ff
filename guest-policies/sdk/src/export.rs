//! Serves the world's exports from a [`Bucketing`] type.

use std::any::Any;
use std::cell::RefCell;
use std::marker::PhantomData;

use crate::bindings::bucketline::policy::{facts, plans};
use crate::bindings::exports::bucketline::policy::{configuration, planner};
use crate::{Bucketing, Model, Plan, config, log};

/// Makes a type that implements [`Bucketing`] the policy of this component. Use it once, in a `cdylib` crate.
#[macro_export]
macro_rules! export_bucketing {
    ($policy:ty) => {
        const _: () = {
            type Exported = $crate::export::Exports<$policy>;
    $crate::bindings::export_world!(Exported with_types_in $crate::bindings);
        };
    };
}

thread_local! {
    // Boxed as `Any` because a static cannot be generic.
    static POLICY: RefCell<Option<Box<dyn Any>>> = const { RefCell::new(None) };
}

/// The exports of a component whose policy is `P`.
pub struct Exports<P>(PhantomData<P>);

impl<P: Bucketing> configuration::Guest for Exports<P> {
    fn schema() -> String {
        config::schema::<P>().to_string()
    }

    fn configure(config: String) -> Result<(), String> {
        // A panic is a bare trap, and there is no stderr to tell its message.
        std::panic::set_hook(Box::new(|panic| log::error(&panic.to_string())));
        let mut policy: P = config::parse(&config)?;
        policy.start()?;
        POLICY.set(Some(Box::new(policy)));
        Ok(())
    }
}

impl<P: Bucketing> planner::Guest for Exports<P> {
    fn plan(model: &facts::Model, out: &plans::PlanBuilder) -> Result<(), String> {
        POLICY.with_borrow_mut(|policy| {
            let policy = policy.as_mut().and_then(|policy| policy.downcast_mut::<P>());
            policy.ok_or("the host asked for a plan before it gave the config")?.plan(&Model(model), &mut Plan(out))
        })
    }
}
