//! Tells whether two batches are the same. They are opaque, so the model has to run on them.

use std::any::Any;

use burn::optim::GradientsParams;
use burn::train::{InferenceStep, LearnerModel, TrainStep};

use crate::params::{Inventory, Model, Versions};
use crate::tensor::Sketch;
use crate::{CurrentBatch, ProcessGroup, Result};

/// What the batch does to batch norm's statistics. Forward alone shows that, if the model's two
/// steps take the same type.
pub(super) fn by_batch_norm<M: LearnerModel>(
    group: &ProcessGroup,
    model: &M,
    load: impl FnOnce() -> Option<<M as TrainStep>::Input>,
) -> Result<Sketch> {
    of(group, model, load, |input| {
        let mut input = Some(input);
        let same_type = (&mut input as &mut dyn Any).downcast_mut();
        if let Some(input) = same_type.and_then(Option::take) {
            InferenceStep::step(model, input);
        }
        input.map_or_else(GradientsParams::new, |it| TrainStep::step(model, it).grads)
    })
}

pub(super) fn by_gradients<M: LearnerModel>(
    group: &ProcessGroup,
    model: &M,
    load: impl FnOnce() -> Option<<M as TrainStep>::Input>,
) -> Result<Sketch> {
    of(group, model, load, |it| TrainStep::step(model, it).grads)
}

/// Every rank draws the same random numbers meanwhile, and the model is left as it was.
fn of<M: LearnerModel, I>(
    group: &ProcessGroup,
    model: &M,
    load: impl FnOnce() -> Option<I>,
    run: impl FnOnce(I) -> GradientsParams,
) -> Result<Sketch> {
    let before = Inventory::of(model)?;
    group.device().seed(0);
    let Some(input) = load() else {
        return Ok(Sketch::default());
    };
    let mut gradients = CurrentBatch::during(0.0, || run(input));
    let after = Inventory::of(model)?;
    // Clones of a model share batch norm's statistics.
    Model::new(&mut model.clone()).restore_buffers(&before, |_| true);

    let changes = Versions::of(&after)?.since(&Versions::of(&before)?);
    let mut traces = Vec::new();
    for (index, (old, new)) in before.entries.iter().zip(&after.entries).enumerate() {
        if let Some(gradient) = new.tensor.remove_gradient(&mut gradients, new.id) {
            traces.push(gradient);
        } else if changes.contains(index) && new.dtype.is_float() && old.shape == new.shape {
            traces.push(new.tensor.flat() - old.tensor.flat());
        }
    }
    Sketch::of(traces)
}
