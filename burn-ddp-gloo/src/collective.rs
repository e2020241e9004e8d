//! A collective as a value, which the crates above this one pass around.

use std::fmt;

use crate::ReduceOp;

/// A collective that moves data, with its arguments.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Collective {
    /// Every rank gets the reduction.
    AllReduce(ReduceOp),
    /// Every rank gets one rank's elements.
    Broadcast {
        /// That rank.
        root: usize,
    },
    /// Every rank gets all ranks' elements, in rank order.
    AllGather,
    /// Every rank gets its equal part of the reduction.
    ReduceScatter(ReduceOp),
    /// One rank gets the reduction. The others get as many elements, of any value.
    Reduce {
        /// How the elements are combined.
        op: ReduceOp,
        /// That rank.
        root: usize,
    },
}

impl fmt::Display for Collective {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::AllReduce(op) => write!(f, "all_reduce({op:?})"),
            Self::Broadcast { root } => write!(f, "broadcast(from rank {root})"),
            Self::AllGather => write!(f, "all_gather"),
            Self::ReduceScatter(op) => write!(f, "reduce_scatter({op:?})"),
            Self::Reduce { op, root } => write!(f, "reduce({op:?}, to rank {root})"),
        }
    }
}
