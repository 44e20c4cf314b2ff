//! Checks that every rank has the same list of tensors.

use bucketline_collectives::{Call, Channel};

use crate::{Error, Result};

/// Compares `entries`, each a name and a description, with rank 0's. Names may differ; they only word the error.
pub fn check_same(channel: &mut Channel, what: &str, entries: Vec<(String, String)>) -> Result<()> {
    let lists = channel.gather_messages(Call::named(&format!("comparing {what}")), &entries)?;
    let show = |entry: Option<&(String, String)>| {
        entry.map_or("nothing".to_owned(), |(name, description)| format!("{name} ({description})"))
    };
    let first = &lists[0];
    for (rank, list) in lists.iter().enumerate() {
        let differs = |&at: &usize| first.get(at).map(|entry| &entry.1) != list.get(at).map(|entry| &entry.1);
        if let Some(at) = (0..first.len().max(list.len())).find(differs) {
            let (expected, found) = (show(first.get(at)), show(list.get(at)));
            return Err(Error::ModelsDiffer(format!(
                "at position {at} of their {what}, rank 0 has {expected} and rank {rank} has {found}"
            )));
        }
    }
    Ok(())
}
