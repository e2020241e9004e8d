//! The progress lines of a custom loop.

use std::collections::BTreeMap;

use crate::comm::WeightedSum;
use crate::telemetry::{Place, Reporter};
use crate::{Ddp, ProcessGroup, Result};

type Sums = BTreeMap<String, WeightedSum>;

/// Has rank 0 print a line on standard output every few seconds, and after the first and last steps:
///
/// ```text
/// step 120/300: loss 2.4312, grad norm 0.8127, 310 items/s, 4% exposed, 19 s left
/// ```
///
/// Values are means over all ranks, and over the steps since the line before. The ranks
/// communicate only when a line is due.
#[derive(Debug)]
pub struct ProgressLog {
    reporter: Reporter,
    total_steps: u64,
    sums: Sums,
}

impl ProgressLog {
    /// For a loop that ends when [`Ddp::steps`] is `total_steps`. Pass 0 if that is not known.
    /// `BURN_DDP_LOG_INTERVAL` sets the time between lines.
    pub fn new(group: &ProcessGroup, total_steps: u64) -> Self {
        Self {
            reporter: Reporter::new(group),
            total_steps,
            sums: Sums::new(),
        }
    }

    /// Counts this rank's `(value, weight)` pairs toward the next line's mean of `name`.
    pub fn add(&mut self, name: &str, pairs: impl IntoIterator<Item = (impl Into<f64>, f64)>) {
        self.sums.entry(name.into()).or_default().add(pairs);
    }

    /// Counts the last step of `ddp`, whose batch weights it takes for numbers of items, and prints
    /// a line if one is due. Every rank makes this call, after each step's update.
    pub fn step(&mut self, ddp: &Ddp) -> Result<()> {
        let (steps, total) = (ddp.steps(), self.total_steps);
        let done = |steps: u64| (total > 0).then(|| steps as f64 / total as f64);
        let statistics = ddp.statistics().unwrap_or_default();
        let before = done(steps.saturating_sub(1));
        (self.reporter).note(statistics, ddp.stepper.last_weight, before);
        if !ddp.stepper.pace.is_due() && steps != total {
            return Ok(());
        }
        let name = match total {
            0 => format!("step {steps}"),
            _ => format!("step {steps}/{total}"),
        };
        let done = done(steps);
        (self.reporter).report(Place { name, done }, std::mem::take(&mut self.sums), means)
    }
}

fn means(ranks: Vec<Sums>) -> Result<BTreeMap<String, f64>> {
    let mean = |name: &String| {
        let sums = ranks.iter().map(|it| it.get(name).copied());
        let mean = WeightedSum::mean(sums.map(Option::unwrap_or_default).collect())?;
        Ok((name.clone(), mean))
    };
    ranks.iter().flat_map(Sums::keys).map(mean).collect()
}
