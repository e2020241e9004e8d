//! Training state as named parts, each of which is a [`Record`].

mod carrier;
mod custom_loop;
mod default_device;
mod model;
mod names;
mod optimizer;
mod own_state;
mod record;
mod second_stepper;
mod shards;
mod snapshot;
mod training_state;

use std::collections::BTreeMap;
use std::fmt::Display;

pub(super) use carrier::state_of;
pub(crate) use custom_loop::CustomLoop;
pub(crate) use model::save_model;
#[cfg(feature = "train")]
pub(crate) use model::{load_model, pieces};
pub(crate) use names::SharedNames;
#[cfg(feature = "train")]
pub(crate) use optimizer::{load_optimizer, load_scheduler, scheduler_record};
pub(super) use record::LazyRecord;
pub(crate) use record::Record;
pub(super) use record::failure;
pub(crate) use second_stepper::SecondStepper;
pub(crate) use shards::{load_owned, save_owned};
pub(super) use snapshot::{HOOKS, PROGRESS, Snapshot};
#[cfg(feature = "train")]
pub(crate) use training_state::load_module_optimizer;
pub use training_state::{ModuleState, StateKind, TrainingState};

use crate::step::Stepper;
use crate::strategy::sharded::Shards;
use crate::{Error, Result};

/// The names that Burn's Learner gives its three files.
pub(crate) const MODEL: &str = "model";
pub(crate) const OPTIMIZER: &str = "optim";
pub(crate) const SCHEDULER: &str = "scheduler";
/// Where a Learner's run stands.
pub(crate) const LEARNER: &str = "learner";

/// Takes a part's name and a piece of it. Large parts come in several, so that a rank which only
/// sends them on never holds a whole copy.
pub(crate) type Sink<'a> = dyn FnMut(&str, Record) -> Result<()> + 'a;

/// All of a rank's training state that the stepper does not hold.
pub(crate) trait Saveable {
    fn save(&mut self, sink: &mut Sink) -> Result<()>;
    /// Takes its own out of `parts`.
    fn load(&mut self, parts: &mut Parts) -> Result<()>;
    /// This rank's share, if the model is sharded. The two methods above leave it out.
    fn shards(&mut self) -> Option<&mut Shards>;
}

/// The state that is equal on all ranks.
#[derive(Default)]
pub(crate) struct Parts(pub(super) BTreeMap<String, Record>);

impl Parts {
    /// Passes the parts of `stepper` and `state` to `sink`.
    pub(crate) fn stream(
        stepper: &Stepper,
        state: &mut dyn Saveable,
        sink: &mut Sink,
    ) -> Result<()> {
        state.save(sink)?;
        snapshot::save(stepper, sink)
    }

    pub(crate) fn load_into(
        mut self,
        stepper: &mut Stepper,
        state: &mut dyn Saveable,
    ) -> Result<()> {
        let snapshot = snapshot::take(&mut self)?;
        state.load(&mut self)?;
        if let Some(part) = self.0.keys().next() {
            return Err(Error::State(format!(
                "the saved state has the part `{part}`, and this program has nothing to load it \
                 into: {SAME_LIST}"
            )));
        }
        if let Some((snapshot, hooks)) = snapshot {
            snapshot.load_into(stepper, hooks);
        }
        Ok(())
    }

    pub(crate) fn add(&mut self, part: &str, piece: Record) {
        self.0.entry(part.into()).or_default().append(piece);
    }

    pub(crate) fn take(&mut self, part: &str) -> Result<Record> {
        self.take_if_present(part).ok_or_else(|| {
            Error::State(format!("the saved state has no part `{part}`: {SAME_LIST}"))
        })
    }

    pub(crate) fn take_if_present(&mut self, part: &str) -> Option<Record> {
        self.0.remove(part)
    }
}

const SAME_LIST: &str =
    "run the same program, and pass the same list of state to `resume`, `save` and `recover`";

/// For `map_err`: says which `part` of the state failed.
pub(crate) fn about<E: Display>(part: &str) -> impl FnOnce(E) -> Error {
    move |error| Error::State(format!("cannot save or load the {part}: {error}"))
}
