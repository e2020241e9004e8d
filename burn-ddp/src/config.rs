//! Settings of one wrapped model.

use std::fmt;
use std::path::PathBuf;
use std::str::FromStr;

use burn::tensor::DType;
use serde::{Deserialize, Serialize};

use crate::Error;

/// Settings of a [`Ddp`](crate::Ddp). The defaults need no tuning. All ranks must use the same.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct DdpConfig {
    /// The most bytes in a bucket; a larger parameter gets a bucket of its own. `None`, the
    /// default, picks a size from the model and the link.
    pub bucket_bytes: Option<usize>,
    /// Whether rank 0's parameters and buffers are broadcast at the start. On by default.
    pub broadcast_at_start: bool,
    /// Whether buffers that changed are synced at each step. On by default.
    pub sync_buffers: bool,
    /// How many steps pass between checks that the replicas agree: 200 by default, 0 for never.
    pub check_every: u64,
    /// How gradients are compressed. They are not, by default.
    pub compression: Compression,
    /// Whether Ctrl-C and SIGTERM stop all ranks at the same step, where a launcher started them.
    /// On by default. A second Ctrl-C ends the process at once.
    pub stop_on_signal: bool,
    /// The element type of forward and backward. f32 by default.
    pub precision: Precision,
    /// If set, a step's gradients are scaled down together whenever their global L2 norm is above
    /// this. [`StepStatistics::grad_norm`](crate::StepStatistics::grad_norm) returns the norm, which
    /// infinity only measures.
    pub max_grad_norm: Option<f64>,
    /// What the ranks divide among them, which takes a [`Trainer`](crate::Trainer). Nothing, by
    /// default.
    pub shard: Shard,
    /// Whether each host holds a whole copy, and shards only that (HSDP). Weights then never cross
    /// between hosts. Off by default.
    pub shard_within_hosts: bool,
    /// A parameter of fewer bytes stays whole on every rank: 64 KiB by default.
    pub min_shard_bytes: usize,
}

impl Default for DdpConfig {
    fn default() -> Self {
        Self {
            bucket_bytes: None,
            broadcast_at_start: true,
            sync_buffers: true,
            check_every: 200,
            compression: Compression::None,
            stop_on_signal: true,
            precision: Precision::F32,
            max_grad_norm: None,
            shard: Shard::None,
            shard_within_hosts: false,
            min_shard_bytes: 64 << 10,
        }
    }
}

impl DdpConfig {
    /// The default settings.
    pub fn new() -> Self {
        Self::default()
    }

    /// Sets [`bucket_bytes`](Self::bucket_bytes).
    #[must_use]
    pub fn with_bucket_bytes(mut self, bytes: usize) -> Self {
        self.bucket_bytes = Some(bytes);
        self
    }

    /// Sets [`broadcast_at_start`](Self::broadcast_at_start).
    #[must_use]
    pub fn with_broadcast_at_start(mut self, enabled: bool) -> Self {
        self.broadcast_at_start = enabled;
        self
    }

    /// Sets [`sync_buffers`](Self::sync_buffers).
    #[must_use]
    pub fn with_sync_buffers(mut self, enabled: bool) -> Self {
        self.sync_buffers = enabled;
        self
    }

    /// Sets [`check_every`](Self::check_every).
    #[must_use]
    pub fn with_check_every(mut self, steps: u64) -> Self {
        self.check_every = steps;
        self
    }

    /// Sets [`compression`](Self::compression).
    #[must_use]
    pub fn with_compression(mut self, compression: Compression) -> Self {
        self.compression = compression;
        self
    }

    /// Sets [`stop_on_signal`](Self::stop_on_signal).
    #[must_use]
    pub fn with_stop_on_signal(mut self, enabled: bool) -> Self {
        self.stop_on_signal = enabled;
        self
    }

    /// Sets [`precision`](Self::precision).
    #[must_use]
    pub fn with_precision(mut self, precision: Precision) -> Self {
        self.precision = precision;
        self
    }

    /// Sets [`max_grad_norm`](Self::max_grad_norm).
    #[must_use]
    pub fn with_max_grad_norm(mut self, norm: f64) -> Self {
        self.max_grad_norm = Some(norm);
        self
    }

    /// Sets [`shard`](Self::shard).
    #[must_use]
    pub fn with_shard(mut self, shard: Shard) -> Self {
        self.shard = shard;
        self
    }

    /// Sets [`shard_within_hosts`](Self::shard_within_hosts).
    #[must_use]
    pub fn with_shard_within_hosts(mut self, enabled: bool) -> Self {
        self.shard_within_hosts = enabled;
        self
    }

    /// Sets [`min_shard_bytes`](Self::min_shard_bytes).
    #[must_use]
    pub fn with_min_shard_bytes(mut self, bytes: usize) -> Self {
        self.min_shard_bytes = bytes;
        self
    }

