//! The validation split of an epoch. It communicates only at its end.

use burn::data::dataloader::Progress;
use burn::train::metric::store::Split;
use burn::train::{
    EventProcessorTraining, InferenceStep, LearnerEvent, LearnerModel, TrainingItem,
};

use super::{Division, Flow, Run};
use crate::{Position, Result, Sharding};

impl<M: LearnerModel> Run<'_, M> {
    pub(super) fn valid_split(&mut self, division: Division) -> Result<Flow> {
        loop {
            self.abandon_split();
            self.evaluate(division);
            if self.roll_call(Vec::new())?.is_none() {
                return Ok(Flow::Stop);
            }
            let merged = self.merge_split(Split::Valid)?;
            if !merged.unmergeable.is_empty()
                && self.settings.split_validation
                && !division.valid_is_sharded
            {
                self.settings.split_validation = false;
                self.warn_once_for_all(&format!(
                    "{:?} cannot be merged from the ranks' values, so the first rank validates alone; \
                     `with_split_validation(false)` does so from the start",
                    merged.unmergeable
                ));
                continue;
            }
            for name in self.outputs.recorder.commit(&merged) {
                self.warn_once_for_all(&format!(
                    "the validation metric `{name}` is not an average, so it covers the first rank's \
                     data only; give every rank the whole validation set"
                ));
            }
            return Ok(Flow::Continue);
        }
    }

    fn evaluate(&mut self, division: Division) {
        let total_items = self.valid.len();
        let (shard, pace) = if division.valid_is_sharded {
            (self.valid.everything(), 1)
        } else if self.settings.split_validation {
            (
                self.valid
                    .shard(&self.group, Sharding::Slices, Position::default()),
                self.group.world_size(),
            )
        } else if self.group.rank() == 0 {
            (self.valid.everything(), 1)
        } else {
            return;
        };
        let model = self.learner.model().valid();
        let mut done = 0;
        for batch in shard.batches() {
            let (input, items) = match batch {
                Ok(batch) => batch,
                Err(error) => return self.burn.interrupter.fail(error),
            };
            let output = InferenceStep::step(&model, input);
            done = total_items.min(done + items * pace);
            let iteration = self.announce_batch(Split::Valid, items, total_items);
            let progress = Progress::new(done, total_items, Some("items".into()));
            let item = TrainingItem::new(output, progress, Some(iteration), None);
            let sent = self
                .burn
                .event_processor
                .process_valid(LearnerEvent::ProcessedItem(item));
            self.burn.interrupter.fail_on_error(sent);
            // After a failure of the group, this pass would be thrown away.
            if self.must_stop() || self.group.host().check().is_err() {
                return;
            }
        }
    }
}
