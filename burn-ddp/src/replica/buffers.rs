//! Notices which buffers changed, so that frozen weights are never sent again.

use std::collections::BTreeSet;

use burn::tensor::DType;

use super::compare::hash_values;
use super::{Entry, Inventory};
use crate::Result;

/// For each buffer, a number that changes when the buffer does.
#[derive(Debug, Default, PartialEq)]
pub(crate) struct Versions(Vec<u64>);

impl Versions {
    pub(crate) fn of(inventory: &Inventory) -> Result<Self> {
        let version = |entry: &Entry| match entry.node {
            _ if entry.trainable || matches!(entry.dtype, DType::QFloat(_)) => Ok(0),
            // Tensors are immutable, so a new value is a new node.
            Some(node) => Ok(node),
            None => hash_values(entry),
        };
        inventory
            .entries
            .iter()
            .map(version)
            .collect::<Result<_>>()
            .map(Self)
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

/// A set of entries, one bit each.
#[derive(Debug)]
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
