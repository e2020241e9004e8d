//! Looks at all of a sharded model's values. Every rank makes each call.

use burn::module::Param;
use burn::prelude::*;

use super::gathered::Substitute;
use super::param::Typed;
use super::{ShardedParam, Shards};
use crate::comm::gather_plain;
use crate::params::{Skeleton, hash_data, joint_digest};
use crate::step::Stepper;
use crate::tensor::read;
use crate::{Collective, Error, Result};

/// What [`crate::digest`] would give for the whole model.
pub(crate) fn digest<M: Module>(shards: &Shards, skeleton: &Skeleton<M>) -> Result<String> {
    let (hashes, mut further) = (hashes(shards)?, Vec::new());
    for (index, param) in shards.params.iter().enumerate() {
        let hash = hashes[shards.ownership.owners(index)[0]][index];
        further.extend(param.places.iter().map(|place| (place.entry, hash)));
    }
    further.sort_unstable();
    joint_digest(skeleton, further)
}

/// `module` with all its weights, on every rank.
pub(crate) fn whole_model<M: Module>(shards: &Shards, module: M) -> Result<M> {
    struct Values(Vec<Tensor<1>>);
    impl Substitute for Values {
        fn param<const D: usize>(
            &mut self,
            index: usize,
            param: &ShardedParam,
            typed: &Typed<D>,
        ) -> Param<Tensor<D>> {
            typed.with(typed.shaped(self.0[index].clone()), param.trainable)
        }
    }
    let values = (0..shards.params.len()).map(|index| from_first_owner(shards, index));
    Ok(Values(values.collect::<Result<_>>()?).apply(shards, module))
}

/// Fails unless a parameter's owners hold the same bits. On mixed hardware they take the first's.
pub(super) fn check_copies(stepper: &Stepper, shards: &mut Shards) -> Result<()> {
    let ownership = shards.ownership.clone();
    let copied =
        Vec::from_iter((0..shards.params.len()).filter(|&it| ownership.owners(it).len() > 1));
    if stepper.mixed_hardware {
        return copied.into_iter().try_for_each(|index| {
            let value = from_first_owner(shards, index)?;
            (shards.owned[index].iter_mut()).for_each(|owned| owned.value = value.clone());
            Ok(())
        });
    }
    let hashes = if copied.is_empty() {
        Vec::new()
    } else {
        hashes(shards)?
    };
    for index in copied {
        let (owners, reference) = (ownership.owners(index), ownership.owners(index)[0]);
        if let Some(&rank) =
            (owners.iter()).find(|&&it| hashes[it][index] != hashes[reference][index])
        {
            return Err(Error::Drift {
                path: shards.params[index].path().into(),
                rank,
                reference,
                step: stepper.progress.steps,
            });
        }
    }
    Ok(())
}

/// By rank and parameter. A rank has 0 for what it does not own.
fn hashes(shards: &Shards) -> Result<Vec<Vec<u64>>> {
    let hash = |owned: &Option<super::Owned>| match owned {
        Some(owned) => Ok(hash_data(&read(owned.value.clone())?)),
        None => Ok(0),
    };
    let own = shards.owned.iter().map(hash).collect::<Result<Vec<_>>>()?;
    let peers = shards.group.host().labelled("hashes of sharded weights");
    Ok(gather_plain(&peers, 0_u8, &own)?.1)
}

fn from_first_owner(shards: &Shards, index: usize) -> Result<Tensor<1>> {
    let (param, root) = (&shards.params[index], shards.ownership.owners(index)[0]);
    let own = shards.owned[index].as_ref().map(|it| it.value.clone());
    let (label, call) = (
        format!("weight `{}`", param.path()),
        Collective::Broadcast { root },
    );
    let tensor = own.unwrap_or_else(|| param.room(param.dtype));
    shards.group.transport().start(&label, tensor, call).wait()
}
