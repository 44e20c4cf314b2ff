//! Keeps compiled code between processes. Loading it runs it, so only this user's private files are trusted.
//!
//! The cache only saves time: whatever goes wrong with it, the source is compiled again.

use std::fs::{self, DirBuilder, File, Metadata};
use std::hash::{BuildHasher, DefaultHasher, Hash, Hasher, RandomState};
use std::io::{self, Read, Write};
use std::os::unix::fs::{DirBuilderExt, MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::time::SystemTime;
use std::{env, process};

use sha2::{Digest, Sha256};

/// The most that is kept.
const CACHE_BYTES: u64 = 1 << 30;
/// Ends the name of each of our files, so that no other is ever removed.
const EXTENSION: &str = "compiled";

/// Where the environment says that the cache is.
pub fn folder() -> Option<PathBuf> {
    let folder = |variable| env::var_os(variable).filter(|value| !value.is_empty()).map(PathBuf::from);
    let of_all_programs = || folder("XDG_CACHE_HOME").or_else(|| Some(folder("HOME")?.join(".cache")));
    Some(folder("BUCKETLINE_CACHE").or_else(|| Some(of_all_programs()?.join("bucketline")))?.join("compiled"))
}

/// The place of one source's code. The file holds the code, then a checksum of its name and the code.
pub struct Entry<'a> {
    folder: &'a Path,
    name: String,
}

impl<'a> Entry<'a> {
    /// The entry for `source`, if `folder` is private. `settings` are all else that the code depends on.
    pub fn new(folder: &'a Path, source: &[u8], settings: impl Hash) -> Option<Self> {
        DirBuilder::new().recursive(true).mode(0o700).create(folder).ok()?;
        let mut hasher = DefaultHasher::new();
        (env!("CARGO_PKG_VERSION"), settings).hash(&mut hasher);
        let digest: String = Sha256::digest(source).iter().map(|byte| format!("{byte:02x}")).collect();
        let name = format!("{digest}-{:016x}.{EXTENSION}", hasher.finish());
        is_private(&fs::metadata(folder).ok()?).then_some(Self { folder, name })
    }

    /// The code, if it is there and intact.
    pub fn read(&self) -> Option<Vec<u8>> {
        let mut file = File::open(self.folder.join(&self.name)).ok()?;
        // Checked on the open file too, since the folder may have been swapped for another.
        file.metadata().ok().filter(|metadata| is_private(metadata) && metadata.len() <= CACHE_BYTES)?;
        let mut bytes = Vec::new();
        file.read_to_end(&mut bytes).ok()?;
        let checksum = bytes.split_off(bytes.len().checked_sub(Sha256::output_size())?);
        _ = file.set_modified(SystemTime::now());
        (checksum == self.checksum(&bytes)).then_some(bytes)
    }

    /// Stores `code` by a rename, so that processes that do so at once each leave a whole file.
    pub fn write(&self, code: &[u8]) {
        let unique = RandomState::new().hash_one(process::id());
        let partial = self.folder.join(format!("partial-{unique:016x}.{EXTENSION}"));
        let written = File::options().write(true).create_new(true).mode(0o600).open(&partial).and_then(|mut file| {
            file.write_all(code)?;
            file.write_all(&self.checksum(code))?;
            fs::rename(&partial, self.folder.join(&self.name))
        });
        if written.is_err() {
            _ = fs::remove_file(&partial);
        }
        _ = trim(self.folder);
    }

    fn checksum(&self, code: &[u8]) -> Vec<u8> {
        Sha256::new().chain_update(&self.name).chain_update(code).finalize().to_vec()
    }
}

fn is_private(metadata: &Metadata) -> bool {
    metadata.uid() == rustix::process::geteuid().as_raw() && metadata.mode() & 0o077 == 0
}

/// Removes the files that were used longest ago, until the rest fit.
fn trim(folder: &Path) -> io::Result<()> {
    let describe = |path: PathBuf| {
        let metadata = fs::metadata(&path).ok().filter(|_| path.extension().is_some_and(|found| found == EXTENSION))?;
        Some((metadata.modified().ok()?, metadata.len(), path))
    };
    let mut files: Vec<_> = fs::read_dir(folder)?.filter_map(|entry| describe(entry.ok()?.path())).collect();
    files.sort();
    let mut total = 0_u64;
    for (_, bytes, path) in files.into_iter().rev() {
        total = total.saturating_add(bytes);
        if total > CACHE_BYTES {
            _ = fs::remove_file(path);
        }
    }
    Ok(())
}
