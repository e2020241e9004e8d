//! The ranks that joined a running job. Where one of them differs from the rest, it is the one to go.

use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::comm::gather;
use crate::{Error, ProcessGroup, Result};

#[derive(Default)]
pub(crate) struct Joiners {
    /// By rank. The first rank has been here longest, so it never counts as one.
    is_joiner: Vec<bool>,
    /// The generation that this holds for, and the step count at its start.
    generation: u64,
    steps: u64,
}

impl Joiners {
    /// For the generation that has just begun, with who `joined_late` by rank.
    pub(crate) fn new(
        group: &ProcessGroup,
        joined_late: impl Iterator<Item = bool>,
        steps: u64,
    ) -> Self {
        Self {
            is_joiner: joined_late
                .enumerate()
                .map(|(rank, late)| late && rank > 0)
                .collect(),
            generation: group.host().generation(),
            steps,
        }
    }

    pub(crate) fn count(&self) -> usize {
        self.is_joiner.iter().filter(|it| **it).count()
    }

    pub(crate) fn are_present(&self) -> bool {
        self.is_joiner.contains(&true)
    }

    /// Another optimizer or learning rate shows only in the weights. So they are compared at once,
    /// and after 1, 2, 4, … steps, before a wrong replica's next gradient can count.
    pub(super) fn is_check_due(&self, steps: u64) -> bool {
        let since = steps.saturating_sub(self.steps);
        self.are_present() && (since == 0 || since.is_power_of_two())
    }

    /// Turns away each joiner whose `own` value no other kind of rank has. `what` names the value.
    /// Every rank makes this call, and if any is turned away, all get an error.
    pub(crate) fn turn_away_if_differing<T>(
        &self,
        group: &ProcessGroup,
        what: &str,
        own: T,
    ) -> Result<()>
    where
        T: PartialEq + Serialize + DeserializeOwned,
    {
        if !self.are_present() || self.generation != group.host().generation() {
            return Ok(());
        }
        let all = gather(group.host(), what, &own)?;
        let is_usual = |value| (all.iter().zip(&self.is_joiner)).any(|it| it == (value, &false));
        let differing = Vec::from_iter(all.iter().map(|value| !is_usual(value)));
        if differing[group.rank()] {
            let error = turned_away(group, &format!("it differs from the job in {what}"));
            group.host().abort(&error.to_string());
            return Err(error);
        }
        if differing.contains(&true) {
            // This fails with the joiner's reason, as after the loss of any rank.
            group.host().labelled(what).barrier()?;
        }
        Ok(())
    }
}

/// The error of a joiner that does not fit in.
pub(crate) fn turned_away(group: &ProcessGroup, why: &str) -> Error {
    Error::Mismatch(format!(
        "rank {} was turned away, because {why}: start a joiner with the same program, settings \
         and data as the job",
        group.rank()
    ))
}
