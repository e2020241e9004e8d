//! Each large parameter lives on its *owner*, with its gradient and its optimizer's state.
//!
//! Parameters are never cut, so an optimizer that looks at a whole tensor works as in one process.
//! One with several owners is updated by each, from the same bits: that is all there is to second
//! copies and to sharding within hosts. Small parameters and buffers stay replicated, and the
//! stepper sees only those, through a [`Skeleton`].

mod audit;
mod catcher;
mod gathered;
mod lora;
mod modify;
mod ownership;
mod param;
mod pass;
mod schedule;
mod sequencer;
mod split;
mod step;
mod survey;
mod transfers;

use std::sync::Arc;

use burn::lr_scheduler::module_lr_scheduler::ModuleLearningRate;
use burn::optim::{ModuleOptimizer, SgdConfig};
use burn::prelude::*;

pub(crate) use audit::{digest, whole_model};
pub(crate) use catcher::second_backward;
#[cfg(feature = "train")]
pub(crate) use gathered::with_stand_ins;
pub(crate) use modify::modify;
pub(crate) use ownership::Ownership;
pub(crate) use param::ShardedParam;
pub(crate) use pass::lend;
pub(crate) use split::split;
pub(crate) use step::{StepSettings, step};

use crate::params::{Hidden, Skeleton, retie};
use crate::step::{ShardedGradients, check_weights};
use crate::tape::Ladder;
use crate::{DdpConfig, Error, ProcessGroup, Result, Shard};
use catcher::Purpose;
use lora::Adapters;
use schedule::Schedule;
use transfers::Kept;

/// One rank's share of a model. Under [`Shard::None`] it has no parameters.
pub(crate) struct Shards {
    pub(crate) group: ProcessGroup,
    config: DdpConfig,
    pub(crate) params: Arc<[ShardedParam]>,
    pub(crate) hidden: Hidden,
    /// By parameter. In a recovery, this can be more or less than `ownership` says.
    pub(crate) owned: Vec<Option<Owned>>,
    pub(crate) ownership: Arc<Ownership>,
    /// The number of steps that are in `owned`.
    pub(crate) steps: u64,
    /// The update of a step that failed here at the last moment, and may count on other ranks.
    undecided: Option<(ShardedGradients, ModuleLearningRate)>,
    /// The user's optimizer, with no state.
    pub(crate) blank: ModuleOptimizer,
    adapters: Adapters,
    has_clones: bool,
    ladder: Ladder,
    generation: Option<Generation>,
}

/// A parameter on one of its owners.
pub(crate) struct Owned {
    /// Flat, and without autodiff.
    pub(crate) value: Tensor<1>,
    /// It has the state of this parameter alone, which can therefore move with it.
    pub(crate) optimizer: ModuleOptimizer,
}

/// What the ranks must hold alike, and so forget after any failure.
struct Generation {
    number: u64,
    /// The ranks that fetch from each other, unless this one is alone.
    replica: Option<ProcessGroup>,
    training: Schedule,
    inference: Schedule,
    kept: Kept,
}

impl Generation {
    fn schedule(&mut self, purpose: Purpose) -> &mut Schedule {
        match purpose {
            Purpose::Look => &mut self.inference,
            Purpose::Train { .. } => &mut self.training,
        }
    }
}

/// Fails if mixed precision would update a sharded weight that is itself in 16 bits.
fn check_types(shards: &Shards) -> Result<()> {
    let trained = shards.params.iter().filter(|it| it.trainable);
    let trained = trained.map(|it| (it.path(), it.dtype));
    check_weights(shards.config.precision, trained, shards.group.rank())
}

impl Shards {
    /// For a model that the user holds.
    pub(crate) fn none(group: &ProcessGroup) -> Self {
        let config = DdpConfig::new();
        Self {
            group: group.clone(),
            params: Arc::default(),
            hidden: Hidden::default(),
            owned: Vec::new(),
            ownership: Arc::new(Ownership::in_group(group, &config, &[])),
            steps: 0,
            undecided: None,
            blank: SgdConfig::new().init(),
            adapters: Adapters::default(),
            has_clones: false,
            ladder: Ladder::default(),
            generation: None,
            config,
        }
    }

    pub(crate) fn is_on(&self) -> bool {
        self.config.shard != Shard::None
    }

