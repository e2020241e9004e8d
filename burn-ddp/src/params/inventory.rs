//! A module's tensors as a flat list, the same on every rank.

use std::collections::HashMap;
use std::fmt::Write;

use burn::module::{ModuleVisitor, Param, ParamId};
use burn::prelude::*;
use burn::tensor::DType;
use burn::tensor::kind::Basic;

use super::any_tensor::AnyTensor;
use crate::support::short_hash;
use crate::tape::{autodiff_id, ensure_supported};
use crate::tensor::group_by_size;
use crate::{Error, Result};

/// The parameters and buffers of a module, in the order in which Burn visits them. Ranks name a
/// tensor by its index here, because a `ParamId` differs from process to process.
pub(crate) struct Inventory {
    pub(crate) entries: Vec<Entry>,
    /// The device that all trainable parameters are on, or else that of the first tensor.
    pub(crate) device: Option<Device>,
    /// A hash of everything about the entries but their values.
    pub(crate) layout: u64,
}

/// One parameter or buffer. Its index in the inventory is called an entry too.
pub(crate) struct Entry {
    pub(crate) path: String,
    pub(crate) id: ParamId,
    pub(crate) shape: Shape,
    pub(crate) dtype: DType,
    pub(crate) trainable: bool,
    pub(crate) autodiff_id: Option<u64>,
    /// The earlier entry that this trainable one shares its leaf with.
    pub(crate) tied_to: Option<usize>,
    pub(crate) tensor: Box<dyn AnyTensor>,
}

impl Inventory {
    pub(crate) fn of<M: Module>(module: &M) -> Result<Self> {
        let mut counter = Counter::default();
        module.visit(&mut counter);
        if counter.has_float_buffer {
            flush_batch_norm(module);
        }
        let mut collector = Collector {
            entries: Vec::with_capacity(counter.floats),
            first_with_id: HashMap::with_capacity(counter.floats),
            ..Collector::default()
        };
        module.visit(&mut collector);
        if let Some(error) = collector.error {
            return Err(error);
        }
        let entries = collector.entries;

        let mut trainable = entries.iter().filter(|entry| entry.trainable);
        let first = trainable.next().or(entries.first());
        let device = first.map(|entry| entry.tensor.device());
        if let Some(first) = first
            && let Some(other) = trainable.find(|entry| Some(entry.tensor.device()) != device)
        {
            return Err(Error::Usage(format!(
                "`{}` and `{}` are on different devices: keep each rank's model on one",
                first.path, other.path
            )));
        }

        let mut layout = String::new();
        for entry in &entries {
            layout += &entry.path;
            entry.describe(&mut layout);
        }
        Ok(Self {
            device,
            layout: short_hash(blake3::hash(layout.as_bytes())),
            entries,
        })
    }

    /// Whether an entry can share a flat tensor with others of its type.
    pub(crate) fn can_pack(&self, index: usize) -> bool {
        let entry = &self.entries[index];
        entry.dtype.is_float() && Some(entry.tensor.device()) == self.device
    }

    /// Cuts `indices` into groups of one element type and at most `bytes` each.
    pub(crate) fn groups(&self, indices: &[usize], bytes: usize) -> Vec<Vec<usize>> {
        let size = |index: usize| (self.entries[index].dtype, self.entries[index].bytes());
        group_by_size(indices, bytes, size)
    }

    /// The entries that get gradients, a tied one only once.
    pub(crate) fn leaves(&self) -> impl Iterator<Item = (usize, &Entry)> {
        let entries = self.entries.iter().enumerate();
        entries.filter(|(_, entry)| entry.trainable && entry.tied_to.is_none())
    }
}

/// Batch norm holds its newest statistics back until this. Before it, a visitor or a record would
/// miss them, and they would overwrite whatever is written.
pub(crate) fn flush_batch_norm<M: Module>(module: &M) {
    drop(module.valid());
}

impl Entry {
    pub(crate) fn len(&self) -> usize {
        self.shape.num_elements()
    }

    pub(crate) fn bytes(&self) -> usize {
        self.len() * self.dtype.size()
    }

