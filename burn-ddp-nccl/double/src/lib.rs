//! Stands in for NCCL and the CUDA driver, for ranks that are threads or processes of one machine.
//!
//! The shared library is loaded as NVIDIA's would be. Its device memory is host memory. Like a GPU,
//! it queues work and runs it later. It notes each breach of NCCL's rules and each race between
//! NCCL and other streams, and it fails on request. It interprets PTX, so Burn's CUDA back end
//! computes on it, slowly. It says nothing of NCCL's numerics or of speed.
//!
//! The Rust library is the tests' remote control for the shared one. Other programs set variables:
//!
//! | Variable | Meaning |
//! |---|---|
//! | `NCCL_DOUBLE_GPUS` | How many GPUs there are |
//! | `NCCL_DOUBLE_ARCH` | Their compute capability: 90, or 61 for matrix products that it can run |
//! | `NCCL_DOUBLE_SKIP_KERNELS` | If set, kernels are ordered but not run, and Burn reads only zeros |
//! | `NCCL_DOUBLE_PTX` | A folder in which every kernel is saved |
//! | `NCCL_DOUBLE_STRICT` | If set, a breach ends the process |

#![cfg(target_os = "linux")]
#![allow(non_snake_case, reason = "NVIDIA's names")]

mod collective;
mod control;
mod cuda;
mod file_exchange;
mod machine;
mod nccl;
mod ptx;
mod races;
mod schedule;

pub use control::{
    Fault, OrderingEvent, Report, claim_gpus, ignore, inject, lend_memory, path, report,
    set_version,
};

/// The variable of the table above that ends in `name`.
fn setting(name: &str) -> Option<String> {
    std::env::var(format!("NCCL_DOUBLE_{name}")).ok()
}
