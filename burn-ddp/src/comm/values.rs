//! Collectives on plain numbers, and on any `serde` value.

use std::fmt::Display;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};

use bytemuck::{Pod, Zeroable};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::{ProcessGroup, gather_bytes, gather_plain};
use crate::support::panic_text;
use crate::{Error, HostGroup, Result};

/// Every rank makes these calls, outside a step. Values travel as MessagePack, in which
/// `Some(None)` and `Some(())` arrive as `None`. A rank that [is joining](Self::is_joining) gets
/// [`Error::Joining`].
impl ProcessGroup {
    /// The mean of all ranks' `(value, weight)` pairs, with the same bits on all. A pair of weight
    /// 0 is ignored, even if its value is NaN. With no weight at all, the mean is NaN.
    pub fn weighted_mean(
        &self,
        pairs: impl IntoIterator<Item = (impl Into<f64>, f64)>,
    ) -> Result<f64> {
        let own = WeightedSum::of(pairs);
        let (all, _) = gather_plain::<_, u8>(&self.peers("weighted mean")?, own, &[])?;
        WeightedSum::mean(all)
    }

    /// Every rank's `value`, by rank.
    pub fn all_gather_value<T: Serialize + DeserializeOwned>(&self, value: &T) -> Result<Vec<T>> {
        let peers = self.peers("value")?;
        let all = gather_bytes(&peers, self.report(pack(value, self.rank()))?)?;
        let unpack = |(rank, bytes): (usize, Vec<u8>)| self.unpack(&bytes, rank);
        all.into_iter().enumerate().map(unpack).collect()
    }

    /// Gives every rank the `value` of `root`. The other ranks' own is ignored.
    pub fn broadcast_value<T: Serialize + DeserializeOwned>(
        &self,
        value: &T,
        root: usize,
    ) -> Result<T> {
        let peers = self.peers("value")?;
        let own = (self.rank() == root).then(|| self.report(pack(value, root)));
        self.unpack(&broadcast_bytes(&peers, own.transpose()?, root)?, root)
    }

    /// Runs `work` on rank 0 alone, once every rank has come here, and gives all its outcome. The
    /// others wait, for at most the group's time-out. If it fails or panics, they get
    /// [`Error::FirstRank`]. `work` must make no collective call.
    ///
    /// A rank that is joining has missed this call in the running job. If there is no value to
    /// miss, because `T` is `()`, it gets `Ok(())`.
    pub fn on_first_rank<T: Serialize + DeserializeOwned, E: Display>(
        &self,
        work: impl FnOnce() -> Result<T, E>,
    ) -> Result<T> {
        if self.is_joining() && size_of::<T>() == 0 {
            return self.unpack(&pack(&(), 0)?, 0);
        }
        let peers = self.peers("work on the first rank")?;
        peers.barrier()?;
        let mut panic = None;
        let own = (self.rank() == 0).then(|| {
            let outcome = match catch_unwind(AssertUnwindSafe(work)) {
                Ok(outcome) => outcome.map_err(|error| error.to_string()),
                Err(it) => Err(format!("it panicked: {}", panic_text(&**panic.insert(it)))),
            };
            self.report(pack(&outcome, 0))
        });
        let bytes = broadcast_bytes(&peers, own.transpose()?, 0);
        if let Some(panic) = panic {
            resume_unwind(panic);
        }
        (self.unpack::<Result<T, String>>(&bytes?, 0)?).map_err(Error::FirstRank)
    }

    fn peers(&self, label: &str) -> Result<HostGroup> {
        self.align();
        match self.is_joining() {
            true => Err(Error::Joining),
            false => Ok(self.host().labelled(label)),
        }
    }

    fn unpack<T: DeserializeOwned>(&self, bytes: &[u8], from: usize) -> Result<T> {
        self.report(rmp_serde::from_slice(bytes).map_err(|error| {
            Error::Usage(format!(
                "rank {} cannot read the value of rank {from} ({error}): use one type on all ranks",
                self.rank()
            ))
        }))
    }
}

fn pack<T: Serialize>(value: &T, rank: usize) -> Result<Vec<u8>> {
    rmp_serde::to_vec_named(value)
        .map_err(|error| Error::Usage(format!("rank {rank} cannot serialize its value: {error}")))
}

/// `own` are the bytes on `root`.
fn broadcast_bytes(peers: &HostGroup, own: Option<Vec<u8>>, root: usize) -> Result<Vec<u8>> {
    let mut bytes = own.unwrap_or_default();
    let mut len = [bytes.len() as u64];
    peers.broadcast(&mut len, root)?;
    bytes.resize(len[0] as usize, 0);
    peers.broadcast(&mut bytes, root)?;
    Ok(bytes)
}

/// One rank's part of a weighted mean.
#[derive(Clone, Copy, Debug, Default, Pod, Zeroable, Serialize, Deserialize)]
#[repr(C)]
pub(crate) struct WeightedSum {
    sum: f64,
    /// NaN once a weight was invalid, so that every rank gets the error.
    weight: f64,
}

impl WeightedSum {
    fn of(pairs: impl IntoIterator<Item = (impl Into<f64>, f64)>) -> Self {
        let mut sum = Self::default();
        sum.add(pairs);
        sum
    }

    pub(crate) fn add(&mut self, pairs: impl IntoIterator<Item = (impl Into<f64>, f64)>) {
        for (value, weight) in pairs.into_iter().filter(|(_, weight)| *weight != 0.0) {
            self.sum += value.into() * weight;
            self.weight += if weight > 0.0 { weight } else { f64::NAN };
        }
    }

    /// `all` is by rank.
    pub(crate) fn mean(all: Vec<Self>) -> Result<f64> {
        if let Some(rank) = all.iter().position(|it| !it.weight.is_finite()) {
            return Err(Error::Mismatch(format!(
                "rank {rank}: the weights of a mean must be finite and not negative"
            )));
        }
        let total = |part: fn(&Self) -> f64| all.iter().map(part).sum::<f64>();
        Ok(total(|it| it.sum) / total(|it| it.weight))
    }
}
