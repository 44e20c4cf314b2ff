//! Why a record cannot be written or read.

use std::io;
use std::path::PathBuf;

/// Why a record cannot be written or read.
#[derive(Debug, thiserror::Error)]
#[error("{}: {cause}", path.display())]
pub struct RecordError {
    pub(crate) path: PathBuf,
    pub(crate) cause: Cause,
}

#[derive(Debug, thiserror::Error)]
pub(crate) enum Cause {
    #[error("cannot make the run record: {0}; give record= a file's path in a folder that rank 0 can write to")]
    Create(io::Error),
    #[error("cannot be read: {0}")]
    Read(#[from] io::Error),
    #[error("is not a regular file; give the path of a file such as run.jsonl")]
    NotAFile,
    #[error("is empty; the job that made it ended before it wrote anything, or its disk was full")]
    Empty,
    #[error(
        "is not a run record, whose first line starts with {{\"bucketline_record\" in plain UTF-8; make one with \
        DistributedDataParallel(..., record=\"run.jsonl\")"
    )]
    NotARecord,
    #[error("is a record of version {found}, but this bucketline reads version {known}; upgrade bucketline")]
    OtherVersion { found: u64, known: u64 },
    #[error("line {line} has the value `{value}`, which this bucketline does not know; upgrade bucketline")]
    UnknownValue { line: u64, value: String },
    #[error("ends before its first plan, so there is nothing to show")]
    NoPlan,
    #[error("line {line} is damaged: {problem}; remove that line to see the rest")]
    Damaged { line: u64, problem: String },
    #[error("line {0} starts another record; give each its own file")]
    SecondRecord(u64),
    #[error("has changed since it was opened; start the viewer again")]
    Changed,
}
