//! The ways in which ranks can share a model. Each is a [`Strategy`](crate::step::Strategy).

mod replicated;

pub use replicated::{CommHook, Reduction};
pub(crate) use replicated::{Replicated, built_in_hook};
