//! Compiled code on disk.

use std::fs::{self, File, Permissions};
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::thread;
use std::time::SystemTime;

use bucketline_core::Component;
use bucketline_sandbox::{Options, Sandbox};

use crate::support::{builtin, mine, scratch, variant};

fn small(number: u32) -> Component {
    mine(&variant(&builtin("mean").bytes, number))
}

fn compile(cache: &Path, component: &Component) {
    Sandbox::new(Options { compiler: None, cache: Some(cache.into()) }).describe(component).unwrap();
}

/// Whether it loads with a compiler that always fails.
fn is_cached(cache: &Path, component: &Component) -> bool {
    Sandbox::new(Options { compiler: Some(vec!["false".into()]), cache: Some(cache.into()) })
        .describe(component)
        .is_ok()
}

fn files(cache: &Path) -> Vec<PathBuf> {
    fs::read_dir(cache).unwrap().map(|entry| entry.unwrap().path()).collect()
}

#[test]
fn several_that_compile_at_once_leave_one_private_file() {
    let cache = scratch("cache-race").join("new");
    assert!(!is_cached(&cache, &small(0)));
    thread::scope(|scope| (0..4).for_each(|_| _ = scope.spawn(|| compile(&cache, &small(0)))));
    assert!(is_cached(&cache, &small(0)));
    let modes: Vec<u32> = files(&cache).iter().chain([&cache]).map(|path| path.metadata().unwrap().mode()).collect();
    assert_eq!(modes, [0o100_600, 0o040_700]);
}

#[test]
fn a_builtin_is_read_back_and_not_written_again() {
    let cache = scratch("cache-builtin").join("new");
    let [first, second] = [(); 2].map(|()| {
        compile(&cache, &builtin("mean"));
        files(&cache)[0].metadata().unwrap().ino()
    });
    assert_eq!(first, second);
}

#[test]
fn a_damaged_or_misplaced_file_is_replaced() {
    let cache = scratch("cache-damage").join("new");
    compile(&cache, &small(1));
    let other = fs::read(&files(&cache)[0]).unwrap();
    fs::remove_dir_all(&cache).unwrap();
    compile(&cache, &small(0));
    let path = &files(&cache)[0];
    let mut flipped = fs::read(path).unwrap();
    flipped[5000] ^= 1;
    for bytes in [flipped, other, Vec::new()] {
        fs::write(path, bytes).unwrap();
        assert!(!is_cached(&cache, &small(0)));
        compile(&cache, &small(0));
        assert!(is_cached(&cache, &small(0)));
    }
}

#[test]
fn what_others_can_reach_is_ignored() {
    let cache = scratch("cache-open").join("new");
    compile(&cache, &small(0));
    fs::set_permissions(&files(&cache)[0], Permissions::from_mode(0o666)).unwrap();
    assert!(!is_cached(&cache, &small(0)));

    compile(&cache, &small(0));
    fs::set_permissions(&cache, Permissions::from_mode(0o770)).unwrap();
    assert!(!is_cached(&cache, &small(0)));
    compile(&cache, &small(1));
    assert_eq!(files(&cache).len(), 1);
}

#[test]
fn the_oldest_code_makes_room_and_other_files_stay() {
    let cache = scratch("cache-full").join("new");
    compile(&cache, &small(0));
    for name in ["old.compiled", "notes"] {
        // A hole, which takes no space.
        let file = File::create(cache.join(name)).unwrap();
        file.set_len(1 << 30).and_then(|()| file.set_modified(SystemTime::UNIX_EPOCH)).unwrap();
    }
    compile(&cache, &small(1));
    assert!(!cache.join("old.compiled").exists() && cache.join("notes").exists());
    assert!(is_cached(&cache, &small(0)) && is_cached(&cache, &small(1)));
    fs::remove_dir_all(cache).unwrap();
}
