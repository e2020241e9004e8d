//! A model's parameters and buffers: listing, comparing and overwriting them.

mod any_tensor;
mod broadcast;
mod compare;
mod inventory;
mod model;
mod versions;

pub(crate) use broadcast::{broadcast, enqueue_broadcast};
pub use compare::digest;
pub(crate) use compare::{compare_layouts, differences};
pub(crate) use inventory::{Entry, Inventory, flush_batch_norm};
pub(crate) use model::{AnyModel, Model, Values};
pub(crate) use versions::{Changes, Versions};
