//! A carrier for ranks that are threads.

use std::collections::HashMap;
use std::sync::{Condvar, Mutex};

use bucketline_collectives::Carrier;

#[derive(Default)]
pub struct MemoryCarrier {
    /// Each payload with its receiver, by tag.
    sent: Mutex<HashMap<u32, (usize, Vec<u8>)>>,
    changed: Condvar,
}

impl MemoryCarrier {
    pub fn lengths_sent_to(&self, rank: usize) -> Vec<usize> {
        self.sent.lock().unwrap().values().filter(|(to, _)| *to == rank).map(|(_, bytes)| bytes.len()).collect()
    }
}

impl Carrier for MemoryCarrier {
    fn send(&self, rank: usize, tag: u32, bytes: &[u8]) -> Result<(), String> {
        self.sent.lock().unwrap().insert(tag, (rank, bytes.to_vec()));
        self.changed.notify_all();
        Ok(())
    }

    fn receive(&self, _: usize, tag: u32, _: usize) -> Result<Vec<u8>, String> {
        let sent = self.changed.wait_while(self.sent.lock().unwrap(), |sent| !sent.contains_key(&tag)).unwrap();
        Ok(sent[&tag].1.clone())
    }
}
