//! Saves a run's checkpoints. The first rank writes all but the others' shards, and all ranks
//! learn how it went.

use std::path::PathBuf;

use burn_ddp_gloo::internal::report_outcome;
use serde::{Deserialize, Serialize};

use super::disk::{Keep, Manifest, Origin, ShardFiles, Staging, folder_id, prune};
use super::parts::{HOOKS, Parts, Record, Saveable};
use super::sharded::{OwnShard, Receipt, prune_all};
use super::writer::Writer;
use super::{Run, Start, Transfer, agree, part_of_rank, resume};
use crate::step::{Phase, Stepper};
use crate::strategy::sharded::Shards;
use crate::{Error, Position, ProcessGroup, Result};

/// Every rank makes each call on it.
pub(crate) struct Checkpointer {
    /// `None` until the run has begun. A rank that is behind gets it in a handover.
    pub(crate) run: Option<Run>,
    pub(crate) keep: Keep,
    writer: Writer,
    tally: Tally,
    /// The serial number of a failure that no later checkpoint has made up for.
    failed_at: Option<u64>,
    /// The number of ranks that write the checkpoint under way, if it is sharded.
    writers: Option<usize>,
    is_sharded: bool,
}

/// How far saving has come. The ranks share it each time that they settle.
#[derive(Clone, Default, Serialize, Deserialize)]
struct Tally {
    /// The serial number of the last checkpoint that was begun.
    begun: u64,
    /// That of the last whose outcome is known.
    ended: u64,
    /// The serial number and the name of the last that is whole.
    newest: Option<(u64, String)>,
    /// This rank's own, until the ranks have counted them.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    receipt: Option<Receipt>,
}

impl Checkpointer {
    /// It touches no file, and does not communicate.
    pub(crate) fn new(folder: PathBuf, newest: usize, is_sharded: bool) -> Self {
        Self {
            run: None,
            keep: Keep {
                newest,
                names: Default::default(),
                incomplete: Default::default(),
            },
            writer: Writer::new(folder),
            tally: Tally::default(),
            failed_at: None,
            writers: None,
            is_sharded,
        }
    }

    /// Begins the run, from a checkpoint if `start` says so, and then returns that one's number of
    /// finished epochs. [`settle`](Self::settle) must follow.
    pub(crate) fn begin(
        &mut self,
        stepper: &mut Stepper,
        state: &mut dyn Saveable,
        start: &Start,
    ) -> Result<Option<usize>> {
        let group = stepper.group.clone();
        // An earlier run of the same ranks may still be letting the folder go.
        group.host().labelled("start of a run").barrier()?;
        let locked = (group.rank() == 0).then(|| self.writer.lock_out_others());
        agree(group.host(), "checkpoint folder", locked.transpose())?;

        let begun = resume::begin(stepper, state, self.writer.folder(), start)?;
        let (name, epochs) = begun.loaded.unzip();
        self.tally = Tally {
            begun: begun.serial,
            ended: begun.serial,
            newest: name.map(|name| (begun.serial, name)),
            receipt: None,
        };
        self.run = Some(begun.run);
        Ok(epochs)
    }

    /// Copies the state, and leaves it to be written in the background as the checkpoint `name`.
    /// It fails if the checkpoint before did.
    pub(crate) fn save(
        &mut self,
        stepper: &Stepper,
        state: &mut dyn Saveable,
        name: &str,
        position: Position,
    ) -> Result<()> {
        let (group, peers) = (&stepper.group, stepper.group.host());
        let Some(run) = self
            .run
            .clone()
            .filter(|_| !matches!(stepper.phase, Phase::InStep(..)))
        else {
            return Err(Error::Usage(
                "save between two steps, and not after `accumulate`".into(),
            ));
        };
        (state.shards()).map_or(Ok(()), |it| it.ensure_shared_out())?;
        group.queue().synchronize()?;
        // Before any rank can write, all have counted it. So none reuses its number after a failure.
        self.tally.begun += 1;
        let own = &stepper.progress.hook_state.local;
        let with_a_part = self.exchange(group, !own.is_empty())?;

        let mut manifest = Manifest::new(run.clone(), self.tally.begun, position);
        let mut shard = None;
        if let Some(shards) = state.shards().filter(|it| !it.params.is_empty()) {
            let copied = self.copy_shard(shards, &run, name);
            let (own, all) = copied.inspect_err(|error| self.note_failure(error))?;
            (shard, manifest.shards) = (Some(own), all);
        }
        self.writers = shard.is_some().then(|| group.world_size());
        let is_writer = group.rank() == 0;
        let mut staging = is_writer.then(|| Staging::begin(self.writer.folder(), name, manifest));
        // One at a time, and straight to the disk: together they may outgrow the first rank.
        for rank in (0..with_a_part.len()).filter(|&rank| with_a_part[rank]) {
            let mut parts = Parts::default();
            if rank == group.rank() {
                parts.add(HOOKS, Record::of_tensors(own)?);
            }
            if let Some(record) = Transfer::between(peers, rank, 0, parts)?.take_if_present(HOOKS) {
                let write = |mut it: Staging| it.write(&part_of_rank(rank), record).map(|()| it);
                staging = staging.map(|staging| staging.and_then(write));
            }
        }
        let common = staging.map(|staging| {
            let mut parts = Parts::default();
            let copied = Parts::stream(stepper, state, &mut |part, piece| {
                parts.add(part, piece);
                Ok(())
            });
            copied.and(staging).map(|staging| (staging, parts))
        });
        if common.is_some() || shard.is_some() {
            let (keep, folder) = (self.keep.clone(), self.writer.folder().to_owned());
            self.writer.start((self.tally.begun, name.into()), move || {
                shard.iter_mut().try_for_each(|it| it.write(&folder))?;
                (common.transpose()?).map_or(Ok(()), |(it, parts)| it.finish(parts, &keep))
            });
        }
        Ok(())
    }

