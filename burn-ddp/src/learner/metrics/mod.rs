//! Catches each rank's metrics, and logs whole-set values in their place.

mod files;
mod merge;
mod notices;
mod tally;

use std::collections::{BTreeMap, HashMap, VecDeque};
use std::path::Path;
use std::sync::{Arc, Mutex};

use burn::tensor::TensorReadError;
use burn::train::logger::MetricLogger;
use burn::train::metric::store::{
    Aggregate, EpochSummary, EventStoreClient, MetricsUpdate, NumericMetricUpdate, Split,
};
use burn::train::metric::{
    Metric, MetricDefinition, MetricEntry, MetricId, MetricMetadata, MetricName, NumericEntry,
    SerializedEntry,
};
use serde::{Deserialize, Serialize};

use super::FirstRank;
use crate::support::lock;
use files::{LogFiles, Logs};
pub use merge::Merge;
pub(super) use merge::Merges;
use notices::Notices;
use tally::Tallies;
pub(super) use tally::{Merged, Shown, Whose};

/// The whole-set values of each merged split, under a key like `valid 3`.
pub(super) type History = BTreeMap<String, BTreeMap<String, f64>>;

/// The text metric that shows the last whole-set validation values on the dashboard.
const DASHBOARD_LINE: &str = "Validation, all ranks";

/// Stands between Burn's event store and the loggers. Early stopping and the checkpointing strategy
/// read from it, so they see whole-set values on every rank.
#[derive(Clone)]
pub(super) struct Recorder(Arc<Mutex<State>>);

struct State {
    first_rank: FirstRank,
    /// The user's own.
    loggers: Vec<Box<dyn MetricLogger>>,
    files: LogFiles,
    /// The last epoch whose values the strategies may see.
    horizon: usize,
    names: HashMap<MetricId, MetricName>,
    history: History,
    merges: Merges,
    notices: Notices,
    dashboard_line: String,
    was_read: bool,
    current: Current,
}

/// The split that is being recorded.
#[derive(Default)]
struct Current {
    key: String,
    /// The batches that Burn's metrics are working on.
    expected: VecDeque<Shown>,
    tallies: Tallies,
    /// Of the batches since the last progress line.
    recent: Tallies,
    logs: Logs,
    /// Not logged until the split is committed: validation may have to be done again.
    held: Vec<MetricsUpdate>,
}

/// The metrics of a training split so far. Checkpoints store it, so its fields are a format.
#[derive(Serialize, Deserialize)]
pub(super) struct UnfinishedSplit {
    epoch: usize,
    /// By rank.
    tallies: Vec<Tallies>,
    /// The first rank's.
    logs: Logs,
}

fn key(split: &Split, epoch: usize) -> String {
    format!("{split} {epoch}")
}

impl Recorder {
    pub(super) fn new(
        directory: &Path,
        loggers: Vec<Box<dyn MetricLogger>>,
        merges: Merges,
        first_rank: &FirstRank,
    ) -> Self {
        Self(Arc::new(Mutex::new(State {
            first_rank: first_rank.clone(),
            loggers,
            merges,
            files: LogFiles::new(directory),
            horizon: 0,
            names: HashMap::new(),
            history: History::new(),
            notices: Notices::new(first_rank),
            dashboard_line: "none yet".into(),
            was_read: false,
            current: Current::default(),
        })))
    }

    /// Waits until `store` has passed on all that it was sent: it answers in order.
    pub(super) fn wait_for(&self, store: &EventStoreClient) {
        store.find_metric(DASHBOARD_LINE, 1, Aggregate::Mean, &Split::Valid);
    }

    /// Whether `store` reads from here, and not from a logger that the user added earlier.
    pub(super) fn is_first_logger(&self, store: &EventStoreClient) -> bool {
        self.wait_for(store);
        lock(&self.0).was_read
    }

    /// Announces the `batch` that the next update is for.
    pub(super) fn expect_batch(&self, batch: Shown) {
        lock(&self.0).current.expected.push_back(batch);
    }

    /// A name that the user has given a merge for, and that no metric has.
    pub(super) fn unknown_name(&self) -> Option<String> {
        let state = lock(&self.0);
        let is_known = |name: &String| state.names.values().any(|other| **other == *name);
        state.merges.names().find(|name| !is_known(name)).cloned()
    }

    /// Whether either split has a metric that cannot be merged.
    pub(super) fn has_an_unmergeable(&self) -> bool {
        let state = lock(&self.0);
        state.names.values().any(|it| state.merges.of(it).is_none())
    }

    /// Those of the split that is being recorded.
    pub(super) fn unmergeable_so_far(&self) -> Vec<String> {
        let state = lock(&self.0);
        let names = state.current.tallies.keys();
        (names.filter(|it| state.merges.of(it).is_none()).cloned()).collect()
    }

    pub(super) fn warn_of_relaying(&self, names: Vec<String>) {
        lock(&self.0).notices.relaying(names);
    }

