//! One of the user's loaders, from which any rank's share can be had.

use std::ops::Range;
use std::sync::{Arc, OnceLock};

use burn::data::dataloader::DataLoader;
use burn::prelude::*;

use super::batches::{Pass, Share, counted};
use super::sharding::{Dealing, Sharding};
use super::survey::{Kind, Survey};
use crate::comm::gather;
use crate::data::{Blocks, Load, Sampled, data_error};
use crate::support::even_part;
use crate::{Error, Position, ProcessGroup, Result, Sampler};

/// The most items that are set aside for a rank to replay when it has no batch of its own.
const SPARE_ITEMS: usize = 256;

/// Burn does not tell how many workers a loader has, so blocks get between these many.
const WORKERS: (usize, usize) = (2, 8);

pub(in crate::learner) type Loader<O> = Arc<dyn DataLoader<O>>;

/// Each copy or slice of Burn's loader takes its shuffle from the original, and advances that. So
/// each purpose has a copy of its own, and a resumed run can bring them to the same state.
pub(in crate::learner) struct Source<O> {
    group: ProcessGroup,
    device: Device,
    /// The first copy, which is the one that plain Burn would go through.
    whole: Loader<O>,
    /// How often `whole` was gone through.
    passes: usize,
    /// What each epoch's blocks are copied from, and how many epochs' were.
    for_blocks: (Loader<O>, usize),
    for_probes: Loader<O>,
    kind: (Loader<O>, OnceLock<Kind>),
    sampled: Option<Arc<Sampled<O>>>,
    survey: Option<Survey>,
    /// It is kept, because a new slice may repeat the last shuffle.
    slice: Option<(Range<usize>, Loader<O>)>,
    spare: Option<Loader<O>>,
}

