//! Notices which buffers changed, so that frozen weights are never sent again.

use std::collections::BTreeSet;

use burn::backend::DispatchTensor;
use burn::tensor::DType;

use super::compare::hash_values;
use super::{Entry, Inventory};
use crate::Result;

/// For each buffer, what tells it from other values. Other entries have `None`.
#[derive(Default, PartialEq)]
pub(crate) struct Versions(Vec<Option<Version>>);

struct Version {
    /// A new value always has a new id. A new id need not be a new value.
    autodiff_id: Option<u64>,
    /// A GPU tensor's identity, or else a hash of the values if there is no id.
    value: Option<u64>,
    /// A tensor that is known by its memory is held, so that nothing is written there.
    _held: Option<DispatchTensor>,
}

impl PartialEq for Version {
    fn eq(&self, other: &Self) -> bool {
        let agree = |own: Option<u64>, other| own.is_some() && own == other;
        agree(self.autodiff_id, other.autodiff_id) || agree(self.value, other.value)
    }
}

impl Version {
    fn of(entry: &Entry) -> Result<Option<Self>> {
        if entry.trainable || matches!(entry.dtype, DType::QFloat(_)) {
            return Ok(None);
        }
        let (value, _held) = match (identity(entry), entry.autodiff_id) {
            (Some((identity, tensor)), _) => (Some(identity), Some(tensor)),
            (None, Some(_)) => (None, None),
            (None, None) => (Some(hash_values(entry)?), None),
        };
        let autodiff_id = entry.autodiff_id;
        Ok(Some(Self {
            autodiff_id,
            value,
            _held,
        }))
    }
}

/// Tells a GPU's tensors apart without copying their values to the host.
#[cfg(feature = "cubecl")]
fn identity(entry: &Entry) -> Option<(u64, DispatchTensor)> {
    let tensor = entry.tensor.dispatch_without_autodiff();
    Some((crate::tensor::cube::identity(&tensor)?, tensor))
}

#[cfg(not(feature = "cubecl"))]
fn identity(_: &Entry) -> Option<(u64, DispatchTensor)> {
    None
}

impl Versions {
    pub(crate) fn of(inventory: &Inventory) -> Result<Self> {
        let versions = inventory.entries.iter().map(Version::of);
        versions.collect::<Result<_>>().map(Self)
    }

    /// Makes `buffers` count as changed.
    pub(crate) fn forget(&mut self, buffers: &BTreeSet<usize>) {
        let known = self.0.len();
        buffers
            .range(..known)
            .for_each(|&index| self.0[index] = None);
    }

    /// The buffers whose version is not the one in `earlier`.
    pub(crate) fn since(&self, earlier: &Self) -> Changes {
        let mut changes = Changes::none(self.0.len());
        for (index, version) in self.0.iter().enumerate() {
            let changed = version.is_some() && earlier.0.get(index) != Some(version);
            changes.insert_if(index, changed);
        }
        changes
    }
}

/// A set of entries, one bit each.
#[derive(Clone, Debug)]
pub(crate) struct Changes(Vec<u8>);

impl Changes {
    pub(crate) fn none(entries: usize) -> Self {
        Self(vec![0; entries.div_ceil(8)])
    }

    pub(crate) fn insert_if(&mut self, index: usize, condition: bool) {
        self.0[index / 8] |= u8::from(condition) << (index % 8);
    }

    pub(crate) fn as_bytes(&self) -> &[u8] {
        &self.0
    }

    /// Adds the entries in the ranks' [`as_bytes`](Self::as_bytes).
    pub(crate) fn merge(&mut self, ranks: &[Vec<u8>]) {
        for (index, own) in self.0.iter_mut().enumerate() {
            *own = ranks.iter().fold(*own, |bits, other| bits | other[index]);
        }
    }

    pub(crate) fn contains(&self, index: usize) -> bool {
        self.0[index / 8] >> (index % 8) & 1 == 1
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.0.iter().all(|byte| *byte == 0)
    }
}
