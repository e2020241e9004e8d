//! How the ranks' values of a metric make the whole set's.

use std::collections::BTreeMap;

use crate::learner::statistics::{FIGURES, SLOWEST_RANK};

/// How a metric's value for a whole set follows from the values that it logs for its batches.
///
/// Each rank checks this against the value that the metric itself gives at the end of a split.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Merge {
    /// Their mean, by the counts that the metric gives, as `NumericMetricState` takes it.
    Mean,
    /// Their mean by the batches' weights, for a metric that counts each batch as 1, as loss does.
    WeightedMean,
    /// Their geometric mean by the metric's counts, as for perplexity.
    GeometricMean,
    /// Their sum.
    Sum,
    /// The lowest.
    Min,
    /// The highest.
    Max,
    /// It is not about the data, as a rate or a temperature is not. The first rank's value stands.
    FirstRank,
}

/// Burn logs it for each batch, and the ranks' batches of one micro-batch make one of Burn's.
pub(super) const LEARNING_RATE: &str = "Learning Rate";

/// Burn shows nothing of a metric but its name. One that ends in `*` goes on with its settings.
/// The metrics that are missing keep state that their batches' values do not show.
const BURNS_OWN: [(&str, Merge); 19] = [
    ("Loss", Merge::WeightedMean),
    ("Accuracy", Merge::Mean),
    ("Top-K Accuracy @ TopK(*", Merge::Mean),
    ("Hamming Score @ Threshold(*", Merge::Mean),
    ("WER", Merge::Mean),
    ("CER", Merge::Mean),
    ("BLEU-*", Merge::Mean),
    ("ROUGE-L", Merge::Mean),
    ("PSNR@*", Merge::Mean),
    ("SSIM (dr=*", Merge::Mean),
    ("MS-SSIM (pr=*", Merge::Mean),
    (LEARNING_RATE, Merge::Mean),
    ("Perplexity", Merge::GeometricMean),
    ("Iteration Speed", Merge::FirstRank),
    ("CPU Usage", Merge::FirstRank),
    ("CPU Temperature", Merge::FirstRank),
    ("CPU Memory", Merge::FirstRank),
    ("Cuda", Merge::FirstRank),
    (SLOWEST_RANK, Merge::FirstRank),
];

/// By a metric's name, how it merges.
#[derive(Clone, Default)]
pub(in crate::learner) struct Merges(BTreeMap<String, Option<Merge>>);

impl Merges {
    /// `None` says that the metric does not merge, whatever its name.
    pub(in crate::learner) fn set(&mut self, name: &str, merge: Option<Merge>) {
        self.0.insert(name.into(), merge);
    }

    pub(super) fn of(&self, name: &str) -> Option<Merge> {
        let fits = |pattern: &str| match pattern.strip_suffix('*') {
            Some(start) => name.starts_with(start),
            None => name == pattern,
        };
        self.0.get(name).copied().unwrap_or_else(|| {
            let figures = FIGURES.map(|figure| (figure.0, Merge::Mean));
            let mut known = BURNS_OWN.into_iter().chain(figures);
            known.find(|it| fits(it.0)).map(|it| it.1)
        })
    }

    /// The names that the user has given.
    pub(super) fn names(&self) -> impl Iterator<Item = &String> {
        self.0.keys()
    }
}

#[cfg(test)]
mod tests {
    use burn::train::metric::*;

    use super::*;

    #[test]
    fn burns_metrics_have_the_names_that_are_listed() {
        let means = [
            AccuracyMetric::new().name(),
            TopKAccuracyMetric::new(3).name(),
            HammingScore::new().with_threshold(0.2).name(),
            WordErrorRate::new().name(),
            CharErrorRate::new().name(),
            BleuScore::new().name(),
            RougeLScore::new().name(),
            LearningRateMetric::new().name(),
        ];
        for name in means {
            assert_eq!(Merges::default().of(&name), Some(Merge::Mean), "{name}");
        }
        let recall = RecallMetric::multiclass(1, ClassReduction::Micro);
        assert_eq!(Merges::default().of(&recall.name()), None);
    }
}
