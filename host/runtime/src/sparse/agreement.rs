//! The small exchanges in which the ranks tell each other about their tables.

use bucketline_collectives::{Call, Channel, Error, Result};
use bucketline_core::sparse::{AgreedTable, ClaimError, TableClaim};
use bucketline_kernels::Op;
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::backend::RowCounts;

/// Compares the ranks' `claims`, before any row moves. An error in them leaves the channel usable. `place` is empty for
/// the CPU, and makes a call on a device differ from one there.
pub fn agree(
    channel: &mut Channel,
    call: Call<'_>,
    op: Op,
    place: &str,
    claims: Vec<TableClaim>,
) -> Result<Vec<AgreedTable>> {
    let (count, separator) = (claims.len(), if call.about.is_empty() { "" } else { "; " });
    let about = &format!("{}{separator}{op} of {count} sparse{place}", call.about);
    let claims = gather_per_table(channel, Call { about, ..call }, claims)?;
    let check = |table| AgreedTable::from_claims(op, &claims.iter().map(|of_rank| &of_rank[table]).collect::<Vec<_>>());
    (0..count).map(check).collect::<Result<_, _>>().map_err(|error| match error {
        ClaimError::Invalid(text) => Error::Invalid(format!("{}: {text}", call.name)),
        ClaimError::Differ(tensors) => {
            Error::disagreement(&tensors.iter().map(|tensor| format!("{} of {tensor}", call.name)).collect::<Vec<_>>())
        }
    })
}

/// Every rank's `entries`, of which there is one for each table. The result is indexed by rank and then by table.
pub fn gather_per_table<T: Serialize + DeserializeOwned>(
    channel: &mut Channel,
    call: Call<'_>,
    entries: Vec<T>,
) -> Result<Vec<Vec<T>>> {
    let all = channel.gather_messages(call, &entries)?;
    check_ranks(channel, call, |rank| all[rank].len() == entries.len())?;
    Ok(all)
}

/// Every rank's count of rows in each table.
pub fn gather_counts(channel: &mut Channel, call: Call<'_>, own: Vec<usize>) -> Result<RowCounts> {
    let (tables, all) = (0..own.len(), gather_per_table(channel, call, own)?);
    Ok(tables.map(|table| all.iter().map(|of_rank| of_rank[table]).collect()).collect())
}

/// Gives up unless what each rank has sent `fits`.
pub fn check_ranks(channel: &mut Channel, call: Call<'_>, fits: impl Fn(usize) -> bool) -> Result<()> {
    let Some(rank) = (0..channel.size()).find(|&rank| !fits(rank)) else { return Ok(()) };
    Err(channel.fail(Error::Internal(format!("{}: what rank {rank} sent does not fit the tables", call.name))))
}
