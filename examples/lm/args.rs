//! The command line.

use std::num::NonZeroUsize;
use std::path::PathBuf;

use burn_ddp::{DeviceChoice, Precision, Shard};
use clap::Parser;

/// A conflict with only one of them would excuse the other from needing it.
const FINE_TUNING: [&str; 2] = ["init", "tokens"];

/// Trains GPT-2 on bytes, or fine-tunes it on tokens, on several processes.
#[derive(Parser)]
pub struct Args {
    /// How many processes to start. Under a launcher, this one joins its group instead.
    #[arg(long, default_value = "2")]
    pub ranks: NonZeroUsize,
    /// The number of optimizer steps, over which the learning rate rises and falls.
    #[arg(long, default_value_t = 400)]
    pub steps: u64,
    /// Save and end after this step, with the learning rates of the whole run.
    #[arg(long, value_name = "STEP")]
    pub stop_at: Option<u64>,
    /// Fixes the weights, the order of the data and dropout.
    #[arg(long, default_value_t = 0)]
    pub seed: u64,
    /// The windows of text in one micro-batch of one rank.
    #[arg(long, default_value = "16")]
    pub batch: NonZeroUsize,
    /// The micro-batches in a step.
    #[arg(long, default_value = "1")]
    pub accumulate: NonZeroUsize,
    /// The number of transformer blocks.
    #[arg(long, default_value = "2", conflicts_with_all = FINE_TUNING)]
    pub layers: NonZeroUsize,
    /// The size of an embedding.
    #[arg(long, default_value = "64", conflicts_with_all = FINE_TUNING)]
    pub width: NonZeroUsize,
    /// The tokens in a window.
    #[arg(long, default_value = "64")]
    pub context: NonZeroUsize,
    /// The share of activations that is dropped.
    #[arg(long, default_value_t = 0.0, value_parser = below_one)]
    pub dropout: f64,
    /// The highest learning rate. The default is 0.128 / width, or 0.0001 with `--init`.
    #[arg(long, value_parser = below_one)]
    pub rate: Option<f64>,
    /// The type of forward and backward: f32, bf16 or f16.
    #[arg(long, default_value_t)]
    pub precision: Precision,
    /// What each rank holds only a share of: none, optimizer (with the gradients) or full.
    #[arg(long, default_value_t)]
    pub shard: Shard,
    /// Keep a whole copy of the model on each host, and shard only that.
    #[arg(long)]
    pub shard_within_hosts: bool,
    /// Any file of bytes to learn. The default is Moby-Dick, which is built in.
    #[arg(long, value_name = "FILE", conflicts_with_all = FINE_TUNING)]
    pub data: Option<PathBuf>,
    /// GPT-2's `model.safetensors` from Hugging Face, to fine-tune.
    #[arg(long, value_name = "FILE", requires = "tokens")]
    pub init: Option<PathBuf>,
    /// What to fine-tune on: token ids, as little-endian u16.
    #[arg(long, value_name = "FILE", requires = "init")]
    pub tokens: Option<PathBuf>,
    /// Where the checkpoints and the trained model go.
    #[arg(long, value_name = "DIR", default_value = "target/lm")]
    pub out: PathBuf,
    /// Take a checkpoint after every so many steps, besides the last.
    #[arg(long, value_name = "STEPS", default_value_t = 0)]
    pub checkpoint_every: u64,
    /// Go on from the latest checkpoint.
    #[arg(long)]
    pub resume: bool,
    /// Go on when a rank dies, as long as this many are left.
    #[arg(long, value_name = "M")]
    pub min_ranks: Option<usize>,
    /// With `--min-ranks`, start a rank that died again, up to this many times in all.
    #[arg(long, value_name = "N", default_value_t = 0, requires = "min_ranks")]
    pub max_restarts: usize,
    /// A Burn back end: flex, or one that `--features` has compiled in, such as wgpu or cuda.
    #[arg(long)]
    pub device: Option<DeviceChoice>,
}

fn below_one(text: &str) -> Result<f64, &'static str> {
    let number = text.parse().ok().filter(|it| (0.0..1.0).contains(it));
    number.ok_or("it must be at least 0, and below 1")
}
