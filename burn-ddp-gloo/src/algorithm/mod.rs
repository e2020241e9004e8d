//! The collectives, on bytes and links.
//!
//! Each one starts with recursive doubling over the same links, whatever its kind or size, so ranks
//! that make different calls still exchange headers. No rank gets through it unless all headers are
//! equal. Small payloads travel with the headers; large ones follow around a ring.

#[cfg(test)]
mod tests;
mod topology;
mod wire;

use std::ops::Range;

pub(crate) use topology::Topology;
pub(crate) use wire::{Blocked, Merge, Stop, Wait, Wire};

use crate::{
    ReduceOp,
    element::DataType,
    reduce::{RankCounts, ReduceKernel, narrow_mean, widen},
};
use topology::{ReducePeer, Ring};
use wire::Outgoing;

/// Ring segments in flight at once, so that a link has work while its last segment is reduced.
const PIPELINE_DEPTH: usize = 4;

/// The sizes at which algorithms change. They are part of the protocol, as they set the order of
/// summation.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Tuning {
    /// The largest all-reduce that recursive doubling carries, in bytes.
    pub small_all_reduce: usize,
    /// The largest result of any other collective that it carries.
    pub small_other: usize,
    /// Bytes per ring segment; a multiple of every element's width.
    pub segment: usize,
}

impl Tuning {
    pub fn for_size(ranks: usize) -> Self {
        Self {
            small_all_reduce: (ranks << 14).min(256 << 10),
            small_other: (ranks << 10).max(8 << 10),
            segment: 128 << 10,
        }
    }
}

/// One rank's part in one collective.
pub(crate) struct Executor<'a> {
    pub wire: Wire<'a>,
    pub topology: &'a Topology,
    pub tuning: Tuning,
}

