//! The ways in which ranks can share a model. [`replicated`] is a
//! [`Strategy`](crate::step::Strategy), and [`sharded`] takes the large parameters out of its hands.

mod replicated;
pub(crate) mod sharded;

pub use replicated::{CommHook, Reduction};
pub(crate) use replicated::{Replicated, built_in_hook};
