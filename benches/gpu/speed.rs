//! Times, as `baseline.py` takes them: rounds of calls back to back, between waits for the GPU.

use std::time::Instant;

use burn::module::Param;
use burn::optim::{GradientsParams, SgdConfig};
use burn::prelude::*;
use burn_ddp::{Batch, Ddp, DdpConfig, ProcessGroup, ReduceOp};

use crate::models::{Mlp, Workload};
use crate::{Result, say};

const ROUNDS: usize = 5;
const CALLS: usize = 10;

/// Runs each of `variants` in turn, and gives the slowest rank's median seconds. The first round
/// compiles kernels, and does not count.
fn medians<const N: usize>(
    group: &ProcessGroup,
    mut variants: [&mut dyn FnMut() -> Result; N],
) -> Result<[f64; N]> {
    let mut seconds = [const { Vec::new() }; N];
    for _ in 0..=ROUNDS {
        for (variant, seconds) in variants.iter_mut().zip(&mut seconds) {
            group.barrier()?;
            let started = Instant::now();
            variant()?;
            group.device().sync()?;
            seconds.push(started.elapsed().as_secs_f64());
        }
    }
    let mut medians = seconds.map(|mut seconds| {
        seconds[1..].sort_by(f64::total_cmp);
        seconds[1 + ROUNDS / 2]
    });
    group.host().all_reduce(&mut medians, ReduceOp::Max)?;
    Ok(medians)
}

/// `in_step` is how buckets travel, and pays its share of a step. `checked` is
/// `ProcessGroup::all_reduce`, which waits for the GPU and for the other ranks each time.
pub fn all_reduce(group: &ProcessGroup, largest: usize) -> Result {
    let (device, ranks) = (group.device(), group.world_size() as f32);
    let model = Param::from_tensor(Tensor::<1>::zeros([1], &device.clone().autodiff()));
    let (mut ddp, mut model) = Ddp::new(group, model, DdpConfig::new())?;
    for bytes in (16..32)
        .step_by(2)
        .map(|it| 1 << it)
        .filter(|&it| it <= largest)
    {
        let ones = || Tensor::<1>::ones([bytes / size_of::<f32>()], &device);
        let (mut in_step, mut checked) = (None, None);
        let mut sum_in_a_step = || {
            let body = |_: &_| {
                in_step = (0..CALLS)
                    .try_fold(ones(), |it, _| group.all_reduce_with_grad(it))
                    .ok();
                GradientsParams::new()
            };
            Ok(ddp.step(&mut model, body).map(drop)?)
        };
        let mut sum_checked = || {
            checked =
                Some((0..CALLS).try_fold(ones(), |it, _| group.all_reduce(it, ReduceOp::Sum))?);
            Ok(())
        };
        let seconds = medians(group, [&mut sum_in_a_step, &mut sum_checked])?;
        let right = ranks.powi(CALLS as i32);
        let is_right = |sum: Tensor<1>| {
            sum.into_data()
                .iter::<f32>()
                .all(|it| (it / right - 1.0).abs() < 1e-5)
        };
        if !(in_step.is_some_and(is_right) && checked.is_some_and(is_right)) {
            return Err(format!("wrong sums among {bytes} bytes").into());
        }
        let [in_step, checked] = seconds.map(|seconds| seconds / CALLS as f64 * 1e6);
        say(
            group,
            format!("all_reduce bytes={bytes} in_step_us={in_step:.1} checked_us={checked:.1}"),
        );
    }
    Ok(())
}

pub fn step(group: &ProcessGroup, batch: usize, steps: usize) -> Result {
    let device = group.device().autodiff();
    let (input, mut plain) = (Mlp::input(batch, &device), Mlp::new(&device));
    let (mut ddp, mut model) = Ddp::new(group, Mlp::new(&device), DdpConfig::new())?;
    let (mut plain_optim, mut optim) = (SgdConfig::new().init(), SgdConfig::new().init());
    // The models are handed over whole. With a clone held, the optimizer could not write in place.
    let mut plain_steps = || {
        for _ in 0..steps {
            let grads = plain.gradients(&input);
            plain = plain_optim.step(0.01, std::mem::take(&mut plain), grads);
        }
        Ok(())
    };
    let mut ddp_steps = || {
        for _ in 0..steps {
            if group.world_size() == 1 {
                // One rank packs no buckets unless it accumulates. This time counts too.
                ddp.accumulate(&mut model, Batch::<()>::empty(), |_, ()| unreachable!())?;
            }
            let grads = ddp.step(&mut model, |model| model.gradients(&input))?;
            model = optim.step(0.01, std::mem::take(&mut model), grads);
        }
        Ok(())
    };
    let seconds = medians(group, [&mut plain_steps, &mut ddp_steps])?;
    let [plain, ddp] = seconds.map(|seconds| seconds / steps as f64 * 1e3);
    let overhead = 100.0 * (ddp / plain - 1.0);
    say(
        group,
        format!("step batch={batch} plain_ms={plain:.3} ddp_ms={ddp:.3} overhead={overhead:.1}%"),
    );
    Ok(())
}
