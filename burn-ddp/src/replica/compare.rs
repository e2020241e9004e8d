//! Finds where two replicas differ.

use std::collections::BTreeMap;

use burn::prelude::*;

use super::{Entry, Inventory};
use crate::support::short_hash;
use crate::{Error, ProcessGroup, Result};

/// A hex digest of all parameters and buffers of `module`: equal for replicas with equal bits.
pub fn digest<M: Module>(module: &M) -> Result<String> {
    let mut hasher = blake3::Hasher::new();
    for entry in &Inventory::of(module)?.entries {
        hasher.update(&hash_values(entry)?.to_le_bytes());
    }
    Ok(hasher.finalize().to_hex()[..32].to_owned())
}

pub(super) fn hash_values(entry: &Entry) -> Result<u64> {
    Ok(short_hash(blake3::hash(entry.portable_data()?.as_bytes())))
}

/// Fails on every rank unless all hold tensors of the same names, shapes, types and roles.
pub(crate) fn compare(group: &ProcessGroup, inventory: &Inventory) -> Result<()> {
    let layouts = group
        .host()
        .labelled("model layout")
        .all_gather(&[inventory.layout])?;
    let Some(rank) = layouts.iter().position(|layout| *layout != layouts[0]) else {
        return Ok(());
    };
    let line = |entry: &Entry| {
        let mut line = format!("`{}` of shape ", entry.path);
        entry.describe(&mut line);
        line
    };
    let own: Vec<String> = inventory.entries.iter().map(line).collect();
    let all = group.gather("model description", &own)?;
    let (ours, theirs) = (&all[0], &all[rank]);
    let index = ours.iter().zip(theirs).take_while(|(a, b)| a == b).count();
    let [ours, theirs] =
        [ours, theirs].map(|lines| lines.get(index).map_or("nothing more", |line| line));
    Err(Error::Mismatch(format!(
        "the ranks hold different models: rank 0 has {ours} where rank {rank} has {theirs}; \
         build and freeze the model in the same way on every rank"
    )))
}

/// Fails on every rank unless all hold the same bits in the entries that are `selected`.
pub(crate) fn check_values(
    group: &ProcessGroup,
    inventory: &Inventory,
    step: u64,
    selected: impl Fn(&Entry) -> bool,
) -> Result<()> {
    match differences(group, inventory, selected)?.pop_first() {
        Some((index, (rank, reference))) => Err(Error::Drift {
            path: inventory.entries[index].path.clone(),
            rank,
            reference,
            step,
        }),
        None => Ok(()),
    }
}

/// The `selected` entries whose bits differ between ranks, each with its [`odd_one_out`].
pub(crate) fn differences(
    group: &ProcessGroup,
    inventory: &Inventory,
    selected: impl Fn(&Entry) -> bool,
) -> Result<BTreeMap<usize, (usize, usize)>> {
    let entries = inventory.entries.iter().enumerate();
    let entries = entries.filter(|(_, entry)| selected(entry));
    let own = entries.clone().map(|(_, entry)| hash_values(entry));
    let own = own.collect::<Result<Vec<_>>>()?;
    let all = group.host().labelled("replica check").all_gather(&own)?;
    let difference = |(place, (index, _))| {
        let hashes: Vec<u64> = all.iter().skip(place).step_by(own.len()).copied().collect();
        Some((index, odd_one_out(&hashes)?))
    };
    Ok(entries.enumerate().filter_map(difference).collect())
}

/// The first index that differs from the most common value, and the first that holds it.
fn odd_one_out(values: &[u64]) -> Option<(usize, usize)> {
    values.iter().find(|value| **value != values[0])?;
    let count = |index: &usize| {
        values
            .iter()
            .filter(|value| **value == values[*index])
            .count()
    };
    let common = (0..values.len()).rev().max_by_key(count)?;
    let odd = values.iter().position(|value| *value != values[common])?;
    Some((odd, common))
}

#[cfg(test)]
mod tests {
    use super::odd_one_out;

    #[test]
    fn blames_the_minority_and_on_a_tie_the_higher_rank() {
        assert_eq!(odd_one_out(&[7, 7, 7]), None);
        assert_eq!(odd_one_out(&[1, 7, 7]), Some((0, 1)));
        assert_eq!(odd_one_out(&[7, 7, 1]), Some((2, 0)));
        assert_eq!(odd_one_out(&[7, 1]), Some((1, 0)));
    }
}
