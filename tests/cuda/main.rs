//! Burn's CUDA back end on real processes, against the doubles of the driver and of NCCL.

#![cfg(target_os = "linux")]

mod adder;
#[path = "../common/mod.rs"]
mod common;
mod counts;
mod failures;
mod learner;
mod ordering;
mod starting;

use burn::backend::{CubeDevice, DispatchDevice};
use burn::prelude::*;

use common::Job;

/// Each rank gets a GPU of its own, which runs its kernels. A breach of a rule ends the rank.
fn job() -> Job {
    lenient_job().with_env("NCCL_DOUBLE_STRICT", "1")
}

fn lenient_job() -> Job {
    let double = nccl_double::path().display().to_string();
    let job = Job::new();
    let folder = job.folder().display().to_string();
    job.with_env("LD_PRELOAD", &double)
        .with_env("BURN_DDP_NCCL_LIBRARY", &double)
        .with_env("BURN_DDP_DEVICE", "cuda")
        .with_env("BURN_DDP_TRANSPORT", "nccl")
        .with_env("NCCL_DOUBLE_GPUS", "4")
        .with_env("NCCL_DOUBLE_ARCH", "61")
        .with_env("TMPDIR", &folder)
}

fn gpu_of(device: &Device) -> usize {
    match device.clone().inner().as_dispatch() {
        DispatchDevice::Cube(CubeDevice::Cuda(cuda)) => cuda.index,
        other => panic!("{other:?} is not a CUDA device"),
    }
}
