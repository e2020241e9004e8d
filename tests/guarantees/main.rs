//! What holds for every model and custom loop: the ranks compute what one plain Burn process does
//! on the union of their batches, and their replicas keep the same bits.

#[path = "../common/mod.rs"]
mod common;

mod case;
mod comparison;
mod layers;
#[cfg(any(target_os = "linux", windows))]
mod resources;

mod broadcast;
mod buffers;
mod dropping;
mod hooks;
mod samplers;
mod tracked_tensors;

mod accumulation;
mod agreement;
mod clipping;
mod closures;
mod collectives;
mod compression;
mod fine_tuning;
mod global_norm;
mod half_precision;
mod loss_scale;
mod many_tensors;
mod mixed_precision;
mod overlap;
mod progress;
mod random_graphs;
mod seeding;
mod several_backwards;
mod sharding;
mod shared_weights;
mod step_loader;
mod subgroups;
mod sync_batch_norm;
mod tensor_kinds;
mod uneven_data;
mod unused_parameters;
mod values;

/// The world sizes that every test runs at.
const SIZES: [usize; 2] = [2, 3];

/// Runs `rank` on threads, at each of the [`SIZES`].
fn at_each_size(rank: impl Fn(burn_ddp::ProcessGroup) + Clone + Send + Sync + 'static) {
    for ranks in SIZES {
        common::on_threads(ranks, rank.clone());
    }
}
