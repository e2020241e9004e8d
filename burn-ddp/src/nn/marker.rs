//! Finds our layers in a user's module by their type. Burn tells a visitor only a type's name.

use std::cell::Cell;

use burn::module::{
    Content, Devices, DisplaySettings, ModuleDisplay, ModuleDisplayDefault, ModuleMapper,
    ModuleVisitor,
};
use burn::prelude::*;

use crate::ProcessGroup;

thread_local! {
    static WAS_VISITED: Cell<bool> = const { Cell::new(false) };
}

/// The group of a `SyncBatchNorm`, as an empty module that notes when it is visited.
#[derive(Clone, Debug)]
pub(super) struct GroupField(pub(super) ProcessGroup);

/// Whether `module` has a batch norm that takes its statistics from one rank's batch.
#[cfg(feature = "train")]
pub(crate) fn has_plain_batch_norm<M: Module>(module: &M) -> bool {
    /// For the module and each field that is being visited, whether one was found in it.
    struct Search(Vec<bool>);
    impl ModuleVisitor for Search {
        fn enter_module(&mut self, _: &str, container: &str) {
            // Burn's own layer can have no marker, so its name must do.
            self.0.push(container == "Struct:BatchNorm");
        }

        fn exit_module(&mut self, _: &str, _: &str) {
            if let (Some(found), Some(outer)) = (self.0.pop(), self.0.last_mut()) {
                // The marker is the last field of a `SyncBatchNorm`, and cancels the one before it.
                *outer = !WAS_VISITED.take() && (*outer || found);
            }
        }
    }
    let mut search = Search(vec![false]);
    WAS_VISITED.set(false);
    module.visit(&mut search);
    search.0 == [true]
}

impl Module for GroupField {
    fn visit<V: ModuleVisitor>(&self, _: &mut V) {
        WAS_VISITED.set(true);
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

impl ModuleDisplayDefault for GroupField {
    fn content(&self, content: Content) -> Option<Content> {
        Some(content)
    }
}

impl ModuleDisplay for GroupField {
    fn format(&self, _: DisplaySettings) -> String {
        format!("{:?}", self.0)
    }
}
