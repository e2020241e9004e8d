//! What every rank knows of a sharded parameter.

use std::any::Any;
use std::sync::Arc;

use burn::backend::DispatchTensor;
use burn::lr_scheduler::module_lr_scheduler::ModuleLearningRate;
use burn::module::{Devices, ModuleMapper, ModuleVisitor, Param, ParamId};
use burn::optim::GradientsParams;
use burn::prelude::*;
use burn::tensor::DType;

use super::Owned;
use crate::Result;
use crate::tensor::{Tripwire, cast, flatten, read, unflatten, with_autodiff_of};

#[derive(Clone)]
pub(crate) struct ShardedParam {
    /// One for each clone of it in the model.
    pub(crate) places: Vec<Place>,
    pub(crate) id: ParamId,
    pub(crate) shape: Shape,
    /// As a record has it, which differs for a `Linear` in the column layout.
    pub(crate) saved_shape: Shape,
    pub(crate) dtype: DType,
    pub(crate) trainable: bool,
    device: Device,
    /// Shows whether its stand-in has been read.
    pub(super) tripwire: Tripwire,
    pub(crate) form: Arc<dyn Form>,
}

/// Where a parameter is in its model.
#[derive(Clone)]
pub(crate) struct Place {
    pub(crate) path: String,
    /// The number of tensors before it, and of float ones.
    pub(crate) entry: usize,
    pub(crate) float: usize,
}

/// What takes the rank of a parameter's tensor to do. Values are flat, and have no autodiff.
pub(crate) trait Form: Any + Send + Sync {
    /// The value as a record has it.
    fn save(&self, value: Tensor<1>) -> Result<TensorData>;
    fn load(&self, data: TensorData) -> Tensor<1>;
    /// `value` in the parameter's shape, at the cost of one element.
    fn filled(&self, value: f64) -> DispatchTensor;
    /// Removes the parameter's gradient, as it is.
    fn take_gradient(&self, from: &mut GradientsParams) -> Option<DispatchTensor>;
    fn flatten(&self, tensor: DispatchTensor) -> Tensor<1>;
    fn update(&self, path: &str, owned: Owned, step: (Tensor<1>, &ModuleLearningRate)) -> Owned;
}

pub(super) struct Typed<const D: usize> {
    /// What the model holds between passes: the user's `Param`, with one element.
    pub(super) at_rest: Param<Tensor<D>>,
    /// NaN in the whole shape, since layers read their parameters' shapes. It has no autodiff.
    pub(super) stand_in: Tensor<D>,
}

impl ShardedParam {
    /// For `param`, whose tensor has the right shape and type, and any values.
    pub(super) fn of<const D: usize>(param: Param<Tensor<D>>, places: Vec<Place>) -> Self {
        let value = param.base();
        let (shape, dtype, device) = (value.shape(), value.dtype(), value.device());
        let (one, tripwire) = (one_element(f64::NAN, &value), Tripwire::default());
        let stand_in = tripwire.nan(&value).expand(shape.clone());
        let saved = (param.clone().map(|_| stand_in.clone())).transform_for_save();
        Self {
            places,
            id: param.id,
            saved_shape: saved.lazy_shape(),
            trainable: value.is_require_grad(),
            form: Arc::new(Typed {
                at_rest: param.map(|_| with_autodiff_of(one, &device)),
                stand_in,
            }),
            shape,
            dtype,
            device,
            tripwire,
        }
    }

    pub(crate) fn path(&self) -> &str {
        &self.places[0].path
    }

    /// All that must be equal on every rank.
    pub(super) fn describe(&self) -> String {
        let paths = Vec::from_iter(self.places.iter().map(|it| it.path.as_str())).join("` and `");
        let state = if self.trainable {
            "trainable"
        } else {
            "frozen"
        };
        format!("the {state} `{paths}` of shape {}", self.shape)
    }

    pub(crate) fn len(&self) -> usize {
        self.shape.num_elements()
    }

    /// The caller has met it in the model, and so knows its rank.
    pub(super) fn typed<const D: usize>(&self) -> Option<&Typed<D>> {
        (&*self.form as &dyn Any).downcast_ref()
    }

    /// Flat, for a collective to fill.
    pub(super) fn room(&self, dtype: DType) -> Tensor<1> {
        Tensor::empty([self.len()], (&self.device.clone().inner(), dtype))
    }

    pub(super) fn zeros(&self, dtype: DType) -> Tensor<1> {
        Tensor::zeros([self.len()], (&self.device.clone().inner(), dtype))
    }

