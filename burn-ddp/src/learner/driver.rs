//! Takes Burn's Learner through distributed optimizer steps.
//!
//! Plain Burn adds up what a `TrainStep` returns for each micro-batch. If that edits its gradients,
//! it has to see each micro-batch's average, which costs an exchange for each. If it leaves them
//! alone, one exchange for the step gives the same. So that is assumed, and watched: at the first
//! edit, the step is undone and taken again.

use std::sync::Once;

use burn::lr_scheduler::module_lr_scheduler::ModuleLearningRate;
use burn::module::Module;
use burn::optim::{GradientsAccumulator, GradientsParams};
use burn::train::{Learner, LearnerModel, TrainOutput, TrainStep};
use serde::{Deserialize, Serialize};

use super::Settings;
use super::relay::Own;
use super::roll_call::RollCall;
use crate::comm::gather;
use crate::params::{Inventory, Model, Skeleton, Versions};
use crate::step::{MicroBatchKind, Stepper, Twins, View};
use crate::strategy::sharded::{self, Shards, StepSettings};
use crate::support::warn;
use crate::{Batch, CurrentBatch, Result, elastic};

/// One of this rank's micro-batches, and its number of items.
pub(super) type OwnBatch<M> = (Batch<<M as TrainStep>::Input>, usize);

/// What the `TrainStep` is known to do to its gradients. It is equal on all ranks. Checkpoints store
/// it, so its names are a format.
#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(super) enum Habit {
    #[default]
    Unknown,
    LeavesThemAlone,
    /// So each micro-batch has an exchange of its own.
    Edits,
}

pub(super) struct Driver<'a, M: LearnerModel> {
    pub(super) learner: &'a mut Learner<M>,
    pub(super) stepper: &'a mut Stepper,
    pub(super) shards: &'a mut Shards,
    pub(super) habit: Habit,
    /// Whether the first micro-batch on several ranks is exchanged apart, to see the habit. That
    /// saves taking a step again, which only our own loader can do with the very same batches.
    pub(super) tries_first: bool,
    accumulates: bool,
    notice_of_a_skip: Once,
    /// That of the last step, if another process took it.
    pub(super) adopted_rate: Option<f64>,
}

/// A step that has been taken.
pub(super) struct Taken<M: LearnerModel> {
    /// Those of this rank's own batches.
    pub(super) outputs: Vec<Own<<M as TrainStep>::Output>>,
    /// The learning rate before it, which Burn logs for all micro-batches but the last.
    pub(super) earlier_rate: ModuleLearningRate,
    /// Of a run's first micro-batch.
    pub(super) twins: Option<Twins>,
}

impl<'a, M: LearnerModel> Driver<'a, M> {
    pub(super) fn new(
        learner: &'a mut Learner<M>,
        (stepper, shards): (&'a mut Stepper, &'a mut Shards),
        settings: &Settings<M>,
        accumulation: usize,
    ) -> Self {
        Self {
            learner,
            stepper,
            shards,
            habit: if settings.syncs_each_micro_batch {
                Habit::Edits
            } else {
                Habit::Unknown
            },
            tries_first: true,
            notice_of_a_skip: Once::new(),
            adopted_rate: None,
            accumulates: accumulation > 1,
        }
    }

    /// Where other ranks have more than this one's `own` batches, it replays a `spare` at weight 0.
    /// `None` says that the step was undone and must be taken again, which it is only if the
    /// batches `can_be_reloaded`.
    pub(super) fn step(
        &mut self,
        (own, can_be_reloaded): (Vec<OwnBatch<M>>, bool),
        roll_call: &RollCall,
        spare: impl FnMut() -> Option<<M as TrainStep>::Input>,
    ) -> Result<Option<Taken<M>>> {
        let mut taken = Taken {
            outputs: Vec::new(),
            earlier_rate: self.rate(),
            twins: None,
        };
        let mut module = self.model();
        let mut model = Model::new(&mut module);
        let sum = match self.shards.is_on() {
            true => self
                .passes(&mut model, (own, spare), roll_call, &mut taken)
                .map(Some),
            false => {
                let batches = (own, spare, can_be_reloaded);
                self.micro_batches(&mut model, batches, roll_call, &mut taken)
            }
        };
        self.write_back(&model)?;
        // The optimizer can then update the parameters in place.
        drop(module);
        Ok(sum?.map(|sum| {
            self.adopted_rate = None;
            self.learner.lr_step();
            self.learner.optimizer_step(sum);
            taken
        }))
    }

