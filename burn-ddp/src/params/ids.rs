//! A module's `ParamId`s. Burn draws them at random, so they differ from process to process.
//!
//! We leave them alone, because an optimizer or a schedule may already have groups chosen by them.
//! State that moves between processes is matched by path instead.

use std::collections::{HashMap, HashSet};

use burn::module::{ModuleMapper, ModuleVisitor, Param, ParamId, Parameter};
use burn::prelude::*;
use burn::tensor::kind::Basic;

use crate::support::short_hash;
use crate::{Error, Result};

/// One parameter or buffer, as a record of Burn's lists it.
pub(crate) struct Listed {
    pub(crate) path: String,
    pub(crate) id: ParamId,
    pub(crate) shape: Shape,
}

/// Unlike an inventory, this reads no tensor and takes any module.
pub(crate) fn list<M: Module>(module: &M) -> Vec<Listed> {
    let mut lister = Lister::default();
    module.visit(&mut lister);
    lister.listed
}

/// With the shapes that a record has, which differ for a `Linear` in the column layout.
pub(crate) fn list_as_saved<M: Module>(module: &M) -> Vec<Listed> {
    let mut lister = Lister {
        as_saved: true,
        ..Lister::default()
    };
    module.visit(&mut lister);
    lister.listed
}

/// Gives the parameters of `module` ids that follow from `name` and their paths, and so are the
/// same on every rank and in every run. Give each model its own `name`.
///
/// Checkpoints and recovery do not need this. Call it, before you use any id, if your own code
/// passes ids or Burn's optimizer records between ranks.
pub fn with_stable_ids<M: Module>(module: M, name: &str) -> M {
    let mut ids = HashMap::new();
    for Listed { path, id, .. } in list(&module) {
        let hash = blake3::hash(format!("{name}/{path}").as_bytes());
        // Tied parameters go on sharing one id.
        ids.entry(id).or_insert(short_hash(hash).into());
    }
    replace_ids(module, &ids)
}

/// Gives each parameter the id that its path had `before`, since a record brings its own. One of
/// another shape is a new parameter.
pub(crate) fn restore_ids<M: Module>(module: M, before: &[Listed]) -> Result<M> {
    let before = HashMap::<_, _>::from_iter(before.iter().map(|it| (&it.path, it)));
    let (now, mut ids) = (list(&module), HashMap::new());
    let kept = HashSet::<_>::from_iter(now.iter().map(|it| it.id));
    let known = HashSet::<_>::from_iter(before.values().map(|it| it.id));
    for new in now.iter().filter(|it| !known.contains(&it.id)) {
        let fits = |old: &&&Listed| old.shape == new.shape && !kept.contains(&old.id);
        if let Some(old) = before.get(&new.path).filter(fits)
            && *ids.entry(new.id).or_insert(old.id) != old.id
        {
            return Err(Error::Usage(format!(
                "`{}` came back tied to another parameter, as from the record of a tied model: \
                 tie them before `Trainer::new`",
                new.path
            )));
        }
    }
    Ok(replace_ids(module, &ids))
}

/// Burn keeps the id of a running statistic, which no optimizer sees.
pub(crate) fn replace_ids<M: Module>(module: M, ids: &HashMap<ParamId, ParamId>) -> M {
    Replacer(ids).apply(module)
}

#[derive(Default)]
struct Lister {
    as_saved: bool,
    path: Vec<String>,
    listed: Vec<Listed>,
}

impl Lister {
    fn add<const D: usize, K: Basic>(&mut self, param: &Param<Tensor<D, K>>)
    where
        Tensor<D, K>: Parameter,
    {
        self.listed.push(Listed {
            path: self.path.join("."),
            id: param.id,
            shape: match self.as_saved && param.is_initialized() {
                true => param.transform_for_save().lazy_shape(),
                false => param.lazy_shape(),
            },
        });
    }
}

impl ModuleVisitor for Lister {
    fn enter_module(&mut self, name: &str, _: &str) {
        self.path.push(name.into());
    }

    fn exit_module(&mut self, _: &str, _: &str) {
        self.path.pop();
    }

    fn visit_float<const D: usize>(&mut self, param: &Param<Tensor<D>>) {
        self.add(param);
    }

    fn visit_int<const D: usize>(&mut self, param: &Param<Tensor<D, Int>>) {
        self.add(param);
    }

    fn visit_bool<const D: usize>(&mut self, param: &Param<Tensor<D, Bool>>) {
        self.add(param);
    }
}

struct Replacer<'a>(&'a HashMap<ParamId, ParamId>);

impl EachParam for Replacer<'_> {
    fn map<const D: usize, K: Basic>(
        &mut self,
        mut param: Param<Tensor<D, K>>,
    ) -> Param<Tensor<D, K>>
    where
        Tensor<D, K>: Parameter,
    {
        param.id = self.0.get(&param.id).copied().unwrap_or(param.id);
        param
    }
}

/// A mapper that treats float, int and bool tensors alike. It meets them in the order of [`list`].
pub(crate) trait EachParam: Sized {
    fn map<const D: usize, K: Basic>(&mut self, param: Param<Tensor<D, K>>) -> Param<Tensor<D, K>>
    where
        Tensor<D, K>: Parameter;

    fn apply<M: Module>(self, module: M) -> M {
        module.map(&mut Mapper(self))
    }
}

struct Mapper<T>(T);

impl<T: EachParam> ModuleMapper for Mapper<T> {
    fn map_float<const D: usize>(&mut self, param: Param<Tensor<D>>) -> Param<Tensor<D>> {
        self.0.map(param)
    }

    fn map_int<const D: usize>(&mut self, param: Param<Tensor<D, Int>>) -> Param<Tensor<D, Int>> {
        self.0.map(param)
    }

    fn map_bool<const D: usize>(
        &mut self,
        param: Param<Tensor<D, Bool>>,
    ) -> Param<Tensor<D, Bool>> {
        self.0.map(param)
    }
}