    /// A flat tensor of zeros that could be this entry's gradient.
    pub(crate) fn zeros(&self) -> Tensor<1> {
        Tensor::zeros([self.len()], (&self.tensor.device().inner(), self.dtype))
    }

    /// The values in a form that does not depend on the back end.
    pub(crate) fn portable_data(&self) -> Result<TensorData> {
        let data = self.tensor.data()?;
        Ok(match self.dtype {
            dtype if dtype.is_bool() => data.convert_dtype(DType::U8),
            dtype if dtype.is_int() => data.convert_dtype(DType::I64),
            _ => data,
        })
    }

    /// Appends all that must be equal across ranks, but the path and the values. Checkpoints hold
    /// a hash of this text.
    pub(crate) fn describe(&self, text: &mut String) {
        // Back ends store ints and bools at different widths, and may still train together.
        let kind = match self.dtype {
            dtype if dtype.is_bool() => "bool",
            dtype if dtype.is_int() => "int",
            dtype => dtype.name(),
        };
        let shape = self.shape.as_slice();
        // Writing to a string cannot fail.
        let _ = match (self.trainable, self.tied_to) {
            (false, _) => write!(text, "{shape:?} ({kind}, not trainable)"),
            (true, None) => write!(text, "{shape:?} ({kind}, trainable)"),
            (true, Some(first)) => write!(text, "{shape:?} ({kind}, tied to tensor {first})"),
        };
    }
}

/// A first, cheap look at a module. It reads every tensor, so lazy ones draw their values in order.
#[derive(Default)]
struct Counter {
    floats: usize,
    has_float_buffer: bool,
}

impl ModuleVisitor for Counter {
    fn visit_float<const D: usize>(&mut self, param: &Param<Tensor<D>>) {
        self.floats += 1;
        self.has_float_buffer |= !Tensor::is_require_grad(param);
    }

    fn visit_int<const D: usize>(&mut self, param: &Param<Tensor<D, Int>>) {
        param.base();
    }

    fn visit_bool<const D: usize>(&mut self, param: &Param<Tensor<D, Bool>>) {
        param.base();
    }
}

#[derive(Default)]
struct Collector {
    /// Each name is followed by a dot.
    path: String,
    /// The length of `path` outside each module that is open.
    parents: Vec<usize>,
    first_with_id: HashMap<u64, usize>,
    entries: Vec<Entry>,
    error: Option<Error>,
}

impl Collector {
    fn add<const D: usize, K>(&mut self, id: ParamId, tensor: Tensor<D, K>) -> &mut Entry
    where
        K: Basic + Send + Sync + 'static,
    {
        self.entries.push_mut(Entry {
            path: self.path.strip_suffix('.').unwrap_or_default().to_owned(),
            id,
            shape: tensor.shape(),
            dtype: tensor.dtype(),
            trainable: false,
            autodiff_id: None,
            tied_to: None,
            tensor: Box::new(tensor),
        })
    }
}

impl ModuleVisitor for Collector {
    fn enter_module(&mut self, name: &str, _: &str) {
        self.parents.push(self.path.len());
        self.path.extend([name, "."]);
    }

    fn exit_module(&mut self, _: &str, _: &str) {
        self.path.truncate(self.parents.pop().unwrap_or(0));
    }

    fn visit_float<const D: usize>(&mut self, param: &Param<Tensor<D>>) {
        let tensor = param.base();
        if let Err(error) = ensure_supported(&tensor.device()) {
            self.error = Some(error);
            return;
        }
        let (index, id, trainable) = (
            self.entries.len(),
            autodiff_id(&tensor),
            tensor.is_require_grad(),
        );
        let first = id
            .filter(|_| trainable)
            .map(|id| *self.first_with_id.entry(id).or_insert(index));
        let entry = self.add(param.id, tensor);
        entry.trainable = trainable;
        entry.autodiff_id = id;
        entry.tied_to = first.filter(|&first| first != index);
    }

    fn visit_int<const D: usize>(&mut self, param: &Param<Tensor<D, Int>>) {
        self.add(param.id, param.base());
    }

    fn visit_bool<const D: usize>(&mut self, param: &Param<Tensor<D, Bool>>) {
        self.add(param.id, param.base());
    }
}
