//! Makes a record's file without touching any other.

use std::fs::File;
use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};

/// Makes `wanted`, or if that exists the first of `run.1.jsonl`, `run.2.jsonl` and so on that does not.
pub(super) fn create_beside_any_earlier(wanted: &Path) -> io::Result<(PathBuf, File)> {
    // A numbered neighbour of a folder or of /dev/null is not what anybody meant.
    if wanted.metadata().is_ok_and(|found| !found.is_file()) {
        return Err(io::Error::other("it exists and is not a regular file"));
    }
    let mut path = wanted.to_owned();
    let mut number = 0u64;
    loop {
        match File::create_new(&path) {
            Err(error) if error.kind() == ErrorKind::AlreadyExists => number += 1,
            outcome => return outcome.map(|file| (path, file)),
        }
        let mut name = wanted.file_stem().unwrap_or_default().to_owned();
        name.push(format!(".{number}"));
        if let Some(extension) = wanted.extension() {
            name.push(".");
            name.push(extension);
        }
        path = wanted.with_file_name(name);
    }
}
