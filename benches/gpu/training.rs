//! Training on several ranks, against plain Burn on the same GPU and the union of their batches.

use std::time::Instant;

use burn::optim::SgdConfig;
use burn::prelude::*;
use burn_ddp::{Batch, Ddp, DdpConfig, ProcessGroup, Shard, Trainer};

use crate::common::models::{Classifier, Kind, examples};
use crate::common::{Values, weights};
use crate::{Result, say};

const STEPS: usize = 10;
const FATAL_STEP: usize = 5;
const RATE: f64 = 0.1;
/// Tensor cores keep 10 bits, and the batch's size decides whether Burn uses them.
const TOLERANCE: f64 = 2e-3;

fn items(step: usize, rank: usize) -> [usize; 4] {
    std::array::from_fn(|item| 1000 * step + 4 * rank + item)
}

/// `ranks` has the number of ranks in each step.
fn compare(group: &ProcessGroup, kind: Kind, found: &Values, ranks: &[usize]) -> Result {
    let mut model = Classifier::new(kind, 0, &group.device().autodiff());
    let (start, mut optim) = (weights(&model), SgdConfig::new().init());
    for (step, &ranks) in ranks.iter().enumerate() {
        let all: Vec<usize> = (0..ranks).flat_map(|rank| items(step, rank)).collect();
        let grads = model.backward(&all);
        model = optim.step(RATE, model, grads);
    }
    let distance = |other: &Values| {
        let pairs = found.values().flatten().zip(other.values().flatten());
        let differences = pairs.map(|(a, b)| (a - b).abs());
        differences.max_by(f64::total_cmp).unwrap_or(f64::NAN)
    };
    let (error, moved) = (distance(&weights(&model)), distance(&start));
    say(
        group,
        format!("{kind:?}: {error:.1e} from one process, after moving {moved:.1e}"),
    );
    match error <= TOLERANCE && moved > 10.0 * TOLERANCE {
        true => Ok(()),
        false => Err(format!("{kind:?} differs from one process by {error}").into()),
    }
}

fn wrap(group: &ProcessGroup, kind: Kind) -> Result<(Ddp, Classifier)> {
    let model = Classifier::new(kind, group.rank() as u64, &group.device().autodiff());
    Ok(Ddp::new(
        group,
        model,
        DdpConfig::new().with_bucket_bytes(512),
    )?)
}

pub fn parity(group: &ProcessGroup) -> Result {
    for kind in [Kind::Mlp, Kind::Cnn, Kind::Transformer] {
        let ((mut ddp, mut model), mut optim) = (wrap(group, kind)?, SgdConfig::new().init());
        for step in 0..STEPS {
            let grads = ddp.step(&mut model, |it| it.backward(&items(step, group.rank())))?;
            model = optim.step(RATE, model, grads);
        }
        ddp.check_replicas(&mut model)?;
        compare(group, kind, &weights(&model), &[group.world_size(); STEPS])?;
    }
    for shard in [Shard::Optimizer, Shard::Full] {
        let device = group.device().autodiff();
        let model = Classifier::new(Kind::Mlp, 0, &device);
        let config = DdpConfig::new().with_shard(shard).with_min_shard_bytes(64);
        let mut trainer = Trainer::new(group, model, SgdConfig::new().init(), config)?;
        for step in 0..STEPS {
            let batch = Batch::new(examples(&items(step, group.rank()), &device), 1.0);
            trainer.step(RATE, [batch], |it, batch| it.classify(batch).loss)?;
        }
        say(group, format!("with the sharding `{shard}`:"));
        let found = weights(&trainer.gather()?);
        compare(group, Kind::Mlp, &found, &[group.world_size(); STEPS])?;
    }
    Ok(group.barrier()?)
}

pub fn recovery(group: &ProcessGroup) -> Result {
    let ((mut ddp, mut model), mut optim) = (wrap(group, Kind::Mlp)?, SgdConfig::new().init());
    let (at_first, mut ranks) = (group.world_size(), Vec::new());
    while let step @ ..STEPS = ddp.steps() as usize {
        let started = Instant::now();
        let grads = ddp.step(&mut model, |model| {
            if step == FATAL_STEP && group.rank() + 1 == at_first {
                // By then, the others' kernels wait for this rank's.
                std::thread::sleep(std::time::Duration::from_secs(1));
                std::process::abort();
            }
            model.backward(&items(step, group.rank()))
        });
        match grads {
            Ok(grads) => {
                model = optim.step(RATE, model, grads);
                ranks.push(group.world_size());
            }
            Err(error) => {
                ddp.recover(error, &mut model, &mut [&mut optim])?;
                say(
                    group,
                    format!("the step and its recovery took {:.2?}", started.elapsed()),
                );
            }
        }
    }
    ddp.finish()?;
    if ranks.last() != Some(&(at_first - 1)) {
        return Err("no rank was lost".into());
    }
    compare(group, Kind::Mlp, &weights(&model), &ranks)
}

/// The survivors' weights must be right, or unreadable.
pub fn loss(group: &ProcessGroup, side: usize) -> Result {
    let ((mut ddp, mut model), mut optim) = (wrap(group, Kind::Mlp)?, SgdConfig::new().init());
    let is_victim = group.rank() + 1 == group.world_size();
    let matrix = Tensor::<2>::zeros([side, side], &group.device());
    let mut product = matrix.clone();
    for step in 0..FATAL_STEP {
        if is_victim && step + 1 == FATAL_STEP {
            product = (0..100).fold(product, |it, _| it.matmul(matrix.clone()));
        }
        let grads = ddp.step(&mut model, |it| it.backward(&items(step, group.rank())))?;
        model = optim.step(RATE, model, grads);
    }
    // The victim's death may cut this short.
    let _ = group.host().barrier();
    if is_victim {
        std::process::abort();
    }
    let started = Instant::now();
    match burn_ddp::digest(&model) {
        Ok(_) => {
            say(group, "inconclusive: the last step had already run".into());
            compare(
                group,
                Kind::Mlp,
                &weights(&model),
                &[group.world_size(); FATAL_STEP],
            )
        }
        Err(_) => {
            let error = ddp.finish().err().ok_or("`finish` missed the failure")?;
            say(
                group,
                format!("reading failed after {:.1?}: {error}", started.elapsed()),
            );
            Ok(())
        }
    }
}
