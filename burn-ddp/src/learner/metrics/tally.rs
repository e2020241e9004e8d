//! Adds up a rank's values of a metric, and merges the ranks' sums.

use std::collections::{BTreeMap, BTreeSet};

use burn::train::metric::NumericEntry;
use burn::train::metric::store::Split;
use serde::{Deserialize, Serialize};

use super::merge::{LEARNING_RATE, Merge, Merges};

/// One rank's tallies, by metric.
pub(crate) type Tallies = BTreeMap<String, Tally>;

/// A batch that this rank's metrics are shown.
#[derive(Clone, Copy)]
pub(crate) struct Shown {
    pub(crate) items: usize,
    pub(crate) whose: Whose,
}

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Whose {
    /// `leads` says whether no lower rank has a batch in the same micro-batch.
    Own {
        weight: f64,
        leads: bool,
    },
    OtherRank,
    /// From before a resume, and so already logged.
    Earlier,
}

/// What one rank saw of one metric in one split. Checkpoints store it, so its fields are a format.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub(crate) struct Tally {
    /// Of this rank's own batches, also from before a resume.
    own: Sums,
    own_items: usize,
    /// What the metric itself has been shown, by the counts that it gives.
    #[serde(skip)]
    shown: Sums,
    shown_items: usize,
    /// The metric's own value for the whole split.
    reported: Option<f64>,
    /// Whether that is not what its merge makes of the batches' values.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    is_refuted: bool,
    /// All that older checkpoints have: by the metric's counts, and by items.
    #[serde(skip_serializing)]
    by_count: Sums,
    #[serde(skip_serializing)]
    by_items: Sums,
}

#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
#[serde(into = "(f64, f64)")]
struct Sums {
    /// For `Min` and `Max`, the value itself.
    sum: f64,
    weight: f64,
}

impl From<Sums> for (f64, f64) {
    fn from(sums: Sums) -> Self {
        (sums.sum, sums.weight)
    }
}

impl Sums {
    fn of(merge: Merge, value: f64, weight: f64) -> Self {
        let (sum, weight) = match merge {
            Merge::Mean | Merge::WeightedMean => (value * weight, weight),
            Merge::GeometricMean => (value.ln() * weight, weight),
            _ => (value, 1.0),
        };
        Self { sum, weight }
    }

    fn plus(self, other: Self, merge: Merge) -> Self {
        let sum = match merge {
            _ if other.weight == 0.0 => self.sum,
            _ if self.weight == 0.0 => other.sum,
            Merge::Min => self.sum.min(other.sum),
            Merge::Max => self.sum.max(other.sum),
            _ => self.sum + other.sum,
        };
        let weight = self.weight + other.weight;
        Self { sum, weight }
    }

    fn value(self, merge: Merge) -> f64 {
        match merge {
            Merge::Mean | Merge::WeightedMean => self.sum / self.weight,
            Merge::GeometricMean => (self.sum / self.weight).exp(),
            _ => self.sum,
        }
    }
}

impl Tally {
    /// `entry` is `None` for a metric that has no number for a batch.
    pub(super) fn add(
        &mut self,
        (name, merge): (&str, Option<Merge>),
        entry: Option<NumericEntry>,
        batch: Shown,
    ) {
        self.shown_items += batch.items;
        if let Whose::Own { .. } = batch.whose {
            self.own_items += batch.items;
        }
        let (Some(merge), Some(entry)) = (merge, entry) else {
            return;
        };
        let count = match entry {
            NumericEntry::Aggregated { count, .. } => count as f64,
            _ => 1.0,
        };
        let sums = |weight| Sums::of(merge, entry.current(), weight);
        self.shown = self.shown.plus(sums(count), merge);
        let weight = match batch.whose {
            Whose::Own { leads: false, .. } if name == LEARNING_RATE => return,
            // A loss of several values has counted them itself.
            Whose::Own { weight, .. } if merge == Merge::WeightedMean && count == 1.0 => weight,
            Whose::Own { .. } => count,
            _ => return,
        };
        self.own = self.own.plus(sums(weight), merge);
    }

    /// Takes over the sums of a tally from before a resume.
    pub(super) fn go_on_from(&mut self, earlier: &Self, merge: Option<Merge>) {
        let (sums, items) = match merge {
            _ if earlier.own_items > 0 => (earlier.own, earlier.own_items),
            Some(Merge::Mean) => (earlier.by_count, earlier.by_items.weight as usize),
            Some(Merge::WeightedMean) => (earlier.by_items, earlier.by_items.weight as usize),
            _ => return,
        };
        self.own = merge.map_or(sums, |merge| self.own.plus(sums, merge));
        self.own_items += items;
    }

    /// Takes the value that the metric has `reported` at the end of the split.
    pub(super) fn end(&mut self, merge: Option<Merge>, reported: Option<f64>) {
        self.reported = reported;
        let checked = merge.filter(|it| *it != Merge::FirstRank && self.shown_items > 0);
        self.is_refuted = (checked.zip(reported)).is_some_and(|it| !self.bears_out(it.0, it.1));
    }

