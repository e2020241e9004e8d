//! Stands in for NCCL and the CUDA driver, for ranks that are threads of one process.
//!
//! The shared library is loaded as NVIDIA's would be. Its device memory is host memory. It does
//! nothing when asked and everything later, as a GPU does, it notes each breach of NCCL's rules,
//! and it fails on request. It says nothing of CUDA's stream ordering, NCCL's numerics or speed.
//!
//! The Rust library is the tests' remote control for the shared one.

#![cfg(target_os = "linux")]
#![allow(non_snake_case, reason = "NVIDIA's names")]

mod collective;
mod control;
mod cuda;
mod machine;
mod nccl;

pub use control::{Fault, Report, claim_gpus, inject, path, report, set_version};
