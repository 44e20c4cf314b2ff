//! Sorts keys, each with its position.

/// The counts for a digit of this length stay in the first-level cache.
const MOST_DIGIT_BITS: u32 = 11;
/// With fewer entries for each pass, clearing the counts costs more than comparing would.
const LEAST_FOR_A_PASS: usize = 256;

/// A key, and the position that it had.
pub type Entry = (u64, usize);

/// `keys`, which are below `limit`, in ascending order. Equal ones keep their order.
///
/// A table's keys have few bits, which a general radix sort cannot know. Here they share a word with their positions,
/// and a million rows take two passes.
pub fn sorted(keys: Vec<u64>, limit: usize) -> Vec<Entry> {
    let bits = |count: usize| usize::BITS - count.saturating_sub(1).leading_zeros();
    let (key_bits, position_bits) = (bits(limit), bits(keys.len()));
    let passes = key_bits.div_ceil(MOST_DIGIT_BITS).max(1);
    if key_bits + position_bits >= u64::BITS || keys.len() < LEAST_FOR_A_PASS * passes as usize {
        let mut entries: Vec<Entry> = keys.into_iter().zip(0..).collect();
        entries.sort_unstable();
        return entries;
    }

    let mut words = keys;
    words.iter_mut().zip(0..).for_each(|(word, position)| *word = *word << position_bits | position);
    let (mut spare, digit_bits) = (vec![0; words.len()], key_bits.div_ceil(passes));
    for pass in 0..passes {
        let digit = |word: u64| (word >> (position_bits + pass * digit_bits)) as usize & ((1 << digit_bits) - 1);
        let mut places = [0; 1 << MOST_DIGIT_BITS];
        words.iter().for_each(|&word| places[digit(word)] += 1);
        places.iter_mut().fold(0, |before, place| before + std::mem::replace(place, before));
        for &word in &words {
            spare[places[digit(word)]] = word;
            places[digit(word)] += 1;
        }
        std::mem::swap(&mut words, &mut spare);
    }
    words.into_iter().map(|word| (word >> position_bits, word as usize & ((1 << position_bits) - 1))).collect()
}

/// The keys of sorted `entries`, each once.
pub fn distinct_keys(entries: &[Entry]) -> Vec<u64> {
    let (mut keys, mut last) = (vec![entries.first().map_or(0, |entry| entry.0); entries.len()], 0);
    // Without a branch, since repeats come at random.
    for pair in entries.windows(2) {
        last += usize::from(pair[1].0 != pair[0].0);
        keys[last] = pair[1].0;
    }
    keys.truncate(last + 1);
    keys
}
