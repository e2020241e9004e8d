//! Keeping every rank's copy of a model the same.

mod broadcast;
mod buffers;
mod compare;
mod inventory;

pub(crate) use broadcast::{Received, broadcast, enqueue_broadcast, restore_buffers};
pub(crate) use buffers::{Changes, Versions};
pub use compare::digest;
pub(crate) use compare::{check_values, compare, differences};
pub(crate) use inventory::{Entry, Inventory};