    pub(super) fn merge(
        &self,
        split: Split,
        epoch: usize,
        ranks: &[Tallies],
        items: usize,
    ) -> Merged {
        let state = &mut *lock(&self.0);
        let merged = Merged::empty(split, epoch).with(ranks, items, &state.merges);
        merged
            .refuted
            .iter()
            .for_each(|it| state.merges.set(it, None));
        state.notices.refuted(&merged);
        merged
    }

    pub(super) fn take_recent(&self) -> Tallies {
        std::mem::take(&mut lock(&self.0).current.recent)
    }

    /// The values of those metrics that merge.
    pub(super) fn merge_recent(&self, ranks: &[Tallies]) -> BTreeMap<String, f64> {
        let merges = &lock(&self.0).merges;
        Merged::empty(Split::Train, 0).with(ranks, 0, merges).values
    }

    pub(super) fn discard(&self) {
        lock(&self.0).end_current();
    }

    /// Forgets what has been recorded, unless it is the beginning of this very training split.
    pub(super) fn begin(&self, split: &Split, epoch: usize) {
        let state = &mut *lock(&self.0);
        if *split != Split::Train || state.current.key != key(split, epoch) {
            state.end_current();
        }
    }

    /// The training split of `epoch`, if it is under way and the ranks have these `tallies` of it.
    pub(super) fn unfinished(
        &self,
        epoch: usize,
        tallies: Vec<Tallies>,
    ) -> Option<UnfinishedSplit> {
        let current = &lock(&self.0).current;
        (current.key == key(&Split::Train, epoch)).then(|| UnfinishedSplit {
            epoch,
            tallies,
            logs: current.logs.clone(),
        })
    }

    /// After a resume. In a smaller group, a rank also takes the tallies of some that have gone.
    pub(super) fn go_on_with(&self, split: UnfinishedSplit, rank: usize, ranks: usize) {
        let state = &mut *lock(&self.0);
        state.end_current();
        state.current.key = key(&Split::Train, split.epoch);
        state.current.logs = split.logs;
        for (name, earlier) in split
            .tallies
            .into_iter()
            .skip(rank)
            .step_by(ranks)
            .flatten()
        {
            let merge = state.merges.of(&name);
            let tally = state.current.tallies.entry(name).or_default();
            tally.go_on_from(&earlier, merge);
        }
    }

    pub(super) fn hide_epochs_after(&self, epoch: usize) {
        lock(&self.0).horizon = epoch;
    }

    pub(super) fn set_logs_aside(&self, epoch: usize, aside: &Path) {
        let has_trained = self.has_merged(&Split::Train, epoch + 1);
        let last = [
            (Split::Train, epoch + usize::from(has_trained)),
            (Split::Valid, epoch),
        ];
        lock(&self.0).files.set_aside(last, aside);
    }

    /// Why a log could not be written, if one could not.
    pub(super) fn failure(&self) -> Option<String> {
        lock(&self.0).files.failure.clone()
    }

    pub(super) fn tallies(&self, split: &Split, epoch: usize) -> Tallies {
        let current = &lock(&self.0).current;
        match current.key == key(split, epoch) {
            true => current.tallies.clone(),
            false => Tallies::new(),
        }
    }

    pub(super) fn has_merged(&self, split: &Split, epoch: usize) -> bool {
        lock(&self.0).history.contains_key(&key(split, epoch))
    }

    pub(super) fn history(&self) -> History {
        lock(&self.0).history.clone()
    }

    pub(super) fn set_history(&self, history: History) {
        lock(&self.0).history = history;
    }

    /// Commits the split that is being recorded, if it is this one and `history` has its values.
    pub(super) fn commit_from(&self, history: &History, split: Split, epoch: usize) {
        let name = key(&split, epoch);
        if let Some(values) = history
            .get(&name)
            .filter(|_| lock(&self.0).current.key == name)
        {
            self.commit(&Merged {
                values: values.clone(),
                ..Merged::empty(split, epoch)
            });
        }
    }

    /// Logs the split, with `merged` as its final values.
    pub(super) fn commit(&self, merged: &Merged) {
        let state = &mut *lock(&self.0);
        let Merged {
            split,
            epoch,
            values,
            ..
        } = merged;
        let finals = state.names.iter().filter_map(|(id, name)| {
            let entry = NumericEntry::Final(*values.get(name.as_str())?);
            let text =
                SerializedEntry::new(format!("epoch {}", entry.current()), entry.serialize());
            Some(NumericMetricUpdate::new(
                MetricEntry::new(id.clone(), text),
                Some(entry),
                None,
            ))
        });
        let finals = MetricsUpdate::new(Vec::new(), finals.collect());
        for update in std::mem::take(&mut state.current.held)
            .into_iter()
            .chain([finals])
        {
            state.write(&update, *epoch, split);
        }
        state.end_current();
        for logger in state
            .loggers
            .iter_mut()
            .filter(|_| state.first_rank.is_us())
        {
            logger.log_epoch_summary(EpochSummary::new(*epoch, split.clone()));
        }
        if *split == Split::Valid {
            let shown: Vec<String> = values
                .iter()
                .map(|(name, value)| format!("{name} {value:.4}"))
                .collect();
            state.dashboard_line = format!("epoch {epoch}: {}", shown.join(", "));
        }
        tracing::info!("epoch {epoch}, {split}, all ranks: {values:?}");
        state.history.insert(key(split, *epoch), values.clone());
        state.notices.partial(merged, &state.merges);
    }
}

