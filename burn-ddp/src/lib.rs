//! Distributed data-parallel training for [Burn](https://burn.dev), across processes and machines.
//!
//! Every process (a *rank*) holds a replica of the model and trains on its own share of the data.
//! Gradients are averaged while backward still runs, so the replicas stay identical.
//! A [`Trainer`] shards a model that does not fit on one device.
//!
//! With Burn's Learner, add [`Distributed::distributed`] before `launch`. With a loop of your own,
//! put forward and backward inside [`Ddp::step`]:
//!
//! ```
//! use burn::nn::LinearConfig;
//! use burn::optim::{GradientsParams, SgdConfig};
//! use burn::prelude::*;
//! use burn_ddp::{Ddp, DdpConfig, ProcessGroup};
//!
//! let group = ProcessGroup::from_env()?; // one rank, unless a launcher started this process
//! let device = group.device().autodiff();
//! let model = LinearConfig::new(4, 1).init(&device);
//! let mut optim = SgdConfig::new().init();
//!
//! let (mut ddp, mut model) = Ddp::new(&group, model, DdpConfig::new())?;
//! let grads = ddp.step(&mut model, |model| {
//!     let loss = model.forward(Tensor::<2>::ones([8, 4], &device)).square().mean();
//!     GradientsParams::from_grads(loss.backward(), model) // already averaged
//! })?;
//! model = optim.step(0.1, model, grads);
//! # Ok::<(), burn_ddp::Error>(())
//! ```

#![warn(clippy::print_stderr, clippy::print_stdout)]

// The conformance suite for transports is written against the public API.
#[cfg(test)]
extern crate self as burn_ddp;

mod checkpoint;
mod comm;
mod config;
mod data;
mod ddp;
mod elastic;
mod error;
#[cfg(feature = "train")]
mod learner;
mod nn;
mod params;
mod step;
mod strategy;
mod support;
mod tape;
mod telemetry;
mod tensor;

pub use burn_ddp_gloo::{
    Collective, Element, Error as GroupError, Group as HostGroup, GroupConfig, LinkKind, ReduceOp,
    Work,
};
pub use burn_ddp_run::{Error as LaunchError, Launch, is_rank};

#[doc(hidden)]
pub use checkpoint::parts::StateKind;
pub use checkpoint::parts::{ModuleState, TrainingState};
#[doc(hidden)]
pub use comm::DeviceQueue;
pub use comm::{DeviceChoice, Pending, Placement, ProcessGroup, Transport, TransportChoice};
pub use config::{CheckpointConfig, Compression, DdpConfig, Precision, Shard};
#[cfg(feature = "train")]
pub use data::SampledLoader;
pub use data::{Batch, Position, Sampler};
#[cfg(feature = "train")]
pub use ddp::StepLoader;
pub use ddp::{Ddp, ProgressLog, Trainer};
pub use error::{Error, Result};
#[cfg(feature = "train")]
#[doc(hidden)]
pub use learner::Evaluated;
#[cfg(feature = "train")]
pub use learner::{
    Distributed, DistributedEvaluation, DistributedEvaluator, DistributedEvaluatorBuilder,
    DistributedTraining, Merge, PortableOutput, Sharding,
};
pub use nn::SyncBatchNorm;
pub use params::{digest, with_stable_ids};
pub use step::{BucketParam, CurrentBatch, GradBucket, HookState, autocast, backward, in_f32};
pub use strategy::{CommHook, Reduction};
pub use telemetry::StepStatistics;
