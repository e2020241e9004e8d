//! Gives every rank one rank's parameters and buffers.

use burn::prelude::*;

use super::model::Value;
use super::{AnyModel, Changes, Entry, Inventory, Model, Values, compare_layouts};
use crate::comm::gather;
use crate::tensor::{CHUNK_BYTES, Packing, launches_kernels};
use crate::{Collective, Pending, ProcessGroup, Result};

impl ProcessGroup {
    /// Gives every rank the parameters and buffers of `root`'s module, or of a single `Param`.
    /// Each keeps its id, device, element type, and trainable or frozen state.
    pub fn broadcast_module<M: Module>(&self, mut module: M, root: usize) -> Result<M> {
        self.align();
        self.report((|| {
            let inventory = Inventory::of(&module)?;
            compare_layouts(self, &inventory)?;
            broadcast(self, &mut Model::new(&mut module), &inventory, root, |_| {
                true
            })
        })())?;
        Ok(module)
    }
}

/// Gives `model`, whose inventory this is, the values that `root` has in the `selected` entries.
/// On an error the model is left as it was.
pub(crate) fn broadcast(
    group: &ProcessGroup,
    model: &mut dyn AnyModel,
    inventory: &Inventory,
    root: usize,
    selected: impl Fn(usize) -> bool,
) -> Result<()> {
    let call = Collective::Broadcast { root };
    let start = |label: &str, flat| group.transport().start(label, flat, call);
    model.write(inventory, receive(group, inventory, root, selected, start)?);
    Ok(())
}

/// Gives the `changed` buffers of `model` the shapes that they have on `root`, and any values. A
/// buffer that gets its shape in forward has none on a rank that only replays. `changed` is this
/// rank's own. Every rank makes this call.
pub(crate) fn take_buffer_shapes(
    group: &ProcessGroup,
    model: &mut dyn AnyModel,
    inventory: &Inventory,
    root: usize,
    changed: &Changes,
) -> Result<()> {
    let entries = || inventory.entries.iter().enumerate();
    let describe =
        |(index, entry): (usize, &Entry)| (entry.shape.to_vec(), changed.contains(index));
    let own: Vec<(Vec<usize>, bool)> = entries().map(describe).collect();
    let all = gather(group.host(), "shapes of buffers", &own)?;
    if all.iter().any(|other| other.len() != own.len()) {
        return Ok(());
    }
    let resized = entries().map(|(index, entry)| {
        let shape = &all[root][index].0;
        let has_changed = all.iter().any(|rank| rank[index].1);
        let can_differ = has_changed && entry.dtype.is_float() && !entry.trainable;
        (can_differ && *shape != own[index].0 && shape.len() == own[index].0.len())
            .then(|| Value::Host(TensorData::zeros::<f32, _>(shape.clone())))
    });
    model.write(inventory, Values(resized.collect()));
    Ok(())
}

/// Like [`broadcast`], inside a step that will check the calls. It does not wait for a GPU.
pub(crate) fn enqueue_broadcast(
    group: &ProcessGroup,
    inventory: &Inventory,
    root: usize,
    selected: impl Fn(usize) -> bool,
) -> Result<Values> {
    let start = |label: &str, flat| {
        group
            .queue()
            .enqueue(label, flat, Collective::Broadcast { root })
    };
    receive(group, inventory, root, selected, start)
}

fn receive(
    group: &ProcessGroup,
    inventory: &Inventory,
    root: usize,
    selected: impl Fn(usize) -> bool,
    start: impl Fn(&str, Tensor<1>) -> Box<dyn Pending>,
) -> Result<Values> {
    let entries = &inventory.entries;
    let wanted = |&index: &usize| {
        selected(index) && entries[index].tied_to.is_none() && entries[index].len() > 0
    };
    let (floats, others): (Vec<usize>, Vec<usize>) = (0..entries.len())
        .filter(wanted)
        .partition(|&index| inventory.can_pack(index));
    let is_root = group.rank() == root;
    let packing = Packing::aligned_if(group.transport().works_on_device());
    let mut values: Vec<Option<Value>> = entries.iter().map(|_| None).collect();

    for chunk in inventory.groups(&floats, CHUNK_BYTES) {
        let label = format!("broadcast from `{}` on", entries[chunk[0]].path);
        let flat = packing.pack(chunk.iter().map(|&index| entries[index].tensor.flat()));
        let flat = start(&label, flat).wait()?;
        if !is_root {
            let parts = packing.unpack(flat, chunk.iter().map(|&index| entries[index].len()));
            for (&index, part) in chunk.iter().zip(parts) {
                values[index] = Some(Value::Flat(part));
            }
        }
    }
    for index in others {
        let (mut bytes, shape, dtype) = entries[index].portable_data()?.into_parts();
        let label = format!("broadcast of `{}`", entries[index].path);
        group
            .host()
            .labelled(label)
            .broadcast::<u8>(&mut bytes, root)?;
        values[index] = Some(Value::Host(TensorData::from_bytes(bytes, shape, dtype)));
    }
    if is_root {
        // Under fusion, each clone of a tensor that another thread made gets a new handle, and so
        // would count as changed at every step. The inventory's clone is this thread's: keep that.
        for (index, (value, entry)) in values.iter_mut().zip(entries).enumerate() {
            let is_known_by_handle =
                entry.autodiff_id.is_none() && launches_kernels(&entry.tensor.device());
            *value = (is_known_by_handle && selected(index)).then_some(Value::FromInventory);
        }
    }
    Ok(Values(values))
}
