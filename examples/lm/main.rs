//! Trains GPT-2 in a custom loop, on several processes. `training.rs` has the loop.

mod args;
mod model;
mod pretrained;
mod text;
mod training;

use std::error::Error;
use std::process::ExitCode;

use burn::data::dataloader::batcher::Batcher;
use burn::data::dataset::Dataset;
use burn::prelude::*;
use burn::tensor::activation::softmax;
use burn_ddp::{GroupConfig, Launch, LaunchError, Placement, ProcessGroup, Shard, Trainer};
use clap::Parser;

use args::Args;
use model::{Gpt, GptConfig};
use pretrained::Pretrained;
use text::{Rows, Text, Windows};
use training::Training;

type Outcome<T = ()> = Result<T, Box<dyn Error>>;

const SAMPLE_BYTES: usize = 200;

fn main() -> ExitCode {
    let Err(error) = run(&Args::parse()) else {
        return ExitCode::SUCCESS;
    };
    eprintln!("error: {error}");
    let launch = error.downcast_ref::<LaunchError>();
    launch.map_or(ExitCode::FAILURE, |error| error.exit_code().into())
}

fn run(args: &Args) -> Outcome {
    // Before any rank starts, so that a bad file gets one message.
    let (pretrained, text) = read_inputs(args)?;
    let (train, held_out) = text.split(args.context.get())?;
    if !burn_ddp::is_rank() {
        drop((train, held_out));
        return start_ranks(args);
    }

    let group = join_group(args)?;
    let device = group.device().autodiff();
    device.seed(args.seed);
    let config = pretrained.as_ref().map_or(byte_model(args), |it| it.config);
    // Burn makes each weight when it is first read, so the whole model does not exist yet.
    let mut model = config.init(&device);
    // A job gets past the loss of a rank in this load, and not in the one below.
    if let Some(pretrained) = pretrained.as_ref().filter(|_| args.shard == Shard::None) {
        model = pretrained.load_into(model)?;
    }
    let mut trainer = training::trainer(args, &group, model)?;
    if let Some(pretrained) = pretrained.as_ref().filter(|_| args.shard != Shard::None) {
        trainer.modify(|model| pretrained.load_into(model))?;
    }
    let mut training = Training::new(args, &group, trainer, train)?;
    if training.steps() > 0 && group.rank() == 0 {
        println!("resumed after step {}", training.steps());
    }
    let (loss, sample, digest) = training.run(|trainer| {
        let loss = evaluate(trainer, &held_out, args, &group)?;
        trainer.export(args.out.join("model.bpk"))?;
        let writes = group.rank() == 0 && pretrained.is_none();
        let sample = sample(
            trainer,
            if writes { SAMPLE_BYTES } else { 0 },
            args,
            &device,
        )?;
        Ok((loss, sample, trainer.digest()?))
    })?;

    if !sample.is_empty() {
        println!("sample: {sample:?}");
    }
    println!(
        "rank {}/{} step={} loss={loss:.4} weights={digest} sent={} seconds={:.1}",
        group.rank(),
        group.world_size(),
        training.steps(),
        group.bytes_sent(),
        training.time.as_secs_f64(),
    );
    Ok(())
}

fn read_inputs(args: &Args) -> Outcome<(Option<Pretrained>, Text)> {
    let (Some(init), Some(tokens)) = (&args.init, &args.tokens) else {
        return Ok((None, Text::of_bytes(args.data.as_deref())?));
    };
    let pretrained = Pretrained::open(init, args.dropout)?;
    let (config, name) = (pretrained.config, init.display());
    if args.context.get() > config.positions {
        return Err(format!("{name} allows a context of {} at most", config.positions).into());
    }
    Ok((Some(pretrained), Text::of_ids(tokens, config.vocabulary)?))
}

/// Runs this program again, once for each rank.
fn start_ranks(args: &Args) -> Outcome {
    let mut launch = Launch::new(args.ranks.get()).with_max_restarts(args.max_restarts);
    if let Some(min_ranks) = args.min_ranks {
        launch = launch.with_min_ranks(min_ranks);
    }
    Ok(launch.run_self()?)
}

/// `ProcessGroup::from_env()`, with the flags on top.
fn join_group(args: &Args) -> burn_ddp::Result<ProcessGroup> {
    let (mut config, mut placement) = (GroupConfig::from_env()?, Placement::from_env()?);
    if let Some(min_ranks) = args.min_ranks {
        config = config.with_min_ranks(min_ranks);
    }
    if let Some(device) = args.device {
        placement = placement.with_device(device);
    }
    ProcessGroup::new(config.connect()?, placement)
}

fn byte_model(args: &Args) -> GptConfig {
    let width = args.width.get();
    // As many as can be at least 32 wide.
    let heads = (1..=width / 32).rfind(|&heads| width.is_multiple_of(heads));
    GptConfig {
        vocabulary: 256,
        positions: args.context.get(),
        layers: args.layers.get(),
        width,
        heads: heads.unwrap_or(1),
        dropout: args.dropout,
    }
}

fn evaluate(
    trainer: &mut Trainer<Gpt>,
    text: &Windows,
    args: &Args,
    group: &ProcessGroup,
) -> burn_ddp::Result<f64> {
    let own = Vec::from_iter((group.rank()..text.len()).step_by(group.world_size()));
    let losses = trainer.evaluate(own.chunks(args.batch.get()), |model, indices| {
        let windows = indices.iter().map(|&index| text.window(index)).collect();
        let loss = model.loss(Rows.batch(windows, &group.device()));
        (loss.into_scalar::<f32>(), indices.len() as f64)
    })?;
    group.weighted_mean(losses)
}

/// The `len` bytes that the model writes at the start of a line.
fn sample(
    trainer: &mut Trainer<Gpt>,
    len: usize,
    args: &Args,
    device: &Device,
) -> burn_ddp::Result<String> {
    let (mut tokens, device) = (vec![u16::from(b'\n')], device.clone().inner());
    let bytes = trainer.evaluate(0..len, |model, _| {
        let recent = tokens[tokens.len().saturating_sub(args.context.get())..].to_vec();
        let last = recent.len() - 1;
        let logits = model
            .forward(Rows.batch(vec![recent], &device))
            .narrow(0, last, 1);
        let next: i32 = softmax(logits / 0.8, 1).categorical(1).into_scalar();
        tokens.push(next as u16);
        next as u8
    })?;
    Ok(String::from_utf8_lossy(&bytes).into_owned())
}
