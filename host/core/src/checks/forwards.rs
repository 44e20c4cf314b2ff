//! Notices when ranks stop making as many forwards for each backward, which explains many a later error.

use crate::name_ranks;

#[derive(Default)]
pub struct Forwards {
    /// This rank's since its last step.
    count: u32,
    /// When and how the ranks' counts first differed.
    parting: Option<String>,
}

impl Forwards {
    pub fn note(&mut self) {
        self.count = self.count.saturating_add(1);
    }

    pub fn take(&mut self) -> u32 {
        std::mem::take(&mut self.count)
    }

    /// A rank that brings no batch to the step has no count.
    pub fn compare(&mut self, step: u64, counts: impl Iterator<Item = Option<u32>> + Clone) {
        let (least, most) = (counts.clone().flatten().min(), counts.clone().flatten().max());
        if let (None, Some(least), Some(most)) = (&self.parting, least, most)
            && least != most
        {
            let ranks: Vec<usize> =
                counts.enumerate().filter(|(_, count)| *count == Some(most)).map(|(rank, _)| rank).collect();
            self.parting = Some(format!(
                "The ranks' counts of forwards and backwards parted at step {step}, for which {} made {most} forwards and \
                 another rank {least}. A rank that drops a batch must call skip_batch() in place of backward.",
                name_ranks(&ranks)
            ));
        }
    }

    pub fn parting(&self) -> Option<&str> {
        self.parting.as_deref()
    }
}