    fn copy_shard(
        &self,
        shards: &Shards,
        run: &Run,
        name: &str,
    ) -> Result<(OwnShard, Vec<ShardFiles>)> {
        let (peers, folder) = (shards.group.host(), self.writer.folder());
        let look = || Ok((folder_id(folder)?, Manifest::exists(folder, name)));
        let own = (peers.rank() == 0).then(look).transpose();
        let first = agree(peers, "folder of a checkpoint", own)?.swap_remove(0);
        let (id, replaces) = first.unwrap_or_default();
        let origin = Origin {
            run: run.id,
            serial: self.tally.begun,
            folder: id,
        };
        let (mut own, all) = OwnShard::copy(shards, origin)?;
        // A manifest may go ahead of its shards only if that puts no whole checkpoint at risk.
        if replaces || self.tally.newest.is_none() {
            agree(peers, "shards written", own.write(folder))?;
        }
        Ok((own, all))
    }

    /// Waits for the checkpoint that is being written. If that fails, it does on all ranks.
    pub(crate) fn settle(&mut self, group: &ProcessGroup) -> Result<()> {
        self.exchange(group, false).map(drop)
    }

    /// Like [`settle`](Self::settle), and leaves only the checkpoints that are to be kept.
    pub(crate) fn close(&mut self, group: &ProcessGroup) -> Result<()> {
        self.settle(group)?;
        if self.is_sharded {
            return self.prune_shards(group);
        }
        let own = self.run.as_ref().filter(|_| group.rank() == 0);
        let pruned = own.map(|run| prune(self.writer.folder(), run, self.tally.begun, &self.keep));
        agree(group.host(), "checkpoints pruned", pruned.transpose()).map(drop)
    }

    fn prune_shards(&self, group: &ProcessGroup) -> Result<()> {
        let Some((run, (serial, _))) = self.run.as_ref().zip(self.tally.newest.as_ref()) else {
            return Ok(());
        };
        prune_all(
            group.host(),
            self.writer.folder(),
            (run, *serial),
            &self.keep,
        )
    }

    /// Whether the last checkpoint was lost with its writer, as of the last [`settle`](Self::settle).
    pub(crate) fn last_was_lost(&self) -> bool {
        self.tally.begun > self.tally.ended
    }

    /// The name of the last whole checkpoint, as of the last [`settle`](Self::settle).
    #[cfg(feature = "train")]
    pub(crate) fn newest(&self) -> Option<&str> {
        self.tally.newest.as_ref().map(|(_, name)| name.as_str())
    }

    /// This rank's writer, for what needs no other rank.
    #[cfg(feature = "train")]
    pub(crate) fn writer(&mut self) -> &mut Writer {
        &mut self.writer
    }

    /// Settles, and returns every rank's `flag`. Once a sharded checkpoint is whole, it also prunes.
    fn exchange(&mut self, group: &ProcessGroup, flag: bool) -> Result<Vec<bool>> {
        let peers = group.host();
        match (self.writer.wait(peers.collective_timeout()), self.writers) {
            (Some(label), Some(writers)) => self.tally.receipt = Some(Receipt { label, writers }),
            (Some(label), None) => self.tally.note_whole(label),
            (None, _) => {}
        }
        if let Some(run) = self.run.as_ref().filter(|_| group.rank() == 0) {
            self.writer.claim(run);
        }
        let own = self.writer.outcome().map(|()| (self.tally.clone(), flag));
        let all = agree(peers, "outcome of a checkpoint", own);
        let all = all.inspect_err(|error| self.note_failure(error))?;
        let (tallies, flags): (Vec<Tally>, _) = all.into_iter().unzip();
        let receipts = Vec::from_iter(tallies.iter().filter_map(|it| it.receipt.clone()));
        let whole = Receipt::whole(&receipts);
        if let Some(label) = &whole {
            let before = tallies.iter().filter_map(|it| Some(it.newest.as_ref()?.0));
            (self.keep.incomplete).extend(before.max().map_or(0..0, |it| it + 1..label.0));
            self.tally.note_whole(label.clone());
        }
        self.tally.receipt = None;
        for other in tallies {
            self.tally.begun = self.tally.begun.max(other.begun);
            self.tally.ended = self.tally.ended.max(other.ended);
            self.tally.newest = self.tally.newest.take().max(other.newest);
        }
        if self
            .failed_at
            .take_if(|at| self.tally.newest.as_ref().is_some_and(|it| it.0 > *at))
            .is_some()
        {
            report_outcome(Ok(()));
        }
        if let Some(run) = &self.run {
            self.writer.stand_by(run);
        }
        whole.map_or(Ok(()), |_| self.prune_shards(group))?;
        Ok(flags)
    }

    fn note_failure(&mut self, error: &Error) {
        if let Error::Checkpoint(error) = error {
            // The job has failed, even if the program drops this error.
            report_outcome(Err(error));
            // Every rank has been told, and the user may free some space and save again.
            self.writer.forget_failure();
            (self.tally.ended, self.failed_at) = (self.tally.begun, Some(self.tally.begun));
            self.tally.receipt = None;
        }
    }
}

impl Tally {
    fn note_whole(&mut self, label: (u64, String)) {
        self.ended = self.ended.max(label.0);
        self.newest = Some(label);
    }
}
