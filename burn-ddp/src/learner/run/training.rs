//! The training split of an epoch.

use burn::data::dataloader::Progress;
use burn::optim::GradientsParams;
use burn::train::metric::store::Split;
use burn::train::{EventProcessorTraining, LearnerEvent, LearnerModel, TrainStep, TrainingItem};

use super::roll_call::RollCall;
use super::{Division, Flow, Run};
use crate::ddp::{MicroBatch, Openings};
use crate::{Batch, Error, Result};

/// One of this rank's micro-batches.
struct Own<T> {
    input: T,
    items: usize,
    weight: f64,
}

impl<M: LearnerModel> Run<'_, M> {
    pub(super) fn train_split(&mut self, division: Division) -> Result<Flow> {
        let shard = self
            .train
            .shard(&self.group, division.sharding, self.position);
        let mut batches = shard.batches();
        let micro_batches = self.burn.grad_accumulation.unwrap_or(1);
        loop {
            let own = batches
                .by_ref()
                .take(micro_batches)
                .map(|batch| batch.map(|batch| self.weigh(batch)));
            let own = own.collect::<Result<Vec<_>, _>>().unwrap_or_else(|error| {
                self.burn.interrupter.fail(error);
                Vec::new()
            });
            let mut counts = vec![0.0; 2 * micro_batches];
            for (pair, own) in counts.chunks_mut(2).zip(&own) {
                pair.copy_from_slice(&[own.items as f64, own.weight]);
            }
            let Some(RollCall { counts, openings }) = self.roll_call(counts)? else {
                return Ok(Flow::Stop);
            };
            let total = |at: usize| counts.iter().map(|counts| counts[at]).sum::<f64>();
            let totals: Vec<(usize, f64)> = (0..micro_batches)
                .map(|index| (total(2 * index) as usize, total(2 * index + 1)))
                .take_while(|(items, _)| *items > 0)
                .collect();
            if totals.is_empty() {
                break;
            }
            // Earlier micro-batches change buffers, which the openings must then tell of.
            let heard = openings.filter(|_| totals.len() == 1);
            let heard = heard.map(|all| all.weighed(|rank| share(counts[rank][1], totals[0].1)));
            match self.optimizer_step(own, &totals, heard, division.train_items) {
                // The signal came just after the roll call.
                Err(Error::Stopped { .. }) => {
                    self.must_stop();
                    return self.stop_together().map(|()| Flow::Stop);
                }
                stepped => stepped?,
            }
            let every = self.settings.checkpoint_every;
            if every > 0 && self.ddp.steps().is_multiple_of(every) {
                self.checkpoint_step()?;
            }
        }
        let merged = self.merge_split(Split::Train)?;
        for name in self.outputs.recorder.commit(&merged) {
            self.warn_once_for_all(&format!(
                "the training metric `{name}` is not an average, so it covers one rank's data only"
            ));
        }
        Ok(Flow::Continue)
    }

    fn weigh(
        &self,
        (input, items): (<M as TrainStep>::Input, usize),
    ) -> Own<<M as TrainStep>::Input> {
        let weight = self
            .settings
            .batch_weight
            .as_ref()
            .map_or(items as f64, |weight| weight(&input));
        Own {
            input,
            items,
            weight,
        }
    }

    /// `totals` holds the items and the weight of each micro-batch, over all ranks. As in Burn's
    /// own loop, the optimizer gets the sum of the micro-batches' means.
    fn optimizer_step(
        &mut self,
        own: Vec<Own<<M as TrainStep>::Input>>,
        totals: &[(usize, f64)],
        heard: Option<Openings>,
        total_items: usize,
    ) -> Result<()> {
        let mut model = self.learner.model();
        let mut outputs = Vec::new();
        let stepped = self.run_micro_batches(&mut model, own, totals, heard, &mut outputs);
        self.keep_model(model)?;
        let gradients = stepped?;
        self.learner.lr_step();
        self.learner.optimizer_step(gradients);

        let mut outputs = outputs.into_iter();
        for (all_items, _) in totals {
            self.position.item += all_items;
            if let Some((output, items)) = outputs.next() {
                let iteration = self.announce_batch(Split::Train, items, total_items);
                let progress = Progress::new(
                    self.position.item.min(total_items),
                    total_items,
                    Some("items".into()),
                );
                let item = TrainingItem::new(
                    output,
                    progress,
                    Some(iteration),
                    Some(self.learner.lr_current()),
                );
                let statistics = self.ddp.statistics().unwrap_or_default();
                self.settings.statistics.expect_batch(statistics);
                let sent = self
                    .burn
                    .event_processor
                    .process_train(LearnerEvent::ProcessedItem(item));
                self.burn.interrupter.fail_on_error(sent);
            }
        }
        Ok(())
    }

    fn run_micro_batches(
        &mut self,
        model: &mut M,
        own: Vec<Own<<M as TrainStep>::Input>>,
        totals: &[(usize, f64)],
        mut heard: Option<Openings>,
        outputs: &mut Vec<(<M as TrainStep>::Output, usize)>,
    ) -> Result<GradientsParams> {
        let scale = totals.iter().filter(|(_, weight)| *weight > 0.0).count() as f64;
        let mut own = own.into_iter();
        let mut gradients = GradientsParams::new();
        for (index, &(_, total)) in totals.iter().enumerate() {
            let (batch, items) = match own.next() {
                Some(Own {
                    input,
                    items,
                    weight,
                }) => (Batch::new(input, share(weight, total)), Some(items)),
                None => (
                    self.train
                        .spare()
                        .map_or_else(Batch::empty, |input| Batch::new(input, 0.0)),
                    None,
                ),
            };
            let place = if index + 1 == totals.len() {
                MicroBatch::Last {
                    scale,
                    heard: heard.take(),
                }
            } else {
                MicroBatch::Earlier
            };
            gradients = self.ddp.micro_batch(place, model, batch, |model, input| {
                let output = TrainStep::step(model, input);
                outputs.extend(items.map(|items| (output.item, items)));
                output.grads
            })?;
        }
        Ok(gradients)
    }
}

/// A weight that is not positive is left for the step to judge.
fn share(weight: f64, total: f64) -> f64 {
    if weight > 0.0 { weight / total } else { weight }
}
