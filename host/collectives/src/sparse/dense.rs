//! Sums whole tables, and a mask of the rows that were touched.

use bucketline_kernels::{DType, Op, Reduction, Rows, Table};

use super::Job;
use crate::{Call, Channel, Result};

pub fn reduce(channel: &mut Channel, call: Call<'_>, jobs: &[Job<'_>]) -> Result<Vec<Rows>> {
    let reduce_table = |job: &Job<'_>| {
        let mut table = Table::spread(job.format, job.agreed.length(), job.own.rows().view());
        channel.all_reduce(call, Reduction::new(Op::Sum, table.dtype())?, &mut table.values)?;
        channel.all_reduce(call, Reduction::new(Op::Or, DType::U8)?, &mut table.touched)?;
        Ok(table.collect())
    };
    jobs.iter().map(reduce_table).collect()
}
