//! Collectives on host memory across processes and machines.

#[allow(dead_code)]
mod config;
mod environment;
mod error;

pub use config::{GroupConfig, LinkKind};
pub use environment::is_rank;
pub use error::{Error, Result};
