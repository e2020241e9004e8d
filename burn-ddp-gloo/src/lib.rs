//! Collectives on host memory across processes and machines, over TCP and shared memory.
//!
//! This crate fills the role that Gloo has for PyTorch, without speaking its protocol. It does not
//! depend on Burn. A process joins its group with [`Group::from_env`] or [`GroupConfig::connect`];
//! threads of one process can be ranks too:
//!
//! ```
//! use burn_ddp_gloo::{Group, ReduceOp};
//!
//! std::thread::scope(|scope| {
//!     for group in Group::local(3).unwrap() {
//!         scope.spawn(move || {
//!             let mut data = [group.rank() as f32, 10.0];
//!             group.all_reduce(&mut data, ReduceOp::Mean).unwrap();
//!             assert_eq!(data, [1.0, 10.0]);
//!         });
//!     }
//! });
//! ```

// These macros panic when nobody reads the output.
#![warn(clippy::print_stderr, clippy::print_stdout)]

#[cfg(target_endian = "big")]
compile_error!("elements travel in little-endian order, and are not converted");

mod algorithm;
mod call;
mod channel;
mod collective;
mod config;
mod control;
mod deadline;
mod element;
mod environment;
mod error;
mod group;
mod link;
mod net;
mod reduce;
mod rendezvous;
mod run_report;
#[cfg(test)]
mod seeds;
mod stopwatch;
mod system;

pub use collective::Collective;
pub use config::{GroupConfig, LinkKind};
pub use element::Element;
pub use environment::is_rank;
pub use error::{Error, Result};
pub use group::{Group, Work};
pub use reduce::ReduceOp;

/// What the other burn-ddp crates share with this one. It is not part of the API.
#[doc(hidden)]
pub mod internal {
    pub use crate::deadline::DeadlineThread;
    pub use crate::environment::duration_variable;
    pub use crate::run_report::{REPORT_TO, RunReport, report_outcome};
    pub use crate::system::{lock, panic_text};
}
