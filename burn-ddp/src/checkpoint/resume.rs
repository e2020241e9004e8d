//! Begins a run: finds its checkpoint on whichever rank has it, and loads it on all.

use std::collections::BTreeSet;
use std::path::Path;

use super::choice::{Choice, choose, runs};
use super::disk::{Found, Listing, Loaded, Probe, file_error};
use super::parts::{HOOKS, Parts, Saveable};
use super::{Resume, Run, Start, Transfer, agree, streaming};
use crate::comm::gather;
use crate::step::Stepper;
use crate::support::warn;
use crate::{Error, HostGroup, Result};

pub(super) struct Begun {
    pub(super) run: Run,
    /// The greatest serial number in any rank's folder.
    pub(super) serial: u64,
    /// The name of the checkpoint that was loaded, and its number of finished epochs.
    pub(super) loaded: Option<(String, usize)>,
}

/// Every rank makes this call. The first one's `start` counts.
pub(super) fn begin(
    stepper: &mut Stepper,
    state: &mut dyn Saveable,
    folder: &Path,
    start: &Start,
) -> Result<Begun> {
    let peers = stepper.group.host().clone();
    let own = Listing::of(folder).map(|it| (it, (start.clone(), Run::random_id())));
    let all = agree(&peers, "checkpoints found", own)?;
    let (listings, mut starts): (Vec<Listing>, Vec<_>) = all.into_iter().unzip();
    let (start, id) = starts.swap_remove(0);
    let tell = |message: &str| {
        if peers.rank() == 0 {
            warn(message);
        }
    };

    let Choice {
        resume,
        candidates,
        mut problems,
    } = choose(&listings, &start)?;
    if let (Resume::Epoch(epoch), Resume::Latest) = (start.resume, resume) {
        tell(&format!(
            "this run has been started before under its name, so it goes on from its latest \
             checkpoint, and not from epoch {epoch}"
        ));
    }
    let mut chosen = None;
    for (holder, found) in candidates {
        match load(stepper, state, folder, holder, found)? {
            None => {
                chosen = Some(found);
                break;
            }
            Some(damage) => problems.push(damage),
        }
    }
    // Ranks that share a folder all find the same.
    let problems = Vec::from_iter(BTreeSet::from_iter(problems)).join("; ");
    match (chosen, resume) {
        (Some(_), _) if problems.is_empty() => {}
        (Some(found), _) => tell(&format!(
            "{problems}; so this run goes on from {}",
            found.path
        )),
        (None, Resume::Nothing) => {}
        (None, _) if !problems.is_empty() => {
            return Err(Error::Checkpoint(format!(
                "there is no whole checkpoint to resume: {problems}. Restore the files, or start a \
                 new run"
            )));
        }
        (None, Resume::Epoch(epoch)) => return Err(missing(folder, epoch, &listings)),
        (None, Resume::Latest) => {
            ensure_no_folder_was_lost(stepper, folder, id)?;
            let folder = folder.display();
            tell(&format!(
                "this run has no checkpoint in {folder}, so it starts from the beginning"
            ));
        }
    }
    if resume != Resume::Nothing {
        let warnings = BTreeSet::from_iter(listings.iter().flat_map(|it| &it.warning));
        warnings.into_iter().for_each(|warning| tell(warning));
    }

    let parent = chosen.and_then(|found| Some((found.run.as_ref()?, found.serial)));
    let serials = listings.iter().flat_map(|it| &it.found).map(|it| it.serial);
    Ok(Begun {
        run: Run::after(runs(&listings), parent, id, start.run_name),
        serial: serials.max().unwrap_or(0),
        loaded: chosen.map(|found| (found.name.clone(), found.epoch)),
    })
}

