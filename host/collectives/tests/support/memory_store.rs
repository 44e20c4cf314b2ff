//! A store for ranks that are threads.

use std::collections::HashMap;
use std::sync::Mutex;

use bucketline_collectives::Store;

#[derive(Default)]
pub struct MemoryStore(pub Mutex<HashMap<String, Vec<u8>>>);

impl Store for MemoryStore {
    fn set(&self, key: &str, value: &[u8]) -> Result<(), String> {
        self.0.lock().unwrap().insert(key.to_owned(), value.to_vec());
        Ok(())
    }

    fn get(&self, key: &str) -> Result<Option<Vec<u8>>, String> {
        Ok(self.0.lock().unwrap().get(key).cloned())
    }
}
