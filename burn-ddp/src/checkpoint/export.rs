//! Writes a sharded model as one file of Burn's, one tensor at a time.

use std::path::Path;
use std::sync::{Arc, Mutex};

use burn::prelude::*;
use burn::tensor::Bytes;

use super::disk::file_error;
use super::parts::{Record, save_model};
use super::{Transfer, agree};
use crate::strategy::sharded::Shards;
use crate::support::lock;
use crate::{HostGroup, Result};

/// The first rank writes `skeleton` and all ranks' `shards` to `path`. Every rank makes this call.
pub(crate) fn export<M: Module>(shards: &Shards, skeleton: &M, path: &Path) -> Result<()> {
    let peers = shards.group.host();
    // In the order of the file, each with its parameter's number.
    let params = shards.params.iter().enumerate();
    let tensors = params.flat_map(|(index, it)| it.places.iter().map(move |it| (&it.path, index)));
    let mut tensors = Vec::from_iter(tensors);
    tensors.sort();
    let mut outcome = Ok(());
    if peers.rank() == 0 {
        outcome = write(shards, skeleton, &tensors, path)?;
    } else {
        let transfer = Transfer::new(peers, peers.rank(), vec![0]);
        for (_, index) in tensors {
            let is_ours = shards.ownership.owners(index)[0] == peers.rank();
            if let Some(owned) = shards.owned[index].as_ref().filter(|_| is_ours) {
                transfer.send(
                    shards.params[index]
                        .form
                        .save(owned.value.clone())?
                        .as_bytes(),
                )?;
            }
            // So that no rank waits for the whole file in one call.
            peers.labelled("export").barrier()?;
        }
    }
    agree(peers, "outcome of an export", outcome).map(drop)
}

type Read = Box<dyn FnOnce(&HostGroup) -> Result<Bytes> + Send>;

/// The inner error is the file's, and has left no rank waiting.
fn write<M: Module>(
    shards: &Shards,
    skeleton: &M,
    tensors: &[(&String, usize)],
    path: &Path,
) -> Result<Result<()>> {
    let mut whole = Record::default();
    save_model(skeleton, "", &mut |_, piece| {
        whole.append(piece);
        Ok(())
    })?;
    let (peers, mut deferred) = (shards.group.host(), Vec::new());
    let queue = tensors.iter().map(|&(_, index)| reader(shards, index));
    let queue = Arc::new(Mutex::new(Vec::from_iter(queue).into_iter().enumerate()));
    let next = |peers: &HostGroup, read: Read| -> Result<Bytes> {
        let bytes = read(peers)?;
        Ok(peers.labelled("export").barrier().map(|()| bytes)?)
    };
    for (number, &(name, index)) in tensors.iter().enumerate() {
        let (param, queue, peers) = (&shards.params[index], queue.clone(), peers.clone());
        let provide = move || {
            let failed = burn_pack::Error::IoError;
            let (at, read) = lock(&queue)
                .next()
                .ok_or(failed("it is asked twice".into()))?;
            let bytes = next(&peers, read).map_err(|error| failed(error.to_string()))?;
            (at == number)
                .then_some(bytes)
                .ok_or(failed("Burn writes in another order".into()))
        };
        let (id, len) = (Some(param.id.val()), param.len() * param.dtype.size());
        let shape = param.saved_shape.clone();
        deferred.push(burn_pack::Tensor::deferred(
            name.clone(),
            param.dtype,
            shape,
            id,
            len,
            provide,
        ));
    }
    let written = whole.into_writer_with(deferred).write_to_file(path);
    // The owners go on sending, whatever has happened to the file.
    lock(&queue).try_for_each(|(_, read)| next(peers, read).map(drop))?;
    Ok(written.map_err(|error| file_error("write", path, error)))
}

fn reader(shards: &Shards, index: usize) -> Read {
    let (param, owner) = (
        shards.params[index].clone(),
        shards.ownership.owners(index)[0],
    );
    let own = shards.owned[index].as_ref().filter(|_| owner == 0);
    let own = own.map(|owned| owned.value.clone());
    Box::new(move |peers| match own {
        Some(value) => Ok(param.form.save(value)?.into_bytes()),
        None => Transfer::new(peers, owner, vec![0])
            .receive(param.len() * param.dtype.size())
            .map(Bytes::from_bytes_vec),
    })
}
