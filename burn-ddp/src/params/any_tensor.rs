//! Hides a tensor's rank and kind, so that all of a model's fit in one list.

use std::any::Any;

use burn::backend::DispatchTensor;
use burn::module::ParamId;
use burn::optim::GradientsParams;
use burn::prelude::*;
use burn::tensor::kind::Basic;

use crate::Result;
use crate::tensor::{flatten, read};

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
    /// For floats: the gradient under `id`, as it is.
    fn gradient(&self, among: &GradientsParams, id: ParamId) -> Option<DispatchTensor>;
    /// For floats: the gradient under `id`, flat.
    fn flat_gradient(&self, among: &GradientsParams, id: ParamId) -> Option<Tensor<1>>;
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

    fn gradient(&self, among: &GradientsParams, id: ParamId) -> Option<DispatchTensor> {
        among.get::<D>(id).map(Tensor::into_dispatch)
    }

    fn flat_gradient(&self, among: &GradientsParams, id: ParamId) -> Option<Tensor<1>> {
        among.get::<D>(id).map(|it| flatten(it.without_autodiff()))
    }
}
