//! Collectives on tensors of any shape and kind.

use burn::prelude::*;
use burn::tensor::DType;
use burn::tensor::kind::Basic;

use super::ProcessGroup;
use super::transport::run_on_host;
use crate::tensor::{flatten, read, unflatten};
use crate::{Collective, Error, ReduceOp, Result};

/// These take float and int tensors, and those that only move data take bool tensors too. A result
/// keeps the input's device and element type. No gradient flows through them: a tracked tensor is
/// detached, with one warning for the group.
impl ProcessGroup {
    /// Combines all ranks' tensors, element by element.
    pub fn all_reduce<const D: usize, K: Basic>(
        &self,
        tensor: Tensor<D, K>,
        op: ReduceOp,
    ) -> Result<Tensor<D, K>> {
        let shape = tensor.shape();
        self.run(Collective::AllReduce(op), tensor, shape)
    }

    /// Gives every rank the tensor of `root`. The other ranks pass a tensor of the same shape.
    /// A trainable leaf comes back as a trainable leaf.
    pub fn broadcast<const D: usize, K: Basic>(
        &self,
        tensor: Tensor<D, K>,
        root: usize,
    ) -> Result<Tensor<D, K>> {
        let shape = tensor.shape();
        match as_float(&tensor).filter(Tensor::is_require_grad) {
            Some(leaf) => {
                let leaf = leaf.set_require_grad(false);
                let leaf = self.run(Collective::Broadcast { root }, leaf, shape)?;
                Ok(Tensor::from_dispatch(leaf.require_grad().into_dispatch()))
            }
            None => self.run(Collective::Broadcast { root }, tensor, shape),
        }
    }

    /// Every rank's tensor, by rank. They may differ in their first dimension.
    pub fn all_gather<const D: usize, K: Basic>(
        &self,
        tensor: Tensor<D, K>,
    ) -> Result<Vec<Tensor<D, K>>> {
        let own = tensor.shape();
        let rows = self.gather_rows(&own, true)?;
        let tallest = rows.iter().copied().max().unwrap_or(0);
        let (device, dtype) = (tensor.device(), tensor.dtype());
        let blank = |rows| Tensor::empty(with_rows(&own, rows), (&device, dtype));
        let padded = match own[0] {
            0 => blank(tallest),
            rows if rows < tallest => Tensor::cat(vec![tensor, blank(tallest - rows)], 0),
            _ => tensor,
        };
        let shape = with_rows(&own, tallest * rows.len());
        let all = self.run(Collective::AllGather, padded, shape)?;
        let part = |(rank, &rows): (usize, &usize)| take_rows(&all, rank * tallest, rows);
        Ok(rows.iter().enumerate().map(part).collect())
    }

    /// Combines all ranks' tensors and gives each rank its equal share of the rows.
    pub fn reduce_scatter<const D: usize, K: Basic>(
        &self,
        tensor: Tensor<D, K>,
        op: ReduceOp,
    ) -> Result<Tensor<D, K>> {
        let (shape, ranks) = (tensor.shape(), self.world_size());
        match shape.first() {
            Some(rows) if rows % ranks == 0 => {
                let part = with_rows(&shape, rows / ranks);
                self.run(Collective::ReduceScatter(op), tensor, part)
            }
            _ => self.report(Err(Error::Usage(format!(
                "rank {} cannot scatter the rows of {shape} among {ranks} ranks: pad them first",
                self.rank()
            )))),
        }
    }

    /// Every rank's number of rows, or 0 for a rank whose rows do not `count`.
    pub(crate) fn gather_rows(&self, shape: &Shape, count: bool) -> Result<Vec<usize>> {
        let Some((&rows, rest)) = shape.split_first() else {
            let message = format!("rank {} cannot gather a tensor of rank 0", self.rank());
            return self.report(Err(Error::Usage(message)));
        };
        self.align();
        let peers = self.host().labelled(format!("rows of shape {rest:?}"));
        let rows = peers.all_gather(&[if count { rows as u64 } else { 0 }])?;
        Ok(rows.into_iter().map(|rows| rows as usize).collect())
    }

    /// Floats go through the transport, and the rest through host memory.
    fn run<const D: usize, K: Basic>(
        &self,
        call: Collective,
        tensor: Tensor<D, K>,
        result_shape: Shape,
    ) -> Result<Tensor<D, K>> {
        let label = format!("tensor of shape {}", tensor.shape());
        let (device, dtype) = (tensor.device(), tensor.dtype());
        self.align();
        self.report((|| {
            if let Some(float) = as_float(&tensor) {
                drop(tensor);
                let flat = flatten(self.detach(float));
                let flat = self.transport().start(&label, flat, call).wait()?;
                let result: Tensor<D> = unflatten(flat, result_shape, &device);
                return Ok(Tensor::from_dispatch(result.into_dispatch()));
            }
            let mut data = read(tensor)?;
            if dtype.is_bool()
                && matches!(call, Collective::Broadcast { .. } | Collective::AllGather)
            {
                data = data.convert_dtype(DType::U8);
            }
            let data = run_on_host(&self.host().labelled(label), data, call)?;
            let (bytes, _, sent_as) = data.into_parts();
            let data = TensorData::from_bytes(bytes, result_shape, sent_as);
            Ok(Tensor::from_data(data, (&device, dtype)))
        })())
    }
}

fn as_float<const D: usize, K: Basic>(tensor: &Tensor<D, K>) -> Option<Tensor<D>> {
    let is_float = tensor.dtype().is_float();
    is_float.then(|| Tensor::from_dispatch(tensor.clone().into_dispatch()))
}

pub(crate) fn with_rows(shape: &Shape, rows: usize) -> Shape {
    let mut shape = shape.clone();
    shape[0] = rows;
    shape
}

pub(crate) fn take_rows<const D: usize, K: Basic>(
    tensor: &Tensor<D, K>,
    start: usize,
    rows: usize,
) -> Tensor<D, K> {
    tensor.clone().slice_dim(0, start..start + rows)
}
