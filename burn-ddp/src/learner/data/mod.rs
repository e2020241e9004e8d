//! The user's loaders, and how the ranks of a generation share them.

mod batches;
mod fingerprint;
mod notices;
mod sharding;
mod source;
mod start_line;
mod survey;
mod trial;
mod twins;

use burn::prelude::*;
use burn::train::{InferenceStep, LearnerModel, TrainLoader, TrainStep, ValidLoader};
use serde::{Deserialize, Serialize};

pub(super) use batches::{Batches, Pass, Share};
pub use sharding::Sharding;
pub(super) use sharding::{Dealing, Wish};
pub(super) use source::{Loader, Source};
pub(super) use twins::explain_twins;

use crate::comm::{gather, on_any_rank};
use crate::data::{DataOrder, Draws};
use crate::elastic::Terms;
use crate::nn::has_plain_batch_norm;
use crate::strategy::sharded::Shards;
use crate::support::warn;
use crate::{Error, Position, ProcessGroup, Result, Sampler};
use sharding::Chooser;
use start_line::Layout;
use survey::{Kind, Survey};
use trial::Trial;

type Input<M> = <M as TrainStep>::Input;

pub(super) struct Loaders<M: LearnerModel> {
    pub(super) train: Source<Input<M>>,
    pub(super) valid: Source<<M as InferenceStep>::Input>,
    /// That of the epoch under way, which a resumed run or a new generation must keep to.
    pub(super) dealing: Option<Dealing>,
    group: ProcessGroup,
    chooser: Chooser,
    differ: LengthsDiffer,
    /// The last that the ranks agreed on.
    agreed: Option<DataSplit>,
    /// The generation whose start has been announced.
    announced: Option<u64>,
    draws: Draws,
}

/// How the ranks of one generation share the data.
#[derive(Clone, Copy)]
pub(super) struct DataSplit {
    dealing: Dealing,
    /// Over all ranks, as the loaders tell it.
    pub(super) train_items: usize,
    /// Whether each rank's validation loader holds its own data.
    pub(super) valid_is_sharded: bool,
}

/// Which loaders have been seen to differ in length. It is kept, because the ranks that are left
/// after a failure may have shards of one length.
#[derive(Clone, Copy, Default, Serialize, Deserialize)]
struct LengthsDiffer {
    train: bool,
    valid: bool,
}

/// What a rank tells the others about its loaders.
#[derive(Serialize, Deserialize)]
struct LoaderReport {
    sampler: Option<Sampler>,
    train_items: usize,
    valid_items: usize,
    passes: usize,
    trial: Option<Trial>,
    differ: LengthsDiffer,
}

impl DataSplit {
    pub(super) fn sharding(self) -> Sharding {
        self.dealing.sharding
    }
}

impl<M: LearnerModel> Loaders<M> {
    pub(super) fn new(
        group: &ProcessGroup,
        (train, valid): (&TrainLoader<M>, &ValidLoader<M>),
        wish: Wish,
        device: Device,
    ) -> Self {
        Self {
            train: Source::new(group, train, device.clone()),
            valid: Source::new(group, valid, device.inner()),
            dealing: None,
            group: group.clone(),
            chooser: Chooser { wish, trial: None },
            differ: LengthsDiffer::default(),
            agreed: None,
            announced: None,
            draws: Draws::NotSoFar(0),
        }
    }

    pub(super) fn is_sampled(&self) -> bool {
        self.train.sampler().is_some()
    }

