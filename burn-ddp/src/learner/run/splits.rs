//! Tells Burn's metrics and dashboard about the splits of an epoch.

use burn::train::metric::store::Split;
use burn::train::{EventProcessorTraining, LearnerEvent, LearnerModel};

use super::Run;
use crate::Result;
use crate::learner::metrics::Merged;

impl<M: LearnerModel> Run<'_, M> {
    /// Call it before each batch's event, and gives that batch's number. A split is opened no
    /// earlier, because some metrics panic at the end of one without a batch.
    pub(super) fn announce_batch(
        &mut self,
        split: Split,
        items: usize,
        total_items: usize,
    ) -> usize {
        let epoch_number = self.epoch();
        let wanted = Some((split.clone(), epoch_number));
        if self.open_split != wanted {
            self.abandon_split();
            let events = &mut self.burn.event_processor;
            self.burn.interrupter.fail_on_error(match split {
                Split::Train => events.process_train(LearnerEvent::StartSplit {
                    epoch_number,
                    total_items,
                }),
                _ => events.process_valid(LearnerEvent::StartSplit {
                    epoch_number,
                    total_items,
                }),
            });
            (self.open_split, self.iteration) = (wanted, 0);
        }
        self.outputs.recorder.expect_batch(items);
        self.iteration += 1;
        self.iteration
    }

    /// Ends `split`, and merges the ranks' metrics of it.
    pub(super) fn merge_split(&mut self, split: Split) -> Result<Merged> {
        self.close_split();
        let own = self.outputs.recorder.tallies(&split, self.epoch());
        let all = self.group.gather("metrics", &own)?;
        Ok(Merged::new(split, self.epoch(), &all))
    }

    /// Ends the open split, if there is one, and forgets its metrics.
    pub(super) fn abandon_split(&mut self) {
        self.close_split();
        self.outputs.recorder.discard();
    }

    fn close_split(&mut self) {
        if let Some((split, epoch)) = self.open_split.take() {
            let events = &mut self.burn.event_processor;
            self.burn.interrupter.fail_on_error(match split {
                Split::Train => events.process_train(LearnerEvent::EndSplit(epoch)),
                _ => events.process_valid(LearnerEvent::EndSplit(epoch)),
            });
            self.flush();
        }
    }

    /// Waits until every event so far has reached the recorder.
    pub(super) fn flush(&mut self) {
        self.burn
            .interrupter
            .fail_on_error(self.burn.event_processor.flush());
        self.outputs.recorder.wait_for(&self.burn.event_store);
    }
}
