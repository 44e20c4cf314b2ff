//! A block as its values of greatest magnitude, each with its position.

/// A position takes 16 bits.
pub const MAX_TOP_K_BLOCK: usize = 1 << 16;
pub const ENTRY_BYTES: usize = 6;

/// `out` has room for the wanted number of entries. Of equal magnitudes, the earlier ones are taken.
pub fn pack_block(values: &[f32], magnitudes: &mut Vec<u32>, out: &mut [u8]) {
    // As integers, magnitudes keep their order, and a NaN is the greatest.
    let magnitude = |value: &f32| value.abs().to_bits();
    let entries = out.as_chunks_mut::<ENTRY_BYTES>().0;
    magnitudes.clear();
    magnitudes.extend(values.iter().map(magnitude));
    let (_, &mut least, above) = magnitudes.select_nth_unstable(values.len() - entries.len());
    let mut ties = 1 + above.iter().filter(|&&other| other == least).count();
    let mut takes_tie = || ties.checked_sub(1).inspect(|&left| ties = left).is_some();
    let chosen = values
        .iter()
        .enumerate()
        .filter(|(_, value)| magnitude(value) > least || (magnitude(value) == least && takes_tie()));
    for (entry, (position, value)) in entries.iter_mut().zip(chosen) {
        let ([a, b], [c, d, e, f]) = ((position as u16).to_le_bytes(), value.to_le_bytes());
        *entry = [a, b, c, d, e, f];
    }
}

/// A position beyond the block is passed over.
pub fn unpack_block(bytes: &[u8], out: &mut [f32]) {
    out.fill(0.0);
    for &[a, b, c, d, e, f] in bytes.as_chunks::<ENTRY_BYTES>().0 {
        if let Some(value) = out.get_mut(usize::from(u16::from_le_bytes([a, b]))) {
            *value = f32::from_le_bytes([c, d, e, f]);
        }
    }
}
