//! A model's parameters and buffers: listing, comparing and overwriting them.

mod any_tensor;
mod broadcast;
mod clones;
mod compare;
mod ids;
mod inventory;
mod model;
mod skeleton;
mod versions;

pub(crate) use broadcast::{broadcast, enqueue_broadcast, take_buffer_shapes};
pub(crate) use clones::{ensure_clones_agree, retie, unequal_clones};
pub use compare::digest;
pub(crate) use compare::{compare_layouts, differences, hash_data, hash_values, joint_digest};
pub use ids::with_stable_ids;
pub(crate) use ids::{EachParam, Listed, list, list_as_saved, replace_ids, restore_ids};
pub(crate) use inventory::{Entry, Inventory, flush_batch_norm};
pub(crate) use model::{AnyModel, Model, Values};
pub(crate) use skeleton::{Hidden, Skeleton};
pub(crate) use versions::{Changes, Versions};