    /// Every rank makes this call, when the run is at `position`.
    pub(super) fn split(
        &mut self,
        position: Position,
        (model, shards): (&M, &mut Shards),
    ) -> Result<DataSplit> {
        let own = LoaderReport {
            sampler: self.train.sampler(),
            train_items: self.train.len(),
            valid_items: self.valid.len(),
            passes: self.train.passes().max(position.epoch),
            trial: self.chooser.trial,
            differ: self.differ,
        };
        let all = gather(self.group.host(), "data sets", &own)?;
        for other in &all {
            self.differ.train |= other.differ.train || other.train_items != own.train_items;
            self.differ.valid |= other.differ.valid || other.valid_items != own.valid_items;
        }
        self.chooser.trial = all.iter().find_map(|rank| rank.trial);
        let has_no_sampler = all.iter().all(|rank| rank.sampler.is_none());
        let is_sharded = match self.chooser.wish.sharding {
            Sharding::Auto => self.differ.train && has_no_sampler,
            chosen => chosen == Sharding::AlreadySharded,
        };
        let data = if is_sharded {
            DataSplit {
                dealing: Sharding::AlreadySharded.into(),
                train_items: all.iter().map(|rank| rank.train_items).sum(),
                valid_is_sharded: true,
            }
        } else {
            ensure_same_training_data(&all)?;
            DataSplit {
                dealing: self
                    .chooser
                    .choose(&self.group, &mut self.train, (model, shards))?,
                train_items: own.train_items,
                valid_is_sharded: self.differ.valid,
            }
        };
        self.take_up_epoch(data.dealing, position, model);
        if data.dealing.sharding == Sharding::Interleaved && has_no_sampler {
            (self.train).catch_up(all.iter().map(|rank| rank.passes).max().unwrap_or(0));
        }
        Ok(*self.agreed.insert(data))
    }

    /// An epoch that is under way keeps the order that it began with.
    fn take_up_epoch(&mut self, chosen: Dealing, position: Position, model: &M) {
        let is_own = |it: &Dealing| it.sharding == Sharding::AlreadySharded;
        let kept = self.dealing.filter(|it| is_own(it) == is_own(&chosen));
        let dealing = kept.unwrap_or_else(|| match self.chooser.wish.sharding {
            // A checkpoint that does not name its order has the one that was then the default.
            Sharding::Auto | Sharding::Blocks if !is_own(&chosen) => {
                match has_plain_batch_norm(model) {
                    true => Sharding::Interleaved.into(),
                    false => Sharding::Slices.into(),
                }
            }
            _ => chosen,
        });
        self.dealing = Some(dealing);
        let is_exact = dealing.sharding == Sharding::Blocks
            || self.train.sampler().is_some() && !is_own(&dealing);
        if position.item > 0 && !is_exact {
            self.warn(&notices::inexact_resume(position.epoch + 1));
        }
    }

    /// What is left to this rank of the epoch at `position`.
    pub(super) fn share(
        &mut self,
        data: DataSplit,
        position: Position,
        own_items: Option<usize>,
    ) -> Result<Share<Input<M>>> {
        self.dealing.take_if(|_| position.item == 0);
        let dealing = *self.dealing.get_or_insert(data.dealing);
        self.train.share(dealing, position, own_items)
    }