    pub(crate) fn if_on(&mut self) -> Option<&mut Self> {
        Some(self).filter(|it| it.is_on())
    }

    /// `module` as the stepper should see it. Burn's optimizers update only the first of two
    /// clones of a parameter, so this ties them again.
    pub(crate) fn skeleton<M: Module>(&self, module: M) -> Skeleton<M> {
        let skeleton = Skeleton::new(module, &self.hidden);
        match self.has_clones {
            true => retie(skeleton),
            false => skeleton,
        }
    }

    /// The parameters whose first owner is this rank. It is the one to save or count them.
    pub(crate) fn first_owned(&self) -> impl Iterator<Item = (usize, &Owned)> {
        let owned = self.owned.iter().enumerate();
        let first = owned.filter(|it| self.ownership.owners(it.0)[0] == self.group.rank());
        first.filter_map(|(index, owned)| Some((index, owned.as_ref()?)))
    }

    /// Who should own what in the group as it is now.
    pub(crate) fn plan(&self) -> Ownership {
        let lengths = Vec::from_iter(self.params.iter().map(ShardedParam::len));
        Ownership::in_group(&self.group, &self.config, &lengths)
    }

    /// Freezes and unfreezes parameters by their numbers.
    pub(crate) fn set_trainable(&mut self, flags: impl IntoIterator<Item = bool>) {
        for (param, flag) in Arc::make_mut(&mut self.params).iter_mut().zip(flags) {
            param.trainable = flag;
        }
    }

    /// Brings `owned` to the `steps` that the group has agreed on, or else gives it up.
    pub(crate) fn catch_up(&mut self, steps: u64) {
        if let Some((gradients, rate)) = self.undecided.take().filter(|_| self.steps + 1 == steps) {
            self.update(gradients, &rate);
        }
        if self.steps != steps {
            self.owned.fill_with(|| None);
            self.steps = steps;
        }
    }

    /// Drops the copies of other ranks' weights. Every rank makes this call when any has changed.
    pub(crate) fn forget_copies(&mut self) {
        self.generation.iter_mut().for_each(|it| it.kept.clear());
    }

    fn update(&mut self, gradients: ShardedGradients, rate: &ModuleLearningRate) {
        // First, so that the optimizer can work in place.
        if let Some(generation) = &mut self.generation {
            (generation.kept).retain(|(index, _), _| !self.params[*index].trainable);
        }
        for (index, gradient) in gradients.own.into_iter().chain(gradients.copies) {
            let update = |owned| self.params[index].update(owned, gradient, rate);
            self.owned[index] = self.owned[index].take().map(update);
        }
        self.steps += 1;
    }

    /// Fails if the group has regrouped without this model, and the shares no longer fit it.
    pub(crate) fn ensure_shared_out(&self) -> Result<()> {
        let (rank, plan) = (self.group.rank(), self.plan());
        let fits = |(index, it): (usize, &Option<Owned>)| {
            it.is_some() == plan.owners(index).contains(&rank)
        };
        let all_fit = *self.ownership == plan && self.owned.iter().enumerate().all(fits);
        (all_fit || !self.is_on()).then_some(()).ok_or_else(|| {
            Error::Usage(format!(
                "rank {rank}: the group has changed under a sharded model. Only the `Trainer` that \
                 calls `recover` shares its model out again"
            ))
        })
    }

    /// The first parameter whose stand-in has been read since the last call, where that shows.
    fn take_read(&self) -> Option<&ShardedParam> {
        let read = Vec::from_iter(self.params.iter().filter(|it| it.tripwire.take()));
        read.first().copied()
    }

    /// Gets ready for passes in this generation. Every rank makes this call.
    fn connect(&mut self) -> Result<()> {
        let (group, number) = (&self.group, self.group.host().generation());
        if (self.generation.as_ref()).is_some_and(|it| it.number == number) {
            return Ok(());
        }
        self.ensure_shared_out()?;
        let mut replica = None;
        for ranks in self.ownership.replicas().iter().filter(|it| it.len() > 1) {
            replica = match ranks.len() == group.world_size() {
                true => Some(group.clone()),
                false => group.subgroup(ranks)?.or(replica),
            };
        }
        self.generation = Some(Generation {
            number,
            replica,
            training: Schedule::default(),
            inference: Schedule::default(),
            kept: Kept::default(),
        });
        Ok(())
    }
}
