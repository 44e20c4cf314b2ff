//! The policies that ship with the host.

/// Each one's name and component.
pub(crate) static BUILTINS: [(&str, &[u8]); 2] = [
    ("size-cap", include_bytes!("../../../guest-policies/dist/size-cap.wasm")),
    ("fine-grained", include_bytes!("../../../guest-policies/dist/fine-grained.wasm")),
];

/// The component of the built-in policy called `name`.
pub fn builtin(name: &str) -> Option<&'static [u8]> {
    BUILTINS.iter().find(|(known, _)| *known == name).map(|&(_, component)| component)
}

/// The names of the built-in policies.
pub fn builtin_names() -> impl Iterator<Item = &'static str> {
    BUILTINS.iter().map(|&(name, _)| name)
}
