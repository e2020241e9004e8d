//! The renderer of a rank that shows no dashboard, unless it becomes the first on a terminal.

use std::error::Error;
use std::io::{self, IsTerminal, Write};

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
    label: String,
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
            label: String::new(),
            epoch: 1,
            total_epochs: 0,
            split: None,
        }
    }

    /// One that never shows anything but a summary.
    pub(super) fn silent() -> Box<dyn MetricsRenderer> {
        Box::new(Self::new(&FirstRank::default(), Interrupter::new()))
    }

    fn show(&mut self, call: impl FnOnce(&mut dyn MetricsRenderer)) {
        if self.shown.is_none() && self.first_rank.is_us() && io::stdout().is_terminal() {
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

/// Only the first rank is given a summary.
fn print(summary: Option<LearnerSummary>) -> Result<(), Box<dyn Error>> {
    Ok(summary.map_or(Ok(()), |summary| writeln!(io::stdout(), "{summary}"))?)
}

/// A method that only passes its call on to the renderer that is shown, if one is.
macro_rules! forward {
    ($method:ident($($argument:ident: $type:ty),*)) => {
        fn $method(&mut self, $($argument: $type),*) {
            self.show(|renderer| renderer.$method($($argument),*));
        }
    };
}

impl MetricsRenderer for StandbyRenderer {
    forward!(manual_close());

    fn register_metric(&mut self, definition: MetricDefinition) {
        match &mut self.shown {
            Some(renderer) => renderer.register_metric(definition),
            None => self.definitions.push(definition),
        }
    }
}

impl MetricsRendererTraining for StandbyRenderer {
    forward!(update_train(state: MetricState));
    forward!(update_valid(state: MetricState));

    fn on_train_end(&mut self, summary: Option<LearnerSummary>) -> Result<(), Box<dyn Error>> {
        match &mut self.shown {
            Some(renderer) => renderer.on_train_end(summary),
            None => print(summary),
        }
    }
}

impl TrainingProgressLogger for StandbyRenderer {
    fn start(
        &mut self,
        total_epochs: usize,
        starting_epoch: usize,
        _: Option<usize>,
        label: Option<&str>,
    ) {
        self.label = label.unwrap_or("training").into();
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

    forward!(update_split(items_processed: usize));

    fn end_split(&mut self) {
        self.show(|renderer| renderer.end_split());
        self.split = None;
    }

    fn end(&mut self) {
        self.show(|renderer| renderer.end());
        if self.shown.is_none() && self.first_rank.is_us() {
            // Burn's own last words, which a script may wait for.
            drop(writeln!(io::stdout(), "{} ended.", self.label));
        }
    }

    forward!(log_event_training(event: String));
}

impl MetricsRendererEvaluation for StandbyRenderer {
    forward!(update_test(name: EvaluationName, state: MetricState));

    fn on_test_end(&mut self, summary: Option<LearnerSummary>) -> Result<(), Box<dyn Error>> {
        match &mut self.shown {
            Some(renderer) => renderer.on_test_end(summary),
            None => print(summary),
        }
    }
}

impl EvaluationProgressLogger for StandbyRenderer {
    forward!(start_global_progress(total_tests: usize));
    forward!(start_test(name: &str, total_items: usize));
    forward!(update_test_progress(items_processed: usize));
    forward!(end_test());
    forward!(end_global_progress());
    forward!(log_event_evaluation(event: String));
}
