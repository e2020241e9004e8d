//! Finds out why two ranks got the same first batch.

use burn::train::{LearnerModel, TrainStep};

use super::{Batches, Sharding, fingerprint};
use crate::comm::gather;
use crate::step::Twins;
use crate::strategy::sharded::{Shards, lend};
use crate::support::warn;
use crate::{Error, ProcessGroup, Result};

/// Every rank makes this call, before it takes more of its `batches`.
pub(in crate::learner) fn explain_twins<M: LearnerModel>(
    group: &ProcessGroup,
    (first, second): Twins,
    sharding: Sharding,
    batches: &Batches<<M as TrainStep>::Input>,
    (model, shards): (&M, &mut Shards),
) -> Result<()> {
    let fact = format!("ranks {first} and {second} got identical first batches");
    if batches.can_rewind() {
        let mut load_again = || {
            let load = || batches.first_again()?.ok().map(|(input, _)| input);
            lend(shards, model, |model| {
                fingerprint::by_gradients(group, model, load)
            })?
        };
        let (once, twice) = (load_again()?, load_again()?);
        let is_steady = once.matches(&twice) || !once.matches(&once);
        if gather(group.host(), "steady data", &is_steady)?.contains(&false) {
            return Err(Error::Mismatch(format!(
                "{fact} from different indices, and the same indices then gave other batches. \
                 So the data set ignores its index, as `SamplerDataset` does, and all ranks \
                 would train on the same items: give each rank's a seed of its own"
            )));
        }
    }
    let cause = match sharding {
        Sharding::AlreadySharded => {
            "their loaders hold the same data, but count as already sharded, since they differ \
             in length or `with_sharding` says so"
        }
        _ => "the data set has the same items at different indices, or makes them up by itself",
    };
    if group.rank() == 0 {
        warn(&format!(
            "{fact}, to judge by their gradients. If that lasts, one of them adds nothing: {cause}"
        ));
    }
    Ok(())
}
