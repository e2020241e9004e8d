//! Loads a model and its optimizer one parameter at a time, from whichever ranks have the files to
//! those that need it. So sharded and whole checkpoints both load in any mode. Every rank makes each
//! call.

use std::collections::HashMap;
use std::path::{Path, PathBuf};

use super::Transfer;
use super::disk::{ShardFiles, file_error};
use super::parts::{LazyRecord, MODEL, OPTIMIZER, Parts, Record, load_owned, state_of};
use crate::comm::gather;
use crate::strategy::sharded::Shards;
use crate::{Error, HostGroup, Result};

/// For each of `files`, a rank that has them whole. The inner error says which none has.
pub(super) fn find_readers(
    peers: &HostGroup,
    folder: &Path,
    files: &[ShardFiles],
) -> Result<Result<Vec<usize>, String>> {
    if files.is_empty() {
        return Ok(Ok(Vec::new()));
    }
    let is_here = |it: &ShardFiles| it.paths(folder).iter().all(|path| path.exists());
    let all = gather(
        peers,
        "shards found",
        &Vec::from_iter(files.iter().map(is_here)),
    )?;
    let mut readers = Vec::new();
    for (index, shard) in files.iter().enumerate() {
        // At the old world size, a rank then reads what it wrote and needs.
        let mut ranks = (0..all.len()).map(|step| (index + step) % all.len());
        let Some(reader) = ranks.find(|&rank| all[rank][index]) else {
            let [model, _] = shard.paths(folder);
            let cause = "no rank has this shard and its optimizer's";
            return Ok(Err(file_error("find", &model, cause).to_string()));
        };
        readers.push(reader);
    }
    let mut own = files
        .iter()
        .zip(&readers)
        .filter(|it| *it.1 == peers.rank());
    let own = own.try_for_each(|(shard, _)| shard.verify(folder));
    let all = gather(
        peers,
        "shards read",
        &own.map_err(|error| error.to_string()),
    )?;
    Ok(all.into_iter().try_for_each(|it| it).map(|()| readers))
}

/// `files` are pairs of a model's and an optimizer's, each with the rank that reads them. This
/// rank's share goes into `shards`, and what every rank holds into `parts`. The inner error is this
/// rank's alone, and has left no other waiting.
pub(super) fn load(
    peers: &HostGroup,
    files: impl Iterator<Item = (usize, Vec<PathBuf>)>,
    shards: Option<&mut Shards>,
    parts: &mut Parts,
) -> Result<Result<()>> {
    let mut owners = HashMap::new();
    for shards in shards.iter() {
        for (index, param) in shards.params.iter().enumerate() {
            let own = shards.ownership.owners(index);
            owners.extend(param.places.iter().map(|it| (it.path.as_str(), own)));
        }
    }
    let mut outcome = Ok(());
    for (reader, paths) in files {
        let transfer = |rank| Transfer::new(peers, reader, vec![rank]);
        if reader != peers.rank() {
            let received = transfer(peers.rank()).receive_all()?.0;
            (received.into_iter()).for_each(|(part, piece)| parts.add(&part, piece));
            continue;
        }
        let others = || (0..peers.world_size()).filter(|&rank| rank != reader);
        let sent = read(&paths, &mut |path, part, piece| {
            let needs = |rank| owners.get(path).is_none_or(|it| it.contains(&rank));
            // The others get an empty piece, so that none waits in silence until its time-out.
            let none = &Record::default();
            others().try_for_each(|to| {
                transfer(to).send_piece(part, if needs(to) { &piece } else { none })
            })?;
            parts.add(
                part,
                Some(piece).filter(|_| needs(reader)).unwrap_or_default(),
            );
            Ok(())
        });
        others().try_for_each(|to| transfer(to).send_end())?;
        outcome = outcome.and(sent);
    }
    let Some(shards) = shards.filter(|_| outcome.is_ok()) else {
        return Ok(outcome);
    };
    shards.forget_copies();
    let ownership = shards.ownership.clone();
    let mut own =
        (0..shards.params.len()).filter(|&it| ownership.owners(it).contains(&peers.rank()));
    Ok(own.try_for_each(|index| load_owned(shards, index, parts)))
}

/// Passes on each parameter's path, with its piece of each part.
fn read(paths: &[PathBuf], sink: &mut dyn FnMut(&str, &str, Record) -> Result<()>) -> Result<()> {
    let [model, optimizer] = paths else {
        return Err(Error::State("it lacks the model or the optimizer".into()));
    };
    let open = |path| LazyRecord::open(path).map_err(|error| file_error("read", path, error));
    let (mut model, mut optimizer) = (open(model)?, open(optimizer)?);
    let listed = model
        .tensors
        .values()
        .map(|it| (it.name.clone(), it.param_id));
    for (path, id) in Vec::from_iter(listed) {
        sink(&path, MODEL, model.take(|name| name == path)?)?;
        sink(&path, OPTIMIZER, optimizer.take(state_of(id))?)?;
    }
    sink("", MODEL, Record::default())?;
    sink("", OPTIMIZER, optimizer.take(|_| true)?)
}
