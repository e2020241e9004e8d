//! The comparison that the other tests rest on.

use std::panic::catch_unwind;

use crate::case::TOLERANCE;
use crate::common::{Values, assert_close};

/// Whether a tensor passes for `expected`, in a model that also has a large one.
fn passes(actual: &[f64], expected: &[f64]) -> bool {
    let model = |small: &[f64]| {
        Values::from([
            ("large".into(), vec![50.0, -1.0]),
            ("small".into(), small.to_vec()),
        ])
    };
    catch_unwind(|| assert_close(&model(actual), &model(expected), TOLERANCE)).is_ok()
}

#[test]
fn a_gradient_that_is_two_percent_off_fails_however_small_it_is() {
    for size in [1e3, 1.0, 1e-4, 1e-12] {
        let expected = [-size, 0.1 * size];
        assert!(passes(&[-1.000_001 * size, 0.1 * size], &expected));
        assert!(!passes(&[-1.02 * size, 0.1 * size], &expected));
        assert!(!passes(&[-size, 0.102 * size], &expected));
    }
}

#[test]
fn a_zero_may_hold_the_rounding_of_its_own_tensor_only() {
    assert!(passes(&[1e-4, 1e-11], &[1e-4, 0.0]));
    assert!(passes(&[0.0, -0.0], &[0.0, 0.0]));
    assert!(!passes(&[0.0, 1e-11], &[0.0, 0.0]));
}

#[test]
fn what_is_not_finite_never_passes() {
    for bad in [f64::NAN, f64::INFINITY, f64::NEG_INFINITY] {
        assert!(!passes(&[1.0, bad], &[1.0, 1.0]));
        assert!(!passes(&[1.0, 1.0], &[1.0, bad]));
        assert!(!passes(&[1.0, bad], &[1.0, bad]));
    }
}
