//! Tells Burn's metrics and dashboard about the batches, splits and epochs of a run.

use burn::data::dataloader::Progress;
use burn::lr_scheduler::module_lr_scheduler::ModuleLearningRate;
use burn::train::metric::store::{EventStoreClient, Split};
use burn::train::{
    EventProcessorTraining, InferenceStep, Interrupter, LearnerEvent, LearnerModel,
    SupervisedTrainingEventProcessor, TrainStep, TrainingItem,
};

use super::Settings;
use super::driver::Taken;
use super::metrics::{Merged, Recorder, Shown};
use super::outputs::Parcel;
use super::relay::{Own, Relay, Round};
use super::roll_call::Total;
use super::statistics::StatisticsMetrics;
use crate::comm::gather;
use crate::{HostGroup, Position, Result, StepStatistics};

type TrainOutput<M> = <M as TrainStep>::Output;
type ValidOutput<M> = <M as InferenceStep>::Output;

pub(super) struct Events<'a, M: LearnerModel> {
    pub(super) store: &'a EventStoreClient,
    pub(super) interrupter: &'a Interrupter,
    pub(super) valid: Relay<ValidOutput<M>>,
    /// From a checkpoint, until the training split goes on.
    pub(super) earlier_outputs: Vec<Parcel>,
    train: Relay<TrainOutput<M>>,
    statistics: StatisticsMetrics,
    metrics: Metrics<'a, M>,
}

/// The way to Burn's metrics.
struct Metrics<'a, M: LearnerModel> {
    processor: &'a mut SupervisedTrainingEventProcessor<M>,
    store: &'a EventStoreClient,
    interrupter: &'a Interrupter,
    recorder: &'a Recorder,
    /// The split that Burn's metrics are in, and its epoch.
    open_split: Option<(Split, usize)>,
    /// The number of micro-batches that this rank has shown in that split.
    iteration: usize,
}

impl<'a, M: LearnerModel> Events<'a, M> {
    pub(super) fn new(
        processor: &'a mut SupervisedTrainingEventProcessor<M>,
        (store, interrupter): (&'a EventStoreClient, &'a Interrupter),
        recorder: &'a Recorder,
        settings: &Settings<M>,
    ) -> Self {
        Self {
            store,
            interrupter,
            train: Relay::new(&settings.group, settings.couriers.0),
            valid: Relay::new(&settings.group, settings.couriers.1),
            earlier_outputs: Vec::new(),
            statistics: settings.statistics.clone(),
            metrics: Metrics {
                processor,
                store,
                interrupter,
                recorder,
                open_split: None,
                iteration: 0,
            },
        }
    }

    /// Starts a training split of `total_items`, or takes it up at `position`. If it `saves_steps`,
    /// checkpoints will want its outputs. Every rank makes this call.
    pub(super) fn begin_training(
        &mut self,
        (position, total_items): (Position, usize),
        saves_steps: bool,
    ) -> Result<()> {
        let earlier = std::mem::take(&mut self.earlier_outputs);
        if position.item == 0 || self.metrics.open_split.is_none() {
            let earlier = self.train.keep_journal(earlier)?;
            self.show_training(
                earlier,
                (position, total_items),
                None,
                StepStatistics::default(),
            );
        }
        if !saves_steps {
            self.train.end_journal();
        }
        self.train.begin(self.metrics.recorder, true)
    }

    /// Reports a step that began at `position`, and ended with `rate`. Every rank makes this call.
    pub(super) fn train_step(
        &mut self,
        (taken, totals): (Taken<M>, &[Total]),
        (mut position, total_items): (Position, usize),
        rate: ModuleLearningRate,
        statistics: StepStatistics,
    ) -> Result<()> {
        let rounds = self.train.rounds(taken.outputs)?;
        for (index, (round, total)) in rounds.into_iter().zip(totals).enumerate() {
            position.item += total.items;
            let rate = if index + 1 == totals.len() {
                &rate
            } else {
                &taken.earlier_rate
            };
            self.show_training(round, (position, total_items), Some(rate), statistics);
        }
        (self.train).end_trial(self.metrics.recorder, || self.metrics.flush())
    }

