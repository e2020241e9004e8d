//! Finds where two replicas differ.

use std::collections::BTreeMap;

use burn::prelude::*;

use super::{Entry, Inventory};
use crate::comm::gather;
use crate::support::short_hash;
use crate::tensor::{CHUNK_BYTES, launches_kernels, pack, read};
use crate::{Error, ProcessGroup, Result};

/// A hex digest of all parameters and buffers of `module`: equal for replicas with equal bits.
pub fn digest<M: Module>(module: &M) -> Result<String> {
    joint_digest(module, [])
}

/// The [`digest`] of a model that has further tensors, each with its entry and its [`hash_data`].
pub(crate) fn joint_digest<M: Module>(
    module: &M,
    further: impl IntoIterator<Item = (usize, u64)>,
) -> Result<String> {
    let mut hasher = blake3::Hasher::new();
    let inventory = Inventory::of(module)?;
    let mut hashes = hash_all(&inventory, &Vec::from_iter(0..inventory.entries.len()))?;
    for (entry, hash) in further {
        hashes.insert(entry, hash);
    }
    for hash in hashes {
        hasher.update(&hash.to_le_bytes());
    }
    Ok(hasher.finalize().to_hex()[..32].to_owned())
}

pub(crate) fn hash_values(entry: &Entry) -> Result<u64> {
    Ok(hash_data(&entry.portable_data()?))
}

pub(crate) fn hash_data(data: &TensorData) -> u64 {
    short_hash(blake3::hash(data.as_bytes()))
}

/// The [`hash_values`] of these entries. Each copy from a GPU waits for it, so they are packed.
fn hash_all(inventory: &Inventory, indices: &[usize]) -> Result<Vec<u64>> {
    let entries = &inventory.entries;
    let on_gpu = inventory.device.as_ref().is_some_and(launches_kernels);
    let is_packed =
        |&index: &usize| on_gpu && inventory.can_pack(index) && entries[index].len() > 0;
    let packed: Vec<usize> = indices.iter().copied().filter(is_packed).collect();
    let mut hashes = vec![None; entries.len()];
    for chunk in inventory.groups(&packed, CHUNK_BYTES) {
        let data = read(pack(
            chunk.iter().map(|&index| entries[index].tensor.flat()),
        ))?;
        let mut rest = data.as_bytes();
        for index in chunk {
            let own = rest.split_off(..entries[index].bytes());
            hashes[index] = own.map(|bytes| short_hash(blake3::hash(bytes)));
        }
    }
    let hash = |&index: &usize| hashes[index].map_or_else(|| hash_values(&entries[index]), Ok);
    indices.iter().map(hash).collect()
}

/// Fails on every rank unless all hold tensors of the same names, shapes, types and roles.
pub(crate) fn compare_layouts(group: &ProcessGroup, inventory: &Inventory) -> Result<()> {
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
    let all = gather(group.host(), "model description", &own)?;
    let (ours, theirs) = (&all[0], &all[rank]);
    let index = ours.iter().zip(theirs).take_while(|(a, b)| a == b).count();
    let [ours, theirs] =
        [ours, theirs].map(|lines| lines.get(index).map_or("nothing more", |line| line));
    Err(Error::Mismatch(format!(
        "the ranks hold different models: rank 0 has {ours} where rank {rank} has {theirs}; \
         build and freeze the model in the same way on every rank"
    )))
}

/// The `selected` entries whose bits differ between ranks, each with its [`odd_one_out`].
pub(crate) fn differences(
    group: &ProcessGroup,
    inventory: &Inventory,
    selected: impl Fn(&Entry) -> bool,
) -> Result<BTreeMap<usize, (usize, usize)>> {
    let entries = inventory.entries.iter().enumerate();
    let entries = entries.filter(|(_, entry)| selected(entry));
    let indices: Vec<usize> = entries.map(|(index, _)| index).collect();
    let own = hash_all(inventory, &indices)?;
    let all = group.host().labelled("replica check").all_gather(&own)?;
    let difference = |(place, index)| {
        let hashes: Vec<u64> = all.iter().skip(place).step_by(own.len()).copied().collect();
        Some((index, odd_one_out(&hashes)?))
    };
    Ok(indices
        .into_iter()
        .enumerate()
        .filter_map(difference)
        .collect())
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
