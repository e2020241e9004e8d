//! What a collective is asked to do.

use std::fmt;

use burn_ddp_gloo::ReduceOp;
use cudarc::nccl::sys::ncclRedOp_t;

/// A collective, as the [`Communicator`](crate::Communicator)'s method of that name describes it.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub enum Collective {
    /// Every rank gets the reduction.
    AllReduce(ReduceOp),
    /// Every rank gets one rank's elements.
    Broadcast {
        /// That rank.
        root: usize,
    },
    /// Every rank gets all ranks' shares.
    AllGather,
    /// Every rank gets its share of the reduction.
    ReduceScatter(ReduceOp),
}

impl Collective {
    /// Why this cannot be done with `len` elements, if so.
    pub(crate) fn problem(self, len: usize, world_size: usize) -> Option<String> {
        match self {
            Self::Broadcast { root } if root >= world_size => {
                Some(format!("the group has only {world_size} ranks"))
            }
            Self::AllGather | Self::ReduceScatter(_) if !len.is_multiple_of(world_size) => Some(
                format!("the length is not a multiple of the {world_size} ranks"),
            ),
            Self::AllReduce(op) | Self::ReduceScatter(op) if nccl_op(op).is_none() => {
                Some("NCCL has no such reduction".into())
            }
            _ => None,
        }
    }

    /// What a rank sends on a ring, which is how nccl-tests counts bus bandwidth.
    pub(crate) fn bytes_sent(self, bytes: usize, world_size: usize) -> u64 {
        let one_pass = bytes as u64 * (world_size as u64 - 1) / world_size as u64;
        match self {
            Self::AllReduce(_) => 2 * one_pass,
            _ => one_pass,
        }
    }
}

impl fmt::Display for Collective {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::AllReduce(op) => write!(formatter, "all_reduce({op:?})"),
            Self::Broadcast { root } => write!(formatter, "broadcast(from rank {root})"),
            Self::AllGather => write!(formatter, "all_gather"),
            Self::ReduceScatter(op) => write!(formatter, "reduce_scatter({op:?})"),
        }
    }
}

pub(crate) fn nccl_op(op: ReduceOp) -> Option<ncclRedOp_t> {
    match op {
        ReduceOp::Sum => Some(ncclRedOp_t::ncclSum),
        ReduceOp::Mean => Some(ncclRedOp_t::ncclAvg),
        ReduceOp::Min => Some(ncclRedOp_t::ncclMin),
        ReduceOp::Max => Some(ncclRedOp_t::ncclMax),
        ReduceOp::Product => Some(ncclRedOp_t::ncclProd),
        _ => None,
    }
}
