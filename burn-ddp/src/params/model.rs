//! Writes values into a module, entry by entry.

use std::any::Any;

use burn::module::{ModuleMapper, Param};
use burn::prelude::*;
use burn::tensor::kind::Basic;

use super::{Entry, Inventory, flush_batch_norm};
use crate::Result;
use crate::tensor::unflatten;

/// A [`Model`] of any type.
pub(crate) trait AnyModel {
    fn inventory(&self) -> Result<Inventory>;

    /// Replaces the entries of `inventory`, which is this model's, that have a value.
    fn write(&mut self, inventory: &Inventory, values: Values);
}

/// The user's module, for as long as we may write to it.
pub(crate) struct Model<'a, M> {
    pub(crate) module: &'a mut M,
    /// Whether it was given another rank's values, or earlier ones.
    pub(crate) was_overwritten: bool,
}

/// By entry, what to write.
pub(crate) struct Values(pub(super) Vec<Option<Value>>);

pub(super) enum Value {
    Flat(Tensor<1>),
    Host(TensorData),
    /// The tensor in the inventory.
    FromInventory,
}

impl<'a, M: Module> Model<'a, M> {
    pub(crate) fn new(module: &'a mut M) -> Self {
        Self {
            module,
            was_overwritten: false,
        }
    }

    /// Puts back the `selected` float buffers that the model had when `inventory` was taken.
    /// Nothing else can change behind a shared reference.
    pub(crate) fn restore_buffers(
        &mut self,
        inventory: &Inventory,
        selected: impl Fn(&Entry) -> bool,
    ) {
        flush_batch_norm(self.module);
        let earlier = |entry: &Entry| {
            (!entry.trainable && entry.dtype.is_float() && selected(entry))
                .then_some(Value::FromInventory)
        };
        self.replace(inventory, inventory.entries.iter().map(earlier).collect());
        self.was_overwritten = true;
    }

    fn replace(&mut self, inventory: &Inventory, values: Vec<Option<Value>>) {
        *self.module = self.module.clone().map(&mut Writer {
            entries: &inventory.entries,
            values: values.into_iter(),
            written: Vec::new(),
        });
    }
}

impl<M: Module> AnyModel for Model<'_, M> {
    fn inventory(&self) -> Result<Inventory> {
        Inventory::of(self.module)
    }

    fn write(&mut self, inventory: &Inventory, Values(values): Values) {
        if values.iter().any(Option::is_some) {
            let mut given = values.iter().flatten();
            self.was_overwritten |= given.any(|value| !matches!(value, Value::FromInventory));
            self.replace(inventory, values);
        }
    }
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
                let tensor: Tensor<D> = unflatten(flat, entry.shape.clone(), &device);
                Some(finish(Tensor::from_dispatch(tensor.into_dispatch()), entry))
            }
            (Some(Value::Host(data)), _) => Some(finish(
                Tensor::from_data(data, (&device, entry.dtype)),
                entry,
            )),
            (Some(Value::FromInventory), _) => Some(Tensor::from_dispatch(entry.tensor.dispatch())),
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
