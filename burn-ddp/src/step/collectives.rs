//! The calls on a [`ProcessGroup`] that depend on the step under way.

use burn::prelude::*;

use super::ActiveMicroBatch;
use super::micro_batch::MicroBatch;
use crate::comm::{take_rows, with_rows};
use crate::support::warn;
use crate::tape::{Backward, record_function};
use crate::tensor::{flatten, unflatten, widened};
use crate::{Collective, ProcessGroup, ReduceOp, Result};

impl ProcessGroup {
    /// Waits until every rank has made this call, and its GPU has run the collectives of the steps
    /// before it. So a rank may exit right afterwards.
    pub fn barrier(&self) -> Result<()> {
        self.align();
        if ActiveMicroBatch::find(self).is_none() {
            self.queue().synchronize()?;
        }
        Ok(self.host().barrier()?)
    }
}

/// The loss of the whole group is the weighted mean of the ranks' losses, and these give its
/// gradient. Every rank's backward must reach the result. A rank that only replays a batch at
/// weight zero adds nothing. Burn has no higher-order gradients.
impl ProcessGroup {
    /// The sum of all ranks' tensors.
    pub fn all_reduce_with_grad<const D: usize>(&self, tensor: Tensor<D>) -> Result<Tensor<D>> {
        let (shape, device) = (tensor.shape(), tensor.device());
        let active = ActiveMicroBatch::find(self);
        let weight = active.as_ref().map_or(1.0, |active| active.weight);
        self.align();
        let input = flatten(tensor);
        let label = format!("differentiable sum of shape {shape}");

        // Held only if it must be, since a tensor that is held cannot be reduced in place.
        let tracked = input.is_tracked().then(|| input.clone());
        let own = input.without_autodiff();
        let own = if weight > 0.0 { own } else { own.zeros_like() };
        if let Some(active) = active.as_ref().filter(|_| self.queue().is_on_device()) {
            active.check_at_end(self);
        }
        let output = unflatten(sum(self, &label, own, active.is_some())?, shape, &device);
        let Some(input) = tracked else {
            return Ok(output);
        };

        let group = self.clone();
        let backward = move |own: Tensor<1>, number, in_step: Option<(&mut _, &mut Backward)>| {
            // With the number, ranks that reach two of one shape in different orders get an error.
            let label = format!("gradient of {label}, number {number} of its step");
            let (unknown, dtype) = (own.zeros_like().add_scalar(f32::NAN), own.dtype());
            let is_in_step = in_step.is_some();
            group.align();
            // The step will multiply this rank's gradients by `weight`, so that is divided out.
            let sum = || {
                let wide = own.cast(widened(dtype));
                let own = match weight > 0.0 {
                    true => wide * weight,
                    false => wide.zeros_like(),
                };
                let sum = sum(&group, &label, own, is_in_step)?;
                Ok(if weight > 0.0 { sum / weight } else { sum }.cast(dtype))
            };
            // Backward cannot return an error: the step keeps it, or else the next call gives it.
            let sum = match in_step {
                Some((listener, backward)) => MicroBatch::run_collective(listener, backward, sum),
                None => sum().inspect_err(|error| warn(&error.to_string())).ok(),
            };
            sum.unwrap_or(unknown)
        };
        Ok(match active {
            Some(active) => active.taps.record_collective(input, output, backward),
            None => record_function(input, output, move |gradient| backward(gradient, 0, None)),
        })
    }

    /// Every rank's tensor, by rank. They may differ in their first dimension. A rank that only
    /// replays a batch sees its own rows; for the others it has none.
    pub fn all_gather_with_grad<const D: usize>(
        &self,
        tensor: Tensor<D>,
    ) -> Result<Vec<Tensor<D>>> {
        let shape = tensor.shape();
        let active = ActiveMicroBatch::find(self);
        let has_data = active.is_none_or(|active| active.weight > 0.0);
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
}

/// Inside a step, which checks its calls at its end, this does not wait for a GPU.
fn sum(group: &ProcessGroup, label: &str, tensor: Tensor<1>, in_step: bool) -> Result<Tensor<1>> {
    let call = Collective::AllReduce(ReduceOp::Sum);
    let pending = if in_step && group.queue().is_on_device() {
        // Nobody waits for this. If a rank has skipped the call, the barrier fails and ends the
        // generation, and with it a kernel that the step might wait for until the time-out.
        drop(group.host().labelled(label).start_barrier());
        group.queue().enqueue(label, tensor, call)
    } else {
        group.transport().start(label, tensor, call)
    };
    group.report(pending.wait())
}
