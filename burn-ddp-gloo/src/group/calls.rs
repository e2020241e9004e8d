//! The collectives, blocking and as handles.

use bytemuck::{cast_slice, cast_slice_mut};

use super::{Group, Work};
use crate::{
    Element, Error, ReduceOp, Result,
    algorithm::{Executor, Stop},
    call::{Kind, Signature},
    element::DataType,
};

/// Every rank must make the same collectives in the same order, with the same lengths, types and
/// labels. If they do not, all of them get [`Error::Mismatch`]. After an error, the contents of a
/// buffer that the call was to fill are unspecified.
impl Group {
    /// Replaces `data` with the element-wise reduction over all ranks. Every rank gets the same bits.
    pub fn all_reduce<T: Element>(&self, data: &mut [T], op: ReduceOp) -> Result<()> {
        let signature = Signature::new(Kind::AllReduce, T::TYPE, data.len()).with_op(op);
        self.on_channel(|channel, options| {
            let data = cast_slice_mut(data);
            channel.run_collective(signature, options, |c| c.all_reduce(data, T::TYPE, op))
        })
    }

    /// Replaces `data` with that of rank `root`.
    pub fn broadcast<T: Element>(&self, data: &mut [T], root: usize) -> Result<()> {
        let signature = Signature::new(Kind::Broadcast, T::TYPE, data.len()).with_peer(root);
        self.with_root(signature, "broadcast from", root, |c| {
            c.broadcast(cast_slice_mut(data), root)
        })
    }

    /// A [`broadcast`](Self::broadcast) with this rank as its root, from `data` that stays shared.
    pub fn broadcast_own<T: Element>(&self, data: &[T]) -> Result<()> {
        let signature = Signature::new(Kind::Broadcast, T::TYPE, data.len()).with_peer(self.rank());
        self.on_channel(|channel, options| {
            channel.run_collective(signature, options, |c| c.broadcast_own(cast_slice(data)))
        })
    }

    /// Replaces `data` on rank `root` with the element-wise reduction over all ranks. On the
    /// others, its contents are unspecified afterwards.
    pub fn reduce<T: Element>(&self, data: &mut [T], op: ReduceOp, root: usize) -> Result<()> {
        let signature = Signature::new(Kind::Reduce, T::TYPE, data.len()).with_op(op);
        self.with_root(signature.with_peer(root), "reduce to", root, |c| {
            c.reduce(cast_slice_mut(data), T::TYPE, (op, root))
        })
    }

    fn with_root(
        &self,
        signature: Signature,
        verb: &str,
        root: usize,
        run: impl FnOnce(&mut Executor) -> Result<(), Stop>,
    ) -> Result<()> {
        self.on_channel(|channel, options| {
            let size = channel.rank_map().members.len();
            if root >= size {
                // Compare calls first, so that a root which differs between ranks fails on all of
                // them.
                channel.run_collective(signature, options, |c| c.barrier())?;
                return Err(Error::InvalidArgument(format!(
                    "cannot {verb} rank {root}: the group has {size} ranks"
                )));
            }
            channel.run_collective(signature, options, run)
        })
    }

    /// Returns every rank's `input`, one after another in rank order.
    pub fn all_gather<T: Element>(&self, input: &[T]) -> Result<Vec<T>> {
        let signature = Signature::new(Kind::AllGather, T::TYPE, input.len());
        self.on_channel(|channel, options| {
            let rank_map = channel.rank_map();
            let mut output = vec![T::zeroed(); input.len() * rank_map.members.len()];
            output[rank_map.rank * input.len()..][..input.len()].copy_from_slice(input);
            let data = cast_slice_mut(&mut output);
            channel.run_collective(signature, options, |c| c.all_gather(data))?;
            Ok(output)
        })
    }

    /// Reduces `input` over all ranks, and returns this rank's equal share of the result.
    pub fn reduce_scatter<T: Element>(&self, input: &[T], op: ReduceOp) -> Result<Vec<T>> {
        self.reduce_scatter_in_place(&mut input.to_vec(), op)
    }