    /// A failure can strike when only some ranks have heard of an edit. Every rank makes this call.
    pub(super) fn agree_on_the_habit(&mut self) -> Result<()> {
        if self.stepper.group.host().min_ranks().is_some() {
            let all = gather(self.stepper.group.host(), "edits so far", &self.habit)?;
            self.habit = all.into_iter().fold(self.habit, Habit::max);
        }
        Ok(())
    }

    /// The learning rate of the last step.
    pub(super) fn rate(&self) -> ModuleLearningRate {
        (self.adopted_rate).map_or_else(|| self.learner.lr_current(), Into::into)
    }

    /// The Learner's model, without what is sharded.
    pub(super) fn model(&self) -> Skeleton<M> {
        self.shards.skeleton(self.learner.model())
    }

    /// A sharded step, which updates this rank's share and returns the other gradients.
    fn passes(
        &mut self,
        model: &mut Model<Skeleton<M>>,
        (own, mut spare): (
            Vec<OwnBatch<M>>,
            impl FnMut() -> Option<<M as TrainStep>::Input>,
        ),
        RollCall { totals, .. }: &RollCall,
        taken: &mut Taken<M>,
    ) -> Result<GradientsParams> {
        let (mut own, rank) = (own.into_iter(), self.stepper.group.rank());
        let batches = totals.iter().map(|total| {
            let (batch, items) = next_or_replay::<M>(&mut own, &mut spare);
            let weight = batch.weight();
            let batch = batch.weighed_by(|_| weight / total.weight);
            batch.map(|input| (input, items, weight, total.first_rank == rank))
        });
        // A rank that fails at the last moment needs the rate, and must not have moved on.
        let mut next = self.learner.clone();
        next.lr_step();
        let settings = StepSettings {
            rate: next.lr_current(),
            scale: totals.iter().filter(|it| it.weight > 0.0).count() as f64,
            shows_gradients: true,
        };
        drop(next);
        let body = |model: &M, (input, items, weight, leads): (_, Option<usize>, _, _)| {
            let TrainOutput { grads, item } =
                CurrentBatch::during(weight, || TrainStep::step(model, input));
            taken.outputs.extend(items.map(|items| Own {
                output: item,
                items,
                weight,
                leads,
            }));
            grads
        };
        let parts = (&mut *self.stepper, &mut *self.shards);
        let (gradients, findings) =
            sharded::step(parts, model, (batches.collect(), settings), body)?;
        taken.twins = findings.twins;
        Ok(gradients)
    }

    fn micro_batches(
        &mut self,
        model: &mut Model<Skeleton<M>>,
        (own, mut spare, can_be_reloaded): (
            Vec<OwnBatch<M>>,
            impl FnMut() -> Option<<M as TrainStep>::Input>,
            bool,
        ),
        roll_call: &RollCall,
        taken: &mut Taken<M>,
    ) -> Result<Option<GradientsParams>> {
        let (totals, group) = (&roll_call.totals, self.stepper.group.clone());
        let (mut own, mut sum) = (own.into_iter(), GradientsAccumulator::new());
        // The first of the micro-batches that wait for the step's last exchange.
        let mut waiting_since = None;
        for (index, total) in totals.iter().enumerate() {
            let (batch, items) = next_or_replay::<M>(&mut own, &mut spare);
            let (weight, is_last) = (batch.weight(), index + 1 == totals.len());
            let is_alone = group.world_size() == 1;
            let is_tried = self.tries_first && self.habit == Habit::Unknown;
            let is_apart = self.habit == Habit::Edits || is_tried || is_last || is_alone;
            if !is_apart {
                waiting_since.get_or_insert(index);
            }
            let last = |scale| MicroBatchKind::Last {
                scale,
                openings: roll_call.openings.clone(),
            };
            let kind = match waiting_since {
                None if self.accumulates && self.habit != Habit::Edits => {
                    (last(1.0), View::Average)
                }
                None => (last(1.0), View::Loop),
                Some(_) if !is_last => (MicroBatchKind::Earlier, View::Own),
                Some(first) => {
                    let counted = totals[first..].iter().filter(|it| it.weight > 0.0);
                    (last(counted.count() as f64), View::Own)
                }
            };
            let (view, mut returned_none) = (kind.1, false);
            let batch = batch.weighed_by(|_| weight / total.weight);
            let (gradients, findings) =
                self.stepper
                    .micro_batch(kind, model, batch, |model, input| {
                        let output =
                            CurrentBatch::during(weight, || TrainStep::step(&model.module, input));
                        taken.outputs.extend(items.map(|items| Own {
                            output: output.item,
                            items,
                            weight,
                            leads: total.first_rank == group.rank(),
                        }));
                        returned_none = output.grads.is_empty();
                        output.grads
                    })?;
            if returned_none && !findings.dropped && weight > 0.0 && total.weight > weight {
                self.notice_of_a_skip
                    .call_once(|| warn_of_a_skip(group.rank()));
            }
            // The first exchange of a run is the one whose ranks drew the same random numbers.
            taken.twins = taken
                .twins
                .or(findings.twins.filter(|_| index == 0 || !self.tries_first));

            let drops_at_once = findings.dropped && is_tried && view == View::Average;
            let found = match findings.replaced || drops_at_once {
                _ if is_alone => Habit::Unknown,
                true => Habit::Edits,
                false => Habit::LeavesThemAlone,
            };
            let known = self.habit;
            self.habit = known.max(found);
            if found == Habit::Edits && known != Habit::Edits {
                self.tell_of_edits(view == View::Own && !can_be_reloaded);
                if view == View::Own && can_be_reloaded {
                    self.stepper.roll_back(model);
                    return Ok(None);
                }
            }
            if view != View::Own || is_last {
                sum.accumulate(model.module, gradients);
            }
        }
        let mut sum = sum.grads();
        self.stepper
            .end_step(model, &mut sum, None)
            .map(|()| Some(sum))
    }

