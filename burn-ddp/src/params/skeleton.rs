//! A module without its sharded parameters.

use std::collections::HashMap;
use std::sync::Arc;

use burn::module::{Devices, Flag, ModuleMapper, ModuleVisitor, Param, ParamId};
use burn::prelude::*;

/// The sharded parameters, each with its number among them.
pub(crate) type Hidden = Arc<HashMap<ParamId, usize>>;

/// Shows visitors and mappers only what every rank holds. So all that steps, compares, saves or
/// hands over a replicated model does the same for that part of a sharded one.
#[derive(Clone, Debug)]
pub(crate) struct Skeleton<M> {
    /// Its hidden parameters have no values.
    pub(crate) module: M,
    pub(crate) hidden: Hidden,
}

impl<M> Skeleton<M> {
    pub(crate) fn new(module: M, hidden: &Hidden) -> Self {
        let hidden = hidden.clone();
        Self { module, hidden }
    }

    fn change(self, change: impl FnOnce(M) -> M) -> Self {
        Self::new(change(self.module), &self.hidden)
    }
}

impl<M: Module> Module for Skeleton<M> {
    fn visit<V: ModuleVisitor>(&self, visitor: &mut V) {
        self.module.visit(&mut Filter(visitor, &self.hidden));
    }

    fn map<T: ModuleMapper>(self, mapper: &mut T) -> Self {
        let hidden = self.hidden.clone();
        self.change(|module| module.map(&mut Filter(mapper, &hidden)))
    }

    fn collect_devices(&self, devices: Devices) -> Devices {
        self.module.collect_devices(devices)
    }

    fn fork(self, device: &Device) -> Self {
        self.change(|module| module.fork(device))
    }

    fn to_device(self, device: &Device) -> Self {
        self.change(|module| module.to_device(device))
    }

    fn train(self) -> Self {
        self.change(M::train)
    }

    fn valid(&self) -> Self {
        Self::new(self.module.valid(), &self.hidden)
    }

    fn materialize(self) -> Self {
        self.change(M::materialize)
    }
}

struct Filter<'a, T>(&'a mut T, &'a Hidden);

impl<T: ModuleVisitor> ModuleVisitor for Filter<'_, T> {
    fn enter_module(&mut self, name: &str, container: &str) {
        self.0.enter_module(name, container);
    }

    fn exit_module(&mut self, name: &str, container: &str) {
        self.0.exit_module(name, container);
    }

    fn visit_float<const D: usize>(&mut self, param: &Param<Tensor<D>>) {
        if !self.1.contains_key(&param.id) {
            self.0.visit_float(param);
        }
    }

    fn visit_int<const D: usize>(&mut self, param: &Param<Tensor<D, Int>>) {
        self.0.visit_int(param);
    }

    fn visit_bool<const D: usize>(&mut self, param: &Param<Tensor<D, Bool>>) {
        self.0.visit_bool(param);
    }

    fn visit_flag(&mut self, flag: &Param<Flag>) {
        self.0.visit_flag(flag);
    }
}

impl<T: ModuleMapper> ModuleMapper for Filter<'_, T> {
    fn enter_module(&mut self, name: &str, container: &str) {
        self.0.enter_module(name, container);
    }

    fn exit_module(&mut self, name: &str, container: &str) {
        self.0.exit_module(name, container);
    }

    fn map_float<const D: usize>(&mut self, param: Param<Tensor<D>>) -> Param<Tensor<D>> {
        match self.1.contains_key(&param.id) {
            true => param,
            false => self.0.map_float(param),
        }
    }

    fn map_int<const D: usize>(&mut self, param: Param<Tensor<D, Int>>) -> Param<Tensor<D, Int>> {
        self.0.map_int(param)
    }

    fn map_bool<const D: usize>(
        &mut self,
        param: Param<Tensor<D, Bool>>,
    ) -> Param<Tensor<D, Bool>> {
        self.0.map_bool(param)
    }

    fn map_flag(&mut self, flag: Param<Flag>) -> Param<Flag> {
        self.0.map_flag(flag)
    }
}
