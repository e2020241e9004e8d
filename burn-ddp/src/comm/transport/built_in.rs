//! The [`Transport`] that a group starts with.

use std::sync::{Arc, Mutex};

use burn::prelude::*;

use super::select::{CHOICES, Selector, probe};
use super::{Connection, DeviceQueue, Pending, Transport, TransportChoice};
use crate::support::lock;
use crate::{Collective, HostGroup, ReduceOp, Result};

/// Every rank makes this call, or is inside [`Transport::regroup`] if this one is joining.
pub(crate) fn connect(
    peers: &HostGroup,
    device: &Device,
    choice: TransportChoice,
) -> Result<Arc<dyn Transport>> {
    let nccl = match choice {
        TransportChoice::Host => None,
        _ => probe(device),
    };
    let transport = BuiltIn::select(peers, Selector::new(choice, nccl)?)?;
    tracing::info!(target: CHOICES, rank = peers.rank(), ?device, "device chosen");
    Ok(transport)
}

/// Passes each call on to the connection of the current generation.
#[derive(Debug)]
pub(super) struct BuiltIn {
    peers: HostGroup,
    /// `None` in a sub-group, which has one generation.
    selector: Option<Selector>,
    /// With the bytes that the connections before it sent.
    current: Mutex<(Arc<dyn Connection>, u64)>,
}

impl BuiltIn {
    pub(super) fn select(peers: &HostGroup, selector: Selector) -> Result<Arc<dyn Transport>> {
        Ok(Arc::new(Self {
            peers: peers.clone(),
            current: Mutex::new((selector.connect(peers, peers.joined_late())?, 0)),
            selector: Some(selector),
        }))
    }

    fn current(&self) -> Arc<dyn Connection> {
        lock(&self.current).0.clone()
    }
}

impl Transport for BuiltIn {
    fn name(&self) -> &str {
        self.current().name()
    }

    fn start(&self, label: &str, tensor: Tensor<1>, call: Collective) -> Box<dyn Pending> {
        self.current().start(label, tensor, call)
    }

    fn all_reduce(&self, label: &str, tensor: Tensor<1>, op: ReduceOp) -> Box<dyn Pending> {
        self.start(label, tensor, Collective::AllReduce(op))
    }

    fn broadcast(&self, label: &str, tensor: Tensor<1>, root: usize) -> Box<dyn Pending> {
        self.start(label, tensor, Collective::Broadcast { root })
    }

    fn all_gather(&self, label: &str, tensor: Tensor<1>) -> Box<dyn Pending> {
        self.start(label, tensor, Collective::AllGather)
    }

    fn reduce_scatter(&self, label: &str, tensor: Tensor<1>, op: ReduceOp) -> Box<dyn Pending> {
        self.start(label, tensor, Collective::ReduceScatter(op))
    }

    fn works_on_device(&self) -> bool {
        self.current().works_on_device()
    }

    fn bytes_sent(&self) -> u64 {
        let (connection, earlier) = &*lock(&self.current);
        earlier + connection.bytes_sent()
    }

    fn regroup(&self) -> Result<()> {
        self.peers.regroup()?;
        if let Some(selector) = &self.selector {
            let next = (selector.connect(&self.peers, false)?, self.bytes_sent());
            // Closing NCCL takes time, so the old connection is dropped outside the lock.
            let old = std::mem::replace(&mut *lock(&self.current), next);
            drop(old);
        }
        Ok(())
    }

    fn subgroup(&self, members: &HostGroup) -> Result<Arc<dyn Transport>> {
        Ok(Arc::new(Self {
            peers: members.clone(),
            selector: None,
            current: Mutex::new((self.current().subgroup(members)?, 0)),
        }))
    }

    fn device_queue(&self) -> Option<Arc<dyn DeviceQueue>> {
        self.current().device_queue()
    }
}
