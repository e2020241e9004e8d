//! Small values that ranks tell each other, through host memory.

use bytemuck::Pod;
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::{Error, HostGroup, Result};

/// Every rank's `value`, by rank.
pub(crate) fn gather<T>(peers: &HostGroup, label: &str, value: &T) -> Result<Vec<T>>
where
    T: Serialize + DeserializeOwned,
{
    let all = gather_bytes(&peers.labelled(label), encode(value)?)?;
    all.iter().map(|bytes| decode(bytes)).collect()
}

/// Every rank's `bytes`, by rank. They may differ in length.
pub(super) fn gather_bytes(peers: &HostGroup, mut bytes: Vec<u8>) -> Result<Vec<Vec<u8>>> {
    let lengths = peers.all_gather(&[bytes.len() as u64])?;
    let longest = lengths.iter().max().map_or(0, |&len| len as usize);
    bytes.resize(longest, 0);
    let all = peers.all_gather(&bytes)?;
    let part = |(rank, len): (usize, u64)| all[rank * longest..][..len as usize].to_vec();
    Ok(lengths.into_iter().enumerate().map(part).collect())
}

/// Every rank's `head` and `tail`, by rank, in one round trip. All tails must have one length.
pub(crate) fn gather_plain<H: Pod, T: Pod>(
    peers: &HostGroup,
    head: H,
    tail: &[T],
) -> Result<(Vec<H>, Vec<Vec<T>>)> {
    let message = [bytemuck::bytes_of(&head), bytemuck::cast_slice(tail)].concat();
    let read = |message: &[u8]| {
        let (head, tail) = message.split_at(size_of::<H>());
        let head: H = bytemuck::pod_read_unaligned(head);
        (head, bytemuck::pod_collect_to_vec(tail))
    };
    let all = peers.all_gather(&message)?;
    Ok(all.chunks(message.len()).map(read).unzip())
}

/// For each of the `own` flags, whether any rank has it set.
pub(crate) fn on_any_rank<const N: usize>(
    peers: &HostGroup,
    label: &str,
    own: [bool; N],
) -> Result<[bool; N]> {
    let mut flags = own.map(u8::from);
    (peers.labelled(label)).all_reduce(&mut flags, crate::ReduceOp::Max)?;
    Ok(flags.map(|flag| flag == 1))
}

pub(crate) fn encode<T: Serialize>(value: &T) -> Result<Vec<u8>> {
    rmp_serde::to_vec_named(value)
        .map_err(|error| Error::State(format!("cannot encode training state: {error}")))
}

pub(crate) fn decode<T: DeserializeOwned>(bytes: &[u8]) -> Result<T> {
    rmp_serde::from_slice(bytes).map_err(|error| {
        Error::State(format!(
            "cannot decode training state ({error}): was it made by the same program?"
        ))
    })
}
