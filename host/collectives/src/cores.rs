//! How many threads a rank may use for one large loop.

use std::sync::LazyLock;

/// More would only share the memory's bandwidth.
const MOST_THREADS: usize = 8;

/// Its share of the cores, among the `local_ranks` on its host or all that the launcher has put there. A smaller
/// `OMP_NUM_THREADS` does not count, since torchrun sets that to 1 whatever the machine.
pub fn share_among(local_ranks: usize) -> usize {
    static CORES_AND_RANKS: LazyLock<(usize, usize)> = LazyLock::new(|| {
        let launched = std::env::var("LOCAL_WORLD_SIZE").ok().and_then(|count| count.parse().ok());
        (std::thread::available_parallelism().map_or(1, usize::from), launched.unwrap_or(1))
    });
    let (cores, launched) = *CORES_AND_RANKS;
    (cores / local_ranks.max(launched).max(1)).clamp(1, MOST_THREADS)
}
