//! The rules of a sparse all-reduce: what the ranks must agree on, and which strategy follows from their counts.
//!
//! Every rank applies them to the same claims, so all ranks reach the same verdict.

use bucketline_kernels::{DType, Op, RowFormat};
use serde::{Deserialize, Serialize};

use crate::recipe::SparseStrategy;

/// Below this many bytes from all ranks, the extra rounds of [`SparseStrategy::ByOwner`] cost more than they save.
const BY_OWNER_BYTES: usize = 1 << 20;

/// What one rank says of its part of one table, before any row moves.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct TableClaim {
    /// The type of the values.
    pub dtype: DType,
    /// The sparse dimensions, then the dense ones.
    pub shape: Vec<usize>,
    /// How many leading dimensions are sparse. A rank without rows need not know it.
    pub sparse_dims: usize,
    /// The number of distinct rows, or what is wrong with the tensor.
    pub count: Result<usize, String>,
}

/// What all ranks know of one table once their claims agree.
#[derive(Clone, Debug)]
pub struct AgreedTable {
    /// The lengths of the sparse dimensions.
    pub sparse_shape: Vec<usize>,
    /// What a row holds, and how the ranks' rows are combined.
    pub format: RowFormat,
    /// Each rank's number of rows.
    pub counts: Vec<usize>,
}

/// Why the ranks' parts of a table cannot be reduced.
#[derive(Debug, PartialEq)]
pub enum ClaimError {
    /// A rank's tensor is faulty, or the reduction is not defined for it.
    Invalid(String),
    /// The tensors differ. It holds a description of each rank's.
    Differ(Vec<String>),
}

impl AgreedTable {
    /// Checks the `claims`, of which there is one for each rank.
    pub fn from_claims(op: Op, claims: &[&TableClaim]) -> Result<Self, ClaimError> {
        let count = |(rank, claim): (usize, &&TableClaim)| {
            claim.count.clone().map_err(|fault| ClaimError::Invalid(format!("on rank {rank}, {fault}")))
        };
        let counts: Vec<usize> = claims.iter().enumerate().map(count).collect::<Result<_, _>>()?;
        let model = claims[counts.iter().position(|&count| count > 0).unwrap_or(0)];
        let fits = |claim: &&TableClaim| {
            (claim.dtype, &claim.shape) == (model.dtype, &model.shape)
                && (claim.count == Ok(0) || claim.sparse_dims == model.sparse_dims)
        };
        let dimensions = model.shape.split_at_checked(model.sparse_dims).filter(|_| claims.iter().all(fits));
        let Some((sparse_shape, row_shape)) = dimensions else {
            let describe = |claim: &&TableClaim| {
                format!("{}{:?} with {} sparse dimensions", claim.dtype, claim.shape, claim.sparse_dims)
            };
            return Err(ClaimError::Differ(claims.iter().map(describe).collect()));
        };
        let format = RowFormat::new(model.dtype, row_shape.iter().product(), op)
            .map_err(|error| ClaimError::Invalid(error.to_string()))?;
        Ok(Self { sparse_shape: sparse_shape.to_vec(), format, counts })
    }

    /// The number of rows in the whole table.
    pub fn length(&self) -> usize {
        self.sparse_shape.iter().fold(1, |length, &dimension| length.saturating_mul(dimension))
    }

    /// The bytes of a coalesced row with its key.
    pub fn keyed_row_bytes(&self) -> usize {
        size_of::<u64>() + self.format.wide_row_bytes()
    }

    /// The rank with the most rows.
    pub fn fullest_rank(&self) -> usize {
        (0..self.counts.len()).max_by_key(|&rank| self.counts[rank]).unwrap_or(0)
    }
}

/// The cheapest strategy for `tables` whose rows are held by as many ranks as `senders`.
pub fn choose_strategy(tables: &[AgreedTable], senders: usize) -> SparseStrategy {
    let (mut touched, mut whole) = (0_usize, 0_usize);
    for table in tables {
        let bytes = table.counts.iter().map(|count| count.saturating_mul(table.keyed_row_bytes()));
        touched = bytes.fold(touched, usize::saturating_add);
        whole = whole.saturating_add(table.length().saturating_mul(table.format.wide_row_bytes().max(1)));
    }
    // Only when the tables are smaller than a rank's own rows and keys, so memory stays in proportion to those.
    if whole <= touched / senders {
        SparseStrategy::Dense
    } else if senders > 2 && touched >= BY_OWNER_BYTES {
        SparseStrategy::ByOwner
    } else {
        SparseStrategy::AllGather
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn claim(shape: &[usize], sparse_dims: usize, count: usize) -> TableClaim {
        TableClaim { dtype: DType::F32, shape: shape.to_vec(), sparse_dims, count: Ok(count) }
    }

    fn agree(claims: &[TableClaim]) -> Result<AgreedTable, ClaimError> {
        AgreedTable::from_claims(Op::Sum, &claims.iter().collect::<Vec<_>>())
    }

    fn choice(length: usize, width: usize, counts: &[usize]) -> SparseStrategy {
        let claims: Vec<_> = counts.iter().map(|&count| claim(&[length, width], 1, count)).collect();
        choose_strategy(&[agree(&claims).unwrap()], counts.len())
    }

    #[test]
    fn the_strategy_follows_the_counts() {
        assert_eq!(choice(1_000_000, 64, &[100, 0, 100]), SparseStrategy::AllGather);
        assert_eq!(choice(1_000_000, 64, &[50_000; 4]), SparseStrategy::ByOwner);
        assert_eq!(choice(1000, 2, &[900; 3]), SparseStrategy::Dense);
        assert_eq!(choice(usize::MAX, 64, &[1, 1]), SparseStrategy::AllGather);
    }

    #[test]
    fn only_ranks_with_rows_decide_which_dimensions_are_sparse() {
        assert_eq!(agree(&[claim(&[4, 5, 6], 1, 0), claim(&[4, 5, 6], 2, 3)]).unwrap().sparse_shape, [4, 5]);
        assert!(matches!(agree(&[claim(&[4, 5, 6], 1, 1), claim(&[4, 5, 6], 2, 3)]), Err(ClaimError::Differ(_))));
    }

    #[test]
    fn more_sparse_dimensions_than_there_are_is_refused() {
        assert!(matches!(agree(&[claim(&[4], 1, 0), claim(&[4], 2, 1)]), Err(ClaimError::Differ(_))));
    }
}
