//! The training loop.

use std::f64::consts::PI;
use std::time::{Duration, Instant};

use burn::data::dataloader::batcher::Batcher;
use burn::data::dataset::Dataset;
use burn::optim::{AdamWConfig, ModuleOptimizer};
use burn::prelude::*;
use burn_ddp::{
    CheckpointConfig, Ddp, DdpConfig, Error, Position, ProcessGroup, ProgressLog, Result,
    SampledLoader, StepLoader,
};

use crate::args::Args;
use crate::model::Gpt;
use crate::text::{Rows, Windows};

pub struct Training<'a> {
    args: &'a Args,
    group: &'a ProcessGroup,
    loader: StepLoader<Tensor<2, Int>>,
    pub ddp: Ddp,
    /// How long this process has spent on steps.
    pub time: Duration,
    // All that a checkpoint or a recovery has to carry.
    pub model: Gpt,
    optim: ModuleOptimizer,
    position: Position,
}

impl<'a> Training<'a> {
    pub fn new(args: &'a Args, group: &'a ProcessGroup, model: Gpt, text: Windows) -> Result<Self> {
        let config = DdpConfig::new().with_precision(args.precision);
        let (mut ddp, mut model) = Ddp::new(group, model, config.with_max_grad_norm(1.0))?;
        let adamw = AdamWConfig::new().with_beta_2(0.95).with_epsilon(1e-8);
        let (mut optim, mut position) = (adamw.with_weight_decay(0.01).init(), Position::default());
        ddp.resume(
            checkpoints(args),
            &mut model,
            &mut [&mut optim, &mut position],
        )?;
        let loader = SampledLoader::new(text, Rows, args.batch.get(), args.seed);
        Ok(Self {
            args,
            group,
            loader: StepLoader::new(loader, args.accumulate.get()),
            ddp,
            time: Duration::ZERO,
            model,
            optim,
            position,
        })
    }

    /// Trains to the end, whichever ranks leave or join. Returns the loss on `held_out`.
    pub fn run(&mut self, held_out: &Windows) -> Result<f64> {
        loop {
            let loss = self.train().and_then(|()| self.evaluate(held_out));
            let error = match loss.and_then(|loss| self.ddp.finish().map(|()| loss)) {
                Ok(loss) => return Ok(loss),
                Err(error) => error,
            };
            let state = &mut [&mut self.optim as _, &mut self.position as _];
            if let Error::Stopped { .. } = error {
                self.ddp.save(&self.model, state)?;
                println!("saved after step {}: go on with --resume", self.ddp.steps());
            }
            self.ddp.recover(error, &mut self.model, state)?;
        }
    }

    fn train(&mut self) -> Result<()> {
        let (args, ddp) = (self.args, &mut self.ddp);
        let last = args.stop_at.unwrap_or(args.steps).min(args.steps);
        let mut log = ProgressLog::new(self.group, last);
        while ddp.steps() < last {
            let (started, rate) = (Instant::now(), learning_rate(args, ddp.steps()));
            let (batches, next) = self.loader.load(ddp, self.position)?;
            let (grads, losses) = ddp.step_with(&mut self.model, batches, |model, windows| {
                let loss = model.loss(windows);
                (burn_ddp::backward(&loss, model), loss)
            })?;
            (self.model, self.position) = (self.optim.step(rate, self.model.clone(), grads), next);
            log.add(
                "loss",
                losses.into_iter().map(|(it, weight)| (number(it), weight)),
            );
            self.time += started.elapsed();

            let step = ddp.steps();
            if step.is_multiple_of(args.checkpoint_every) || step == last {
                ddp.save_in_background(&self.model, &mut [&mut self.optim, &mut self.position])?;
            }
            log.step(ddp)?;
        }
        Ok(())
    }

    fn evaluate(&self, text: &Windows) -> Result<f64> {
        let (group, model) = (self.group, self.model.valid());
        let own = Vec::from_iter((group.rank()..text.len()).step_by(group.world_size()));
        group.weighted_mean(own.chunks(self.args.batch.get()).map(|indices| {
            let windows = indices.iter().map(|&index| text.window(index)).collect();
            let loss = model.loss(Rows.batch(windows, &group.device()));
            (number(loss), indices.len() as f64)
        }))
    }
}

fn number(loss: Tensor<1>) -> f32 {
    loss.into_scalar()
}

/// It rises over the first tenth of the steps, and then falls to a tenth along a cosine.
fn learning_rate(args: &Args, step: u64) -> f64 {
    let from_scratch = 0.128 / args.width.get() as f64;
    let peak = (args.rate).unwrap_or(if args.init.is_some() {
        1e-4
    } else {
        from_scratch
    });
    let (step, warm_up) = (step as f64, args.steps.div_ceil(10) as f64);
    if step < warm_up {
        return peak * (step + 1.0) / warm_up;
    }
    let done = (step - warm_up) / (args.steps as f64 - warm_up);
    peak * (0.55 + 0.45 * (PI * done).cos())
}

fn checkpoints(args: &Args) -> CheckpointConfig {
    let config = CheckpointConfig::new(args.out.join("checkpoint"));
    let run_id = std::env::var("BURN_DDP_RUN_ID").unwrap_or_default();
    match run_id.split_once('-') {
        // When the launcher starts all ranks again, they find their own run and go on with it.
        Some((_rank, job)) if !args.resume => config.with_run_name(job),
        _ => config.with_resume(args.resume),
    }
}
