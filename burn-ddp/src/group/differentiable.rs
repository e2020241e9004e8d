//! Collectives that gradients flow through.

use std::sync::Arc;

use burn::prelude::*;
use burn::tensor::DType;

use super::ProcessGroup;
use super::collectives::{flatten, like, take_rows, with_rows};
use crate::decorator::record;
use crate::reducer::Step;
use crate::transport::host::Collective;
use crate::{ReduceOp, Result, support::warn};

/// The loss of the whole group is the weighted mean of the ranks' losses, and these give its
/// gradient. Every rank's backward must reach the result. A rank that only replays a batch at
/// weight zero adds nothing. Burn has no higher-order gradients.
impl ProcessGroup {
    /// The sum of all ranks' tensors.
    pub fn all_reduce_with_grad<const D: usize>(&self, tensor: Tensor<D>) -> Result<Tensor<D>> {
        let (shape, device) = (tensor.shape(), tensor.device());
        let step = self.current_step();
        let weight = step.as_ref().map_or(1.0, |step| step.weight());
        let input = flatten(tensor);
        let label = format!("differentiable sum of shape {shape}");

        // Held only if it must be, since a tensor that is held cannot be reduced in place.
        let tracked = input.is_tracked().then(|| input.clone());
        let own = input.without_autodiff();
        let own = if weight > 0.0 { own } else { own.zeros_like() };
        let sum = like(self.sum(step.as_deref(), &label, own)?, shape, &device);
        let Some(input) = tracked else {
            return Ok(sum);
        };

        let expected = step.as_ref().map(Step::expect_collective);
        let (number, anchor) = expected.unwrap_or_else(|| (0, input.clone()));
        // With the number, ranks that reach two of one shape in different orders get an error.
        let label = format!("{label}, number {number} of its step");
        let step = step.as_ref().map(Arc::downgrade).unwrap_or_default();
        let group = self.clone();
        Ok(record(sum, (input, anchor), move |node| {
            let gradient = node.take_gradient();
            let unknown = gradient.zeros_like().add_scalar(f32::NAN);
            let step = step.upgrade();
            let sum = || group.sum_gradients(step.as_deref(), &label, gradient, weight);
            // Backward cannot return an error: the step keeps it, and else the next call does.
            let sum = match &step {
                Some(step) => step.run_collective(node.gradients(), sum),
                None => sum().inspect_err(|error| warn(&error.to_string())).ok(),
            };
            node.pass_on(sum.unwrap_or(unknown));
        }))
    }

    /// Every rank's tensor, by rank. They may differ in their first dimension. A rank that only
    /// replays a batch sees its own rows; for the others it has none.
    pub fn all_gather_with_grad<const D: usize>(
        &self,
        tensor: Tensor<D>,
    ) -> Result<Vec<Tensor<D>>> {
        let shape = tensor.shape();
        let has_data = self.current_step().is_none_or(|step| step.weight() > 0.0);
        let rows = self.gather_rows(&shape, has_data)?;
        let start = |rank: usize| rows[..rank].iter().sum::<usize>();
        let own = self.rank();

        let options = (&tensor.device(), tensor.dtype());
        let zeros = |rows| Tensor::zeros(with_rows(&shape, rows), options);
        let before = zeros(start(own));
        let after = zeros(start(rows.len()) - start(own + 1));
        let padded = Tensor::cat(vec![before, take_rows(&tensor, 0, rows[own]), after], 0);
        // `cat` drops the history of a part with no rows, but this rank's backward must still
        // come by here when the others' do.
        let padded = match rows[own] {
            0 => padded + tensor.clone().sum().mul_scalar(0.0).unsqueeze(),
            _ => padded,
        };
        let all = self.all_reduce_with_grad(padded)?;

        let part = |rank: usize| take_rows(&all, start(rank), rows[rank]);
        let mut parts: Vec<_> = (0..rows.len()).map(part).collect();
        if !has_data {
            // Tied to the sum, so that this rank's backward reaches it as the others' do.
            parts[own] = tensor + all.sum().mul_scalar(0.0).unsqueeze();
        }
        Ok(parts)
    }

    /// The reducer will scale this rank's gradients by `weight`, so divide that out beforehand.
    fn sum_gradients(
        &self,
        step: Option<&Step>,
        label: &str,
        gradient: Tensor<1>,
        weight: f64,
    ) -> Result<Tensor<1>> {
        let dtype = gradient.dtype();
        let wide = gradient.cast(if dtype == DType::F64 {
            dtype
        } else {
            DType::F32
        });
        let own = if weight > 0.0 {
            wide * weight
        } else {
            wide.zeros_like()
        };
        let label = format!("gradient of {label}");
        let sum = self.sum(step, &label, own)?;
        Ok(if weight > 0.0 { sum / weight } else { sum }.cast(dtype))
    }

    /// Inside a step, which checks its calls at its end, this does not wait for a GPU.
    fn sum(&self, step: Option<&Step>, label: &str, tensor: Tensor<1>) -> Result<Tensor<1>> {
        let call = Collective::AllReduce(ReduceOp::Sum);
        let pending = match step {
            Some(step) => {
                if self.transport.device_queue().is_some() {
                    step.check_at_end(self);
                    // Nobody waits for this. If a rank has skipped the call, it ends the generation,
                    // and with it a kernel that the step might wait for until the time-out.
                    drop(self.peers.labelled(label).start_barrier());
                }
                self.enqueue(label, tensor, call)
            }
            None => call.start(&*self.transport, label, tensor),
        };
        self.report(pending.wait())
    }
}
