//! What happens to a step's gradients before the optimizer gets them: they are dropped if f16 has
//! overflowed, and clipped by their global norm.
//!
//! It is part of the step because it communicates. A rank that is lost here must fail the step, and
//! not leave it counted with no update.

use std::collections::{BTreeMap, HashSet};

use burn::optim::GradientsParams;
use burn::prelude::*;
use burn::tensor::DType;

use super::Stepper;
use crate::comm::gather_plain;
use crate::params::Entry;
use crate::tensor::{cast, read, scaled, widen};
use crate::{Error, Precision, Result};

/// Brings any finite f32 to where its square is finite too, with room for a sum.
const SHRINK: f64 = 1.0 / (1_u128 << 90) as f64;

/// It is the same on all ranks.
#[derive(Default)]
pub(super) struct Verdict {
    pub(super) has_overflowed: bool,
    /// Before clipping.
    pub(super) norm: Option<f64>,
}

/// This rank's gradients of the parameters that only some ranks hold.
#[derive(Default)]
pub(crate) struct ShardedGradients {
    /// By the shard's number.
    pub(crate) own: BTreeMap<usize, Tensor<1>>,
    /// Those that another rank has too, and counts in the norm.
    pub(crate) copies: BTreeMap<usize, Tensor<1>>,
    /// Whether they have passed the inspection.
    pub(crate) are_final: bool,
}

/// Leaves in `gradients` and `sharded` what the optimizer should get. Every rank makes this call.
pub(super) fn inspect(
    stepper: &Stepper,
    gradients: &mut GradientsParams,
    sharded: Option<&mut ShardedGradients>,
) -> Result<Verdict> {
    let (config, max_norm) = (&stepper.config, stepper.config.max_grad_norm);
    let is_wanted = config.precision == Precision::F16 || max_norm.is_some();
    let Some(step) = stepper.phase.step().filter(|_| is_wanted) else {
        return Ok(Verdict::default());
    };
    let none = &mut ShardedGradients::default();
    let sharded = sharded.unwrap_or(none);
    // Tied parameters and clones have one gradient between them.
    let mut ids = HashSet::new();
    let entries = step.before.leaves().map(|(_, entry)| entry);
    let entries = Vec::from_iter(entries.filter(|entry| ids.insert(entry.id)));

    // GPUs may add the squares up in different orders, and all must clip by the same bits. So
    // what every rank holds is counted by the first.
    let is_counted = |entry: &&&Entry| entry.len() > 0 && stepper.group.rank() == 0;
    let whole = entries.iter().filter(is_counted);
    let whole = whole.filter_map(|it| it.tensor.flat_gradient(gradients, it.id));
    let counted = whole.chain(sharded.own.values().cloned());
    let own_norm = max_norm.map_or(Ok(0.0), |_| norm_of(counted))?;
    let own = [total(step.probe.clone())?, own_norm];
    let peers = stepper.group.host().labelled("overflow and gradient norm");
    let (all, _) = (stepper.meter).waiting(|| gather_plain::<_, u8>(&peers, own, &[]))?;
    if all.iter().any(|[probe, _]| !probe.is_finite()) {
        (*gradients, *sharded) = Default::default();
        return Ok(Verdict {
            has_overflowed: true,
            norm: None,
        });
    }

    let norm = all.iter().map(|[_, norm]| norm * norm).sum::<f64>().sqrt();
    if let Some(max_norm) = max_norm.filter(|max_norm| norm.is_finite() && norm > *max_norm) {
        let clip = |gradient: Tensor<1>| {
            let dtype = gradient.dtype();
            cast(widen(gradient) * (max_norm / norm), dtype)
        };
        for entry in entries {
            if let Some(gradient) = entry.tensor.remove_gradient(gradients, entry.id) {
                (entry.tensor).insert_gradient(gradients, entry.id, clip(gradient));
            }
        }
        let held = sharded.own.values_mut().chain(sharded.copies.values_mut());
        held.for_each(|gradient| gradient.inplace(clip));
    }
    Ok(Verdict {
        has_overflowed: false,
        norm: max_norm.map(|_| norm),
    })
}

fn norm_of(gradients: impl Iterator<Item = Tensor<1>> + Clone) -> Result<f64> {
    let norm = |factor: f64| {
        let square = |it| cast(scaled(widen(it), factor).square().sum(), DType::F32);
        Ok::<_, Error>(total(gradients.clone().map(square))?.sqrt() / factor)
    };
    match norm(1.0)? {
        f64::INFINITY => norm(SHRINK),
        norm => Ok(norm),
    }
}

/// The sum of f32 `parts`, with one copy to the host.
fn total(parts: impl IntoIterator<Item = Tensor<1>>) -> Result<f64> {
    let parts = Vec::from_iter(parts);
    match parts.is_empty() {
        true => Ok(0.0),
        false => Ok(read(Tensor::cat(parts, 0))?.iter::<f64>().sum()),
    }
}
