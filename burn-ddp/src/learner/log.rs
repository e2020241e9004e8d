//! The Learner's progress lines, for a run with no terminal.

use burn::train::LearnerModel;
use burn::train::metric::store::Split;

use super::events::Events;
use super::metrics::{Merged, Recorder};
use crate::step::Stepper;
use crate::telemetry::{Place, Reporter};
use crate::{Position, ProcessGroup, Result};

pub(super) struct RunLog<'a> {
    reporter: Reporter,
    recorder: &'a Recorder,
    /// Whether this rank prints while it is the first.
    is_wanted: bool,
    epochs: usize,
    /// Those of an epoch, over all ranks. A stream may have none to tell.
    items: usize,
}

impl<'a> RunLog<'a> {
    pub(super) fn new(
        group: &ProcessGroup,
        recorder: &'a Recorder,
        is_wanted: bool,
        epochs: usize,
    ) -> Self {
        Self {
            reporter: Reporter::new(group),
            recorder,
            is_wanted,
            epochs,
            items: 0,
        }
    }

    pub(super) fn begin_training(&mut self, items: usize) {
        self.items = items;
        self.reporter.restart_clock();
    }

    /// Counts a step from `start` to `end`, with so many `own_items`. Every rank makes this call.
    pub(super) fn step<M: LearnerModel>(
        &mut self,
        stepper: &Stepper,
        events: &mut Events<M>,
        (start, end): (Position, Position),
        own_items: usize,
    ) -> Result<()> {
        let statistics = stepper.statistics.unwrap_or_default();
        (self.reporter).note(statistics, own_items as f64, self.done(start));
        if !stepper.pace.is_due() {
            return Ok(());
        }
        events.flush();
        let (epoch, steps) = (end.epoch + 1, stepper.progress.steps);
        let place = Place {
            name: format!("epoch {epoch}/{}, step {steps}", self.epochs),
            done: self.done(end),
        };
        let recorder = self.recorder;
        let merge = |all: Vec<_>| Ok(recorder.merge_recent(&all));
        self.reporter.report(place, recorder.take_recent(), merge)
    }

    pub(super) fn end_split(&self, merged: &Merged) {
        if self.is_wanted && !merged.values.is_empty() {
            let split = match merged.split {
                Split::Train => "training",
                _ => "validation",
            };
            let name = format!("epoch {}/{}, whole {split} set", merged.epoch, self.epochs);
            self.reporter.summarize(&name, &merged.values);
        }
    }

    fn done(&self, Position { epoch, item }: Position) -> Option<f64> {
        let is_known = self.items > 0 && item <= self.items;
        is_known.then(|| (epoch as f64 + item as f64 / self.items as f64) / self.epochs as f64)
    }
}
