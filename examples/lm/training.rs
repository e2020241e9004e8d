//! The training loop.

use std::f64::consts::PI;
use std::time::{Duration, Instant};

use burn::optim::AdamWConfig;
use burn::prelude::*;
use burn_ddp::{
    CheckpointConfig, DdpConfig, Error, Position, ProcessGroup, ProgressLog, Result, SampledLoader,
    StepLoader, Trainer,
};

use crate::args::Args;
use crate::model::Gpt;
use crate::text::{Rows, Windows};

pub struct Training<'a> {
    args: &'a Args,
    group: &'a ProcessGroup,
    loader: StepLoader<Tensor<2, Int>>,
    /// How long this process has spent on steps.
    pub time: Duration,
    // All that a checkpoint or a recovery has to carry.
    trainer: Trainer<Gpt>,
    position: Position,
}

pub fn trainer(args: &Args, group: &ProcessGroup, model: Gpt) -> Result<Trainer<Gpt>> {
    let config = DdpConfig::new()
        .with_precision(args.precision)
        .with_max_grad_norm(1.0)
        .with_shard(args.shard)
        .with_shard_within_hosts(args.shard_within_hosts);
    let adamw = AdamWConfig::new().with_beta_2(0.95).with_epsilon(1e-8);
    Trainer::new(group, model, adamw.with_weight_decay(0.01).init(), config)
}

impl<'a> Training<'a> {
    pub fn new(
        args: &'a Args,
        group: &'a ProcessGroup,
        mut trainer: Trainer<Gpt>,
        text: Windows,
    ) -> Result<Self> {
        let mut position = Position::default();
        trainer.resume(checkpoints(args), &mut [&mut position])?;
        let loader = SampledLoader::new(text, Rows, args.batch.get(), args.seed);
        Ok(Self {
            args,
            group,
            loader: StepLoader::new(loader, args.accumulate.get()),
            time: Duration::ZERO,
            trainer,
            position,
        })
    }

    pub fn steps(&self) -> u64 {
        self.trainer.ddp().steps()
    }

    /// Trains to the end, whichever ranks leave or join, and returns what `conclude` makes of the
    /// model. That comes before `finish`, after which the loss of a rank can fail no other.
    pub fn run<T>(&mut self, conclude: impl Fn(&mut Trainer<Gpt>) -> Result<T>) -> Result<T> {
        loop {
            let result = self.train().and_then(|()| conclude(&mut self.trainer));
            let error = match result.and_then(|it| self.trainer.finish().map(|()| it)) {
                Ok(conclusion) => return Ok(conclusion),
                Err(error) => error,
            };
            if let Error::Stopped { .. } = error {
                self.trainer.save(&mut [&mut self.position])?;
                println!("saved after step {}: go on with --resume", self.steps());
            }
            self.trainer.recover(error, &mut [&mut self.position])?;
        }
    }

    fn train(&mut self) -> Result<()> {
        let (args, trainer) = (self.args, &mut self.trainer);
        let last = args.stop_at.unwrap_or(args.steps).min(args.steps);
        let mut log = ProgressLog::new(self.group, last);
        while trainer.ddp().steps() < last {
            let (started, rate) = (Instant::now(), learning_rate(args, trainer.ddp().steps()));
            let (batches, next) = self.loader.load(trainer.ddp(), self.position)?;
            let losses = trainer.step(rate, batches, |model, windows| model.loss(windows))?;
            self.position = next;
            let number = |(loss, weight): (Tensor<1>, _)| (loss.into_scalar::<f32>(), weight);
            log.add("loss", losses.into_iter().map(number));
            self.time += started.elapsed();

            let step = trainer.ddp().steps();
            if step.is_multiple_of(args.checkpoint_every) || step == last {
                trainer.save_in_background(&mut [&mut self.position])?;
            }
            log.step(trainer.ddp())?;
        }
        Ok(())
    }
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
