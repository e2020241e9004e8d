//! Transports, and tensors on the device that `BURN_DDP_DEVICE` names.

#[path = "transport/broadcast.rs"]
mod broadcast;
mod common;
#[path = "transport/conformance.rs"]
mod conformance;
#[path = "transport/copies.rs"]
mod copies;
#[cfg(feature = "wgpu")]
#[path = "transport/mixed.rs"]
mod mixed;
#[path = "transport/precision.rs"]
mod precision;
#[path = "transport/selection.rs"]
mod selection;

use common::on_threads;

#[test]
fn the_conformance_suite_passes_on_1_to_3_ranks() {
    for ranks in 1..=3 {
        on_threads(ranks, |group| conformance::run(&group));
    }
}