    pub(super) fn batches<'a>(&self, share: &'a mut Share<Input<M>>) -> Batches<'a, Input<M>> {
        share.batches(self.train.device(), self.draws)
    }

    /// Notes what this rank's `batches` have shown so far.
    pub(super) fn watch(&mut self, batches: &Batches<Input<M>>) {
        self.note_draws(batches.draws().unwrap_or(self.draws));
    }

    fn note_draws(&mut self, draws: Draws) {
        if draws == Draws::Yes && self.draws != Draws::Yes {
            self.warn(Draws::WARNING);
        }
        self.draws = draws;
    }

    /// Learns from the ranks' `batches` of a whole epoch. Every rank makes this call.
    pub(super) fn end_epoch(&mut self, batches: &Batches<Input<M>>) -> Result<()> {
        if let Some(own) = batches.draws() {
            let [any] = on_any_rank(self.group.host(), "random loading", [own == Draws::Yes])?;
            self.note_draws(if any { Draws::Yes } else { own });
        }
        ensure_one_stream(&self.group, Some(batches), false)
    }

    /// What this rank validates on, if anything.
    pub(super) fn validation_share(
        &mut self,
        data: DataSplit,
        may_split: bool,
    ) -> Result<Option<Pass<<M as InferenceStep>::Input>>> {
        if may_split && !data.valid_is_sharded {
            return self.valid.part().map(Some);
        }
        Ok((data.valid_is_sharded || self.group.rank() == 0).then(|| self.valid.everything()))
    }

    /// Says how the data is split, once in a generation. Every rank makes this call, with the
    /// items in its first batch and the number of micro-batches in a step.
    pub(super) fn announce(&mut self, items: usize, accumulation: usize) -> Result<()> {
        let generation = self.group.host().generation();
        let (Some(dealing), false) = (self.dealing, self.announced == Some(generation)) else {
            return Ok(());
        };
        let is_first = self.announced.replace(generation).is_none();
        let layout = Layout::of(&self.train, dealing.sharding, items);
        layout.announce(&self.group, accumulation, self.chooser.trial.is_some())?;
        let was_read = matches!(
            self.train.known_survey(),
            Some(Survey::Batches(_) | Survey::Uneven)
        );
        if is_first
            && was_read
            && self.chooser.wish.sharding == Sharding::Auto
            && self.train.kind() == Kind::Other
        {
            self.warn(notices::READS_ALL_FIRST);
        }
        Ok(())
    }

    /// What decides which items of the training set lie before a position.
    pub(super) fn order(&self, data: DataSplit) -> DataOrder {
        DataOrder {
            len: data.train_items,
            seed: self.train.sampler().and_then(|it| it.order().seed),
        }
    }

    /// What a joiner's loaders must equal. Data that is already sharded may be of any length.
    pub(super) fn terms(&self, is_joining: bool) -> Terms {
        let is_whole = |is_sharded: fn(DataSplit) -> bool| {
            is_joining || self.agreed.is_some_and(|data| !is_sharded(data))
        };
        let mut terms = Terms::new();
        if is_whole(|data| data.dealing.sharding == Sharding::AlreadySharded) {
            terms.insert(
                "training set".into(),
                describe(self.train.sampler(), self.train.len()),
            );
        }
        if is_whole(|data| data.valid_is_sharded) {
            terms.insert("validation set".into(), describe(None, self.valid.len()));
        }
        terms
    }

    fn warn(&self, message: &str) {
        if self.group.rank() == 0 {
            warn(message);
        }
    }
}

/// Fails if ranks that each went through the whole of one loader found it to differ in length.
/// Every rank makes this call, at the end of its `batches`, unless it `has_stopped` early.
pub(super) fn ensure_one_stream<O: Send + 'static>(
    group: &ProcessGroup,
    batches: Option<&Batches<O>>,
    has_stopped: bool,
) -> Result<()> {
    let Some(own) = batches.and_then(Batches::common_items) else {
        return Ok(());
    };
    let all = gather(group.host(), "items read", &(own, has_stopped))?;
    match all.iter().position(|other| other.0 != all[0].0) {
        Some(rank) if all.iter().all(|it| !it.1) => Err(Error::Mismatch(format!(
            "the ranks took turns on what should be one stream, but rank 0's {} items and rank \
             {rank}'s {} were not the same batches: give all one batch size, or if each has data \
             of its own, say `Sharding::AlreadySharded`",
            all[0].0.0, all[rank].0.0
        ))),
        _ => Ok(()),
    }
}

fn describe(sampler: Option<Sampler>, items: usize) -> String {
    sampler.map_or_else(
        || format!("{items} items"),
        |sampler| format!("{sampler:?}"),
    )
}

fn ensure_same_training_data(all: &[LoaderReport]) -> Result<()> {
    let describe = |rank: &LoaderReport| describe(rank.sampler, rank.train_items);
    match (all.iter()).position(|rank| describe(rank) != describe(&all[0])) {
        None => Ok(()),
        Some(rank) => Err(Error::Mismatch(format!(
            "the ranks' training loaders differ: rank 0 has {}, and rank {rank} has {}; give all \
             the whole data set, or use `Sharding::AlreadySharded`",
            describe(&all[0]),
            describe(&all[rank])
        ))),
    }
}