impl State {
    fn write(&mut self, update: &MetricsUpdate, epoch: usize, split: &Split) {
        for logger in self.loggers.iter_mut().filter(|_| self.first_rank.is_us()) {
            logger.log(update.clone(), epoch, split);
        }
        let numeric = update.entries_numeric.iter().map(|it| &it.entry);
        for entry in update.entries.iter().chain(numeric) {
            let value = &entry.serialized_entry;
            if let Some(name) = self
                .names
                .get(&entry.metric_id)
                .filter(|_| !value.is_not_available())
            {
                let log = self.current.logs.entry(name.to_string()).or_default();
                log.extend([&value.serialized, "\n"]);
            }
        }
        if self.first_rank.is_us() {
            self.files.write(&self.current.logs, split, epoch);
        }
    }

    fn end_current(&mut self) {
        self.current = Current::default();
        self.files.close();
    }
}

impl MetricLogger for Recorder {
    fn log(&mut self, mut update: MetricsUpdate, epoch: usize, split: &Split) {
        let state = &mut *lock(&self.0);
        update
            .entries
            .retain(|entry| state.names.contains_key(&entry.metric_id));
        state.current.key = key(split, epoch);
        // The one update that no batch announced is the end of the split.
        let batch = state.current.expected.pop_front();
        let numeric = update.entries_numeric.iter().map(|it| (&it.entry, true));
        for (entry, is_numeric) in update.entries.iter().map(|it| (it, false)).chain(numeric) {
            let Some(name) = state.names.get(&entry.metric_id) else {
                continue;
            };
            let tally = state.current.tallies.entry(name.to_string()).or_default();
            let value = NumericEntry::deserialize(&entry.serialized_entry.serialized);
            let value = value.ok().filter(|_| is_numeric);
            if let Some(batch) = batch {
                let recent = state.current.recent.entry(name.to_string()).or_default();
                recent.add((name, state.merges.of(name)), value.clone(), batch);
            }
            match batch {
                Some(batch) => tally.add((name, state.merges.of(name)), value, batch),
                None => tally.end(state.merges.of(name), value.map(|it| it.current())),
            }
        }
        match batch {
            Some(batch) if batch.whose == Whose::Earlier => return,
            Some(_) => {}
            None => update.entries_numeric.clear(),
        }
        match split {
            Split::Train => state.write(&update, epoch, split),
            _ => state.current.held.push(update),
        }
    }

    fn read_numeric(
        &mut self,
        name: &str,
        epoch: usize,
        split: &Split,
    ) -> Result<Vec<NumericEntry>, String> {
        let state = &mut *lock(&self.0);
        state.was_read = true;
        if epoch > state.horizon {
            return Ok(Vec::new());
        }
        let value = |key: &String| state.history.get(key)?.get(name).copied();
        if let Some(value) = value(&key(split, epoch)) {
            return Ok(vec![NumericEntry::Final(value)]);
        }
        let is_gap = state.history.keys().any(|other| {
            let later = other
                .strip_prefix(&format!("{split} "))
                .and_then(|other| other.parse().ok());
            later > Some(epoch) && value(other).is_some()
        });
        if !is_gap {
            return Ok(Vec::new());
        }
        // Plain Burn's checkpoints bring no history, and Burn's search for the best epoch ends at
        // the first gap. Its log files may have the value, and NaN is never the best.
        let logged = Some(state.files.read(name, split, epoch)).filter(|it| !it.is_empty());
        Ok(logged.unwrap_or_else(|| vec![NumericEntry::Final(f64::NAN)]))
    }

    fn log_metric_definition(&mut self, definition: MetricDefinition) {
        let state = &mut *lock(&self.0);
        if definition.name.as_str() != DASHBOARD_LINE {
            state
                .names
                .insert(definition.metric_id.clone(), definition.name.clone());
            for logger in &mut state.loggers {
                logger.log_metric_definition(definition.clone());
            }
        }
    }

    fn log_epoch_summary(&mut self, _: EpochSummary) {}
}

impl Metric for Recorder {
    type Input = ();

    fn name(&self) -> MetricName {
        Arc::new(DASHBOARD_LINE.to_owned())
    }

    fn update(&mut self, (): &(), _: &MetricMetadata) -> Result<SerializedEntry, TensorReadError> {
        self.compute()
    }

    fn compute(&mut self) -> Result<SerializedEntry, TensorReadError> {
        // With nothing serialized, no logger writes it.
        Ok(SerializedEntry::new(
            lock(&self.0).dashboard_line.clone(),
            String::new(),
        ))
    }

    fn clear(&mut self) {}
}