    fn bears_out(&self, merge: Merge, reported: f64) -> bool {
        let found = self.shown.value(merge);
        match self.shown.weight == 0.0 {
            true => !reported.is_finite() || reported == 0.0,
            false => {
                (reported - found).abs() <= 1e-5 * found.abs()
                    || !reported.is_finite() && !found.is_finite()
            }
        }
    }
}

/// The whole-set values of one split.
#[derive(Debug)]
pub(crate) struct Merged {
    pub(crate) split: Split,
    pub(crate) epoch: usize,
    pub(crate) values: BTreeMap<String, f64>,
    /// The metrics whose values cover only so many of the split's items.
    pub(crate) partial: BTreeMap<String, usize>,
    pub(super) items: usize,
    /// The metrics that do not merge as they were said to.
    pub(super) refuted: Vec<String>,
}

impl Merged {
    pub(super) fn empty(split: Split, epoch: usize) -> Self {
        Self {
            split,
            epoch,
            values: BTreeMap::new(),
            partial: BTreeMap::new(),
            items: 0,
            refuted: Vec::new(),
        }
    }

    /// Takes in the `ranks`' tallies of a split that had so many `items`.
    pub(super) fn with(mut self, ranks: &[Tallies], items: usize, merges: &Merges) -> Self {
        self.items = items;
        for name in BTreeSet::from_iter(ranks.iter().flat_map(BTreeMap::keys)) {
            let tallies = || ranks.iter().filter_map(|rank| rank.get(name));
            let mut merge = merges.of(name);
            if merge
                .take_if(|_| tallies().any(|it| it.is_refuted))
                .is_some()
            {
                self.refuted.push(name.clone());
            }
            let (value, covered) = match merge {
                Some(Merge::FirstRank) => (tallies().find_map(|it| it.reported), items),
                Some(merge) => {
                    let sums = tallies().fold(Sums::default(), |all, it| all.plus(it.own, merge));
                    let value = (sums.weight > 0.0).then(|| sums.value(merge));
                    let covered = tallies().map(|it| it.own_items).sum();
                    (value.or(tallies().find_map(|it| it.reported)), covered)
                }
                None => match tallies().rev().max_by_key(|it| it.shown_items) {
                    Some(fullest) => (fullest.reported, fullest.shown_items),
                    None => continue,
                },
            };
            self.values.extend(value.map(|value| (name.clone(), value)));
            if covered < items {
                self.partial.insert(name.clone(), covered);
            }
        }
        self
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Each batch is (value, count, items).
    fn rank(merge: Option<Merge>, batches: &[(f64, usize, usize)], reported: f64) -> Tallies {
        let mut tally = Tally::default();
        for &(aggregated_value, count, items) in batches {
            let (weight, leads) = (items as f64, true);
            let entry = NumericEntry::Aggregated {
                aggregated_value,
                count,
            };
            let whose = Whose::Own { weight, leads };
            tally.add(("", merge), Some(entry), Shown { items, whose });
        }
        tally.end(merge, Some(reported));
        Tallies::from([("M".to_owned(), tally)])
    }

    /// One rank has had 1 and 4 on three items each, and the other 16 on two.
    fn merged(merge: Option<Merge>, reported: f64) -> Merged {
        let mut merges = Merges::default();
        merges.set("M", merge);
        let first = rank(merge, &[(1.0, 1, 3), (4.0, 1, 3)], reported);
        let ranks = [first, rank(merge, &[(16.0, 1, 2)], 16.0)];
        Merged::empty(Split::Valid, 1).with(&ranks, 8, &merges)
    }

    #[test]
    fn each_way_to_merge_gives_the_whole_sets_value() {
        for (merge, first_ranks, expected) in [
            (Merge::Mean, 2.5, 7.0),
            (Merge::WeightedMean, 2.5, 47.0 / 8.0),
            (Merge::GeometricMean, 2.0, 4.0),
            (Merge::Sum, 5.0, 21.0),
            (Merge::Min, 1.0, 1.0),
            (Merge::Max, 4.0, 16.0),
            (Merge::FirstRank, 9.0, 9.0),
        ] {
            let merged = merged(Some(merge), first_ranks);
            assert!((merged.values["M"] - expected).abs() < 1e-12, "{merge:?}");
            assert!(merged.partial.is_empty() && merged.refuted.is_empty());
        }
    }

    #[test]
    fn a_metric_that_looks_like_a_mean_is_not_taken_for_one() {
        assert_eq!(merged(None, 2.5).partial["M"], 6);
    }

    #[test]
    fn a_metric_that_contradicts_its_merge_is_not_merged() {
        let merged = merged(Some(Merge::Mean), 3.0);
        assert_eq!((merged.partial["M"], &*merged.refuted[0]), (6, "M"));
    }
}
