//! Which run a checkpoint belongs to.
//!
//! Each start of a job is a run of its own, which knows all that it found in the ranks' folders.
//! So the latest run is the one that knows the others, whatever any clock says.

use std::collections::BTreeMap;

use burn::module::ParamId;
use serde::{Deserialize, Serialize};

/// Stands for the run of the checkpoints that plain Burn wrote.
const PLAIN_BURN: u64 = 0;
/// Stands for the run of those with a manifest of version 1.
const VERSION_1: u64 = 1;

/// Manifests store this, so its fields are a format.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Run {
    pub(super) id: u64,
    /// What the user called it.
    pub(super) name: Option<String>,
    /// By id, the runs before this one. Of those that it goes on from, it has taken over the
    /// checkpoints up to this serial number.
    earlier: BTreeMap<u64, Option<u64>>,
}

impl Run {
    pub(super) fn random_id() -> u64 {
        ParamId::new().val().max(VERSION_1 + 1)
    }

    /// A run that follows those `seen`. It goes on from the checkpoint with a serial number in a
    /// `parent` run, or else from nothing.
    pub(super) fn after<'a>(
        seen: impl Iterator<Item = &'a Self>,
        parent: Option<(&Self, u64)>,
        id: u64,
        name: Option<String>,
    ) -> Self {
        let known = seen.flat_map(|run| run.earlier.keys().chain([&run.id]));
        let mut earlier = BTreeMap::from_iter(known.map(|id| (*id, None)));
        if let Some((parent, serial)) = parent {
            earlier.extend(&parent.earlier);
            earlier.insert(parent.id, Some(serial));
        }
        Self { id, name, earlier }
    }

    pub(super) fn of_plain_burn() -> Self {
        Self::after([].into_iter(), None, PLAIN_BURN, None)
    }

    pub(super) fn of_version_1() -> Self {
        Self::after([].into_iter(), None, VERSION_1, None)
    }

    pub(super) fn is_plain_burn(&self) -> bool {
        self.id == PLAIN_BURN
    }

    pub(super) fn is_version_1(&self) -> bool {
        self.id == VERSION_1
    }

    pub(super) fn has_a_parent(&self) -> bool {
        self.earlier.values().any(Option::is_some)
    }

    /// Whether `other` is this run, or came before it.
    pub(super) fn knows(&self, other: &Self) -> bool {
        other.id == self.id || other.is_version_1() || self.earlier.contains_key(&other.id)
    }

    /// Whether the checkpoint with this `serial` number in `run` is one of this run's.
    pub(super) fn owns(&self, run: &Self, serial: u64) -> bool {
        run.id == self.id || self.earlier.get(&run.id).copied().flatten() >= Some(serial)
    }
}
