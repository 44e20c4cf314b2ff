//! Cuts a bucket's values into chunks.

use std::ops::Range;

use bucketline_core::{MAX_CHUNK_VALUES, MAX_COMBINED_VALUES, Span};

#[derive(Default)]
pub struct Cut<'a> {
    pub spans: Vec<Span<'a>>,
    /// For each span, its member's position among those that were cut.
    members: Vec<usize>,
    pub len: usize,
}

impl Cut<'_> {
    /// For each span: its member's position, its range in that member, and its range in the chunk.
    pub fn pieces(&self) -> impl Iterator<Item = (usize, Range<usize>, Range<usize>)> {
        self.spans.iter().zip(&self.members).scan(0, |end, (span, &member)| {
            *end += span.len;
            Some((member, span.offset..span.offset + span.len, *end - span.len..*end))
        })
    }
}

/// Lays `members`, each a name and a number of values, end to end, and cuts that into full chunks and a rest.
pub fn cut<'a>(members: impl Iterator<Item = (&'a str, usize)>, ranks: usize) -> impl Iterator<Item = Cut<'a>> {
    let capacity = MAX_CHUNK_VALUES.min(MAX_COMBINED_VALUES / ranks).max(1);
    let (mut members, mut offset) = (members.enumerate().filter(|(_, (_, count))| *count > 0).peekable(), 0);
    std::iter::from_fn(move || {
        let mut cut = Cut::default();
        while cut.len < capacity
            && let Some(&(member, (parameter, count))) = members.peek()
        {
            let len = (count - offset).min(capacity - cut.len);
            cut.spans.push(Span { parameter, offset, len });
            cut.members.push(member);
            cut.len += len;
            offset = (offset + len) % count;
            members.next_if(|_| offset == 0);
        }
        (cut.len > 0).then_some(cut)
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_value_is_in_one_chunk_and_chunks_shrink_with_many_ranks() {
        let members = [("a", 5000), ("empty", 0), ("b", 3192), ("c", 1)];
        let pieces: Vec<Vec<_>> = cut(members.into_iter(), 1024).map(|cut| cut.pieces().collect()).collect();
        let expected = [
            vec![(0, 0..4096, 0..4096)],
            vec![(0, 4096..5000, 0..904), (2, 0..3192, 904..4096)],
            vec![(3, 0..1, 0..1)],
        ];
        assert_eq!(pieces, expected);
    }
}
