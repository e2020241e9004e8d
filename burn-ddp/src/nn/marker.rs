//! Finds our layers in a user's module by their type. Burn tells a visitor only a type's name.

use std::cell::Cell;

use burn::module::{
    Content, Devices, DisplaySettings, ModuleDisplay, ModuleDisplayDefault, ModuleMapper,
    ModuleVisitor,
};
use burn::prelude::*;

use crate::ProcessGroup;

thread_local! {
    static VISITS: Cell<u64> = const { Cell::new(0) };
}

/// The group of a `SyncBatchNorm`, as an empty module that counts its visits.
#[derive(Clone, Debug)]
pub(super) struct Marked(pub(super) ProcessGroup);

/// Whether `module` has a batch norm that takes its statistics from one rank's batch.
#[cfg(feature = "train")]
pub(crate) fn has_plain_batch_norm<M: Module>(module: &M) -> bool {
    struct BatchNorms(u64);
    impl ModuleVisitor for BatchNorms {
        fn enter_module(&mut self, field: &str, container: &str) {
            // Burn's own layer can have no marker, so its name must do.
            self.0 += u64::from((field, container) == ("running_mean", "Struct:BatchNorm"));
        }
    }
    let (mut all, before) = (BatchNorms(0), VISITS.get());
    module.visit(&mut all);
    all.0 > VISITS.get() - before
}

impl Module for Marked {
    fn visit<V: ModuleVisitor>(&self, _: &mut V) {
        VISITS.set(VISITS.get() + 1);
    }
    fn map<M: ModuleMapper>(self, _: &mut M) -> Self {
        self
    }
    fn collect_devices(&self, devices: Devices) -> Devices {
        devices
    }
    fn fork(self, _: &Device) -> Self {
        self
    }
    fn to_device(self, _: &Device) -> Self {
        self
    }
    fn train(self) -> Self {
        self
    }
    fn valid(&self) -> Self {
        self.clone()
    }
    fn materialize(self) -> Self {
        self
    }
}

impl ModuleDisplayDefault for Marked {
    fn content(&self, content: Content) -> Option<Content> {
        Some(content)
    }
}

impl ModuleDisplay for Marked {
    fn format(&self, _: DisplaySettings) -> String {
        format!("{:?}", self.0)
    }
}
