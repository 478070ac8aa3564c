//! Stable names for things, made from what identifies them.

use ring::digest::{Context, SHA256};

/// 128 bits of the SHA-256 of `parts`. Each part's length counts, so moving a boundary changes the result.
pub fn digest(parts: &[&[u8]]) -> u128 {
    let mut context = Context::new(&SHA256);
    for part in parts {
        context.update(&(part.len() as u64).to_be_bytes());
        context.update(part);
    }
    context.finish().as_ref()[..16].iter().fold(0, |bits, byte| bits << 8 | u128::from(*byte))
}
