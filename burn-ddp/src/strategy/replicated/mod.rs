//! Every rank holds the whole model, gets every averaged gradient, and applies every update.

mod hooks;
mod power_sgd;

use std::sync::Mutex;

use burn::prelude::*;

pub(crate) use hooks::built_in_hook;
pub use hooks::{CommHook, Reduction};

use crate::params::{AnyModel, Entry, Inventory, broadcast, differences, hash_values};
use crate::step::{Bucketing, Gradients, Route, Step, Stepper, Strategy};
use crate::support::lock;
use crate::tensor::{CHUNK_BYTES, Packing, pack, scaled, unpack, widen};
use crate::{Collective, Error, GradBucket, HookState, LinkKind, ReduceOp, Result};

const SUM: Collective = Collective::AllReduce(ReduceOp::Sum);

pub(crate) struct Replicated {
    pub(crate) bucket_bytes: Option<usize>,
    pub(crate) hook: Option<Mutex<Box<dyn CommHook>>>,
    /// Whether `hook` is the user's, which is promised buckets of the parameters' own type.
    pub(crate) is_users_hook: bool,
}

impl Strategy for Replicated {
    fn distribute(
        &self,
        stepper: &Stepper,
        model: &mut dyn AnyModel,
        now: &Inventory,
    ) -> Result<()> {
        match stepper.config.broadcast_at_start && stepper.group.world_size() > 1 {
            true => broadcast(&stepper.group, model, now, 0, |_| true),
            false => Ok(()),
        }
    }

    /// The replicas must hold the same bits. On mixed hardware they take rank 0's parameters first.
    fn check(&self, stepper: &Stepper, model: &mut dyn AnyModel, mut now: Inventory) -> Result<()> {
        if stepper.group.world_size() == 1 {
            return Ok(());
        }
        if stepper.mixed_hardware {
            broadcast(&stepper.group, model, &now, 0, |it| {
                now.entries[it].trainable
            })?;
            now = model.inventory()?;
        }
        let must_agree = |entry: &Entry| entry.trainable || stepper.config.sync_buffers;
        let Some((index, (rank, reference))) =
            differences(&stepper.group, &now, must_agree)?.pop_first()
        else {
            return Ok(());
        };
        let path = now.entries[index].path.clone();
        let what = format!("`{path}`, as it would with another optimizer or learning rate");
        let own = hash_values(&now.entries[index])?;
        (stepper.joiners).turn_away_if_differing(&stepper.group, &what, own)?;
        Err(Error::Drift {
            path,
            rank,
            reference,
            step: stepper.progress.steps,
        })
    }

    fn is_plain_on_one_rank(&self) -> bool {
        self.hook.is_none()
    }

    fn bucketing(&self, step: &Step) -> Bucketing {
        Bucketing {
            bytes: (self.bucket_bytes).unwrap_or_else(|| default_bucket_bytes(step)),
            // A hook is promised gradients that lie end to end.
            packing: Packing::aligned_if(step.on_gpu && self.hook.is_none()),
            widens_f16: !self.is_users_hook,
        }
    }

    fn route(&self, step: &Step, mut bucket: GradBucket, state: &mut HookState) -> Route {
        let weights = &step.weights;
        if self.hook.is_none() && weights.is_exact_mean(bucket.dtype) {
            return Route::Send(Collective::AllReduce(ReduceOp::Mean), bucket.tensor);
        }
        let factor = weights.factor(weights.totals[step.group.rank()]);
        bucket.tensor = scaled(bucket.tensor, factor);
        match &self.hook {
            Some(hook) => route_of(lock(hook).reduce(bucket, state)),
            None => Route::Send(SUM, bucket.tensor),
        }
    }

    fn resume(&self, index: usize, result: Tensor<1>, state: &mut HookState) -> Route {
        match &self.hook {
            Some(hook) => route_of(lock(hook).resume(index, result, state)),
            None => Route::Done(result),
        }
    }

    fn drop_unused(&self, backward: usize, path: &str, before: &HookState, state: &mut HookState) {
        if self.hook.is_some() && !self.is_users_hook {
            power_sgd::keep_residual(backward, path, before, state);
        }
    }

    fn sum_again(&self, step: &Step, mut terms: Gradients) -> Result<Gradients> {
        let label = format!("repair of step {}", step.number);
        let entries = &step.inventory.entries;
        let mut anywhere: Vec<u8> = terms.iter().map(|term| u8::from(term.is_some())).collect();
        let peers = step.group.host().labelled(label.as_str());
        peers.all_reduce(&mut anywhere, ReduceOp::Max)?;
        let present: Vec<usize> = (0..entries.len()).filter(|&it| anywhere[it] == 1).collect();

        for chunk in step.inventory.groups(&present, CHUNK_BYTES) {
            let own = |&it: &usize| {
                terms[it]
                    .take()
                    .unwrap_or_else(|| widen(entries[it].zeros()))
            };
            let flat = pack(chunk.iter().map(own));
            let flat = step.group.transport().start(&label, flat, SUM).wait()?;
            let sums = unpack(flat, chunk.iter().map(|&it| entries[it].len()));
            for (&index, sum) in chunk.iter().zip(sums) {
                terms[index] = Some(sum);
            }
        }
        Ok(terms)
    }
}

fn route_of(reduction: Reduction) -> Route {
    match reduction {
        Reduction::Sum(tensor) => Route::Send(SUM, tensor),
        Reduction::Gather(tensor) => Route::Send(Collective::AllGather, tensor),
        Reduction::Done(tensor) => Route::Done(tensor),
    }
}

/// Only the last bucket cannot overlap backward, so it should be a small part of the whole; and
/// each bucket must be large enough that the link's latency does not show.
fn default_bucket_bytes(step: &Step) -> usize {
    let (group, leaves) = (&step.group, step.inventory.leaves());
    let gradient_bytes: usize = leaves.map(|(_, entry)| entry.bytes()).sum();
    if step.on_gpu {
        // A GPU moves megabytes in the time that a launch takes. Through the host, CubeCL waits
        // for the device after each upload of over 10 MiB.
        let largest = match group.transport().works_on_device() {
            true => 25 << 20,
            false => 8 << 20,
        };
        return (gradient_bytes / 4).clamp(4 << 20, largest);
    }
    let smallest = match group.host().link() {
        LinkKind::SharedMemory => 1 << 20,
        _ => 256 << 10,
    };
    // In host memory a call costs less than packing a MiB for each rank does.
    let largest_mebibytes = group.world_size().min(16);
    (gradient_bytes / 16).clamp(smallest, largest_mebibytes << 20)
}
