//! Small helpers with no better home.

use std::any::Any;
use std::sync::{Mutex, MutexGuard, PoisonError};

/// Locks through poison: a user's panic in mid-backward must not make the next step panic too.
pub(crate) fn lock<T: ?Sized>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Warns through `tracing`, or on standard error when nobody listens there.
pub(crate) fn warn(message: &str) {
    if tracing::dispatcher::has_been_set() {
        tracing::warn!("{message}");
    } else {
        eprintln!("burn-ddp warning: {message}");
    }
}

pub(crate) fn panic_text(panic: &(dyn Any + Send)) -> &str {
    let text = panic.downcast_ref::<String>().map(String::as_str);
    (text.or(panic.downcast_ref::<&str>().copied())).unwrap_or("no message")
}

/// Scrambles `values` into one number. Stored positions and seeds rely on this never changing.
pub(crate) fn mix(values: &[u64]) -> u64 {
    values.iter().fold(0, |state: u64, value| {
        // The SplitMix64 finalizer.
        let mut x = (state ^ value).wrapping_add(0x9E37_79B9_7F4A_7C15);
        x = (x ^ (x >> 30)).wrapping_mul(0xBF58_476D_1CE4_E5B9);
        x = (x ^ (x >> 27)).wrapping_mul(0x94D0_49BB_1331_11EB);
        x ^ (x >> 31)
    })
}

/// The first eight bytes of a hash.
pub(crate) fn short_hash(hash: blake3::Hash) -> u64 {
    let [a, b, c, d, e, f, g, h, ..] = *hash.as_bytes();
    u64::from_le_bytes([a, b, c, d, e, f, g, h])
}

/// Part `index` of `len` items cut into `parts` runs, the longer ones first.
pub(crate) fn even_part(len: usize, index: usize, parts: usize) -> std::ops::Range<usize> {
    let start = |index: usize| index * (len / parts) + index.min(len % parts);
    start(index)..start(index + 1)
}