    fn show_training(
        &mut self,
        round: Round<TrainOutput<M>>,
        place: (Position, usize),
        rate: Option<&ModuleLearningRate>,
        statistics: StepStatistics,
    ) {
        for (index, (output, shown)) in round.into_iter().enumerate() {
            self.statistics.expect_batch(statistics);
            let progress = self
                .metrics
                .count_batch(Split::Train, (shown, index == 0), place);
            let item = TrainingItem::new(
                output,
                progress,
                Some(self.metrics.iteration),
                rate.cloned(),
            );
            let sent = (self.metrics.processor).process_train(LearnerEvent::ProcessedItem(item));
            self.interrupter.fail_on_error(sent);
        }
    }

    /// While the relay is on, every rank makes this call, with a batch or without.
    pub(super) fn valid_batch(
        &mut self,
        own: Option<Own<ValidOutput<M>>>,
        position: Position,
        total_items: usize,
    ) -> Result<()> {
        let round = self
            .valid
            .rounds(Vec::from_iter(own))?
            .into_iter()
            .flatten();
        for (index, (output, shown)) in round.enumerate() {
            let place = (position, total_items);
            let progress = self
                .metrics
                .count_batch(Split::Valid, (shown, index == 0), place);
            let item = TrainingItem::new(output, progress, Some(self.metrics.iteration), None);
            let sent = (self.metrics.processor).process_valid(LearnerEvent::ProcessedItem(item));
            self.interrupter.fail_on_error(sent);
        }
        (self.valid).end_trial(self.metrics.recorder, || self.metrics.flush())
    }

    /// What a checkpoint must hold for the training metrics that cannot be merged.
    pub(super) fn outputs_so_far(&self) -> Vec<Parcel> {
        match self.metrics.open_split {
            Some((Split::Train, _)) => self.train.journal(),
            _ => self.earlier_outputs.clone(),
        }
    }

    /// Ends `split`, and merges the ranks' metrics of it. Their `items` add up to the split's.
    /// Every rank makes this call.
    pub(super) fn merge(
        &mut self,
        peers: &HostGroup,
        (split, epoch): (Split, usize),
        items: usize,
    ) -> Result<Merged> {
        self.metrics.close_split();
        let own = (self.metrics.recorder.tallies(&split, epoch), items);
        let (tallies, items): (Vec<_>, Vec<_>) =
            gather(peers, "metrics", &own)?.into_iter().unzip();
        Ok((self.metrics.recorder).merge(split, epoch, &tallies, items.iter().sum()))
    }

    /// Ends the open split, if there is one, and forgets its metrics.
    pub(super) fn abandon_split(&mut self) {
        self.metrics.close_split();
        self.metrics.recorder.discard();
    }

    pub(super) fn end_epoch(&mut self, epoch: usize) {
        let sent = self
            .metrics
            .processor
            .process_train(LearnerEvent::EndEpoch(epoch));
        self.interrupter.fail_on_error(sent);
    }

    /// Waits until every event so far has reached the recorder.
    pub(super) fn flush(&mut self) {
        self.metrics.flush();
    }
}

impl<M: LearnerModel> Metrics<'_, M> {
    /// A split is opened only by its first batch, because some metrics panic at the end of one
    /// that had none.
    fn count_batch(
        &mut self,
        split: Split,
        (shown, begins_round): (Shown, bool),
        (position, total_items): (Position, usize),
    ) -> Progress {
        let epoch = position.epoch + 1;
        let wanted = Some((split.clone(), epoch));
        if self.open_split != wanted {
            self.close_split();
            self.recorder.begin(&split, epoch);
            self.interrupter.fail_on_error(match split {
                Split::Train => self.processor.process_train(start(epoch, total_items)),
                _ => self.processor.process_valid(start(epoch, total_items)),
            });
            (self.open_split, self.iteration) = (wanted, 0);
        }
        self.recorder.expect_batch(shown);
        self.iteration += usize::from(begins_round);
        let done = position.item.min(total_items);
        Progress::new(done, total_items, Some("items".into()))
    }

    fn close_split(&mut self) {
        if let Some((split, epoch)) = self.open_split.take() {
            self.interrupter.fail_on_error(match split {
                Split::Train => self.processor.process_train(LearnerEvent::EndSplit(epoch)),
                _ => self.processor.process_valid(LearnerEvent::EndSplit(epoch)),
            });
            self.flush();
        }
    }

    fn flush(&mut self) {
        self.interrupter.fail_on_error(self.processor.flush());
        self.recorder.wait_for(self.store);
    }
}

fn start<T>(epoch_number: usize, total_items: usize) -> LearnerEvent<T> {
    LearnerEvent::StartSplit {
        epoch_number,
        total_items,
    }
}
