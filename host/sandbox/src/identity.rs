//! Components are known by their SHA-256.

use bucketline_core::Component;
use sha2::{Digest, Sha256};

/// Puts `bytes` under `name`, with their hash. Nothing is checked yet.
pub fn component(name: &str, bytes: Vec<u8>) -> Component {
    Component { name: name.into(), sha256: sha256(&bytes), bytes: bytes.into() }
}

/// In lower-case hex.
pub(crate) fn sha256(bytes: &[u8]) -> String {
    Sha256::digest(bytes).iter().map(|byte| format!("{byte:02x}")).collect()
}
