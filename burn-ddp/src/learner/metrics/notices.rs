//! What the first rank tells the user about the metrics, once for each.

use std::collections::BTreeSet;

use super::{Merged, Merges};
use crate::learner::FirstRank;
use crate::support::warn;

pub(super) struct Notices {
    first_rank: FirstRank,
    /// Each is a word for a warning, and a metric that has had it.
    given: BTreeSet<(String, String)>,
}

impl Notices {
    pub(super) fn new(first_rank: &FirstRank) -> Self {
        Self {
            first_rank: first_rank.clone(),
            given: BTreeSet::new(),
        }
    }

    pub(super) fn relaying(&mut self, names: Vec<String>) {
        self.once("relayed", names, |names| {
            format!(
                "{names:?} cannot be merged from the ranks' values. It is still exact, because the \
                 ranks send each other their outputs, but that takes time. To avoid it, leave such \
                 a metric out, or if it is your own and a mean or a sum, say so with `with_merge`"
            )
        });
    }

    pub(super) fn refuted(&mut self, merged: &Merged) {
        self.once("refuted", merged.refuted.clone(), |names| {
            format!(
                "the values of {names:?} do not follow from their batches' as the `Merge` for that \
                 name has it, which is ignored from now on"
            )
        });
    }

    pub(super) fn partial(&mut self, merged: &Merged, merges: &Merges) {
        let Merged {
            split,
            epoch,
            items,
            partial,
            ..
        } = merged;
        for can_merge in [true, false] {
            let names = partial
                .keys()
                .filter(|it| merges.of(it).is_some() == can_merge);
            let cause = match can_merge {
                true => "the rest were a lost rank's, or came before a resume",
                false => {
                    "that cannot be merged, and has not seen the other outputs. Say how it merges \
                     with `with_merge`, or let the outputs travel with `with_portable_outputs`. \
                     A checkpoint holds only 64 MiB of them"
                }
            };
            self.once(&format!("partial {split}"), names.cloned().collect(), |names| {
                let covered = names.iter().map(|it| partial[it]).min().unwrap_or(0);
                format!(
                    "in epoch {epoch}, the {split} value of {names:?} covers {covered} of {items} \
                     items: {cause}"
                )
            });
        }
    }

    /// Warns of those among `names` that have not had this `kind` of warning.
    fn once(&mut self, kind: &str, mut names: Vec<String>, text: impl FnOnce(&[String]) -> String) {
        names.retain(|name| self.given.insert((kind.into(), name.clone())));
        if !names.is_empty() && self.first_rank.is_us() {
            warn(&text(&names));
        }
    }
}
