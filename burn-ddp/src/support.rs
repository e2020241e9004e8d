//! Small helpers with no better home.

use std::io::{self, Write};
use std::str::FromStr;

pub(crate) use burn_ddp_gloo::internal::{lock, panic_text};

use crate::{Error, Result};

/// Warns through `tracing`, or on standard error when nobody listens there.
pub(crate) fn warn(message: &str) {
    if tracing::dispatcher::has_been_set() {
        tracing::warn!("{message}");
    } else {
        // `eprintln!` would panic if nobody reads it.
        drop(writeln!(io::stderr(), "burn-ddp warning: {message}"));
    }
}

/// The `tracing` target of the lines that say how work is shared out.
#[cfg(feature = "train")]
pub(crate) const START: &str = "burn_ddp::start";

/// Like [`warn`], for what the user should read though nothing is wrong.
#[cfg(feature = "train")]
pub(crate) fn announce(message: &str) {
    if tracing::dispatcher::has_been_set() {
        tracing::info!(target: START, "{message}");
    } else {
        drop(writeln!(io::stderr(), "burn-ddp: {message}"));
    }
}

/// Parses an environment variable. One that is not set counts as empty.
pub(crate) fn variable<T: FromStr<Err = Error>>(name: &str) -> Result<T> {
    let value = std::env::var_os(name).unwrap_or_default();
    let value = value.to_string_lossy();
    // A value picks up spaces, quotes or a carriage return from an environment file.
    let parsed = value.trim().trim_matches(['"', '\'']).parse();
    parsed.map_err(|error| Error::Usage(format!("{name}: {error}")))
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
