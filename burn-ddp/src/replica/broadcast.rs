//! Writes another rank's values, or earlier ones, into a module.

use std::any::Any;

use burn::module::{ModuleMapper, Param};
use burn::prelude::*;
use burn::tensor::kind::Basic;

use super::{Entry, Inventory};
use crate::group::{launches_kernels, like};
use crate::packing::{CHUNK_BYTES, Packing};
use crate::reducer::group_by_size;
use crate::transport::NCCL;
use crate::transport::host::Collective;
use crate::{Pending, ProcessGroup, Result};

/// Gives `module`, whose inventory this is, the values that `root` has in the `selected` entries.
/// On an error the module is left as it was.
pub(crate) fn broadcast<M: Module>(
    group: &ProcessGroup,
    module: &mut M,
    inventory: &Inventory,
    root: usize,
    selected: impl Fn(usize) -> bool,
) -> Result<()> {
    let start = |label: &str, flat| group.transport().broadcast(label, flat, root);
    receive(group, inventory, root, selected, start)?.write(module, inventory);
    Ok(())
}

/// Like [`broadcast`], inside a step that will check the calls. It does not wait for a GPU.
pub(crate) fn enqueue_broadcast(
    group: &ProcessGroup,
    inventory: &Inventory,
    root: usize,
    selected: impl Fn(usize) -> bool,
) -> Result<Received> {
    let start = |label: &str, flat| group.enqueue(label, flat, Collective::Broadcast(root));
    receive(group, inventory, root, selected, start)
}

/// Another rank's values, by entry.
pub(crate) struct Received(Vec<Option<Value>>);

impl Received {
    pub(crate) fn write<M: Module>(self, module: &mut M, inventory: &Inventory) {
        if self.0.iter().any(Option::is_some) {
            write(module, inventory, self.0);
        }
    }
}

fn receive(
    group: &ProcessGroup,
    inventory: &Inventory,
    root: usize,
    selected: impl Fn(usize) -> bool,
    start: impl Fn(&str, Tensor<1>) -> Box<dyn Pending>,
) -> Result<Received> {
    let entries = &inventory.entries;
    let wanted = |&index: &usize| {
        selected(index) && entries[index].tied_to.is_none() && entries[index].len() > 0
    };
    let (floats, others): (Vec<usize>, Vec<usize>) = (0..entries.len())
        .filter(wanted)
        .partition(|&index| inventory.can_pack(index));
    let is_root = group.rank() == root;
    let packing = Packing::aligned_if(group.transport().name() == NCCL);
    let mut values: Vec<Option<Value>> = entries.iter().map(|_| None).collect();

    for chunk in group_by_size(&floats, CHUNK_BYTES, |index| {
        (entries[index].dtype, entries[index].bytes())
    }) {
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
        // Under fusion, each clone of another thread's tensor looks like a new one, and would be
        // sent again at every step. The inventory's clone is this thread's.
        for (index, (value, entry)) in values.iter_mut().zip(entries).enumerate() {
            let is_bare = entry.node.is_none() && launches_kernels(&entry.tensor.device());
            *value = (is_bare && selected(index)).then_some(Value::Listed);
        }
    }
    Ok(Received(values))
}

/// Puts back the `selected` float buffers that `module` had when `inventory` was taken. Nothing
/// else can change behind a shared reference.
pub(crate) fn restore_buffers<M: Module>(
    module: &mut M,
    inventory: &Inventory,
    selected: impl Fn(&Entry) -> bool,
) {
    // A pending batch-norm update would otherwise overwrite what is restored.
    drop(module.valid());
    let earlier = |entry: &Entry| {
        (!entry.trainable && entry.dtype.is_float() && selected(entry)).then_some(Value::Listed)
    };
    write(
        module,
        inventory,
        inventory.entries.iter().map(earlier).collect(),
    );
}

enum Value {
    Flat(Tensor<1>),
    Host(TensorData),
    /// The tensor in the inventory.
    Listed,
}

fn write<M: Module>(module: &mut M, inventory: &Inventory, values: Vec<Option<Value>>) {
    *module = module.clone().map(&mut Writer {
        entries: &inventory.entries,
        values: values.into_iter(),
        written: Vec::new(),
    });
}

struct Writer<'a> {
    entries: &'a [Entry],
    values: std::vec::IntoIter<Option<Value>>,
    /// What each entry so far was given, so that tied parameters stay one leaf.
    written: Vec<Option<Box<dyn Any>>>,
}

impl Writer<'_> {
    fn next<const D: usize, K: Basic + 'static>(
        &mut self,
        finish: impl FnOnce(Tensor<D, K>, &Entry) -> Tensor<D, K>,
    ) -> Option<Tensor<D, K>> {
        let entry = self.entries.get(self.written.len())?;
        let device = entry.tensor.device();
        let tensor = match (self.values.next()?, entry.tied_to) {
            (_, Some(first)) => self.written[first]
                .as_ref()
                .and_then(|tensor| tensor.downcast_ref().cloned()),
            (Some(Value::Flat(flat)), _) => {
                let tensor: Tensor<D> = like(flat, entry.shape.clone(), &device);
                Some(finish(Tensor::from_dispatch(tensor.into_dispatch()), entry))
            }
            (Some(Value::Host(data)), _) => Some(finish(
                Tensor::from_data(data, (&device, entry.dtype)),
                entry,
            )),
            (Some(Value::Listed), _) => Some(Tensor::from_dispatch(entry.tensor.dispatch())),
            (None, _) => None,
        };
        self.written
            .push(tensor.clone().map(|tensor| Box::new(tensor) as _));
        tensor
    }
}

impl ModuleMapper for Writer<'_> {
    fn map_float<const D: usize>(&mut self, param: Param<Tensor<D>>) -> Param<Tensor<D>> {
        let as_leaf = |tensor: Tensor<D>, entry: &Entry| match entry.trainable {
            true => tensor.require_grad(),
            false => tensor,
        };
        replace(param, self.next(as_leaf))
    }

    fn map_int<const D: usize>(&mut self, param: Param<Tensor<D, Int>>) -> Param<Tensor<D, Int>> {
        replace(param, self.next(|tensor, _| tensor))
    }

    fn map_bool<const D: usize>(
        &mut self,
        param: Param<Tensor<D, Bool>>,
    ) -> Param<Tensor<D, Bool>> {
        replace(param, self.next(|tensor, _| tensor))
    }
}

fn replace<T: burn::module::ParameterValue>(param: Param<T>, value: Option<T>) -> Param<T> {
    match value {
        Some(value) => param.map(|_| value),
        None => param,
    }
}
