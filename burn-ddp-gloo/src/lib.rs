//! Collectives on host memory across processes and machines.

#[allow(dead_code)]
mod config;
mod error;

pub use config::{GroupConfig, LinkKind};
pub use error::{Error, Result};
