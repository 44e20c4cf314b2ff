//! Where ranks find each other.

/// A key-value store that every rank of a job can reach. Errors are text for the user.
pub trait Store {
    /// Sets `key`, replacing any value.
    fn set(&self, key: &str, value: &[u8]) -> Result<(), String>;

    /// The value of `key` if it has one now. It must not wait for one.
    fn get(&self, key: &str) -> Result<Option<Vec<u8>>, String>;
}
