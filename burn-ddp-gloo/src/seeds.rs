//! Seeds and damaged input for tests.

use std::panic::{AssertUnwindSafe, catch_unwind};

use fastrand::Rng;

/// `BURN_DDP_TEST_EFFORT=100` tries a hundred times as many.
pub(crate) fn for_each_seed(count: u64, mut test: impl FnMut(&mut Rng)) {
    let effort = std::env::var("BURN_DDP_TEST_EFFORT").map_or(1, |text| text.parse().unwrap());
    for seed in 0..count * effort {
        let outcome = catch_unwind(AssertUnwindSafe(|| test(&mut Rng::with_seed(seed))));
        assert!(outcome.is_ok(), "seed {seed} failed");
    }
}

/// Damages `bytes` in a few places, favouring the values at which lengths and tags change meaning.
pub(crate) fn mutate(bytes: &[u8], rng: &mut Rng) -> Vec<u8> {
    let mut bytes = bytes.to_vec();
    for _ in 0..rng.usize(1..4) {
        let at = rng.usize(..=bytes.len());
        let next = (at + 1).min(bytes.len());
        let (range, new) = match rng.u8(..8) {
            0 => (at..bytes.len(), vec![]),
            1 => (at..next, vec![]),
            2 => (at..at, vec![rng.u8(..)]),
            3 => (at..next, [&[0xff; 9][..], &[1]].concat()),
            4 => (at..next, vec![0xff, 0xff, 0xff, 0xff, 0x0f]),
            5 => (at..next, vec![rng.u8(..)]),
            _ => (at..next, vec![rng.u8(..6)]),
        };
        bytes.splice(range, new);
    }
    bytes
}
