//! A model as the bytes of Burn's record.

use burn::module::{ModuleMapper, ModuleVisitor, Param};
use burn::prelude::*;
use burn::store::ModuleRecord;
use burn::tensor::Bytes;

use super::about;
use crate::Result;
use crate::params::flush_batch_norm;

pub(crate) fn save_model<M: Module>(model: &M) -> Result<Vec<u8>> {
    flush_batch_norm(model);
    Ok(model
        .clone()
        .into_record()
        .into_bytes()
        .map_err(about("model"))?
        .to_vec())
}

/// The loaded model has the saved one's `ParamId`s, under which optimizers keep their state.
pub(crate) fn load_model<M: Module>(model: &M, bytes: Vec<u8>) -> Result<M> {
    flush_batch_norm(model);
    let record = ModuleRecord::from_bytes(Bytes::from_bytes_vec(bytes)).map_err(about("model"))?;
    model
        .clone()
        .try_load_record(record)
        .map_err(about("model"))
}

/// Which float parameters are not frozen. A record does not say, and a loop may have changed it.
pub(crate) fn trainable_flags<M: Module>(model: &M) -> Vec<bool> {
    struct Reader(Vec<bool>);
    impl ModuleVisitor for Reader {
        fn visit_float<const D: usize>(&mut self, param: &Param<Tensor<D>>) {
            self.0.push(param.base().is_require_grad());
        }
    }
    let mut reader = Reader(Vec::new());
    model.visit(&mut reader);
    reader.0
}

pub(crate) fn set_trainable<M: Module>(model: M, flags: Vec<bool>) -> M {
    struct Writer(std::vec::IntoIter<bool>);
    impl ModuleMapper for Writer {
        fn map_float<const D: usize>(&mut self, param: Param<Tensor<D>>) -> Param<Tensor<D>> {
            match self.0.next() {
                Some(flag) if flag != param.base().is_require_grad() => {
                    param.set_require_grad(flag)
                }
                _ => param,
            }
        }
    }
    model.map(&mut Writer(flags.into_iter()))
}
