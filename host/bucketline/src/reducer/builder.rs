//! Makes a reducer.

use std::path::PathBuf;

use super::declared::{Declared, check_same};
use super::policy::{DEFAULT_BUCKETING, DEFAULT_REDUCTION};
use crate::adapter::{Device, Layout, Model, Outlets, Parameter, Recorder, Selection, Setup};
use crate::compiler::served_library;
use crate::dashboards::start_dashboard_with;
use crate::element::dtype_of;
use crate::{Element, Error, Group, Policy, Reducer};

/// Describes a model, from [`Reducer::builder`]. All ranks must declare the same parameters in the same order. Of the
/// other settings, only rank 0's count.
#[derive(Debug)]
#[must_use]
pub struct ReducerBuilder<'a> {
    group: &'a Group,
    parameters: Vec<Parameter>,
    name: String,
    bucketing: Policy,
    reduction: Policy,
    dashboard: Option<String>,
    record: Option<PathBuf>,
}

impl Reducer {
    /// Starts to describe a model that `group` trains.
    pub fn builder(group: &Group) -> ReducerBuilder<'_> {
        ReducerBuilder {
            group,
            parameters: Vec::new(),
            name: "model".into(),
            bucketing: Policy::new(DEFAULT_BUCKETING),
            reduction: Policy::new(DEFAULT_REDUCTION),
            dashboard: None,
            record: None,
        }
    }
}

impl ReducerBuilder<'_> {
    /// Declares a parameter whose gradient has a `T` for every element.
    pub fn dense<T: Element>(self, name: &str, shape: &[usize]) -> Self {
        self.declare::<T>(name, shape, Layout::Dense)
    }

    /// Declares a table, such as an embedding, whose gradient has only some of its `shape[0]` rows.
    pub fn sparse<T: Element>(self, name: &str, shape: &[usize]) -> Self {
        self.declare::<T>(name, shape, Layout::Sparse)
    }

    fn declare<T: Element>(mut self, name: &str, shape: &[usize], layout: Layout) -> Self {
        let (name, shape, dtype) = (name.into(), shape.into(), dtype_of::<T>());
        self.parameters.push(Parameter { name, shape, dtype, device: Device::Cpu, layout, trainable: true });
        self
    }

    /// What the dashboard and the run record call the model.
    pub fn name(self, name: &str) -> Self {
        Self { name: name.into(), ..self }
    }

    /// Chooses which gradients share a bucket. No such choice changes a bit of a lossless mean, so the default may
    /// differ from one release to the next.
    pub fn bucketing(self, policy: Policy) -> Self {
        Self { bucketing: policy, ..self }
    }

    /// Chooses how a bucket is reduced. The default is the lossless mean.
    pub fn reduction(self, policy: Policy) -> Self {
        Self { reduction: policy, ..self }
    }

    /// Serves the dashboard on rank 0 at `address`, such as `127.0.0.1:7070`, or on a free port if that one is taken.
    /// A process has one dashboard until it exits, at the first address given. See [`Reducer::dashboard_url`].
    pub fn dashboard(self, address: &str) -> Self {
        Self { dashboard: Some(address.into()), ..self }
    }

    /// Writes a run record on rank 0, for `bucketline view`. It is complete once the reducer is dropped. See
    /// [`Reducer::record_path`].
    pub fn record(self, path: impl Into<PathBuf>) -> Self {
        Self { record: Some(path.into()), ..self }
    }

    /// A collective call. A fault in any rank's settings is an error on every rank, and leaves the group usable.
    pub fn build(self) -> Result<Reducer, Error> {
        let cannot_build = |fault| Error::Invalid(format!("cannot build the reducer: {fault}"));
        let own = Declared::new(self.parameters.clone()).and_then(|declared| Ok((declared, self.open_outlets()?)));
        // This is also where a dead rank is noticed at once. In the meeting for the queue it would only be late.
        let lines = own.as_ref().map(|(declared, _)| declared.describe()).map_err(String::clone);
        check_same(self.group.gather("building a reducer", &lines)?).map_err(cannot_build)?;
        let (declared, outlets) = own.map_err(cannot_build)?;

        let (queue, setup) = (self.group.model_queue()?, Setup { parameters: self.parameters, ..Setup::default() });
        let choose = || {
            Ok((
                Selection { bucketing: Some(self.bucketing.select()?), reduction: Some(self.reduction.select()?) },
                outlets,
            ))
        };
        let (model, inner) = Model::start(&self.name, queue, setup, choose).map_err(Error::from_reducer)?;
        Ok(Reducer { inner, model, declared })
    }

    fn open_outlets(&self) -> Result<Outlets, String> {
        if self.group.rank() != 0 {
            return Ok(Outlets::default());
        }
        let serve = |address| start_dashboard_with(address, served_library());
        let record = |path| Recorder::create(path, &self.name, self.parameters.iter().cloned());
        Ok(Outlets {
            dashboard: self.dashboard.as_deref().map(serve).transpose()?,
            recorder: self.record.as_deref().map(record).transpose().map_err(|error| error.to_string())?,
        })
    }
}
