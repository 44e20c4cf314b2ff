//! Random bytes that nobody can guess, for passwords, challenges and names.

use crate::Result;
use crate::error::failed_to;

pub type Secret = [u8; 16];

pub fn secret() -> Result<Secret> {
    let mut bytes = Secret::default();
    getrandom::fill(&mut bytes).map_err(failed_to("get random bytes"))?;
    Ok(bytes)
}
