//! Takes Burn's Learner through distributed optimizer steps.

use burn::optim::GradientsParams;
use burn::train::{Learner, LearnerModel, TrainStep};

use super::stopping::RollCall;
use super::{BatchWeight, Settings};
use crate::params::{Inventory, Model, Versions};
use crate::step::{Openings, Place};
use crate::{Batch, Ddp, Result};

type Input<M> = <M as TrainStep>::Input;
/// What a micro-batch gave, and its number of items.
type Output<M> = (<M as TrainStep>::Output, usize);

pub(super) struct Trainer<'a, M: LearnerModel> {
    pub(super) learner: &'a mut Learner<M>,
    pub(super) ddp: Ddp,
}

/// One of this rank's micro-batches.
pub(super) struct LocalBatch<M: LearnerModel> {
    input: Input<M>,
    items: usize,
    weight: f64,
}

impl<M: LearnerModel> LocalBatch<M> {
    pub(super) fn new((input, items): (Input<M>, usize), weigh: Option<&BatchWeight<M>>) -> Self {
        let weight = weigh.map_or(items as f64, |weigh| weigh(&input));
        Self {
            input,
            items,
            weight,
        }
    }
}

/// The micro-batches of the coming step, over all ranks.
pub(super) struct StepPlan {
    /// The items and the weight of each.
    totals: Vec<(usize, f64)>,
    openings: Option<Openings>,
}

impl StepPlan {
    /// What a rank with the batches `own` says in the roll call: the items and the weight of each.
    pub(super) fn counts<M: LearnerModel>(own: &[LocalBatch<M>], micro_batches: usize) -> Vec<f64> {
        let mut counts = Vec::from_iter(own.iter().flat_map(|it| [it.items as f64, it.weight]));
        counts.resize(2 * micro_batches, 0.0);
        counts
    }

    /// `None` if no rank has a batch left.
    pub(super) fn new(RollCall { counts, openings }: RollCall) -> Option<Self> {
        let total = |at: usize| counts.iter().map(|counts| counts[at]).sum::<f64>();
        let totals: Vec<(usize, f64)> = (0..counts[0].len() / 2)
            .map(|index| (total(2 * index) as usize, total(2 * index + 1)))
            .take_while(|(items, _)| *items > 0)
            .collect();
        let &(_, weight) = totals.first()?;
        // Earlier micro-batches change buffers, which makes the openings out of date.
        let openings = openings.filter(|_| totals.len() == 1).map(|Openings(all)| {
            let ranks = all.into_iter().zip(&counts);
            Openings(
                ranks
                    .map(|(it, counts)| it.with_batch(None, 0.0, fraction(counts[1], weight)))
                    .collect(),
            )
        });
        Some(Self { totals, openings })
    }

    pub(super) fn global_sizes(&self) -> Vec<usize> {
        self.totals.iter().map(|(items, _)| *items).collect()
    }
}

impl<'a, M: LearnerModel> Trainer<'a, M> {
    /// Every rank makes this call.
    pub(super) fn start(learner: &'a mut Learner<M>, settings: &mut Settings<M>) -> Result<Self> {
        let (group, mut module) = (&settings.group, learner.model());
        let mut model = Model::new(&mut module);
        let mut ddp = group.report(Ddp::start(group, &mut model, settings.config.clone()))?;
        if let Some(hook) = settings.hook.take() {
            ddp.set_boxed_hook(hook);
        }
        let mut trainer = Self { learner, ddp };
        group.report(trainer.keep(&model))?;
        Ok(trainer)
    }

    /// Returns the outputs of the batches `own`. If there are fewer than the `plan` has, this rank
    /// replays a `spare` at weight 0. As in Burn's own loop, the optimizer gets the sum of the
    /// micro-batches' means.
    pub(super) fn step(
        &mut self,
        own: Vec<LocalBatch<M>>,
        StepPlan {
            totals,
            mut openings,
        }: StepPlan,
        mut spare: impl FnMut() -> Option<Input<M>>,
    ) -> Result<Vec<Output<M>>> {
        let scale = totals.iter().filter(|(_, weight)| *weight > 0.0).count() as f64;
        let (mut module, mut own, mut outputs) =
            (self.learner.model(), own.into_iter(), Vec::new());
        let mut model = Model::new(&mut module);
        let micro_batch = |_, (index, &(_, total)): (usize, &(usize, f64))| {
            let (batch, items) = match own.next() {
                Some(own) => (
                    Batch::new(own.input, fraction(own.weight, total)),
                    Some(own.items),
                ),
                None => (
                    spare().map_or_else(Batch::empty, |it| Batch::new(it, 0.0)),
                    None,
                ),
            };
            let place = match index + 1 == totals.len() {
                true => Place::Last {
                    scale,
                    openings: openings.take(),
                },
                false => Place::Earlier,
            };
            self.ddp
                .micro_batch(place, &mut model, batch, |model, input| {
                    let output = TrainStep::step(model, input);
                    outputs.extend(items.map(|items| (output.item, items)));
                    output.grads
                })
        };
        let gradients = (totals.iter().enumerate()).try_fold(GradientsParams::new(), micro_batch);
        self.keep(&model)?;
        // The optimizer can then update the parameters in place.
        drop(module);
        let gradients = gradients?;
        self.learner.lr_step();
        self.learner.optimizer_step(gradients);
        Ok(outputs)
    }

    pub(super) fn check_replicas(&mut self) -> Result<()> {
        let mut module = self.learner.model();
        let mut model = Model::new(&mut module);
        self.ddp.check(&mut model)?;
        self.keep(&model)
    }

    /// Notes that the Learner's buffers are now equal on all ranks.
    pub(super) fn mark_synced(&mut self) -> Result<()> {
        (self.ddp.stepper.buffers).mark_synced(&Model::new(&mut self.learner.model()))
    }

    /// Gives the Learner what was written into `model`, a clone of the Learner's own. The only way
    /// in is a record, which is slow, so this is skipped where the two share all that changed.
    fn keep(&mut self, model: &Model<M>) -> Result<()> {
        let identity = |model: &M| -> Result<_> {
            let inventory = Inventory::of(model)?;
            let ids = Vec::from_iter(inventory.entries.iter().map(|entry| entry.autodiff_id));
            Ok((ids, Versions::of(&inventory)?))
        };
        if model.was_overwritten && identity(model.module)? != identity(&self.learner.model())? {
            self.learner.load_model(model.module.clone().into_record());
            self.mark_synced()?;
        }
        Ok(())
    }
}

/// A weight that is not positive is passed on as it is, for the step to accept or refuse.
fn fraction(weight: f64, total: f64) -> f64 {
    if weight > 0.0 { weight / total } else { weight }
}
