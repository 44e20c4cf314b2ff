//! Finds NVIDIA's libraries, preferring the copies that PyTorch has loaded.
//!
//! cudarc's own search never tries the names that PyTorch's wheels ship, and panics when it finds nothing.
#![allow(unsafe_code)]

use bucketline_collectives::{Error, Result};
use libloading::os::unix::{Library, RTLD_LOCAL, RTLD_NOW};

/// glibc's and musl's `RTLD_NOLOAD`.
const ALREADY_LOADED: std::ffi::c_int = 4;

fn open_one(name: &str, flags: std::ffi::c_int) -> Option<&'static Library> {
    // SAFETY: these libraries' initialisers have no conditions.
    let library = unsafe { Library::open(Some(name), RTLD_NOW | RTLD_LOCAL | flags) };
    library.ok().map(|library| &*Box::leak(Box::new(library)))
}

/// The first of `names` that is loaded already, or else the first that can be. It is never unloaded.
pub fn open(names: &[&str]) -> Option<&'static Library> {
    let first = |flags| names.iter().find_map(|name| open_one(name, flags));
    first(ALREADY_LOADED).or_else(|| first(0))
}

/// The library at the path in the environment's `variable`, or else one of `names`.
pub fn find(title: &str, variable: &str, names: &[&str]) -> Result<&'static Library> {
    match std::env::var(variable).ok().filter(|path| !path.is_empty()) {
        Some(path) => {
            open_one(&path, 0).ok_or_else(|| Error::System(format!("{variable} names {path}, which cannot be loaded")))
        }
        None => open(names).ok_or_else(|| {
            let names = names.join(" or ");
            Error::System(format!(
                "{title} was not found ({names}); install a CUDA build of PyTorch, or set {variable}"
            ))
        }),
    }
}

/// Declares a struct of C functions, with a `load` that finds them all.
macro_rules! function_table {
    ($table:ident { $($name:ident($($argument:ty),*) -> $output:ty;)* }) => {
        #[allow(non_snake_case)]
        pub struct $table {
            $(pub $name: unsafe extern "C" fn($($argument),*) -> $output,)*
        }

        impl $table {
            fn load(library: &'static libloading::os::unix::Library) -> bucketline_collectives::Result<Self> {
                let missing = |name| bucketline_collectives::Error::System(format!("the library lacks {name}; it is too old"));
                // SAFETY: the signatures are those of the library's header, and it is never unloaded.
                unsafe { Ok(Self { $($name: *library.get(stringify!($name)).map_err(|_| missing(stringify!($name)))?,)* }) }
            }
        }
    };
}

pub(crate) use function_table;
