//! Takes Burn's Learner through distributed optimizer steps.

use burn::optim::GradientsParams;
use burn::train::{Learner, LearnerModel, TrainStep};

use super::Settings;
use super::roll_call::RollCall;
use crate::params::{Inventory, Model, Versions};
use crate::step::{MicroBatchKind, Stepper};
use crate::{Batch, Result, ddp, elastic};

/// One of this rank's micro-batches, and its number of items.
pub(super) type OwnBatch<M> = (Batch<<M as TrainStep>::Input>, usize);

pub(super) struct Trainer<'a, M: LearnerModel> {
    pub(super) learner: &'a mut Learner<M>,
    pub(super) stepper: Stepper,
}

impl<'a, M: LearnerModel> Trainer<'a, M> {
    /// Every rank makes this call.
    pub(super) fn start(learner: &'a mut Learner<M>, settings: &mut Settings<M>) -> Result<Self> {
        let mut module = learner.model();
        let (group, model) = (&settings.group, &mut Model::new(&mut module));
        let (config, hook) = (settings.config.clone(), settings.hook.take());
        let stepper = group.report(ddp::start(group, model, config, hook))?;
        let mut trainer = Self { learner, stepper };
        group.report(trainer.write_back(model))?;
        Ok(trainer)
    }

    /// Returns the output of each of this rank's `own` batches, with its number of items. Where
    /// the others have more, it replays a `spare` at weight 0. As in Burn's own loop, the optimizer
    /// gets the sum of the micro-batches' means.
    pub(super) fn step(
        &mut self,
        own: Vec<OwnBatch<M>>,
        roll_call: &RollCall,
        mut spare: impl FnMut() -> Option<<M as TrainStep>::Input>,
    ) -> Result<Vec<(<M as TrainStep>::Output, usize)>> {
        let totals = &roll_call.totals;
        let scale = totals.iter().filter(|(_, weight)| *weight > 0.0).count() as f64;
        let (mut own, mut outputs) = (own.into_iter(), Vec::new());
        let mut module = self.learner.model();
        let mut model = Model::new(&mut module);
        let gradients = (0..totals.len()).try_fold(GradientsParams::new(), |_, index| {
            let (batch, items) = own.next().unzip();
            let replay = || spare().map_or_else(Batch::empty, |input| Batch::new(input, 0.0));
            let batch = batch.unwrap_or_else(replay);
            let fraction = batch.weight() / totals[index].1;
            let openings = roll_call.openings.clone();
            let kind = match index + 1 == totals.len() {
                true => MicroBatchKind::Last { scale, openings },
                false => MicroBatchKind::Earlier,
            };
            let batch = batch.weighed_by(|_| fraction);
            (self.stepper).micro_batch(kind, &mut model, batch, |model, input| {
                let output = TrainStep::step(model, input);
                outputs.extend(items.map(|items| (output.item, items)));
                output.grads
            })
        });
        self.write_back(&model)?;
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
        elastic::check(&self.stepper, &mut model)?;
        self.write_back(&model)
    }

    /// Notes that the Learner's buffers are now equal on all ranks.
    pub(super) fn mark_synced(&mut self) -> Result<()> {
        (self.stepper.buffers).mark_synced(&Model::new(&mut self.learner.model()))
    }

    /// Gives the Learner what was written into `model`, a clone of the Learner's own. The only way
    /// in is a record, which is slow, so this is skipped where the two share all that changed.
    fn write_back(&mut self, model: &Model<M>) -> Result<()> {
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
