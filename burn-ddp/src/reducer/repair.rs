//! The slow path, which averages what the closures *returned*.
//!
//! It is taken when a gradient went around the taps and landed after the exchange, or when a rank
//! ran no backward. Either way the ranks may have clipped different values inside the step, so
//! every gradient is sent again and the replicas cannot split.

use std::collections::HashMap;

use burn::optim::GradientsParams;

use super::accumulated::WeightedSums;
use super::exchange::Setting;
use super::{group_by_size, scaled, sum};
use crate::packing::{CHUNK_BYTES, pack, unpack};
use crate::{ReduceOp, Result};

/// `ran` lists the ranks whose backward took part in the exchanges, and `late` marks the entries
/// that hold a local part on top of what was exchanged.
pub(super) fn repair(
    setting: &Setting,
    gradients: &mut GradientsParams,
    ran: &[usize],
    late: &[bool],
    mut earlier: WeightedSums,
) -> Result<()> {
    let Setting {
        group,
        inventory,
        shares,
        step,
    } = setting;
    let (rank, entries) = (group.rank(), &inventory.entries);

    // Clones of a parameter share its id, under which Burn keeps the last one's gradient.
    let last_with_id: HashMap<_, _> = inventory
        .leaves()
        .map(|(index, entry)| (entry.id, index))
        .collect();
    let mut parts = vec![None; entries.len()];
    for index in last_with_id.into_values() {
        let entry = &entries[index];
        let factor = match late[index] || !ran.contains(&rank) {
            true => shares.factor(shares.lasts[rank]),
            // What was exchanged is the same everywhere, so one copy is the average.
            false => f64::from(ran.first() == Some(&rank)),
        };
        let returned = entry.tensor.remove_gradient(gradients, entry.id);
        let returned = returned
            .filter(|_| factor > 0.0)
            .map(|gradient| scaled(gradient.cast(entry.dtype), factor));
        parts[index] = sum(
            returned,
            earlier.take(index, |weight| shares.factor(weight)),
        );
    }

    let label = format!("repair of step {step}");
    let mut present: Vec<u8> = parts.iter().map(|part| u8::from(part.is_some())).collect();
    group
        .host()
        .labelled(label.as_str())
        .all_reduce(&mut present, ReduceOp::Max)?;
    let present: Vec<usize> = (0..entries.len())
        .filter(|&index| present[index] == 1)
        .collect();

    let size = |index: usize| (entries[index].dtype, entries[index].bytes());
    for chunk in group_by_size(&present, CHUNK_BYTES, size) {
        let own = |&index: &usize| {
            parts[index]
                .take()
                .unwrap_or_else(|| entries[index].zeros())
        };
        let flat = pack(chunk.iter().map(own));
        let flat = group
            .transport()
            .all_reduce(&label, flat, ReduceOp::Sum)
            .wait()?;
        let averaged = unpack(flat, chunk.iter().map(|&index| entries[index].len()));
        for (&index, gradient) in chunk.iter().zip(averaged) {
            entries[index]
                .tensor
                .insert_gradient(gradients, entries[index].id, gradient);
        }
    }
    Ok(())
}
