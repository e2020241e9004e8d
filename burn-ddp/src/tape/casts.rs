//! The 16-bit copies of parameters that forward gets under mixed precision.

use std::cell::Cell;
use std::collections::{HashMap, HashSet};
use std::sync::Mutex;

use burn::backend::DispatchTensor;
use burn::module::{ModuleVisitor, Param};
use burn::prelude::*;
use burn::tensor::DType;

use super::autodiff_id;
use crate::support::lock;
use crate::tensor::with_autodiff_of;

thread_local! {
    static IS_SUSPENDED: Cell<bool> = const { Cell::new(false) };
}

/// Those of one micro-batch.
pub(crate) struct Casts {
    pub(crate) dtype: DType,
    /// By the original's [`autodiff_id`]. Backward keeps what each use got, so a recurrent layer
    /// would otherwise hold a copy for each of its steps.
    copies: Mutex<HashMap<u64, DispatchTensor>>,
}

impl Casts {
    pub(super) fn new(dtype: DType) -> Self {
        let copies = Mutex::default();
        Self { dtype, copies }
    }

    /// Runs `body` with no casts on this thread.
    pub(crate) fn suspended<T>(body: impl FnOnce() -> T) -> T {
        struct Restore(bool);
        impl Drop for Restore {
            fn drop(&mut self) {
                IS_SUSPENDED.set(self.0);
            }
        }
        let _restore = Restore(IS_SUSPENDED.replace(true));
        body()
    }

    /// Casts `tensor` by an ordinary operation, through which its gradient flows.
    pub(crate) fn apply<const D: usize>(&self, tensor: Tensor<D>) -> Tensor<D> {
        match self.changes(tensor.dtype()) {
            true => tensor.cast(self.dtype),
            false => tensor,
        }
    }

    /// The values of `parameter`. No gradient flows from them, unless the caller taps them.
    pub(super) fn copy_of<const D: usize>(&self, parameter: Tensor<D>) -> Tensor<D> {
        let Some(id) = autodiff_id(&parameter).filter(|_| self.changes(parameter.dtype())) else {
            return self.apply(parameter);
        };
        let device = parameter.device();
        let make = || self.apply(parameter.without_autodiff()).into_dispatch();
        let copy = lock(&self.copies).entry(id).or_insert_with(make).clone();
        with_autodiff_of(Tensor::from_dispatch(copy), &device)
    }

    /// The type that a parameter of type `own` is cast to, unless it stays as it is.
    pub(crate) fn target(&self, own: DType) -> Option<DType> {
        self.changes(own).then_some(self.dtype)
    }

    /// What is in f64 or quantized was made so on purpose.
    fn changes(&self, dtype: DType) -> bool {
        let is_ordinary = matches!(dtype, DType::F32 | DType::Flex32 | DType::F16 | DType::BF16);
        is_ordinary && dtype != self.dtype && !IS_SUSPENDED.get()
    }
}

/// The paths of the tables of Burn's `Embedding` and of their adapters, which are not cast. Its
/// backward adds up a token's gradients one by one, and in bf16 that sum stalls after a few hundred.
pub(crate) fn embedding_tables<M: Module>(module: &M) -> HashSet<String> {
    let mut finder = TableFinder::default();
    module.visit(&mut finder);
    finder.found
}

#[derive(Default)]
struct TableFinder {
    /// Each field on the way, and whether it is a table.
    path: Vec<(String, bool)>,
    found: HashSet<String>,
}

impl ModuleVisitor for TableFinder {
    fn enter_module(&mut self, field: &str, container: &str) {
        let is_table = (container, field) == ("Struct:Embedding", "weight");
        self.path.push((field.into(), is_table));
    }

    fn exit_module(&mut self, _: &str, _: &str) {
        self.path.pop();
    }

    fn visit_float<const D: usize>(&mut self, _: &Param<Tensor<D>>) {
        if self.path.iter().any(|(_, is_table)| *is_table) {
            let fields = Vec::from_iter(self.path.iter().map(|(field, _)| field.as_str()));
            self.found.insert(fields.join("."));
        }
    }
}
