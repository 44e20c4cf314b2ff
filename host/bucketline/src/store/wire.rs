//! The store's protocol. A request is one byte and its arguments. Numbers are little-endian, and a *frame* is a length
//! of 8 bytes and that many bytes.

use std::io::{self, Read};
use std::time::Duration;

/// A key's frame and a value's. It has no answer.
pub const SET: u8 = 1;
/// A key's frame. The answer is the value's. The key must be set.
pub const GET: u8 = 3;
/// A count of 8 bytes, here always 1, and that many keys' frames. The answer is one byte.
pub const CHECK: u8 = 5;
pub const IS_SET: u8 = 0;
pub const IS_NOT_SET: u8 = 1;

/// A client's first bytes, two requests in PyTorch's terms: to validate its magic number, and to echo the 4 bytes that
/// follow the greeting.
pub const GREETING: [u8; 6] = [0, 0xCE, 0xF7, 0x85, 0x3C, 13];
/// How long either side waits for the other's part of the greeting.
pub const GREETING_TIME: Duration = Duration::from_secs(5);

const MAX_FRAME_BYTES: usize = 1 << 20;

pub fn frame(bytes: &[u8]) -> io::Result<Vec<u8>> {
    let length = bytes.len() as u64;
    check_length(length)?;
    Ok([&length.to_le_bytes(), bytes].concat())
}

pub fn read_frame(stream: &mut impl Read) -> io::Result<Vec<u8>> {
    let mut bytes = vec![0; check_length(u64::from_le_bytes(read_array(stream)?))?];
    stream.read_exact(&mut bytes)?;
    Ok(bytes)
}

pub fn read_array<const N: usize>(stream: &mut impl Read) -> io::Result<[u8; N]> {
    let mut bytes = [0; N];
    stream.read_exact(&mut bytes)?;
    Ok(bytes)
}

fn check_length(length: u64) -> io::Result<usize> {
    let too_long = || io::Error::other(format!("an entry of {length} bytes is over the limit of {MAX_FRAME_BYTES}"));
    usize::try_from(length).ok().filter(|&length| length <= MAX_FRAME_BYTES).ok_or_else(too_long)
}
