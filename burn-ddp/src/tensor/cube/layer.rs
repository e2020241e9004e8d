//! One interface to the two back ends that `Cube` can be: with Burn's fusion layer, or without.

use std::fmt;
use std::hash::{DefaultHasher, Hash, Hasher};

use burn::backend::ir::{
    CustomOpIr, HandleContainer, InitOperationIr, OperationIr, OperationOutput, TensorIr,
};
use burn::backend::tensor::FloatTensor;
use burn::backend::{Backend, ExecutionError, StreamId, TensorMetadata};
use burn::prelude::Shape;
use burn_cubecl::CubeBackend;
use burn_cubecl::tensor::CubeTensor;
use burn_fusion::stream::Operation;
use burn_fusion::{Fusion, FusionBackend, NoOp, get_client};

type Compute = Box<dyn Fn(Vec<CubeTensor>) -> Vec<CubeTensor> + Send + Sync>;

pub(super) trait Layer: Backend {
    const IS_FUSED: bool;

    fn resolve(tensor: FloatTensor<Self>) -> CubeTensor;
    fn register(tensor: CubeTensor) -> FloatTensor<Self>;
    fn identity(tensor: &FloatTensor<Self>) -> u64;

    /// An operation of our own, from one or more tensors to flat ones of these `lengths`.
    fn apply(
        name: &'static str,
        inputs: Vec<FloatTensor<Self>>,
        lengths: Vec<usize>,
        compute: Compute,
    ) -> Vec<FloatTensor<Self>>;
}

fn hash(value: impl Hash) -> u64 {
    let mut hasher = DefaultHasher::new();
    value.hash(&mut hasher);
    hasher.finish()
}

impl Layer for CubeBackend {
    const IS_FUSED: bool = false;

    fn resolve(tensor: CubeTensor) -> CubeTensor {
        tensor
    }

    fn register(tensor: CubeTensor) -> CubeTensor {
        tensor
    }

    fn identity(tensor: &CubeTensor) -> u64 {
        let (handle, meta) = (&tensor.handle, &tensor.meta);
        let memory = (handle.memory.descriptor().id, handle.offset_start);
        hash((memory, meta.shape(), meta.strides()))
    }

    fn apply(
        _: &'static str,
        inputs: Vec<CubeTensor>,
        _: Vec<usize>,
        compute: Compute,
    ) -> Vec<CubeTensor> {
        compute(inputs)
    }
}

impl<B: FusionBackend<FloatTensorPrimitive = CubeTensor>> Layer for Fusion<B> {
    const IS_FUSED: bool = true;

    fn resolve(tensor: FloatTensor<Self>) -> CubeTensor {
        tensor.client.clone().resolve_tensor_float::<B>(tensor)
    }

    fn register(tensor: CubeTensor) -> FloatTensor<Self> {
        fuse::<B>(tensor)
    }

    fn identity(tensor: &FloatTensor<Self>) -> u64 {
        hash(tensor.id)
    }

    fn apply(
        name: &'static str,
        inputs: Vec<FloatTensor<Self>>,
        lengths: Vec<usize>,
        compute: Compute,
    ) -> Vec<FloatTensor<Self>> {
        let (client, dtype) = (inputs[0].client.clone(), inputs[0].dtype);
        let inputs: Vec<TensorIr> = inputs.into_iter().map(|input| input.into_ir()).collect();
        let output = |len| TensorIr::uninit(client.create_empty_handle(), Shape::new([len]), dtype);
        let outputs: Vec<TensorIr> = lengths.into_iter().map(output).collect();
        let tensors = CustomOpIr::new(name, &inputs, &outputs);
        let description = OperationIr::Custom(tensors.clone());
        let operation = Custom::<B>(tensors, compute, Default::default());
        client.register(StreamId::current(), description, operation)
    }
}

fn fuse<B: FusionBackend>(tensor: FloatTensor<B>) -> FloatTensor<Fusion<B>> {
    let client = get_client::<B>(&tensor.device());
    let init = InitOperationIr::create(tensor.shape(), tensor.dtype(), || {
        client.register_tensor_handle(B::float_tensor_handle(tensor))
    });
    let (stream, init) = (StreamId::current(), OperationIr::Init(init));
    client.register(stream, init, NoOp::<B>::new()).output()
}

/// Runs on fusion's thread, when its turn comes.
struct Custom<B>(CustomOpIr, Compute, std::marker::PhantomData<B>);

impl<B: FusionBackend<FloatTensorPrimitive = CubeTensor>> Operation<B::FusionRuntime>
    for Custom<B>
{
    fn execute(&self, handles: &mut HandleContainer<B::Handle>) -> Result<(), ExecutionError> {
        let Self(tensors, compute, _) = self;
        let inputs = tensors.inputs.iter();
        let results = compute(inputs.map(|it| handles.get_float_tensor::<B>(it)).collect());
        for (output, result) in tensors.outputs.iter().zip(results) {
            handles.register_float_tensor::<B>(&output.id, result);
        }
        Ok(())
    }
}

impl<B> fmt::Debug for Custom<B> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}