    pub(super) fn update(
        &self,
        owned: Owned,
        gradient: Tensor<1>,
        rate: &ModuleLearningRate,
    ) -> Owned {
        (self.form).update(self.path(), owned, (cast(gradient, self.dtype), rate))
    }
}

/// Of the type and on the device of `like`, without autodiff.
fn one_element<const D: usize>(value: f64, like: &Tensor<D>) -> Tensor<D> {
    let data = TensorData::new(vec![value], [1; D]).convert_dtype(like.dtype());
    Tensor::from_data(data, (&like.device().inner(), like.dtype()))
}

impl<const D: usize> Typed<D> {
    /// The user's `Param` with `value`, which has no autodiff.
    pub(super) fn with(&self, value: Tensor<D>, is_trainable: bool) -> Param<Tensor<D>> {
        let value = with_autodiff_of(value, &self.at_rest.lazy_device());
        (self.at_rest.clone().map(|_| value)).set_require_grad(is_trainable)
    }

    /// The user's `Param` with no values. Burn gives a record no way to fail, so saving it panics.
    pub(super) fn with_stand_in(&self, path: &str, is_trainable: bool) -> Param<Tensor<D>> {
        let refusal = format!("`{path}` is sharded, so save the model with `Trainer::export`");
        let param = self.with(self.stand_in.clone(), is_trainable);
        param.save_mapper(move |_| panic!("{refusal}"))
    }

    pub(super) fn shaped(&self, flat: Tensor<1>) -> Tensor<D> {
        flat.reshape(self.stand_in.shape())
    }
}

impl<const D: usize> Form for Typed<D> {
    fn save(&self, value: Tensor<1>) -> Result<TensorData> {
        let param = self.at_rest.clone().map(|_| self.shaped(value));
        read(param.transform_for_save().into_value())
    }

    fn load(&self, data: TensorData) -> Tensor<1> {
        let (device, dtype) = (self.at_rest.lazy_device(), self.stand_in.dtype());
        let tensor = Tensor::from_data(data, (&device, dtype));
        let loaded = (self.at_rest.clone()).transform_for_load(tensor, self.at_rest.id);
        flatten(loaded.into_value().without_autodiff())
    }

    fn filled(&self, value: f64) -> DispatchTensor {
        let one = one_element(value, &self.stand_in);
        one.expand::<D, _>(self.stand_in.shape()).into_dispatch()
    }

    fn take_gradient(&self, from: &mut GradientsParams) -> Option<DispatchTensor> {
        from.remove::<D>(self.at_rest.id).map(Tensor::into_dispatch)
    }

    fn flatten(&self, tensor: DispatchTensor) -> Tensor<1> {
        flatten(Tensor::<D>::from_dispatch(tensor).without_autodiff())
    }

    fn update(
        &self,
        path: &str,
        Owned {
            value,
            mut optimizer,
        }: Owned,
        (gradient, rate): (Tensor<1>, &ModuleLearningRate),
    ) -> Owned {
        let (id, device) = (self.at_rest.id, self.at_rest.lazy_device());
        let value: Tensor<D> = unflatten(value, self.stand_in.shape(), &device);
        let mut gradients = GradientsParams::new();
        gradients.register::<D>(id, self.shaped(gradient));
        let lone = Lone(path.into(), Param::initialized(id, value));
        let value = optimizer.step(rate.clone(), lone, gradients).1.into_value();
        let value = flatten(value.without_autodiff());
        Owned { value, optimizer }
    }
}

/// One parameter under the path that it has in its model, by which Burn finds its group.
#[derive(Clone, Debug)]
struct Lone<const D: usize>(String, Param<Tensor<D>>);

impl<const D: usize> Module for Lone<D> {
    fn visit<V: ModuleVisitor>(&self, visitor: &mut V) {
        visitor.enter_module(&self.0, "");
        self.1.visit(visitor);
        visitor.exit_module(&self.0, "");
    }

    fn map<M: ModuleMapper>(self, mapper: &mut M) -> Self {
        mapper.enter_module(&self.0, "");
        let param = mapper.map_float(self.1);
        mapper.exit_module(&self.0, "");
        Self(self.0, param)
    }

    fn collect_devices(&self, devices: Devices) -> Devices {
        self.1.collect_devices(devices)
    }

    fn fork(self, device: &Device) -> Self {
        Self(self.0, self.1.fork(device))
    }

    fn to_device(self, device: &Device) -> Self {
        Self(self.0, self.1.to_device(device))
    }

    fn train(self) -> Self {
        Self(self.0, self.1.train())
    }

    fn valid(&self) -> Self {
        Self(self.0.clone(), self.1.valid())
    }

    fn materialize(self) -> Self {
        self
    }
}
