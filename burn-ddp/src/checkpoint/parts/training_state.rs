//! What a custom loop keeps besides its model.

use burn::lr_scheduler::module_lr_scheduler::ModuleLrScheduler;
use burn::optim::ModuleOptimizer;
use burn::prelude::*;
use burn::tensor::Bytes;

use super::custom_loop::OWN;
use super::model::{Translation, load_model, save_model};
use super::names::{add_names, take_translation};
use super::optimizer::{load_optimizer, load_scheduler, scheduler_record};
use super::{Record, Sink};
use crate::comm::{decode, encode};
use crate::{Position, Result};

/// Something besides the model that [`Ddp::save`](crate::Ddp::save) writes and
/// [`Ddp::recover`](crate::Ddp::recover) hands from rank to rank. It must be equal on ranks that
/// have taken the same number of steps.
pub trait TrainingState {
    /// The state, as bytes.
    fn save(&self) -> Result<Vec<u8>>;

    /// Takes on the state that another rank, or an earlier run, saved.
    fn load(&mut self, bytes: Vec<u8>) -> Result<()>;

    #[doc(hidden)]
    fn burn_ddp_kind(&mut self) -> StateKind<'_> {
        StateKind(Kind::Bytes(OWN))
    }
}

/// Lets our own kinds of state travel tensor by tensor, and not as one block of bytes.
#[doc(hidden)]
pub struct StateKind<'a>(pub(super) Kind<'a>);

pub(super) enum Kind<'a> {
    /// With the name of its part.
    Bytes(&'static str),
    Module(&'a mut dyn AnyModule),
    Optimizer(&'a mut ModuleOptimizer),
    Scheduler(&'a mut ModuleLrScheduler),
}

pub(super) trait AnyModule {
    fn save_as(&self, part: &str, sink: &mut Sink) -> Result<()>;
    fn load_from(&mut self, record: Record) -> Result<Translation>;
}

/// Makes any other module a [`TrainingState`]: an average of the weights, or a GAN's second model.
#[derive(Clone, Debug)]
pub struct ModuleState<M>(pub M);

impl<M: Module> AnyModule for ModuleState<M> {
    fn save_as(&self, part: &str, sink: &mut Sink) -> Result<()> {
        save_model(&self.0, part, sink)
    }

    fn load_from(&mut self, record: Record) -> Result<Translation> {
        load_model(&mut self.0, record)
    }
}

impl<M: Module> TrainingState for ModuleState<M> {
    fn save(&self) -> Result<Vec<u8>> {
        let mut whole = Record::default();
        self.save_as("", &mut |_, piece| {
            whole.append(piece);
            Ok(())
        })?;
        pack(whole)
    }

    fn load(&mut self, bytes: Vec<u8>) -> Result<()> {
        self.load_from(unpack(bytes)?).map(drop)
    }

    fn burn_ddp_kind(&mut self) -> StateKind<'_> {
        StateKind(Kind::Module(self))
    }
}

/// While a [`Ddp`](crate::Ddp) lives, state from another rank or run is matched to its model's
/// parameters, whatever their ids.
impl TrainingState for ModuleOptimizer {
    fn save(&self) -> Result<Vec<u8>> {
        let mut record = Record::of_optimizer(self.to_record())?;
        add_names(&mut record);
        pack(record)
    }

    fn load(&mut self, bytes: Vec<u8>) -> Result<()> {
        let mut record = unpack(bytes)?;
        let translation = take_translation(&mut record)?;
        load_module_optimizer(self, record, &translation)
    }

    fn burn_ddp_kind(&mut self) -> StateKind<'_> {
        StateKind(Kind::Optimizer(self))
    }
}

pub(crate) fn load_module_optimizer(
    optimizer: &mut ModuleOptimizer,
    record: Record,
    translation: &Translation,
) -> Result<()> {
    let load = |it: &mut ModuleOptimizer, record| *it = it.clone().load_record(record);
    load_optimizer(
        optimizer,
        record,
        translation,
        load,
        |it| Ok(it.to_record()),
    )
}

impl TrainingState for ModuleLrScheduler {
    fn save(&self) -> Result<Vec<u8>> {
        pack(scheduler_record(self.to_record())?)
    }

    fn load(&mut self, bytes: Vec<u8>) -> Result<()> {
        load_module_scheduler(self, unpack(bytes)?)
    }

    fn burn_ddp_kind(&mut self) -> StateKind<'_> {
        StateKind(Kind::Scheduler(self))
    }
}

pub(super) fn load_module_scheduler(
    scheduler: &mut ModuleLrScheduler,
    record: Record,
) -> Result<()> {
    load_scheduler(record, |record| {
        *scheduler = scheduler.clone().load_record(record);
        Ok(scheduler.to_record())
    })
}

impl TrainingState for Position {
    fn save(&self) -> Result<Vec<u8>> {
        encode(self)
    }

    fn load(&mut self, bytes: Vec<u8>) -> Result<()> {
        decode(&bytes).map(|position| *self = position)
    }

    fn burn_ddp_kind(&mut self) -> StateKind<'_> {
        StateKind(Kind::Bytes("position"))
    }
}

fn pack(record: Record) -> Result<Vec<u8>> {
    Ok(record
        .pack()?
        .try_into_vec()
        .unwrap_or_else(|bytes| bytes.to_vec()))
}

fn unpack(bytes: Vec<u8>) -> Result<Record> {
    Record::unpack(Bytes::from_bytes_vec(bytes))
}
