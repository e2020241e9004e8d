//! Which items each rank trains on.

mod batch;
#[cfg(feature = "train")]
mod blocks;
#[cfg(feature = "train")]
mod loader;
#[cfg(feature = "train")]
mod loading;
mod order;
#[cfg(feature = "train")]
mod prefetch;
mod sampler;

pub use batch::Batch;
#[cfg(feature = "train")]
pub(crate) use blocks::Blocks;
#[cfg(feature = "train")]
pub(crate) use loader::Sampled;
#[cfg(feature = "train")]
pub use loader::SampledLoader;
#[cfg(feature = "train")]
pub(crate) use loading::{Draws, Loading};
pub(crate) use order::{DataOrder, RecentOrders};
#[cfg(feature = "train")]
pub(crate) use prefetch::{Load, Loaded, Prefetch, data_error};
pub use sampler::{Position, Sampler};
