//! Notices which buffers changed, so that frozen weights are never sent again.

use std::collections::BTreeSet;

use burn::backend::DispatchTensor;
use burn::tensor::DType;

use super::compare::hash_values;
use super::{Entry, Inventory};
use crate::Result;

/// For each buffer, a number that changes when the buffer does.
#[derive(Default)]
pub(crate) struct Versions(
    Vec<u64>,
    /// A tensor that is known by its memory is held, so that nothing is written there.
    #[allow(dead_code, reason = "only held")]
    Vec<DispatchTensor>,
);

impl PartialEq for Versions {
    fn eq(&self, other: &Self) -> bool {
        self.0 == other.0
    }
}

impl Versions {
    pub(crate) fn of(inventory: &Inventory) -> Result<Self> {
        let mut held = Vec::new();
        let mut version = |entry: &Entry| match entry.node {
            _ if entry.trainable || matches!(entry.dtype, DType::QFloat(_)) => Ok(0),
            // Tensors are immutable, so a new value is a new node.
            Some(node) => Ok(node),
            None => match identity(entry) {
                Some(identity) => {
                    held.push(entry.tensor.dispatch());
                    Ok(identity)
                }
                None => hash_values(entry),
            },
        };
        let versions = inventory.entries.iter().map(&mut version);
        Ok(Self(versions.collect::<Result<_>>()?, held))
    }

    /// Makes `buffers` count as changed.
    pub(crate) fn forget(&mut self, buffers: &BTreeSet<usize>) {
        let known = self.0.len();
        buffers.range(..known).for_each(|&index| self.0[index] = 0);
    }

    /// The buffers whose version is not the one in `earlier`.
    pub(crate) fn since(&self, earlier: &Self) -> Changes {
        let mut changes = Changes::none(self.0.len());
        for (index, version) in self.0.iter().enumerate() {
            let changed = *version != 0 && earlier.0.get(index) != Some(version);
            changes.0[index / 8] |= u8::from(changed) << (index % 8);
        }
        changes
    }
}

/// Tells a GPU's tensors apart without copying their values to the host.
#[cfg(feature = "cubecl")]
fn identity(entry: &Entry) -> Option<u64> {
    crate::cube::identity(entry.tensor.dispatch())
}

#[cfg(not(feature = "cubecl"))]
fn identity(_: &Entry) -> Option<u64> {
    None
}

/// A set of entries, one bit each.
#[derive(Clone, Debug)]
pub(crate) struct Changes(Vec<u8>);

impl Changes {
    pub(crate) fn none(entries: usize) -> Self {
        Self(vec![0; entries.div_ceil(8)])
    }

    pub(crate) fn as_bytes(&self) -> &[u8] {
        &self.0
    }

    /// Adds the entries in another rank's [`as_bytes`](Self::as_bytes).
    pub(crate) fn merge(&mut self, bytes: &[u8]) {
        self.0
            .iter_mut()
            .zip(bytes)
            .for_each(|(own, other)| *own |= other);
    }

    pub(crate) fn contains(&self, index: usize) -> bool {
        self.0[index / 8] >> (index % 8) & 1 == 1
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.0.iter().all(|byte| *byte == 0)
    }
}