/// Loads what the rank `holder` has `found`. If that is damaged, this says how, and loads nothing.
fn load(
    stepper: &mut Stepper,
    state: &mut dyn Saveable,
    folder: &Path,
    holder: usize,
    found: &Found,
) -> Result<Option<String>> {
    let peers = stepper.group.host().clone();
    let streams = state.shards().is_some() || !found.shards.is_empty();
    let read = (peers.rank() == holder)
        .then(|| found.read(folder, streams))
        .transpose();
    let ranks_with_a_part = |it: &Loaded| Vec::from_iter(it.local.keys().copied());
    let own = (read.as_ref().map_err(Error::to_string))
        .map(|read| read.as_ref().map(ranks_with_a_part).unwrap_or_default());
    let with_a_part = match gather(&peers, "checkpoint", &own)?.swap_remove(holder) {
        Ok(ranks) => ranks,
        Err(damage) => return Ok(Some(damage)),
    };

    let readers = match streaming::find_readers(&peers, folder, &found.shards)? {
        Ok(readers) => readers,
        Err(damage) => return Ok(Some(damage)),
    };

    let others = (0..peers.world_size()).filter(|&rank| rank != holder);
    let transfer = Transfer::new(&peers, holder, others.collect());
    let (mut shared, mut local, streamed) = match read? {
        Some(it) => {
            (transfer.send_parts(&it.shared)).map(|()| (it.shared, it.local, it.streamed))?
        }
        None => (transfer.receive_all()?, Default::default(), Vec::new()),
    };
    let mut outcome = Ok(());
    if streams {
        let shards = found.shards.iter().map(|it| it.paths(folder).into());
        let files = [(holder, streamed)]
            .into_iter()
            .chain(readers.into_iter().zip(shards));
        outcome = streaming::load(&peers, files, state.shards(), &mut shared)?;
    }
    outcome = outcome.and_then(|()| shared.load_into(stepper, state));
    (state.shards().into_iter()).for_each(|shards| shards.steps = stepper.progress.steps);

    stepper.progress.hook_state.local.clear();
    for rank in with_a_part
        .into_iter()
        .filter(|&it| it < peers.world_size())
    {
        let mut parts = Parts::default();
        match local.remove(&rank).map(|read| read()) {
            Some(Ok(record)) => parts.add(HOOKS, record),
            Some(Err(error)) => outcome = outcome.and(Err(error)),
            None => {}
        }
        if let Some(record) = Transfer::between(&peers, holder, rank, parts)?.take_if_present(HOOKS)
        {
            stepper.progress.hook_state.local = record.into_tensors(&stepper.device);
        }
    }
    let outcome = outcome.map_err(|error| file_error("resume from", found.path.as_ref(), error));
    agree(&peers, "checkpoint loaded", outcome)?;
    stepper.progress.data_orders.mark_resumed();
    tracing::info!(holder, "resumed from {}", found.path);
    Ok(None)
}

fn missing(folder: &Path, epoch: usize, listings: &[Listing]) -> Error {
    let found = listings.iter().flat_map(|it| &it.found);
    let names = BTreeSet::from_iter(found.map(|found| &found.name));
    let cause = format!("no rank has all the files of that epoch; they have {names:?}");
    file_error("find", &folder.join(format!("model-{epoch}.bpk")), cause)
}

/// A rank that was lost before it could speak may have had the only checkpoint. It did not, if the
/// others all see one folder, from its host or from several.
fn ensure_no_folder_was_lost(stepper: &Stepper, folder: &Path, id: u64) -> Result<()> {
    let peers = stepper.group.host();
    // A rank that joined does not know who was there at first.
    let at_first = (!peers.joined_late()).then_some(&stepper.hosts_at_start);
    let all = gather(peers, "hosts at the start", &at_first.cloned())?;
    let at_first = all.into_iter().flatten().next().unwrap_or_default();
    let count = |hosts: &[String], host| hosts.iter().filter(|it| *it == host).count();
    let hosts = peers.hosts();
    let lost = at_first
        .iter()
        .filter(|host| count(&hosts, *host) < count(&at_first, *host));
    let lost = BTreeSet::from_iter(lost);
    let spans_hosts = hosts.iter().any(|host| *host != hosts[0]);
    let is_covered = spans_hosts || lost.iter().all(|host| hosts.contains(host));
    if lost.is_empty() || is_covered && hosts.len() > 1 && all_see_one(peers, folder, id)? {
        return Ok(());
    }
    Err(Error::Checkpoint(format!(
        "a rank on {lost:?} was lost while the job started, and it may be the only one with a \
         checkpoint in {}: start the job again",
        folder.display()
    )))
}

fn all_see_one(peers: &HostGroup, folder: &Path, id: u64) -> Result<bool> {
    let probe = Probe::new(folder, id);
    let created = (peers.rank() == 0).then(|| probe.create()).transpose();
    agree(peers, "one folder", created)?;
    Ok(!gather(peers, "one folder", &probe.is_there())?.contains(&false))
}
