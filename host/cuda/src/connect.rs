//! Gives the ranks of a channel a communicator: a spare one that all of them hold, or else a new one.

use std::sync::Arc;
use std::time::{Duration, Instant};

use bucketline_collectives::{Call, Channel, Error, Pending, Result};

use crate::causes;
use crate::driver::Context;
use crate::nccl::{self, Communicator, Identity, spare};

const NAME: &str = "setting up CUDA";
const TICK: Duration = Duration::from_millis(50);

/// A collective call. `context` is this rank's, or why it has none. If any rank lacks a device or a library, all get
/// that error, and the channel stays usable.
pub fn connect(channel: &mut Channel, context: Result<&'static Context>) -> Result<Arc<Communicator>> {
    let (rank, size) = (channel.rank(), channel.size());
    let mut spares = context.as_ref().map(|context| spare::take(context, rank, size)).unwrap_or_default();
    let own: Result<Vec<Identity>, String> =
        context.as_ref().map(|_| spares.iter().map(|each| each.identity()).collect()).map_err(Error::to_string);
    let reused = from_all(channel, &own).map(|offers| {
        let common = offers[0].iter().find(|identity| offers.iter().all(|offer| offer.contains(identity)))?;
        Some(spares.remove(spares.iter().position(|each| each.identity() == *common)?))
    });
    spares.into_iter().for_each(spare::keep);
    reused?.map_or_else(|| connect_anew(channel, context?), Ok)
}

fn connect_anew(channel: &mut Channel, context: &'static Context) -> Result<Arc<Communicator>> {
    let (rank, size) = (channel.rank(), channel.size());
    let id = if rank == 0 { context.enter(nccl::unique_id).flatten() } else { Ok(Vec::new()) };
    let id = from_all(channel, &id.map_err(|error| error.to_string()))?.swap_remove(0);
    let (observer, timeout, start) = (channel.observer(), channel.timeout(), Instant::now());
    // NCCL cannot be made to give up here, so if a rank is lost the thread is left behind.
    let connect = || {
        let connecting = Pending::spawn(move || Communicator::connect(context, id, rank, size))?;
        while !connecting.wait(TICK)? {
            causes::check_ranks(&observer, NAME, start.elapsed(), timeout)?;
        }
        connecting.take()?.map_err(|error| causes::explain(&observer, NAME, &error.to_string()))
    };
    connect().map(Arc::new).map_err(|error| channel.fail(error))
}

/// Every rank's list, unless some rank has an error in its place.
fn from_all<T>(channel: &mut Channel, own: &Result<Vec<T>, String>) -> Result<Vec<Vec<T>>>
where
    T: serde::Serialize + serde::de::DeserializeOwned,
{
    let checked = |(rank, list): (usize, Result<Vec<T>, String>)| {
        list.map_err(|cause| {
            Error::Invalid(format!("rank {rank} cannot use CUDA: {cause}. `bucketline doctor` shows what is there"))
        })
    };
    channel.gather_messages(Call::named(NAME), own)?.into_iter().enumerate().map(checked).collect()
}