    /// Fails on a setting that cannot work.
    pub(crate) fn validate(&self) -> Result<(), Error> {
        let advice = match (self.compression, self.max_grad_norm) {
            (Compression::PowerSgd { rank: 0, .. }, _) => "PowerSGD needs a `rank` of at least 1",
            (_, Some(norm)) if norm.is_nan() || norm <= 0.0 => "`max_grad_norm` must be above 0",
            _ if self.shard != Shard::None && self.compression != Compression::None => {
                "`compression` does not work with `shard`: leave one of them out"
            }
            _ if self.shard == Shard::None && self.shard_within_hosts => {
                "`shard_within_hosts` needs a `shard` other than `none`"
            }
            _ => return Ok(()),
        };
        Err(Error::Usage(advice.into()))
    }

    /// Whether the step that follows `steps` others begins by checking the replicas.
    pub(crate) fn is_check_due(&self, steps: u64) -> bool {
        self.check_every > 0
            && steps.is_multiple_of(self.check_every)
            && (steps > 0 || !self.broadcast_at_start)
    }
}

/// The element type in which a step computes. It parses from `f32`, `bf16` or `f16`.
///
/// Under the two mixed precisions, `Param::val` gives a 16-bit copy inside a step. Weights,
/// gradients, accumulation and the optimizer stay in f32, and so does all that runs outside a step.
/// A model's float inputs and embeddings go through [`autocast`](crate::autocast).
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub enum Precision {
    /// Nothing is cast.
    #[default]
    F32,
    /// bf16, which has the range of f32 and needs no loss scale.
    Bf16,
    /// f16, with a dynamic loss scale, for which the step must call [`backward`](crate::backward).
    /// If any rank overflows, the step returns no gradients on all, and the scale is halved.
    F16,
}

impl Precision {
    /// What parameters are cast to.
    pub(crate) fn dtype(self) -> Option<DType> {
        match self {
            Self::F32 => None,
            Self::Bf16 => Some(DType::BF16),
            Self::F16 => Some(DType::F16),
        }
    }
}

impl fmt::Display for Precision {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.dtype().unwrap_or(DType::F32).name())
    }
}

impl FromStr for Precision {
    type Err = Error;

    fn from_str(name: &str) -> Result<Self, Error> {
        let mut all = [Self::F32, Self::Bf16, Self::F16].into_iter();
        let unknown = || Error::Usage(format!("`{name}` is no precision: use f32, bf16 or f16"));
        (all.find(|it| name.eq_ignore_ascii_case(&it.to_string()))).ok_or_else(unknown)
    }
}

/// What each rank holds only a share of. It parses from `none`, `optimizer` or `full`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub enum Shard {
    /// Every rank holds everything.
    #[default]
    None,
    /// The gradients and the optimizer's state (ZeRO-2).
    Optimizer,
    /// The weights too, which a rank fetches for each use (ZeRO-3, FSDP).
    Full,
}

impl fmt::Display for Shard {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&format!("{self:?}").to_lowercase())
    }
}

impl FromStr for Shard {
    type Err = Error;

    fn from_str(name: &str) -> Result<Self, Error> {
        let mut all = [Self::None, Self::Optimizer, Self::Full].into_iter();
        let unknown = || {
            Error::Usage(format!(
                "`{name}` is no way to shard: use none, optimizer or full"
            ))
        };
        (all.find(|it| name.eq_ignore_ascii_case(&it.to_string()))).ok_or_else(unknown)
    }
}

/// Where a custom loop keeps its checkpoints, for [`Ddp::resume`](crate::Ddp::resume).
#[derive(Clone, Debug)]
pub struct CheckpointConfig {
    pub(crate) folder: PathBuf,
    pub(crate) keep: usize,
    pub(crate) resume: bool,
    pub(crate) run_name: Option<String>,
}

impl CheckpointConfig {
    /// Resumes from the latest checkpoint in `folder`, if there is one, and keeps the newest two.
    pub fn new(folder: impl Into<PathBuf>) -> Self {
        Self {
            folder: folder.into(),
            keep: 2,
            resume: true,
            run_name: None,
        }
    }

    /// Keeps the newest `count` checkpoints, which must be at least one.
    #[must_use]
    pub fn with_keep(mut self, count: usize) -> Self {
        self.keep = count;
        self
    }

    /// With `false`, a new run starts. The checkpoints that it finds move to a subfolder.
    #[must_use]
    pub fn with_resume(mut self, enabled: bool) -> Self {
        self.resume = enabled;
        self
    }

    /// Names the run. The folder's latest run is resumed if it has this name, and only then. So with
    /// a scheduler's job id, a new job starts afresh and a restarted one goes on.
    #[must_use]
    pub fn with_run_name(mut self, name: impl Into<String>) -> Self {
        self.run_name = Some(name.into());
        self
    }
}

/// The built-in communication hooks.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub enum Compression {
    /// Gradients travel as they are.
    #[default]
    None,
    /// Gradients travel as f16.
    Fp16,
    /// Gradients travel as bf16, which keeps f32's range.
    Bf16,
    /// Each weight matrix travels as two thin factors, and what they miss is added to the next
    /// step (Vogels, Karimireddy and Jaggi, 2019).
    PowerSgd {
        /// The number of columns in each factor. 4 is a good start.
        rank: usize,
        /// The number of steps sent uncompressed at first.
        warmup_steps: u64,
    },
}