    fn reduce_scatter_in_place<T: Element>(&self, data: &mut [T], op: ReduceOp) -> Result<Vec<T>> {
        let length = data.len();
        let signature = Signature::new(Kind::ReduceScatter, T::TYPE, length).with_op(op);
        self.on_channel(|channel, options| {
            let (rank, size) = (channel.rank_map().rank, channel.rank_map().members.len());
            if !length.is_multiple_of(size) {
                channel.run_collective(signature, options, |c| c.barrier())?;
                return Err(Error::InvalidArgument(format!(
                    "cannot scatter {length} elements evenly over {size} ranks; pad them to a \
                     multiple of {size}"
                )));
            }
            let reduce = |c: &mut Executor| c.reduce_scatter(cast_slice_mut(data), T::TYPE, op);
            channel.run_collective(signature, options, reduce)?;
            Ok(data[rank * (length / size)..][..length / size].to_vec())
        })
    }

    /// Returns once every rank has called it.
    pub fn barrier(&self) -> Result<()> {
        let signature = Signature::new(Kind::Barrier, DataType::U8, 0);
        self.on_channel(|channel, options| {
            channel.run_collective(signature, options, |c| c.barrier())
        })
    }

    /// Sends `data` to another rank, which must [`receive`](Self::receive) the same length and type.
    ///
    /// It may return before that rank has called, so a mismatch can reach the sender as the error
    /// of its next call.
    pub fn send<T: Element>(&self, data: &[T], to: usize) -> Result<()> {
        let signature = Signature::new(Kind::Send, T::TYPE, data.len()).with_peer(to);
        self.on_channel(|channel, options| channel.send(signature, options, cast_slice(data)))
    }

    /// Fills `data` with the next message from another rank.
    pub fn receive<T: Element>(&self, data: &mut [T], from: usize) -> Result<()> {
        let signature = Signature::new(Kind::Receive, T::TYPE, data.len()).with_peer(from);
        self.on_channel(|channel, options| {
            channel.receive(signature, options, cast_slice_mut(data))
        })
    }

    /// Starts [`all_reduce`](Self::all_reduce) in the background.
    pub fn start_all_reduce<T: Element>(&self, mut data: Vec<T>, op: ReduceOp) -> Work<Vec<T>> {
        self.submit(move |group| group.all_reduce(&mut data, op).map(|()| data))
    }

    /// Starts [`broadcast`](Self::broadcast) in the background.
    pub fn start_broadcast<T: Element>(&self, mut data: Vec<T>, root: usize) -> Work<Vec<T>> {
        self.submit(move |group| group.broadcast(&mut data, root).map(|()| data))
    }

    /// Starts [`all_gather`](Self::all_gather) in the background.
    pub fn start_all_gather<T: Element>(&self, input: Vec<T>) -> Work<Vec<T>> {
        self.submit(move |group| group.all_gather(&input))
    }

    /// Starts [`reduce_scatter`](Self::reduce_scatter) in the background.
    pub fn start_reduce_scatter<T: Element>(
        &self,
        mut input: Vec<T>,
        op: ReduceOp,
    ) -> Work<Vec<T>> {
        self.submit(move |group| group.reduce_scatter_in_place(&mut input, op))
    }

    /// Starts [`barrier`](Self::barrier) in the background.
    pub fn start_barrier(&self) -> Work<()> {
        self.submit(Self::barrier)
    }

    /// Starts [`send`](Self::send) in the background.
    pub fn start_send<T: Element>(&self, data: Vec<T>, to: usize) -> Work<()> {
        self.submit(move |group| group.send(&data, to))
    }

    /// Starts [`receive`](Self::receive) in the background. Later calls wait for it, so start a send
    /// that the other rank needs first.
    pub fn start_receive<T: Element>(&self, mut data: Vec<T>, from: usize) -> Work<Vec<T>> {
        self.submit(move |group| group.receive(&mut data, from).map(|()| data))
    }
}
