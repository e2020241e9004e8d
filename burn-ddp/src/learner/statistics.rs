//! Shows each step's statistics as metrics.

use std::collections::VecDeque;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use burn::tensor::TensorReadError;
use burn::train::metric::state::{FormatOptions, NumericMetricState};
use burn::train::metric::{
    Metric, MetricAttributes, MetricMetadata, MetricName, Numeric, NumericAttributes, NumericEntry,
    SerializedEntry,
};
use burn::train::{LearnerModel, SupervisedTraining};

use crate::StepStatistics;
use crate::support::lock;

/// A metric's name, its unit, and how to read it.
type Figure = (&'static str, &'static str, fn(&StepStatistics) -> f64);

pub(super) const FIGURES: [Figure; 4] = [
    ("Backward Time", "ms", |it| millis(it.backward)),
    ("Communication Time", "ms", |it| millis(it.communication)),
    ("Exposed Communication", "ms", |it| millis(it.exposed)),
    ("Data Sent", "MB", |it| it.bytes_sent as f64 / 1e6),
];

pub(super) const SLOWEST_RANK: &str = "Slowest Rank";

fn millis(time: Duration) -> f64 {
    time.as_secs_f64() * 1e3
}

/// The statistics of the batches that a metric has yet to see: it runs behind, on another thread.
#[derive(Clone, Default)]
struct Inbox(Arc<Mutex<VecDeque<StepStatistics>>>);

impl Inbox {
    fn next(&self) -> StepStatistics {
        lock(&self.0).pop_front().unwrap_or_default()
    }
}

/// Passes statistics on to the metrics, if there are any.
#[derive(Clone, Default)]
pub(super) struct StatisticsMetrics(Vec<Inbox>);

impl StatisticsMetrics {
    pub(super) fn register<M: LearnerModel>(
        &mut self,
        mut training: SupervisedTraining<M>,
    ) -> SupervisedTraining<M> {
        if !self.0.is_empty() {
            return training;
        }
        let mut inbox = || self.0.push_mut(Inbox::default()).clone();
        for figure in FIGURES {
            training = training.metric_train_numeric(FigureMetric {
                figure,
                inbox: inbox(),
                state: NumericMetricState::new(),
            });
        }
        training.metric_train(SlowestRank {
            inbox: inbox(),
            rank: 0,
        })
    }

    /// Call it before each training batch's event.
    pub(super) fn expect_batch(&self, statistics: StepStatistics) {
        for inbox in &self.0 {
            lock(&inbox.0).push_back(statistics);
        }
    }
}

#[derive(Clone)]
struct FigureMetric {
    figure: Figure,
    inbox: Inbox,
    state: NumericMetricState,
}

impl FigureMetric {
    fn format(&self) -> FormatOptions {
        FormatOptions::new(self.name())
            .unit(self.figure.1)
            .precision(2)
    }
}

impl Metric for FigureMetric {
    type Input = ();

    fn name(&self) -> MetricName {
        Arc::new(self.figure.0.into())
    }

    fn attributes(&self) -> MetricAttributes {
        MetricAttributes::Numeric(NumericAttributes {
            unit: Some(self.figure.1.into()),
            higher_is_better: false,
        })
    }

    fn update(&mut self, (): &(), _: &MetricMetadata) -> Result<SerializedEntry, TensorReadError> {
        self.state.update(self.figure.2(&self.inbox.next()), 1);
        Ok(self.state.compute_update(self.format()))
    }

    fn compute(&mut self) -> Result<SerializedEntry, TensorReadError> {
        Ok(self.state.compute_final(self.format()))
    }

    fn clear(&mut self) {
        self.state.reset();
    }
}

impl Numeric for FigureMetric {
    fn value(&self) -> Option<NumericEntry> {
        Some(self.state.current_value())
    }

    fn running_value(&self) -> Option<NumericEntry> {
        Some(self.state.running_value())
    }

    fn final_value(&self) -> NumericEntry {
        self.state.final_value()
    }
}

/// Text, since a mean of ranks says nothing.
#[derive(Clone)]
struct SlowestRank {
    inbox: Inbox,
    rank: usize,
}

impl Metric for SlowestRank {
    type Input = ();

    fn name(&self) -> MetricName {
        Arc::new(SLOWEST_RANK.into())
    }

    fn update(&mut self, (): &(), _: &MetricMetadata) -> Result<SerializedEntry, TensorReadError> {
        self.rank = self.inbox.next().slowest_rank;
        let rank = self.rank.to_string();
        Ok(SerializedEntry::new(rank.clone(), rank))
    }

    fn compute(&mut self) -> Result<SerializedEntry, TensorReadError> {
        Ok(SerializedEntry::new(self.rank.to_string(), String::new()))
    }

    fn clear(&mut self) {}
}
