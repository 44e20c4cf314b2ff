//! What the ranks tell each other before any row moves, and what follows from it. Every rank reaches one verdict.

use bucketline_kernels::{DType, Op, RowFormat};
use serde::{Deserialize, Serialize};

use super::own::Own;
use super::{Job, SparseStrategy};
use crate::channel::disagreement;
use crate::{Channel, Error, Result};

/// Below this many bytes from all ranks, the extra rounds of [`SparseStrategy::ByOwner`] cost more than they save.
const BY_OWNER_BYTES: usize = 1 << 20;

/// One rank's account of one table.
#[derive(Clone, Serialize, Deserialize)]
pub struct Claim {
    pub dtype: DType,
    pub shape: Vec<usize>,
    pub sparse_dims: usize,
    pub count: usize,
    pub fault: Option<String>,
}

impl Claim {
    /// `count` is that of the distinct rows, or what is wrong with the tensor.
    pub fn new(dtype: DType, shape: &[usize], sparse_dims: usize, count: Result<usize, String>) -> Self {
        Self { dtype, shape: shape.to_vec(), sparse_dims, count: *count.as_ref().unwrap_or(&0), fault: count.err() }
    }
}

pub struct Agreed {
    pub sparse_shape: Vec<usize>,
    /// Each rank's number of rows.
    pub counts: Vec<usize>,
}

impl Agreed {
    /// The number of rows in the whole table.
    pub fn length(&self) -> usize {
        self.sparse_shape.iter().fold(1, |length, &dimension| length.saturating_mul(dimension))
    }
}

/// What this rank says of a table, and its rows.
pub type Table<'a> = (&'a Claim, &'a dyn Own);

/// Compares the ranks' `tables`, within a collective that has begun.
pub fn take<'a>(channel: &mut Channel, call: &str, op: Op, tables: &[Table<'a>]) -> Result<Vec<Job<'a>>> {
    let claims: Vec<Claim> = tables.iter().map(|&(claim, _)| claim.clone()).collect();
    check(call, op, tables, &channel.exchange_messages(&claims)?)
}

/// Checks `claims`, which hold one entry for each rank and table.
fn check<'a>(call: &str, op: Op, tables: &[Table<'a>], claims: &[Vec<Claim>]) -> Result<Vec<Job<'a>>> {
    let job = |(position, &(claim, own)): (usize, &Table<'a>)| {
        let claims: Vec<&Claim> = claims.iter().map(|of_rank| &of_rank[position]).collect();
        let (sparse_shape, row_shape) = agree(call, &claims)?;
        let format = RowFormat::new(claim.dtype, row_shape.iter().product(), op)
            .map_err(|error| Error::Invalid(format!("{call}: {error}")))?;
        let agreed = Agreed { sparse_shape: sparse_shape.to_vec(), counts: claims.iter().map(|c| c.count).collect() };
        Ok(Job { own, format, agreed })
    };
    tables.iter().enumerate().map(job).collect()
}

/// The table's sparse and dense dimensions. A rank without rows need not know where they are split.
fn agree<'a>(call: &str, claims: &[&'a Claim]) -> Result<(&'a [usize], &'a [usize])> {
    if let Some((rank, fault)) = claims.iter().enumerate().find_map(|(rank, c)| Some((rank, c.fault.as_ref()?))) {
        return Err(Error::Invalid(format!("{call}: on rank {rank}, {fault}")));
    }
    let model = claims.iter().find(|claim| claim.count > 0).unwrap_or(&claims[0]);
    let fits = |claim: &&Claim| {
        (claim.dtype, &claim.shape) == (model.dtype, &model.shape)
            && (claim.count == 0 || claim.sparse_dims == model.sparse_dims)
    };
    if !claims.iter().all(fits) {
        let describe =
            |c: &&Claim| format!("{call} of {}{:?} with {} sparse dimensions", c.dtype, c.shape, c.sparse_dims);
        return Err(disagreement("asked for", &claims.iter().map(describe).collect::<Vec<_>>()));
    }
    Ok(model.shape.split_at(model.sparse_dims))
}

pub fn choose(jobs: &[Job<'_>], ranks: usize) -> SparseStrategy {
    let (mut touched, mut whole) = (0_usize, 0_usize);
    for Job { format, agreed, .. } in jobs {
        touched += agreed.counts.iter().sum::<usize>() * (size_of::<u64>() + format.wide_row_bytes());
        whole = whole.saturating_add(agreed.length().saturating_mul(format.wide_row_bytes().max(1)));
    }
    // Only when the tables are smaller than a rank's own rows and keys, so memory stays in proportion to those.
    if whole <= touched / ranks {
        SparseStrategy::Dense
    } else if ranks > 2 && touched >= BY_OWNER_BYTES {
        SparseStrategy::ByOwner
    } else {
        SparseStrategy::AllGather
    }
}

#[cfg(test)]
mod tests {
    use bucketline_kernels::Rows;

    use super::*;

    fn choice(length: usize, width: usize, counts: &[usize]) -> SparseStrategy {
        let format = RowFormat::new(DType::F32, width, Op::Sum).unwrap();
        let agreed = Agreed { sparse_shape: vec![length], counts: counts.to_vec() };
        choose(&[Job { own: &Rows::default(), format, agreed }], counts.len())
    }

    #[test]
    fn the_strategy_follows_the_counts() {
        assert_eq!(choice(1_000_000, 64, &[100, 0, 100]), SparseStrategy::AllGather);
        assert_eq!(choice(1_000_000, 64, &[50_000; 4]), SparseStrategy::ByOwner);
        assert_eq!(choice(1000, 2, &[900; 3]), SparseStrategy::Dense);
        assert_eq!(choice(usize::MAX, 64, &[1, 1]), SparseStrategy::AllGather);
    }
}
