//! The description of a call, which ranks compare before they trust each other's data.

use std::{fmt, sync::Arc};

use serde::{Deserialize, Serialize};

use crate::{ReduceOp, element::DataType};

const MAX_LABEL_BYTES: usize = 160;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) enum Kind {
    AllReduce,
    Broadcast,
    AllGather,
    ReduceScatter,
    Barrier,
    Subgroup,
    Connect,
    Send,
    Receive,
    Reduce,
}

impl Kind {
    const NAMES: [(Self, &str); 10] = [
        (Self::AllReduce, "all_reduce"),
        (Self::Broadcast, "broadcast"),
        (Self::AllGather, "all_gather"),
        (Self::ReduceScatter, "reduce_scatter"),
        (Self::Barrier, "barrier"),
        (Self::Subgroup, "subgroup"),
        (Self::Connect, "connect"),
        (Self::Send, "send"),
        (Self::Receive, "receive"),
        (Self::Reduce, "reduce"),
    ];

    pub fn is_collective(self) -> bool {
        !matches!(self, Self::Send | Self::Receive)
    }
}

/// Everything about a call that must be equal on all ranks.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Signature {
    pub kind: Kind,
    pub data_type: DataType,
    pub op: ReduceOp,
    /// The root of a broadcast, or the other end of a send or receive.
    pub peer: u32,
    /// Counts the group's collectives, or the messages from one rank to another.
    pub sequence: u64,
    pub length: u64,
    pub label_hash: u64,
}

/// A signature as it travels in front of the data.
pub(crate) type Header = [u8; 32];

impl Signature {
    pub fn new(kind: Kind, data_type: DataType, length: usize) -> Self {
        Self {
            kind,
            data_type,
            op: ReduceOp::Sum,
            peer: 0,
            sequence: 0,
            length: length as u64,
            label_hash: 0,
        }
    }

    pub fn with_op(self, op: ReduceOp) -> Self {
        Self { op, ..self }
    }

    pub fn with_peer(self, peer: usize) -> Self {
        let peer = u32::try_from(peer).unwrap_or(u32::MAX);
        Self { peer, ..self }
    }

    pub fn encode(&self) -> Header {
        let mut header = [0; 32];
        header[..3].copy_from_slice(&[self.kind as u8, self.data_type as u8, self.op as u8]);
        header[4..8].copy_from_slice(&self.peer.to_le_bytes());
        header[8..16].copy_from_slice(&self.sequence.to_le_bytes());
        header[16..24].copy_from_slice(&self.length.to_le_bytes());
        header[24..].copy_from_slice(&self.label_hash.to_le_bytes());
        header
    }

    /// Only used to describe a mismatch: no allocation or read is sized by a peer's header.
    pub fn decode(header: &Header) -> Option<Self> {
        let [first, sequence, length, label_hash]: [u64; 4] = bytemuck::cast(*header);
        Some(Self {
            kind: Kind::NAMES.get(usize::from(header[0]))?.0,
            data_type: *DataType::ALL.get(usize::from(header[1]))?,
            op: *ReduceOp::ALL.get(usize::from(header[2]))?,
            peer: (first >> 32) as u32,
            sequence,
            length,
            label_hash,
        })
    }
}

/// The caller's name for a call. Its text is cut to a bounded length; its hash covers all of it.
#[derive(Clone, Debug)]
pub(crate) struct Label {
    pub text: Arc<str>,
    pub hash: u64,
}

impl Label {
    pub fn new(text: Arc<str>) -> Self {
        let hash = hash64(text.as_bytes());
        let text = match text.len() {
            ..=MAX_LABEL_BYTES => text,
            _ => shorten(&text, MAX_LABEL_BYTES).into(),
        };
        Self { text, hash }
    }
}

pub(crate) fn hash64(bytes: &[u8]) -> u64 {
    bytemuck::pod_read_unaligned(&blake3::hash(bytes).as_bytes()[..8])
}

/// The start of `text`, in at most `limit` bytes.
pub(crate) fn shorten(text: &str, limit: usize) -> &str {
    &text[..text.floor_char_boundary(limit)]
}

/// A call with the text of its label, for errors and reports.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Call<L = Arc<str>> {
    pub signature: Signature,
    pub label: Option<L>,
}

impl Call {
    pub fn new(mut signature: Signature, label: Option<&Label>) -> Self {
        signature.label_hash = label.map_or(0, |label| label.hash);
        let label = label.map(|label| label.text.clone());
        Self { signature, label }
    }

    pub fn to_wire(&self) -> Call<String> {
        Call {
            signature: self.signature,
            label: self.label.as_deref().map(String::from),
        }
    }
}

impl<L: AsRef<str>> fmt::Display for Call<L> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let call = &self.signature;
        let name = Kind::NAMES[call.kind as usize].1;
        if call.kind == Kind::Connect {
            return f.write_str(name);
        }
        write!(f, "{name} #{}", call.sequence)?;
        if let Some(label) = &self.label {
            write!(f, " ({})", label.as_ref())?;
        }
        let (length, data_type, peer) = (call.length, call.data_type.name(), call.peer);
        match call.kind {
            Kind::AllReduce | Kind::ReduceScatter => {
                write!(f, " [{} of {length} {data_type}]", call.op.name())
            }
            Kind::Broadcast | Kind::Receive => {
                write!(f, " [{length} {data_type} from rank {peer}]")
            }
            Kind::Reduce => {
                let op = call.op.name();
                write!(f, " [{op} of {length} {data_type} to rank {peer}]")
            }
            Kind::Send => write!(f, " [{length} {data_type} to rank {peer}]"),
            Kind::AllGather => write!(f, " [{length} {data_type}]"),
            Kind::Barrier | Kind::Subgroup | Kind::Connect => Ok(()),
        }
    }
}