    fn tell_of_edits(&self, is_too_late: bool) {
        let mut message = String::from(
            "the `TrainStep` edits its gradients, so the ranks exchange them in every micro-batch. \
             Clip with `DdpConfig::with_max_grad_norm` or in the optimizer, and they do so once in a step",
        );
        if is_too_late {
            message += &format!(
                ". Step {} has edited or dropped each rank's own gradients and not their average, \
                 and this loader cannot give its batches again: to be exact from the start, call \
                 `sync_every_micro_batch`",
                self.stepper.progress.steps + 1
            );
        }
        if self.stepper.group.rank() == 0 {
            warn(&message);
        }
    }

    pub(super) fn check_replicas(&mut self) -> Result<()> {
        let mut module = self.model();
        let mut model = Model::new(&mut module);
        elastic::check(self.stepper, &mut model)?;
        self.write_back(&model)
    }

    /// Notes that the Learner's buffers are now equal on all ranks.
    pub(super) fn mark_synced(&mut self) -> Result<()> {
        let mut module = self.model();
        (self.stepper.buffers).mark_synced(&Model::new(&mut module))
    }

    /// Gives the Learner what was written into `model`, a clone of the Learner's own. The only way
    /// in is a record, which is slow, so this is skipped where the two share all that changed.
    pub(super) fn write_back(&mut self, model: &Model<Skeleton<M>>) -> Result<()> {
        let identity = |model: &Skeleton<M>| -> Result<_> {
            let inventory = Inventory::of(model)?;
            let ids = Vec::from_iter(inventory.entries.iter().map(|entry| entry.autodiff_id));
            Ok((ids, Versions::of(&inventory)?))
        };
        if model.was_overwritten && identity(model.module)? != identity(&self.model())? {
            let record = model.module.clone().into_record();
            self.learner.load_model(record.allow_partial(true));
            self.mark_synced()?;
        }
        Ok(())
    }
}

/// This rank's next batch and its number of items, or else one that counts for nothing.
fn next_or_replay<M: LearnerModel>(
    own: &mut impl Iterator<Item = OwnBatch<M>>,
    spare: impl FnOnce() -> Option<<M as TrainStep>::Input>,
) -> (Batch<<M as TrainStep>::Input>, Option<usize>) {
    let (batch, items) = own.next().unzip();
    let replay = || spare().map_or_else(Batch::empty, |input| Batch::new(input, 0.0));
    (batch.unwrap_or_else(replay), items)
}

/// Whether plain Burn would skip the union of the batches depends on why this one was skipped.
fn warn_of_a_skip(rank: usize) {
    warn(&format!(
        "rank {rank}: the `TrainStep` returned no gradients and did not call `backward()`, so its \
         batch counts as zeros and the other ranks' are still used. To skip a batch on all ranks, \
         call `backward()` first"
    ));
}