impl<O: Send + 'static> Source<O> {
    pub(in crate::learner) fn new(
        group: &ProcessGroup,
        loader: &Loader<O>,
        device: Device,
    ) -> Self {
        let sampled = Sampled::recognize(group, loader);
        let copy = || match &sampled {
            Some(sampled) => Arc::new(sampled.on(&device)),
            None => loader.to_device(&device),
        };
        Self {
            group: group.clone(),
            whole: copy(),
            passes: 0,
            for_blocks: (copy(), 0),
            for_probes: copy(),
            kind: (copy(), OnceLock::new()),
            sampled,
            device,
            survey: None,
            slice: None,
            spare: None,
        }
    }

    pub(in crate::learner) fn len(&self) -> usize {
        self.whole.num_items()
    }

    pub(super) fn device(&self) -> &Device {
        &self.device
    }

    pub(super) fn kind(&self) -> Kind {
        let (copy, kind) = &self.kind;
        *kind.get_or_init(|| Kind::of(&**copy, &self.device))
    }

    pub(super) fn sampler(&self) -> Option<Sampler> {
        self.sampled.as_ref().map(|sampled| sampled.sampler())
    }

    pub(super) fn passes(&self) -> usize {
        self.passes
    }

    pub(super) fn known_survey(&self) -> Option<Survey> {
        self.survey
    }

    /// Only the first call reads data. `trusted` says whether the loader's length is.
    fn survey(&mut self, trusted: bool) -> Result<Survey> {
        let found = match (self.survey, self.sampler()) {
            (Some(known), _) => known,
            (None, Some(sampler)) => Survey::Batches(sampler.batch_size()),
            (None, None) => Survey::of(
                &self.for_probes.to_device(&self.device),
                self.kind(),
                trusted,
            )
            .map_err(|error| {
                let rank = self.group.rank();
                Error::Usage(format!("rank {rank} cannot read its data: {error}"))
            })?,
        };
        Ok(*self.survey.insert(found))
    }

    /// Every rank's survey. Every rank makes this call.
    pub(super) fn survey_all(&mut self, trusted: bool) -> Result<Vec<Survey>> {
        let own = self.survey(trusted).map_err(|error| error.to_string());
        let all = gather(self.group.host(), "loaders", &own)?;
        all.into_iter().map(|it| it.map_err(Error::Usage)).collect()
    }

    /// A copy whose batches are not trained on. Ranks with equal loaders get equal ones.
    pub(super) fn for_trial(&self, has_autodiff: bool) -> Loader<O> {
        let device = self.device.clone();
        (self.for_probes).to_device(&if has_autodiff { device } else { device.inner() })
    }

    /// Brings the shuffle to where it is on a rank that has made `passes`.
    pub(super) fn catch_up(&mut self, passes: usize) {
        (self.passes..passes).for_each(|_| drop(self.whole.iter()));
        self.passes = self.passes.max(passes);
    }

    /// This rank's share of a training epoch, from `position` on. Where only a rank itself knows
    /// what it has used, it skips its `own_items`, or else about its share.
    pub(super) fn share(
        &mut self,
        dealing: Dealing,
        position: Position,
        own_items: Option<usize>,
    ) -> Result<Share<O>> {
        let (rank, ranks) = (self.group.rank(), self.group.world_size());
        let is_own = dealing.sharding == Sharding::AlreadySharded;
        let own_items = own_items.unwrap_or(even_part(position.item, rank, ranks).len());
        if let Some(sampled) = &self.sampled {
            let item = if is_own { own_items } else { position.item };
            let (rank, ranks) = if is_own { (0, 1) } else { (rank, ranks) };
            let loads = sampled.loads(rank, ranks, Position { item, ..position }, &self.device);
            return Ok(Share::Loads(Box::new(loads), sampled.workers()));
        }
        let (loader, skipped_items, interleave) = match dealing.sharding {
            Sharding::Blocks => return self.blocks(dealing.block_size, position),
            Sharding::Slices if ranks > 1 => {
                let part = even_part(self.len(), rank, ranks);
                (self.slice(part, position.epoch), own_items, (0, 1))
            }
            Sharding::AlreadySharded => (self.pass(position.epoch), own_items, (0, 1)),
            _ => (self.pass(position.epoch), position.item, (rank, ranks)),
        };
        Ok(Share::Pass(Pass {
            loader,
            skipped_items,
            interleave,
        }))
    }

    fn pass(&mut self, epoch: usize) -> Loader<O> {
        self.catch_up(epoch);
        self.passes += 1;
        self.whole.clone()
    }

    fn slice(&mut self, part: Range<usize>, epoch: usize) -> Loader<O> {
        self.slice.take_if(|(kept, _)| *kept != part);
        let (_, slice) = self.slice.get_or_insert_with(|| {
            let slice = self.whole.slice(part.start, part.end);
            (0..epoch).for_each(|_| drop(slice.iter()));
            (part, slice)
        });
        slice.clone()
    }

    fn blocks(&mut self, size: usize, position: Position) -> Result<Share<O>> {
        let batch_size = match self.survey(true)? {
            Survey::Batches(items) => items,
            _ => size,
        };
        let (root, epochs) = &mut self.for_blocks;
        (*epochs..position.epoch).for_each(|_| drop(root.to_device(&self.device)));
        *epochs = position.epoch + 1;
        let (loader, len, kind) = (root.to_device(&self.device), self.len(), self.kind());

        let (rank, ranks) = (self.group.rank(), self.group.world_size());
        let dealt = Blocks { len, size }.deal(position, batch_size, ranks);
        let loads = dealt.filter_map(move |(taker, items)| {
            // Making the others' slices too gives each its shuffle of an unbroken run.
            let is_own = taker == Some(rank);
            let slice =
                (is_own || kind == Kind::OneThread).then(|| loader.slice(items.start, items.end));
            slice
                .filter(|_| is_own)
                .map(|slice| load_block(slice, items))
        });
        let cores = std::thread::available_parallelism().map_or(1, usize::from);
        let workers = match kind {
            Kind::Workers => cores.clamp(WORKERS.0, WORKERS.1),
            _ => 0,
        };
        Ok(Share::Loads(Box::new(loads), workers))
    }

    /// This rank's part of a set that every rank holds whole. Its batches are plain Burn's, since
    /// some metrics depend on them. Every rank makes this call.
    pub(in crate::learner) fn part(&mut self) -> Result<Pass<O>> {
        let place @ (rank, ranks) = (self.group.rank(), self.group.world_size());
        if ranks == 1 {
            return Ok(self.everything());
        }
        let size = match Survey::common(&self.survey_all(false)?) {
            Survey::Stream => {
                return Ok(Pass {
                    interleave: place,
                    ..self.everything()
                });
            }
            Survey::Uneven => 1,
            Survey::Batches(size) => size,
        };
        let (len, batches) = (
            self.len(),
            even_part(self.len().div_ceil(size), rank, ranks),
        );
        let part = len.min(batches.start * size)..len.min(batches.end * size);
        Ok(Pass::whole(self.slice(part, 0)))
    }

    pub(in crate::learner) fn everything(&self) -> Pass<O> {
        Pass::whole(self.whole.clone())
    }

    /// Any batch, for a rank that has none of its own.
    pub(in crate::learner) fn spare(&mut self) -> Option<O> {
        let items = match self.survey {
            Some(Survey::Stream) => 0,
            Some(Survey::Batches(items)) if self.sampled.is_none() => items,
            _ => SPARE_ITEMS,
        };
        let items = Some(items.min(self.len())).filter(|items| *items > 0)?;
        let spare = (self.spare).get_or_insert_with(|| self.for_probes.slice(0, items));
        spare.iter().next()?.ok()
    }
}

/// `slice` holds these `items`, which must make exactly one batch.
fn load_block<O: 'static>(slice: Loader<O>, items: Range<usize>) -> Load<O> {
    Arc::new(move || {
        let mut batches = counted(&*slice);
        match (batches.next().transpose()?, batches.next()) {
            (Some((batch, count)), None) if count == items.len() => Ok((batch, count)),
            _ => Err(data_error(format!(
                "the loader's slice of items {items:?} is not one batch of them: its batcher has \
                 panicked, or its batches differ in size and need `Sharding::Slices`"
            ))),
        }
    })
}
