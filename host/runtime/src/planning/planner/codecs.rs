//! Gets every rank the custom guest that a plan needs.

use std::sync::Arc;

use bucketline_collectives::{Call, Channel, Pending};

use super::{Planner, from_rank_0};
use crate::custom::CustomGuest;
use crate::planning::blueprint::Blueprint;
use crate::planning::lead::Lead;
use crate::planning::running::Selected;
use crate::{Codec, FaultRecord, Refusal, Result};

/// A codec that is being compiled in the background.
pub struct Preparing {
    key: String,
    name: String,
    codec: Pending<Result<Box<dyn Codec>, Refusal>>,
}

impl Planner {
    pub(super) fn is_preparing(&self) -> bool {
        self.preparing.as_ref().is_some_and(|preparing| !preparing.codec.is_done())
    }

    /// Starts to compile the codec of that `key` unless it is at hand, and says whether it did.
    pub(super) fn begin_preparing(
        &mut self,
        channel: &mut Channel,
        key: Option<&str>,
        reduction: impl FnOnce(&Lead) -> Option<Selected>,
    ) -> Result<bool> {
        let is_at_hand = |key: &str| self.has_codec(key) || self.preparing.as_ref().is_some_and(|it| it.key == key);
        let Some(key) = key.filter(|key| !is_at_hand(key)) else { return Ok(false) };
        let selected = self.lead.as_ref().map(|lead| reduction(lead).filter(|next| next.key() == key));
        let Some(selected) = from_rank_0(channel, selected)? else { return Ok(false) };
        self.preparing = Some(self.prepare(selected)?);
        Ok(true)
    }

    fn has_codec(&self, key: &str) -> bool {
        self.custom.is_some() && self.blueprint.codec.as_deref() == Some(key)
    }

    fn prepare(&self, selected: Selected) -> Result<Preparing> {
        let (library, key, name) = (Arc::clone(&self.library), selected.key(), selected.component.name.clone());
        Ok(Preparing {
            key,
            name,
            codec: Pending::spawn(move || library.codec(&selected.component, &selected.config()))?,
        })
    }

    /// The guest that `blueprint` needs: the one that runs already, with its state, or else a new one once every rank
    /// has it. `reduction` is given on rank 0.
    pub(super) fn codec_for(
        &mut self,
        channel: &mut Channel,
        step: u64,
        blueprint: &Blueprint,
        reduction: Option<Selected>,
    ) -> Result<Result<Option<Arc<CustomGuest>>, FaultRecord>> {
        let Some(key) = &blueprint.codec else { return Ok(Ok(None)) };
        if self.has_codec(key) {
            return Ok(Ok(self.custom.clone()));
        }
        let Preparing { name, codec, .. } = match self.preparing.take_if(|preparing| preparing.key == *key) {
            Some(preparing) => preparing,
            None => self.prepare(from_rank_0(channel, reduction)?)?,
        };
        let codec = codec.take()?;
        let errors =
            channel.gather_messages(Call::named("preparing"), &codec.as_ref().err().map(Refusal::to_string))?;
        let failure = errors.into_iter().enumerate().find_map(|(rank, error)| Some((rank, error?)));
        Ok(match failure {
            Some((rank, error)) => {
                Err(FaultRecord { step, rank, policy: name, error: format!("on rank {rank}, {error}") })
            }
            None => Ok(codec.ok().map(|codec| Arc::new(CustomGuest::new(name, codec)))),
        })
    }
}
