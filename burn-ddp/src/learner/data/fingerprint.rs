//! Sums a batch up in a few numbers. Batches are opaque, so the model has to run on them.
//!
//! All ranks draw the same random numbers meanwhile, and the model is left as it was.

use std::any::{Any, TypeId};

use burn::prelude::*;
use burn::train::{InferenceStep, LearnerModel, TrainStep};

use crate::learner::outputs::Courier;
use crate::params::{Inventory, Model};
use crate::support::mix;
use crate::tensor::Sketch;
use crate::{CurrentBatch, ProcessGroup, Result};

/// So many values of the last layers' gradients tell enough.
const GRADIENT_VALUES: usize = 1 << 18;

type Input<M> = <M as TrainStep>::Input;

/// Whether [`by_targets`] works: the model validates on the type that it trains on, and gives one
/// of Burn's own outputs.
pub(super) fn shows_targets<M: LearnerModel>() -> bool {
    TypeId::of::<Input<M>>() == TypeId::of::<<M as InferenceStep>::Input>()
        && Courier::<<M as InferenceStep>::Output>::built_in().is_some()
}

/// By how often each target is in the batch. Neither `model` nor the batch has autodiff.
pub(super) fn by_targets<M: LearnerModel>(
    group: &ProcessGroup,
    model: &M,
    load: impl FnOnce() -> Option<Input<M>>,
) -> Result<Sketch> {
    group.device().seed(0);
    let mut input = load();
    let input = (&mut input as &mut dyn Any).downcast_mut();
    let (Some(input), Some(courier)) = (input.and_then(Option::take), Courier::built_in()) else {
        return Ok(Sketch::default());
    };
    let output = CurrentBatch::during(0.0, || InferenceStep::step(model, input));
    // Each of Burn's outputs has its targets third.
    let Some(targets) = courier.pack(&output)?.into_iter().nth(2) else {
        return Ok(Sketch::default());
    };
    let rows = targets.shape().first().map_or(1, |rows| (*rows).max(1));
    let (columns, is_label) = (
        (targets.num_elements() / rows).max(1),
        !targets.dtype().is_float(),
    );
    let terms = targets.iter::<f64>().enumerate().map(|(index, value)| {
        let column = (index % columns) as u64;
        match is_label {
            true => (mix(&[column, value as u64]), 1.0 / rows as f64),
            false => (column, value / rows as f64),
        }
    });
    Ok(Sketch::of_terms(terms))
}

pub(super) fn by_gradients<M: LearnerModel>(
    group: &ProcessGroup,
    model: &M,
    load: impl FnOnce() -> Option<Input<M>>,
) -> Result<Sketch> {
    let before = Inventory::of(model)?;
    group.device().seed(0);
    let Some(input) = load() else {
        return Ok(Sketch::default());
    };
    let mut gradients = CurrentBatch::during(0.0, || TrainStep::step(model, input).grads);
    // Clones of a model share batch norm's statistics.
    Model::new(&mut model.clone()).restore_buffers(&before, |_| true);

    let last_first = before
        .entries
        .iter()
        .rev()
        .filter(|it| it.trainable && it.len() > 0);
    let found = last_first.filter_map(|it| it.tensor.remove_gradient(&mut gradients, it.id));
    Sketch::of(found.scan(GRADIENT_VALUES, |room, gradient: Tensor<1>| {
        let len = gradient.dims()[0].min(*room);
        *room -= len;
        (len > 0).then(|| gradient.narrow(0, 0, len))
    }))
}
