//! The wrapper that a training loop talks to.

mod buffers;
mod carry;
mod opening;
mod optimizer_record;
mod recovery;
mod stepping;

use std::collections::BTreeSet;
use std::fmt;
use std::sync::{Arc, Mutex, Once};

use burn::prelude::*;
use burn::tensor::{DType, Distribution};
use serde::{Deserialize, Serialize};

use buffers::LastChanges;
pub use carry::TrainingState;
#[cfg(feature = "train")]
pub(crate) use {
    carry::{Carry, StoredTensors, about, load_model},
    opening::Openings,
    optimizer_record::load_optimizer,
    recovery::Handover,
    stepping::MicroBatch,
};

use crate::group::arithmetic;
use crate::reducer::Reducer;
use crate::replica::{self, Inventory, Versions};
use crate::signals::SignalWatch;
use crate::support::{lock, mix, short_hash, warn};
use crate::transport::host::read;
use crate::{
    CommHook, Compression, DdpConfig, Error, HookState, ProcessGroup, Result, StepStatistics,
};

/// Keeps one model's replicas identical while they train on different data.
///
/// It puts nothing into the model, so after it is dropped the model can train alone or under
/// another group.
pub struct Ddp {
    group: ProcessGroup,
    config: DdpConfig,
    reducer: Arc<Mutex<Reducer>>,
    device: Device,
    steps: u64,
    /// Equal on all ranks. Each micro-batch of each rank gets a random stream derived from it.
    seed: u64,
    /// The buffers as they were when last synced.
    synced: Versions,
    /// The buffers that have ever changed. A failure may leave their last sync half done.
    volatile: BTreeSet<usize>,
    last_changes: Option<LastChanges>,
    /// Whether some ranks round differently, so that their optimizers drift apart.
    mixed_hardware: bool,
    /// What to go back to if the step under way fails.
    undo: Option<(Arc<Inventory>, HookState)>,
    /// Whether tensors were written into the model since the Learner last looked.
    rewrote_model: bool,
    /// The loss of a rank that cut the start short, until recovery has made the replicas equal.
    failed_start: Option<Error>,
    signals: Option<SignalWatch>,
    bypass_warning: Once,
    statistics: Option<StepStatistics>,
}

/// What a rank tells the others when it starts or regroups.
#[derive(Serialize, Deserialize)]
struct Profile {
    config: DdpConfig,
    arithmetic: String,
}

impl Ddp {
    /// Checks that all ranks hold the same model and settings, then gives them rank 0's
    /// parameters and buffers. Every rank makes this call.
    ///
    /// From here on, the device's random stream is seeded anew for each rank and step, from a
    /// number drawn from rank 0's stream. So seed the device once, before this call.
    ///
    /// In a group that [recovers](Self::recover), the loss of a rank during this call is returned
    /// by the first step.
    pub fn new<M: Module>(
        group: &ProcessGroup,
        mut model: M,
        config: DdpConfig,
    ) -> Result<(Self, M)> {
        let ddp = group.report(Self::start(group, &mut model, config))?;
        Ok((ddp, model))
    }

    fn start<M: Module>(group: &ProcessGroup, model: &mut M, config: DdpConfig) -> Result<Self> {
        if let Compression::PowerSgd { rank: 0, .. } = config.compression {
            return Err(Error::Usage("PowerSGD needs a `rank` of at least 1".into()));
        }
        // This comes first, because lazy parameters draw their values when they are first read.
        let inventory = Inventory::of(model)?;
        let device = inventory.device.clone().unwrap_or_else(|| group.device());
        if device != group.device() {
            // It trains, but Burn's default device is GPU 0 for all of a host's ranks.
            warn(&format!(
                "rank {}'s model is on {:?}, but its device is {:?}: make it on `group.device()`",
                group.rank(),
                device.clone().inner(),
                group.device()
            ));
        }
        let mut ddp = Self {
            group: group.clone(),
            reducer: Arc::new(Mutex::new(Reducer::new(
                config.bucket_bytes,
                config.compression.hook(),
            ))),
            steps: 0,
            seed: draw_seed(&device)?,
            device,
            synced: Versions::default(),
            volatile: BTreeSet::new(),
            last_changes: None,
            mixed_hardware: false,
            undo: None,
            rewrote_model: false,
            failed_start: None,
            signals: (config.stop_on_signal && crate::is_rank()).then(SignalWatch::start),
            bypass_warning: Once::new(),
            statistics: None,
            config,
        };
        if !group.is_joining() {
            match ddp.align_replicas(model, &inventory) {
                Err(error) if group.can_recover_from(&error) => ddp.failed_start = Some(error),
                aligned => aligned?,
            }
        }
        Ok(ddp)
    }

