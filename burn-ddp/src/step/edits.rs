//! What a closure has done to the gradients that backward gave it.

use burn::backend::DispatchTensor;
use burn::optim::GradientsParams;
use burn::prelude::*;

use crate::params::{Changes, Inventory};
use crate::tensor::are_clones;

/// Which gradients `backward()` gives to a closure, and what becomes of its edits.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum View {
    /// A custom loop's rule. An earlier micro-batch sees its own, and its edits are ignored. The
    /// last sees the step's average.
    Loop,
    /// The micro-batch's average, and edits are reported.
    #[cfg(feature = "train")]
    Average,
    /// This rank's own. What the closure returns counts, and edits are reported: they are right
    /// only on one rank.
    #[cfg(feature = "train")]
    Own,
    /// This rank's own, in a sharded step. Edits are reported to this rank alone.
    Sharded,
}

impl View {
    pub(super) fn is_own(self) -> bool {
        match self {
            #[cfg(feature = "train")]
            Self::Own => true,
            _ => false,
        }
    }
}

/// A gradient as backward gave it.
#[derive(Clone)]
pub(super) struct Given {
    pub(super) flat: Tensor<1>,
    /// The very tensor that the closure found.
    pub(super) shaped: DispatchTensor,
}

pub(super) struct Edits {
    /// The entries that had a gradient, which the closure did not return.
    pub(super) dropped: Changes,
    /// Whether it returned any other tensor than it was given.
    pub(super) has_replaced: bool,
}

impl Edits {
    pub(super) fn none(inventory: &Inventory) -> Self {
        Self {
            dropped: Changes::none(inventory.entries.len()),
            has_replaced: false,
        }
    }

    /// By entry, `got_gradient` says whether backward gave one, and `given` has it if it was kept.
    pub(super) fn find(
        inventory: &Inventory,
        (got_gradient, given): (&[bool], &[Option<Given>]),
        returned: &GradientsParams,
    ) -> Self {
        let mut edits = Self::none(inventory);
        // This also drops what only other ranks have used.
        let dropped_all = returned.is_empty() && got_gradient.contains(&true);
        for (index, entry) in inventory.leaves() {
            match (entry.tensor.gradient(returned, entry.id), &given[index]) {
                (None, _) => (edits.dropped).insert_if(index, got_gradient[index] || dropped_all),
                (Some(found), Some(given)) => {
                    edits.has_replaced |= !are_clones(&found, &given.shaped)
                }
                (Some(_), None) => edits.has_replaced = true,
            }
        }
        edits
    }
}
