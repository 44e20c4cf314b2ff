//! The ranks of a job.

use std::fmt;
use std::time::Duration;

use bucketline_collectives::{Call, Channel, ChannelQueue, MAX_RANKS, Membership, Network, Store};
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::element::dtype_of;
use crate::launch::{Launch, is_on_one_host};
use crate::store::{Address, Client, Server, Table};
use crate::{Element, Error, compiler};

/// This process's handle on the ranks of a job. Each rank must be a process of its own. Dropping it leaves the group.
pub struct Group {
    queue: ChannelQueue,
    member: Membership,
    network: Network,
    store: Box<dyn Store + Send + Sync>,
}

impl Group {
    /// Does what [`connect`](Self::connect) does, with the variables `RANK`, `WORLD_SIZE`, `MASTER_ADDR` and
    /// `MASTER_PORT`. Under `torchrun --no-python`, whose own store listens there, the ranks meet through that.
    pub fn from_env(timeout: Duration) -> Result<Self, Error> {
        Self::form(Launch::from_env()?, timeout)
    }

    /// Waits until all `size` ranks have called this with one `address`, which is `host:port` on rank 0's host. They
    /// may start in any order. `timeout` bounds this and every later wait for another rank.
    ///
    /// Rank 0 listens on `address` until the group is formed, or on all of its interfaces if the host is a name other
    /// than `localhost`. Whoever can reach the port in that time can join. A job of one rank may give port 0.
    ///
    /// A job on one host uses the loopback, whatever host `address` has. That is a job of one rank, or one for which
    /// `LOCAL_WORLD_SIZE` and `WORLD_SIZE` both equal `size`.
    pub fn connect(address: &str, rank: usize, size: usize, timeout: Duration) -> Result<Self, Error> {
        Self::form(Launch { address: address.into(), rank, size, has_store: false }, timeout)
    }

    fn form(Launch { address, rank, size, has_store }: Launch, timeout: Duration) -> Result<Self, Error> {
        compiler::note_job_started();
        let address = Address::resolve(&address)?;
        let fault = if rank >= size || size > MAX_RANKS {
            Some(format!("rank {rank} of {size} is not possible; ranks count from 0, and the most is {MAX_RANKS}"))
        } else if size > 1 && address.is_any_port() {
            Some(format!("the other ranks cannot find rank 0 at {address}; give a port other than 0"))
        } else {
            timeout.is_zero().then(|| "the timeout must be more than zero".into())
        };
        fault.map(Error::Invalid).map_or(Ok(()), Err)?;
        let network = Network::from_environment().map_err(Error::from_collective)?;
        let network = Network { store_host: Some(address.host().into()), ..network };

        let address = if is_on_one_host(size) && !has_store { address.on_loopback() } else { address };
        let server = (rank == 0 && !has_store).then(|| Server::start(&address)).transpose()?;
        let store: Box<dyn Store + Send + Sync> = match &server {
            Some(server) => Box::new(server.table()),
            None => {
                Box::new(Client::connect(if has_store { "torchrun's store" } else { "rank 0" }, &address, timeout)?)
            }
        };
        let member = Membership { rank, size, timeout };
        let group = Self { queue: open_queue(&network, &*store, "group", member)?, member, network, store };
        // The ranks keep their connections. None returns before the port is free, or its next group could meet there.
        drop(server);
        group.gather("forming the group", &()).map(|_| group)
    }

    /// For ranks that are threads of this process, and that all stay until the last has ended.
    pub(crate) fn of_threads(store: Table, rank: usize, size: usize) -> Result<Self, Error> {
        let (member, network) = (Membership { rank, size, timeout: Duration::from_secs(600) }, Network::default());
        Ok(Self { queue: open_queue(&network, &store, "group", member)?, member, network, store: Box::new(store) })
    }

    /// This process's rank, from 0.
    pub fn rank(&self) -> usize {
        self.member.rank
    }

    /// The number of ranks.
    pub fn size(&self) -> usize {
        self.member.size
    }

    /// A collective call that copies rank 0's `values` over every other rank's, as for a model's first weights. If the
    /// ranks' types or lengths differ, all of them get an error and nothing is copied.
    pub fn broadcast<T: Element>(&self, values: &mut [T]) -> Result<(), Error> {
        let call = Call { name: "broadcast", about: dtype_of::<T>().name() };
        let buffers = &mut [bytemuck::cast_slice_mut(values)];
        self.queue.run(|channel| channel.broadcast(call, 0, buffers)).map_err(Error::from_collective)
    }

    pub(crate) fn gather<M: Serialize + DeserializeOwned>(&self, name: &str, message: &M) -> Result<Vec<M>, Error> {
        gather(&self.queue, name, message)
    }

    /// A collective call: a queue for one model, which nothing else on the group can collide with.
    pub(crate) fn model_queue(&self) -> Result<ChannelQueue, Error> {
        open_queue(&self.network, &*self.store, "model", self.member)
    }
}

impl fmt::Debug for Group {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.debug_struct("Group").field("rank", &self.rank()).field("size", &self.size()).finish_non_exhaustive()
    }
}

fn open_queue(network: &Network, store: &dyn Store, name: &str, member: Membership) -> Result<ChannelQueue, Error> {
    Channel::connect_over(network, store, name, member).map(ChannelQueue::new).map_err(Error::from_collective)
}

/// Every rank's `message`, in rank order.
pub fn gather<M: Serialize + DeserializeOwned>(queue: &ChannelQueue, name: &str, message: &M) -> Result<Vec<M>, Error> {
    queue.run(|channel| channel.gather_messages(Call::named(name), message)).map_err(Error::from_collective)
}