    fn align_replicas<M: Module>(&mut self, model: &mut M, inventory: &Inventory) -> Result<()> {
        let (profiles, seeds): (Vec<_>, Vec<u64>) = self
            .group
            .gather("settings", &(self.profile(), self.seed))?
            .into_iter()
            .unzip();
        (0..profiles.len()).try_for_each(|rank| same_config(&profiles, 0, rank))?;
        self.note_hardware(&profiles);
        self.seed = seeds[0];

        replica::compare(&self.group, inventory)?;
        if self.config.broadcast_at_start && self.group.world_size() > 1 {
            self.copy_from(0, model, inventory, |_| true)?;
        }
        self.mark_synced(model)?;
        if self.config.sync_buffers && !self.config.broadcast_at_start {
            // The first step sends these, and not the frozen weights that are equal already.
            let unequal = replica::differences(&self.group, inventory, |entry| !entry.trainable)?;
            self.volatile.extend(unequal.into_keys());
            self.synced.forget(&self.volatile);
        }
        self.reseed(u64::MAX);
        Ok(())
    }

    /// Sends gradients through `hook`, in place of [`DdpConfig::compression`]. Every rank sets
    /// the same kind of hook, between the same two steps.
    pub fn set_hook(&mut self, hook: impl CommHook) {
        self.set_boxed_hook(Box::new(hook));
    }

    pub(crate) fn set_boxed_hook(&mut self, hook: Box<dyn CommHook>) {
        let mut reducer = lock(&self.reducer);
        reducer.hook = Some(hook);
        reducer.hook_state = HookState::default();
    }

    /// The number of steps taken.
    pub fn steps(&self) -> u64 {
        self.steps
    }

    /// Where the time of the last step went. `None` before the first. It does not communicate.
    pub fn statistics(&self) -> Option<StepStatistics> {
        self.statistics
    }

    /// Checks now that all ranks hold the same bits, as steps do by themselves every
    /// [`DdpConfig::check_every`]. Ranks on different hardware take rank 0's parameters first.
    /// Every rank makes this call.
    pub fn check_replicas<M: Module>(&mut self, model: &mut M) -> Result<()> {
        self.ensure_aligned()?;
        self.group.synchronize()?;
        let checked = Inventory::of(model).and_then(|inventory| {
            replica::compare(&self.group, &inventory)?;
            self.check_values(model, inventory).map(drop)
        });
        self.group.report(checked)
    }

    /// Takes the inventory of `model`, and returns the one that it has afterwards.
    fn check_values<M: Module>(
        &mut self,
        model: &mut M,
        mut inventory: Inventory,
    ) -> Result<Inventory> {
        if self.group.world_size() == 1 {
            return Ok(inventory);
        }
        if self.mixed_hardware {
            self.copy_from(0, model, &inventory, |index| {
                inventory.entries[index].trainable
            })?;
            inventory = Inventory::of(model)?;
        }
        let selected = |entry: &replica::Entry| entry.trainable || self.config.sync_buffers;
        replica::check_values(&self.group, &inventory, self.steps, selected)?;
        Ok(inventory)
    }

    fn copy_from<M: Module>(
        &mut self,
        root: usize,
        model: &mut M,
        inventory: &Inventory,
        selected: impl Fn(usize) -> bool,
    ) -> Result<()> {
        self.rewrote_model |= self.group.rank() != root;
        replica::broadcast(&self.group, model, inventory, root, selected)
    }

    /// Notes that the buffers of `model` are now equal on all ranks.
    pub(crate) fn mark_synced<M: Module>(&mut self, model: &M) -> Result<()> {
        self.synced = Versions::of(&Inventory::of(model)?)?;
        Ok(())
    }

    #[cfg(feature = "train")]
    pub(crate) fn take_rewrote_model(&mut self) -> bool {
        std::mem::take(&mut self.rewrote_model)
    }

    pub(crate) fn got_signal(&self) -> bool {
        self.signals
            .as_ref()
            .is_some_and(SignalWatch::stop_requested)
    }

    fn reseed(&self, micro_batch: u64) {
        self.device.seed(mix(&[
            self.seed,
            self.steps,
            micro_batch,
            self.group.rank() as u64,
        ]));
    }

    fn profile(&self) -> Profile {
        Profile {
            config: self.config.clone(),
            arithmetic: arithmetic(&self.device),
        }
    }

    fn note_hardware(&mut self, profiles: &[Profile]) {
        self.mixed_hardware = profiles
            .iter()
            .any(|other| other.arithmetic != profiles[0].arithmetic);
    }
}

fn same_config(profiles: &[Profile], first: usize, second: usize) -> Result<()> {
    let (ours, theirs) = (&profiles[first].config, &profiles[second].config);
    match ours == theirs {
        true => Ok(()),
        false => Err(Error::Mismatch(format!(
            "give every rank the same settings: rank {first} has {ours:?}, and rank {second} has {theirs:?}"
        ))),
    }
}

/// Follows from the user's seed if there is one, and is random otherwise.
fn draw_seed(device: &Device) -> Result<u64> {
    let draw = Tensor::<1>::random(
        [4],
        Distribution::Default,
        (&device.clone().inner(), DType::F32),
    );
    Ok(short_hash(blake3::hash(read(draw)?.as_bytes())))
}

impl fmt::Debug for Ddp {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Ddp")
            .field("group", &self.group)
            .field("config", &self.config)
            .field("steps", &self.steps)
            .finish_non_exhaustive()
    }
}
