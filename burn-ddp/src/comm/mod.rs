//! The ranks of a job, and how values travel between them. It knows nothing of training.

mod alignment;
mod collectives;
mod cores;
mod group;
mod messages;
mod per_group;
mod placement;
mod queue;
mod transport;
mod values;

pub(crate) use alignment::Align;
pub(crate) use collectives::{take_rows, with_rows};
pub(crate) use cores::size_thread_pool;
pub use group::ProcessGroup;
use messages::gather_bytes;
pub(crate) use messages::{decode, encode, gather, gather_plain, on_any_rank};
pub(crate) use per_group::PerGroup;
pub use placement::{DeviceChoice, Placement};
pub use transport::{DeviceQueue, Pending, Transport, TransportChoice};
pub(crate) use values::WeightedSum;
