//! Which collectives NCCL can run, and what they cost.

use cudarc::nccl::sys::ncclRedOp_t;

use crate::{Collective, ReduceOp};

/// Why `collective` cannot be done with `len` elements, if so.
pub(crate) fn argument_problem(
    collective: Collective,
    len: usize,
    world_size: usize,
) -> Option<String> {
    use Collective::*;
    match collective {
        Broadcast { root } | Reduce { root, .. } if root >= world_size => {
            Some(format!("the group has only {world_size} ranks"))
        }
        AllGather | ReduceScatter(_) if !len.is_multiple_of(world_size) => Some(format!(
            "the length is not a multiple of the {world_size} ranks"
        )),
        AllReduce(op) | ReduceScatter(op) | Reduce { op, .. } if nccl_op(op).is_none() => {
            Some("NCCL has no such reduction".into())
        }
        _ => None,
    }
}

/// What a rank sends on a ring, which is how nccl-tests counts bus bandwidth.
pub(crate) fn bytes_sent(collective: Collective, bytes: usize, world_size: usize) -> u64 {
    let one_pass = bytes as u64 * (world_size as u64 - 1) / world_size as u64;
    match collective {
        Collective::AllReduce(_) => 2 * one_pass,
        _ => one_pass,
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
