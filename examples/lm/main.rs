//! Trains GPT-2 in a custom loop, on several processes. `training.rs` has the loop.

mod args;
mod model;
mod pretrained;
mod text;
mod training;

use std::error::Error;
use std::process::ExitCode;

use burn::data::dataloader::batcher::Batcher;
use burn::prelude::*;
use burn::tensor::activation::softmax;
use burn_ddp::{GroupConfig, Launch, LaunchError, Placement, ProcessGroup};
use clap::Parser;

use args::Args;
use model::{Gpt, GptConfig};
use pretrained::Pretrained;
use text::{Rows, Text};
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
    let model = match &pretrained {
        Some(pretrained) => pretrained.load(&device)?,
        None => byte_model(args).init(&device),
    };
    let mut training = Training::new(args, &group, model, train)?;
    if training.ddp.steps() > 0 && group.rank() == 0 {
        println!("resumed after step {}", training.ddp.steps());
    }
    let loss = training.run(&held_out)?;

    let model = training.model.valid();
    // No collective call follows `finish`, so that the loss of a rank can no longer fail the rest.
    if group.rank() == 0 {
        model
            .clone()
            .into_record()
            .save(args.out.join("model.bpk"))?;
        if pretrained.is_none() {
            println!("sample: {:?}", sample(&model, args, &group.device()));
        }
    }
    println!(
        "rank {}/{} step={} loss={loss:.4} weights={} sent={} seconds={:.1}",
        group.rank(),
        group.world_size(),
        training.ddp.steps(),
        burn_ddp::digest(&model)?,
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

/// What the model writes at the start of a line.
fn sample(model: &Gpt, args: &Args, device: &Device) -> String {
    let mut tokens = vec![u16::from(b'\n')];
    for _ in 0..SAMPLE_BYTES {
        let recent = tokens[tokens.len().saturating_sub(args.context.get())..].to_vec();
        let last = recent.len() - 1;
        let logits = model
            .forward(Rows.batch(vec![recent], device))
            .narrow(0, last, 1);
        let next: i32 = softmax(logits / 0.8, 1).categorical(1).into_scalar();
        tokens.push(next as u16);
    }
    let bytes = Vec::from_iter(tokens[1..].iter().map(|&token| token as u8));
    String::from_utf8_lossy(&bytes).into_owned()
}