impl Executor<'_> {
    pub fn barrier(&mut self) -> Result<(), Stop> {
        self.recursive_doubling(&mut [], ReduceKernel::BITWISE_OR)
    }

    pub fn all_reduce(
        &mut self,
        data: &mut [u8],
        data_type: DataType,
        op: ReduceOp,
    ) -> Result<(), Stop> {
        if op == ReduceOp::Mean && !data_type.is_float() {
            let mut sums = widen(data, data_type);
            self.all_reduce_with(&mut sums, ReduceKernel::WIDE_SUM)?;
            narrow_mean(&sums, self.topology.size, data, data_type);
            return Ok(());
        }
        self.all_reduce_with(data, ReduceKernel::new(data_type, op))
    }

    /// Leaves this rank's chunk of `data` reduced, and the other chunks in no useful state.
    pub fn reduce_scatter(
        &mut self,
        data: &mut [u8],
        data_type: DataType,
        op: ReduceOp,
    ) -> Result<(), Stop> {
        if self.goes_by_all_reduce(data, data_type, op) {
            return self.all_reduce(data, data_type, op);
        }
        self.barrier()?;
        let (ring, size) = (&self.topology.everyone, self.topology.size);
        let kernel = ReduceKernel::new(data_type, op);
        self.run_ring(ring, data, data.len() / size, 0..size - 1, kernel)
    }

    /// Leaves `data` reduced on `root`, and in no useful state elsewhere.
    pub fn reduce(
        &mut self,
        data: &mut [u8],
        data_type: DataType,
        (op, root): (ReduceOp, usize),
    ) -> Result<(), Stop> {
        if self.goes_by_all_reduce(data, data_type, op) {
            return self.all_reduce(data, data_type, op);
        }
        self.barrier()?;
        // Once around the ring, from the rank after the root.
        let (ring, size) = (&self.topology.everyone, self.topology.size);
        let end = ring.members.iter().position(|&rank| rank == root);
        let before = (ring.position + size - end.unwrap_or(0) - 1) % size;
        let from = (before > 0).then(|| ring.previous());
        let to = (before + 1 < size).then(|| ring.next());
        let merge = self.merge(ReduceKernel::new(data_type, op), 1, before);
        self.wire.relay_all((from, to), data, merge)
    }

    /// Whether a reduction that needs only a part of the result is left to all-reduce.
    fn goes_by_all_reduce(&self, data: &[u8], data_type: DataType, op: ReduceOp) -> bool {
        let integer_mean = op == ReduceOp::Mean && !data_type.is_float();
        integer_mean || data.len() <= self.tuning.small_other
    }

    /// Fills `data`, which holds this rank's chunk and is zero elsewhere.
    pub fn all_gather(&mut self, data: &mut [u8]) -> Result<(), Stop> {
        if data.len() <= self.tuning.small_other {
            return self.recursive_doubling(data, ReduceKernel::BITWISE_OR);
        }
        self.barrier()?;
        let (ring, size) = (&self.topology.everyone, self.topology.size);
        let steps = size - 1..2 * (size - 1);
        self.run_ring(
            ring,
            data,
            data.len() / size,
            steps,
            ReduceKernel::BITWISE_OR,
        )
    }

    /// Large data goes backward from the root to its leader, and forward around the ring to all the
    /// others, so that it enters each host once.
    pub fn broadcast(&mut self, data: &mut [u8], root: usize) -> Result<(), Stop> {
        let Topology { rank, .. } = *self.topology;
        if rank == root {
            return self.broadcast_own(data);
        }
        if data.len() <= self.tuning.small_other {
            // On a copy, so that a failed broadcast leaves a rank's own values in place.
            let mut copy = vec![0; data.len()];
            self.recursive_doubling(&mut copy, ReduceKernel::BITWISE_OR)?;
            data.copy_from_slice(&copy);
            return Ok(());
        }
        self.barrier()?;
        let ring = &self.topology.everyone;
        let leader = self.topology.leader_of[root];
        let (next, previous) = (ring.next(), ring.previous());
        let (from, to) = match self.topology.team[0] == leader && rank < root {
            true => (next, (rank != leader).then_some(previous)),
            false => (previous, (next != leader).then_some(next)),
        };
        self.wire.relay_all((Some(from), to), data, Merge::Replace)
    }

    /// The root's part in a broadcast, which only reads `data`.
    pub fn broadcast_own(&mut self, data: &[u8]) -> Result<(), Stop> {
        if data.len() <= self.tuning.small_other {
            return self.recursive_doubling(&mut data.to_vec(), ReduceKernel::BITWISE_OR);
        }
        self.barrier()?;
        let (ring, leader) = (&self.topology.everyone, self.topology.team[0]);
        let backward = (self.topology.rank != leader).then(|| ring.previous());
        let forward = Some(ring.next()).filter(|next| *next != leader);
        (backward.into_iter().chain(forward)).try_for_each(|to| self.wire.send_bare(to, data))
    }

    fn all_reduce_with(&mut self, data: &mut [u8], kernel: ReduceKernel) -> Result<(), Stop> {
        // Between two ranks one exchange moves no more bytes than a ring, and passes over them
        // once.
        if self.topology.size <= 2 || data.len() <= self.tuning.small_all_reduce {
            return self.recursive_doubling(data, kernel);
        }
        self.barrier()?;
        let Topology {
            team,
            index_in_team,
            ..
        } = self.topology;
        let above = index_in_team
            .checked_sub(1)
            .map(|index_in_team| team[index_in_team]);
        let below = team.get(index_in_team + 1).copied();
        let from_below = self.merge(kernel, 1, team.len() - index_in_team - 1);
        self.wire.relay_all((below, above), data, from_below)?;
        if let Some(ring) = &self.topology.leaders {
            let count = ring.members.len();
            if count == 2 {
                let merge = self.merge(kernel, team.len(), self.topology.size - team.len());
                self.wire.exchange(ring.next(), data, merge)?;
            } else {
                let chunk = data.len().div_ceil(count).next_multiple_of(kernel.width);
                self.run_ring(ring, data, chunk, 0..2 * (count - 1), kernel)?;
            }
        }
        self.wire.relay_all((above, below), data, Merge::Replace)
    }

    fn merge(&self, kernel: ReduceKernel, mine: usize, theirs: usize) -> Merge {
        let total = self.topology.size;
        let counts = RankCounts {
            mine,
            theirs,
            total,
        };
        Merge::Reduce(kernel, counts)
    }

    /// An all-reduce in log n rounds: up the trees, among their roots, and down again.
    fn recursive_doubling(&mut self, data: &mut [u8], kernel: ReduceKernel) -> Result<(), Stop> {
        let topology = self.topology;
        let mut covered = 1;
        for &ReducePeer { rank, covers } in &topology.children {
            let merge = self.merge(kernel, covered, covers);
            self.wire.receive(rank, data, merge)?;
            covered += covers;
        }
        if let Some(parent) = topology.parent {
            self.wire.send(parent, data)?;
            self.wire.receive(parent, data, Merge::Replace)?;
        }
        for &ReducePeer { rank, covers } in &topology.partners {
            let merge = self.merge(kernel, covered, covers);
            self.wire.exchange(rank, data, merge)?;
            covered += covers;
        }
        for child in topology.children.iter().rev() {
            self.wire.send(child.rank, data)?;
        }
        Ok(())
    }

    /// Runs `steps` of the ring algorithm on chunks of `chunk` bytes. With m members, the first
    /// m - 1 steps are a reduce-scatter and the next m - 1 an all-gather.
    ///
    /// A few segments of every chunk go through all the steps before the next few start, so they
    /// are still in cache when they are passed on.
    fn run_ring(
        &mut self,
        ring: &Ring,
        data: &mut [u8],
        chunk: usize,
        steps: Range<usize>,
        kernel: ReduceKernel,
    ) -> Result<(), Stop> {
        let (members, length, segment) = (ring.members.len(), data.len(), self.tuning.segment);
        let total = self.topology.size;
        let segments = chunk.div_ceil(segment);
        let depth = segments.clamp(1, PIPELINE_DEPTH);
        let per_round = depth * steps.len();
        let step_of = |piece: usize| steps.start + piece % per_round / depth;
        let range_of = |piece: usize, behind: usize| {
            let position = (ring.position + 2 * members - step_of(piece) - behind) % members;
            let start = (piece / per_round * depth + piece % depth) * segment;
            let clip =
                |offset: usize| (ring.chunks[position] * chunk + offset.min(chunk)).min(length);
            clip(start)..clip(start + segment)
        };
        let incoming = |piece| {
            let mine = ring.covered[0];
            let merge = ring.covered.get(step_of(piece) + 1).map(|both| RankCounts {
                mine,
                theirs: both - mine,
                total,
            });
            let merge = merge.map_or(Merge::Replace, |counts| Merge::Reduce(kernel, counts));
            (range_of(piece, 2), merge)
        };
        let outgoing = |piece| Outgoing {
            range: range_of(piece, 1),
            after: (step_of(piece) > steps.start).then(|| piece - depth),
        };
        let ends = (Some(ring.previous()), Some(ring.next()));
        let pieces = segments.div_ceil(depth) * per_round;
        self.wire.relay(ends, data, pieces, incoming, outgoing)
    }
}
