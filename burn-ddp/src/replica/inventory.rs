//! A module's tensors as a flat list, the same on every rank.

use std::any::Any;
use std::collections::HashMap;
use std::fmt::Write;

use burn::backend::DispatchTensor;
use burn::module::{ModuleVisitor, Param, ParamId};
use burn::optim::GradientsParams;
use burn::prelude::*;
use burn::tensor::DType;
use burn::tensor::kind::Basic;

use crate::decorator::node_id;
use crate::group::{ensure_supported, flatten};
use crate::support::short_hash;
use crate::transport::host::read;
use crate::{Error, Result};

/// The parameters and buffers of a module, in the order in which Burn visits them. Ranks name a
/// tensor by its index here, because a `ParamId` differs from process to process.
pub(crate) struct Inventory {
    pub(crate) entries: Vec<Entry>,
    /// The device that all trainable parameters are on, or else that of the first tensor.
    pub(crate) device: Option<Device>,
    /// Whether the module has a batch norm that takes its statistics from one rank's batch.
    #[cfg_attr(not(feature = "train"), expect(dead_code))]
    pub(crate) has_local_batch_norm: bool,
    /// A hash of everything about the entries but their values.
    pub(crate) layout: u64,
}

pub(crate) struct Entry {
    pub(crate) path: String,
    pub(crate) id: ParamId,
    pub(crate) shape: Shape,
    pub(crate) dtype: DType,
    pub(crate) trainable: bool,
    /// Whether it belongs to a `SyncBatchNorm`, whose statistics cover all ranks' batches.
    pub(crate) spans_ranks: bool,
    /// The tensor's node on the autodiff tape.
    pub(crate) node: Option<u64>,
    /// The earlier entry that this trainable one shares its leaf with.
    pub(crate) tied_to: Option<usize>,
    pub(crate) tensor: Box<dyn AnyTensor>,
}

impl Inventory {
    pub(crate) fn of<M: Module>(module: &M) -> Result<Self> {
        let mut census = Census::default();
        module.visit(&mut census);
        if census.has_float_buffer {
            // Batch norm holds its newest statistics back from visitors until this flushes them.
            drop(module.valid());
        }
        let mut collector = Collector {
            entries: Vec::with_capacity(census.floats),
            first_with_node: HashMap::with_capacity(census.floats),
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
            has_local_batch_norm: collector.has_local_batch_norm,
            layout: short_hash(blake3::hash(layout.as_bytes())),
            entries,
        })
    }

    /// Whether an entry can share a flat tensor with others of its type.
    pub(crate) fn can_pack(&self, index: usize) -> bool {
        let entry = &self.entries[index];
        entry.dtype.is_float() && Some(entry.tensor.device()) == self.device
    }

    /// The entries that get gradients, a tied one only once.
    pub(crate) fn leaves(&self) -> impl Iterator<Item = (usize, &Entry)> {
        let entries = self.entries.iter().enumerate();
        entries.filter(|(_, entry)| entry.trainable && entry.tied_to.is_none())
    }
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

/// A tensor of any rank and kind.
pub(crate) trait AnyTensor: Any + Send + Sync {
    fn device(&self) -> Device;
    fn data(&self) -> Result<TensorData>;
    fn dispatch(&self) -> DispatchTensor;
    #[cfg(feature = "cubecl")]
    fn dispatch_without_autodiff(&self) -> DispatchTensor;
    /// For floats: the values, flat and without autodiff.
    fn flat(&self) -> Tensor<1>;
    /// For floats: removes the flat gradient of a tensor like this one.
    fn remove_gradient(&self, from: &mut GradientsParams, id: ParamId) -> Option<Tensor<1>>;
    /// For floats: adds the flat gradient of a tensor like this one.
    fn insert_gradient(&self, into: &mut GradientsParams, id: ParamId, gradient: Tensor<1>);
    /// For floats: whether there is a gradient under `id`.
    fn has_gradient(&self, among: &GradientsParams, id: ParamId) -> bool;
}

impl<const D: usize, K: Basic + Send + Sync + 'static> AnyTensor for Tensor<D, K> {
    fn device(&self) -> Device {
        Tensor::device(self)
    }

    fn data(&self) -> Result<TensorData> {
        read(self.clone())
    }

    fn dispatch(&self) -> DispatchTensor {
        self.clone().into_dispatch()
    }

    #[cfg(feature = "cubecl")]
    fn dispatch_without_autodiff(&self) -> DispatchTensor {
        match self.dtype().is_float() {
            true => {
                (Tensor::<D>::from_dispatch(self.dispatch()).without_autodiff()).into_dispatch()
            }
            false => self.dispatch(),
        }
    }

    fn flat(&self) -> Tensor<1> {
        flatten(Tensor::<D>::from_dispatch(self.dispatch()).without_autodiff())
    }

    fn remove_gradient(&self, from: &mut GradientsParams, id: ParamId) -> Option<Tensor<1>> {
        from.remove::<D>(id)
            .map(|gradient| flatten(gradient.without_autodiff()))
    }

    fn insert_gradient(&self, into: &mut GradientsParams, id: ParamId, gradient: Tensor<1>) {
        into.register::<D>(id, gradient.reshape(self.shape()));
    }

    fn has_gradient(&self, among: &GradientsParams, id: ParamId) -> bool {
        among.get::<D>(id).is_some()
    }
}

/// A first, cheap look at a module. It reads every tensor, so lazy ones draw their values in order.
#[derive(Default)]
struct Census {
    floats: usize,
    has_float_buffer: bool,
}

impl ModuleVisitor for Census {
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
    sync_batch_norm_depth: usize,
    has_local_batch_norm: bool,
    first_with_node: HashMap<u64, usize>,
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
            spans_ranks: self.sync_batch_norm_depth > 0,
            node: None,
            tied_to: None,
            tensor: Box::new(tensor),
        })
    }
}

impl ModuleVisitor for Collector {
    fn enter_module(&mut self, name: &str, container: &str) {
        self.parents.push(self.path.len());
        self.path.extend([name, "."]);
        self.sync_batch_norm_depth += usize::from(container == "Struct:SyncBatchNorm");
        self.has_local_batch_norm |=
            container == "Struct:BatchNorm" && self.sync_batch_norm_depth == 0;
    }

    fn exit_module(&mut self, _: &str, container: &str) {
        self.path.truncate(self.parents.pop().unwrap_or(0));
        self.sync_batch_norm_depth -= usize::from(container == "Struct:SyncBatchNorm");
    }

    fn visit_float<const D: usize>(&mut self, param: &Param<Tensor<D>>) {
        let tensor = param.base();
        if let Err(error) = ensure_supported(&tensor.device()) {
            self.error = Some(error);
            return;
        }
        let (index, node, trainable) = (
            self.entries.len(),
            node_id(&tensor),
            tensor.is_require_grad(),
        );
        let first = node
            .filter(|_| trainable)
            .map(|node| *self.first_with_node.entry(node).or_insert(index));
        let entry = self.add(param.id, tensor);
        entry.trainable = trainable;
        entry.node = node;
        entry.tied_to = first.filter(|&first| first != index);
    }

    fn visit_int<const D: usize>(&mut self, param: &Param<Tensor<D, Int>>) {
        self.add(param.id, param.base());
    }

    fn visit_bool<const D: usize>(&mut self, param: &Param<Tensor<D, Bool>>) {
        self.add(param.id, param.base());
    }
}
