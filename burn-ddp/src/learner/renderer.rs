//! The renderer of a rank that is not the first: silent, until it becomes the first.

use std::error::Error;

use burn::train::logger::{EvaluationProgressLogger, TrainingProgressLogger};
use burn::train::metric::MetricDefinition;
use burn::train::renderer::{
    EvaluationName, MetricState, MetricsRenderer, MetricsRendererEvaluation,
    MetricsRendererTraining, default_renderer,
};
use burn::train::{Interrupter, LearnerSummary};

use super::FirstRank;

pub(super) struct StandbyRenderer {
    first_rank: FirstRank,
    interrupter: Interrupter,
    shown: Option<Box<dyn MetricsRenderer>>,
    // What a renderer that starts late has missed.
    definitions: Vec<MetricDefinition>,
    epoch: usize,
    total_epochs: usize,
    split: Option<(String, usize)>,
}

impl StandbyRenderer {
    pub(super) fn new(first_rank: &FirstRank, interrupter: Interrupter) -> Self {
        Self {
            first_rank: first_rank.clone(),
            interrupter,
            shown: None,
            definitions: Vec::new(),
            epoch: 1,
            total_epochs: 0,
            split: None,
        }
    }

    fn show(&mut self, call: impl FnOnce(&mut dyn MetricsRenderer)) {
        if self.shown.is_none() && self.first_rank.is_us() {
            let mut renderer = default_renderer(self.interrupter.clone(), Some(self.epoch - 1));
            for definition in self.definitions.drain(..) {
                renderer.register_metric(definition);
            }
            renderer.start(self.total_epochs, self.epoch, None, None);
            if let Some((split, total_items)) = &self.split {
                renderer.start_split(split, *total_items);
            }
            self.shown = Some(renderer);
        }
        if let Some(renderer) = &mut self.shown {
            call(renderer.as_mut());
        }
    }
}

impl MetricsRenderer for StandbyRenderer {
    fn manual_close(&mut self) {
        self.show(|renderer| renderer.manual_close());
    }

    fn register_metric(&mut self, definition: MetricDefinition) {
        match &mut self.shown {
            Some(renderer) => renderer.register_metric(definition),
            None => self.definitions.push(definition),
        }
    }
}

impl MetricsRendererTraining for StandbyRenderer {
    fn update_train(&mut self, state: MetricState) {
        self.show(|renderer| renderer.update_train(state));
    }

    fn update_valid(&mut self, state: MetricState) {
        self.show(|renderer| renderer.update_valid(state));
    }

    fn on_train_end(&mut self, summary: Option<LearnerSummary>) -> Result<(), Box<dyn Error>> {
        self.shown
            .as_mut()
            .map_or(Ok(()), |renderer| renderer.on_train_end(summary))
    }
}

impl TrainingProgressLogger for StandbyRenderer {
    fn start(
        &mut self,
        total_epochs: usize,
        starting_epoch: usize,
        _: Option<usize>,
        _: Option<&str>,
    ) {
        (self.total_epochs, self.epoch) = (total_epochs, starting_epoch);
    }

    fn update_epoch(&mut self, epoch: usize) {
        self.show(|renderer| renderer.update_epoch(epoch));
        self.epoch = epoch + 1;
    }

    fn start_split(&mut self, split: &str, total_items: usize) {
        self.show(|renderer| renderer.start_split(split, total_items));
        self.split = Some((split.to_owned(), total_items));
    }

    fn update_split(&mut self, items_processed: usize) {
        self.show(|renderer| renderer.update_split(items_processed));
    }

    fn end_split(&mut self) {
        self.show(|renderer| renderer.end_split());
        self.split = None;
    }

    fn end(&mut self) {
        self.show(|renderer| renderer.end());
    }

    fn log_event_training(&mut self, event: String) {
        self.show(|renderer| renderer.log_event_training(event));
    }
}

impl MetricsRendererEvaluation for StandbyRenderer {
    fn update_test(&mut self, name: EvaluationName, state: MetricState) {
        self.show(|renderer| renderer.update_test(name, state));
    }

    fn on_test_end(&mut self, summary: Option<LearnerSummary>) -> Result<(), Box<dyn Error>> {
        self.shown
            .as_mut()
            .map_or(Ok(()), |renderer| renderer.on_test_end(summary))
    }
}

impl EvaluationProgressLogger for StandbyRenderer {
    fn start_global_progress(&mut self, total_tests: usize) {
        self.show(|renderer| renderer.start_global_progress(total_tests));
    }

    fn start_test(&mut self, name: &str, total_items: usize) {
        self.show(|renderer| renderer.start_test(name, total_items));
    }

    fn update_test_progress(&mut self, items_processed: usize) {
        self.show(|renderer| renderer.update_test_progress(items_processed));
    }

    fn end_test(&mut self) {
        self.show(|renderer| renderer.end_test());
    }

    fn end_global_progress(&mut self) {
        self.show(|renderer| renderer.end_global_progress());
    }

    fn log_event_evaluation(&mut self, event: String) {
        self.show(|renderer| renderer.log_event_evaluation(event));
    }
}
