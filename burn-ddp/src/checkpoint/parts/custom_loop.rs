//! A custom loop's model and list of state, as parts.

use std::collections::HashMap;

use burn::prelude::*;

use super::model::{Translation, load_model, save_model, set_trainable, trainable_flags};
use super::optimizer::{save_optimizer, scheduler_record};
use super::own_state::{hides_an_optimizer, shows_an_optimizer, translate_copies};
use super::shards::{add_trainable_flags, take_trainable_flags};
use super::training_state::{AnyModule, Kind, load_module_optimizer, load_module_scheduler};
use super::{MODEL, OPTIMIZER, Parts, Record, SCHEDULER, Saveable, SharedNames, Sink};
use crate::params::{list, replace_ids};
use crate::strategy::sharded::Shards;
use crate::support::warn;
use crate::{Error, Result, TrainingState, digest};

const TRAINABLE: &str = "trainable";
/// Starts the names of the parts that the user's own types make.
pub(super) const OWN: &str = "state";

pub(crate) struct CustomLoop<'a, 'b, M> {
    pub(crate) model: &'a mut M,
    pub(crate) state: &'a mut [&'b mut dyn TrainingState],
    pub(crate) names: &'a SharedNames,
    pub(crate) shards: Option<&'a mut Shards>,
}

impl<M> CustomLoop<'_, '_, M> {
    /// By place in the list: `optim`, `optim2`, `state` and so on.
    fn part_names(&mut self) -> Vec<String> {
        let mut counts = HashMap::new();
        let name = |state: &mut &mut dyn TrainingState| {
            let kind = match state.burn_ddp_kind().0 {
                Kind::Bytes(name) => name,
                Kind::Module(_) => "module",
                Kind::Optimizer(_) => OPTIMIZER,
                Kind::Scheduler(_) => SCHEDULER,
            };
            match *counts
                .entry(kind)
                .and_modify(|count| *count += 1)
                .or_insert(1)
            {
                1 => kind.to_owned(),
                count => format!("{kind}{count}"),
            }
        };
        self.state.iter_mut().map(name).collect()
    }
}

/// Burn's clones share their running statistics, so loading `module` could write into `model`.
fn load_beside<M: Module>(
    model: &M,
    module: &mut dyn AnyModule,
    record: Record,
) -> Result<Translation> {
    let before = digest(model)?;
    let translation = module.load_from(record)?;
    match digest(model)? == before {
        true => Ok(translation),
        false => Err(Error::State(
            "a `ModuleState` shares its running statistics with the model, and the saved one did \
             not: make it with `model.valid()`, and not with `clone`"
                .into(),
        )),
    }
}

impl<M: Module> Saveable for CustomLoop<'_, '_, M> {
    fn save(&mut self, sink: &mut Sink) -> Result<()> {
        save_model(self.model, MODEL, sink)?;
        let mut flags = trainable_flags(self.model);
        (self.shards.iter()).for_each(|shards| add_trainable_flags(shards, &mut flags));
        sink(TRAINABLE, Record::of_value(&flags)?)?;
        self.names.update(self.model);
        for (part, state) in self.part_names().iter().zip(&mut *self.state) {
            match state.burn_ddp_kind().0 {
                Kind::Bytes(_) => sink(part, Record::of_bytes(state.save()?)),
                Kind::Module(module) => module.save_as(part, sink),
                Kind::Optimizer(it) => save_optimizer(it, &list(self.model), part, sink),
                Kind::Scheduler(it) => sink(part, scheduler_record(it.to_record())?),
            }?;
        }
        Ok(())
    }

    fn load(&mut self, parts: &mut Parts) -> Result<()> {
        let names = self.part_names();
        let records = names.iter().map(|part| parts.take(part));
        let records = records.collect::<Result<Vec<_>>>()?;
        let mut flags: Vec<bool> = parts.take(TRAINABLE)?.into_value()?;
        let mut model_ids = load_model(self.model, parts.take(MODEL)?)?;
        let shards = self.shards.as_deref_mut();
        let shards_differed = shards.is_some_and(|it| take_trainable_flags(it, &mut flags));
        if shards_differed || !trainable_flags(self.model).starts_with(&flags) {
            warn("the saved model has other parameters frozen, and this one now follows it");
            *self.model = set_trainable(self.model.clone(), flags);
        }
        if needs_the_saved_ids(&names, &records, &model_ids) {
            warn(
                "the model takes on the saved parameter ids, for an optimizer that may be inside \
                 your own state, so groups that were chosen by id no longer match. To avoid that, \
                 save and load the optimizer by its `TrainingState`, or use `with_stable_ids`",
            );
            let saved_ids = model_ids.iter().map(|(saved, own)| (*own, (*saved).into()));
            *self.model = replace_ids(self.model.clone(), &saved_ids.collect());
            model_ids = model_ids.keys().map(|id| (*id, (*id).into())).collect();
        }
        self.names.update(self.model);

        let mut translation = model_ids.clone();
        let mut optimizers = Vec::new();
        for (index, (state, record)) in self.state.iter_mut().zip(records).enumerate() {
            match state.burn_ddp_kind().0 {
                Kind::Bytes(_) => {
                    let mut bytes = record.into_bytes()?;
                    translate_copies(&mut bytes, &model_ids);
                    state.load(bytes)?;
                }
                Kind::Module(module) => {
                    // A copy may have been saved with the ids of its original, which keeps them.
                    for (saved, own) in load_beside(self.model, module, record)? {
                        translation.entry(saved).or_insert(own);
                    }
                }
                Kind::Optimizer(_) => optimizers.push((index, record)),
                Kind::Scheduler(it) => load_module_scheduler(it, record)?,
            }
        }
        // Last, because they may have state for the other modules too.
        for (index, record) in optimizers {
            if let Kind::Optimizer(optimizer) = self.state[index].burn_ddp_kind().0 {
                load_module_optimizer(optimizer, record, &translation)?;
            }
        }
        Ok(())
    }

    fn shards(&mut self) -> Option<&mut Shards> {
        self.shards.as_deref_mut()
    }
}

/// A type of the user's may load an optimizer straight from Burn's record, even a compressed one.
/// That works only if the model takes on the saved ids, as it would in plain Burn.
fn needs_the_saved_ids(parts: &[String], records: &[Record], ids: &Translation) -> bool {
    let own = parts.iter().zip(records).filter(|it| it.0.starts_with(OWN));
    let own = Vec::from_iter(own.filter_map(|(_, record)| record.as_bytes()));
    let has_seen_one =
        parts.iter().any(|part| part == OPTIMIZER) || own.iter().any(|it| shows_an_optimizer(it));
    let ids_differ = ids.iter().any(|(saved, own)| *saved != own.val());
    own.iter().any(|it| hides_an_optimizer(it, ids))
        || ids_differ && !own.is_empty() && !has_seen_one
}
