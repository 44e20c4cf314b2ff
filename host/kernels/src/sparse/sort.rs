//! Puts keys in order.

use std::borrow::Cow;

use bytemuck::cast_slice_mut;

use crate::Buffer;

/// The counts for a digit of this length stay in the first-level cache.
const MOST_DIGIT_BITS: u32 = 11;
/// With fewer entries for each pass, clearing the counts costs more than comparing would.
const LEAST_FOR_A_PASS: usize = 256;

/// A key, and the position that it had.
pub type Entry = [u64; 2];

/// The [`Entry`] of each of `keys`, which are `u64` below `limit`, in ascending order. Equal ones keep their order.
///
/// A table's keys have few bits, which a general radix sort cannot know. Here they share a word with their positions,
/// and a million rows take two passes.
pub fn sorted(mut keys: Buffer, limit: usize) -> Buffer {
    let mut buffer = Buffer::scratch(2 * keys.len());
    let (mut words, entries): (&mut [u64], &mut [Entry]) = (cast_slice_mut(&mut keys), cast_slice_mut(&mut buffer));
    let bits = |count: usize| usize::BITS - count.saturating_sub(1).leading_zeros();
    let (key_bits, position_bits) = (bits(limit), bits(words.len()));
    let passes = key_bits.div_ceil(MOST_DIGIT_BITS).max(1);
    if key_bits + position_bits >= u64::BITS || words.len() < LEAST_FOR_A_PASS * passes as usize {
        entries.iter_mut().zip(words.iter().zip(0..)).for_each(|(entry, (&key, position))| *entry = [key, position]);
        entries.sort_unstable();
        return buffer;
    }

    words.iter_mut().zip(0..).for_each(|(word, position)| *word = *word << position_bits | position);
    let mut spare = Buffer::scratch(size_of_val(words));
    let (mut spare, digit_bits): (&mut [u64], _) = (cast_slice_mut(&mut spare), key_bits.div_ceil(passes));
    for pass in 0..passes {
        let digit = |word: u64| (word >> (position_bits + pass * digit_bits)) as usize & ((1 << digit_bits) - 1);
        let mut places = [0; 1 << MOST_DIGIT_BITS];
        words.iter().for_each(|&word| places[digit(word)] += 1);
        places.iter_mut().fold(0, |before, place| before + std::mem::replace(place, before));
        for &word in &*words {
            spare[places[digit(word)]] = word;
            places[digit(word)] += 1;
        }
        std::mem::swap(&mut words, &mut spare);
    }
    let entry_of = |word: u64| [word >> position_bits, word & ((1 << position_bits) - 1)];
    entries.iter_mut().zip(&*words).for_each(|(entry, &word)| *entry = entry_of(word));
    buffer
}

/// The keys of sorted `entries`, each once.
pub fn distinct_keys(entries: &[Entry]) -> Vec<u64> {
    let Some(&[first, _]) = entries.first() else { return Vec::new() };
    // Without a branch, since repeats come at random.
    let is_new = |pair: &[Entry]| usize::from(pair[1][0] != pair[0][0]);
    let (mut keys, mut last) = (vec![first; 1 + entries.windows(2).map(is_new).sum::<usize>()], 0);
    for pair in entries.windows(2) {
        last += is_new(pair);
        keys[last] = pair[1][0];
    }
    keys
}

/// Each key that any of `runs` has. In those and in the result, keys ascend and are distinct.
pub fn union<'a>(runs: &[&'a [u64]]) -> Cow<'a, [u64]> {
    if runs.len() < 2 {
        return Cow::Borrowed(runs.first().copied().unwrap_or_default());
    }
    let (left, right) = runs.split_at(runs.len() / 2);
    let (left, right) = (union(left), union(right));
    let (mut keys, mut at_left, mut at_right) = (Vec::with_capacity(left.len() + right.len()), 0, 0);
    while let (Some(&one), Some(&other)) = (left.get(at_left), right.get(at_right)) {
        keys.push(one.min(other));
        at_left += usize::from(one <= other);
        at_right += usize::from(other <= one);
    }
    keys.extend_from_slice(&left[at_left..]);
    keys.extend_from_slice(&right[at_right..]);
    Cow::Owned(keys)
}
