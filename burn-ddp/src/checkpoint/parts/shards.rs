//! A sharded parameter as pieces of the model's and the optimizer's records.

use super::model::Translation;
use super::training_state::load_module_optimizer;
use super::{MODEL, OPTIMIZER, Parts, Record, about, state_of};
use crate::Result;
use crate::strategy::sharded::{Owned, Shards};

/// Adds parameter number `index` to `parts`, if this rank owns it.
pub(crate) fn save_owned(shards: &Shards, index: usize, parts: &mut Parts) -> Result<()> {
    let (param, Some(owned)) = (&shards.params[index], &shards.owned[index]) else {
        return Ok(());
    };
    let mut model = Record::default();
    for place in &param.places {
        let data = param.form.save(owned.value.clone())?;
        (model.tensors).insert(place.path.clone(), (Some(param.id.val()), data));
    }
    parts.add(MODEL, model);
    parts.add(
        OPTIMIZER,
        Record::of_optimizer(owned.optimizer.to_record())?,
    );
    Ok(())
}

/// Takes parameter number `index` out of `parts`, and makes it this rank's.
pub(crate) fn load_owned(shards: &mut Shards, index: usize, parts: &mut Parts) -> Result<()> {
    let (param, path) = (&shards.params[index], shards.params[index].path());
    let mut take = |part: &str, wanted: &dyn Fn(&str) -> bool| {
        (parts.0.get_mut(part)).map_or_else(Record::default, |it| it.take(wanted))
    };
    let mut clones = take(MODEL, &|name| param.places.iter().any(|it| it.path == name));
    let Some((saved_id, data)) = clones.tensors.remove(path) else {
        return Err(about("model")(format!("the saved one has no `{path}`")));
    };
    if (data.shape(), data.dtype()) != (&param.saved_shape, param.dtype) {
        let (own, saved) = (param.saved_shape.as_slice(), data.shape().as_slice());
        return Err(about("model")(format!(
            "`{path}` is {own:?} of {} here, and {saved:?} of {} in the saved one",
            param.dtype.name(),
            data.dtype().name()
        )));
    }
    let mut optimizer = shards.blank.clone();
    let translation = Translation::from_iter(saved_id.map(|saved| (saved, param.id)));
    let state = take(OPTIMIZER, &state_of(saved_id));
    load_module_optimizer(&mut optimizer, state, &translation)?;
    let value = param.form.load(data);
    shards.owned[index] = Some(Owned { value, optimizer });
    Ok(())
}

/// Each place of a sharded parameter among the model's floats, in order, with its number.
fn floats(shards: &Shards) -> Vec<(usize, usize)> {
    let params = shards.params.iter().enumerate();
    let places = params.flat_map(|(index, it)| it.places.iter().map(move |it| (it.float, index)));
    let mut places = Vec::from_iter(places);
    places.sort_unstable();
    places
}

/// Makes the `flags` of what every rank holds those of the whole model.
pub(super) fn add_trainable_flags(shards: &Shards, flags: &mut Vec<bool>) {
    for (float, index) in floats(shards) {
        flags.insert(float.min(flags.len()), shards.params[index].trainable);
    }
}

/// The inverse of [`add_trainable_flags`]. Returns whether `shards` had other flags.
pub(super) fn take_trainable_flags(shards: &mut Shards, flags: &mut Vec<bool>) -> bool {
    let before = Vec::from_iter(shards.params.iter().map(|it| it.trainable));
    let mut own = before.clone();
    for (float, index) in floats(shards).into_iter().rev() {
        own[index] = if float < flags.len() {
            flags.remove(float)
        } else {
            own[index]
        };
    }
    shards.set_trainable(own.iter().copied());
    own != before
}
