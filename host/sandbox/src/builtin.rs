//! The policies that ship with the host.

use bucketline_core::Component;

use crate::component;

macro_rules! builtins {
    ($($name:literal),*) => {
        &[$(($name, include_bytes!(concat!("../../../guest-policies/dist/", $name, ".wasm")))),*]
    };
}

static BUILTINS: &[(&str, &[u8])] = builtins![
    "auto",
    "size-cap",
    "fine-grained",
    "by-name",
    "mean",
    "half",
    "adaptive",
    "quantize",
    "low-rank",
    "top-k",
    "median"
];

/// Their names.
pub fn names() -> impl Iterator<Item = &'static str> {
    BUILTINS.iter().map(|&(name, _)| name)
}

/// The one called `name`.
pub fn find(name: &str) -> Option<Component> {
    BUILTINS.iter().find(|(known, _)| *known == name).map(|&(name, bytes)| component(name, bytes.into()))
}

/// The name of the one that consists of `bytes`.
pub fn name_of(bytes: &[u8]) -> Option<&'static str> {
    BUILTINS.iter().find(|(_, known)| *known == bytes).map(|&(name, _)| name)
}
