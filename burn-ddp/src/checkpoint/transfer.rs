//! Streams parts from one rank to those that need them.

use std::collections::BTreeMap;

use burn::prelude::*;
use burn::tensor::DType;
use burn_pack::Scalar;
use serde::{Deserialize, Serialize};

use super::parts::{Parts, Record, Sink, failure};
use crate::comm::{decode, encode};
use crate::{HostGroup, Result};

/// The most that travels in one call, so that a slow link shows progress before a time-out.
const MESSAGE_BYTES: usize = 4 << 20;

/// The sender and the receivers each make one of these, alike. The other ranks do nothing.
pub(crate) struct Transfer {
    peers: HostGroup,
    sender: usize,
    receivers: Vec<usize>,
}

/// Goes before the tensors' bytes of each piece.
#[derive(Serialize, Deserialize)]
struct Heading {
    part: String,
    tensors: Vec<TensorHeading>,
    scalars: BTreeMap<String, Scalar>,
    metadata: BTreeMap<String, String>,
}

#[derive(Serialize, Deserialize)]
struct TensorHeading {
    name: String,
    id: Option<u64>,
    dtype: DType,
    shape: Vec<usize>,
    bytes: usize,
}

impl Transfer {
    pub(crate) fn new(peers: &HostGroup, sender: usize, receivers: Vec<usize>) -> Self {
        Self {
            peers: peers.labelled("training state"),
            sender,
            receivers,
        }
    }

    /// Moves `parts` from `sender` to `receiver`, which alone gets any. Any rank may make this call.
    pub(crate) fn between(
        peers: &HostGroup,
        sender: usize,
        receiver: usize,
        parts: Parts,
    ) -> Result<Parts> {
        let transfer = Self::new(peers, sender, vec![receiver]);
        match (peers.rank() == sender, peers.rank() == receiver) {
            (true, true) => Ok(parts),
            (false, true) => transfer.receive_all(),
            (true, false) => transfer.send_parts(&parts).map(|()| Parts::default()),
            (false, false) => Ok(Parts::default()),
        }
    }

    /// Sends each piece as soon as `make` has it, and then lets it go.
    pub(crate) fn send_all(&self, make: impl FnOnce(&mut Sink) -> Result<()>) -> Result<()> {
        make(&mut |part, piece| self.send_piece(part, &piece))?;
        self.send_end()
    }

    pub(super) fn send_end(&self) -> Result<()> {
        self.send_heading(None)
    }

    pub(super) fn send_parts(&self, parts: &Parts) -> Result<()> {
        for (part, record) in &parts.0 {
            self.send_piece(part, record)?;
        }
        self.send_end()
    }

    /// Nothing is loaded until all has arrived, so a sender that dies spoils no state.
    pub(crate) fn receive_all(&self) -> Result<Parts> {
        let mut parts = Parts::default();
        while let Some(heading) = self.receive_heading()? {
            let mut piece = Record {
                tensors: BTreeMap::new(),
                scalars: heading.scalars,
                metadata: heading.metadata,
            };
            for tensor in heading.tensors {
                let bytes = self.receive(tensor.bytes)?;
                let data = TensorData::try_from_bytes_vec(bytes, tensor.shape, tensor.dtype);
                (piece.tensors).insert(tensor.name, (tensor.id, data.map_err(failure)?));
            }
            parts.add(&heading.part, piece);
        }
        Ok(parts)
    }

    pub(super) fn send_piece(&self, part: &str, piece: &Record) -> Result<()> {
        let tensors = piece
            .tensors
            .iter()
            .map(|(name, (id, data))| TensorHeading {
                name: name.clone(),
                id: *id,
                dtype: data.dtype(),
                shape: data.shape().to_vec(),
                bytes: data.as_bytes().len(),
            });
        self.send_heading(Some(Heading {
            part: part.into(),
            tensors: tensors.collect(),
            scalars: piece.scalars.clone(),
            metadata: piece.metadata.clone(),
        }))?;
        (piece.tensors.values()).try_for_each(|(_, data)| self.send(data.as_bytes()))
    }

    fn send_heading(&self, heading: Option<Heading>) -> Result<()> {
        let bytes = encode(&heading)?;
        self.send(&(bytes.len() as u64).to_le_bytes())?;
        self.send(&bytes)
    }

    fn receive_heading(&self) -> Result<Option<Heading>> {
        let len = u64::from_le(bytemuck::pod_read_unaligned(
            &self.receive(size_of::<u64>())?,
        ));
        decode(&self.receive(len as usize)?)
    }

    /// A broadcast spares the sender's link, but takes every rank.
    fn is_broadcast(&self) -> bool {
        self.receivers.len() > 1 && self.receivers.len() + 1 == self.peers.world_size()
    }

    pub(super) fn send(&self, bytes: &[u8]) -> Result<()> {
        for message in bytes.chunks(MESSAGE_BYTES) {
            match self.is_broadcast() {
                true => self.peers.broadcast(&mut message.to_vec(), self.sender),
                false => (self.receivers.iter()).try_for_each(|&to| self.peers.send(message, to)),
            }?;
        }
        Ok(())
    }

    pub(super) fn receive(&self, len: usize) -> Result<Vec<u8>> {
        let mut bytes = vec![0_u8; len];
        for message in bytes.chunks_mut(MESSAGE_BYTES) {
            match self.is_broadcast() {
                true => self.peers.broadcast(message, self.sender),
                false => self.peers.receive(message, self.sender),
            }?;
        }
        Ok(bytes)
    }
}
