//! What happens to a step's gradients before the optimizer gets them: they are dropped if f16 has
//! overflowed, and clipped by their global norm.
//!
//! It is part of the step because it communicates. A rank that is lost here must fail the step, and
//! not leave it counted with no update.

use std::collections::HashSet;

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

/// Leaves in `gradients` what the optimizer should get. Every rank makes this call.
pub(super) fn inspect(stepper: &Stepper, gradients: &mut GradientsParams) -> Result<Verdict> {
    let (config, max_norm) = (&stepper.config, stepper.config.max_grad_norm);
    let is_wanted = config.precision == Precision::F16 || max_norm.is_some();
    let Some(step) = stepper.phase.step().filter(|_| is_wanted) else {
        return Ok(Verdict::default());
    };
    // Tied parameters and clones have one gradient between them.
    let mut ids = HashSet::new();
    let entries = step.before.leaves().map(|(_, entry)| entry);
    let entries = Vec::from_iter(entries.filter(|entry| ids.insert(entry.id)));

    let own_norm = max_norm.map_or(Ok(0.0), |_| global_norm(&entries, gradients))?;
    let own = [total(step.probe.clone())?, own_norm];
    let peers = stepper.group.host().labelled("overflow and gradient norm");
    let (all, _) = (stepper.meter).waiting(|| gather_plain::<_, u8>(&peers, own, &[]))?;
    if all.iter().any(|[probe, _]| !probe.is_finite()) {
        *gradients = GradientsParams::new();
        return Ok(Verdict {
            has_overflowed: true,
            norm: None,
        });
    }

    // GPUs may add the squares up in different orders, and all must clip by the same bits.
    let [_, norm] = all[0];
    if let Some(max_norm) = max_norm.filter(|max_norm| norm.is_finite() && norm > *max_norm) {
        for entry in entries {
            if let Some(gradient) = entry.tensor.remove_gradient(gradients, entry.id) {
                let dtype = gradient.dtype();
                let clipped = cast(widen(gradient) * (max_norm / norm), dtype);
                entry.tensor.insert_gradient(gradients, entry.id, clipped);
            }
        }
    }
    Ok(Verdict {
        has_overflowed: false,
        norm: max_norm.map(|_| norm),
    })
}

fn global_norm(entries: &[&Entry], gradients: &GradientsParams) -> Result<f64> {
    let norm = |factor: f64| {
        let filled = entries.iter().filter(|entry| entry.len() > 0);
        let flat = filled.filter_map(|it| it.tensor.flat_gradient(gradients, it.id));
        let squares = flat.map(|it| cast(scaled(widen(it), factor).square().sum(), DType::F32));
        Ok::<_, Error>(total(squares)?.sqrt() / factor)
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
