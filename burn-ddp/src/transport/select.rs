//! Ranks agree on a transport, at the start and in each new generation.

use std::fmt::Debug;
use std::sync::{Arc, Mutex};

use burn::prelude::*;

use super::choice::{Decision, Offer, Switch, TransportChoice, decide, without_nccl};
use super::host::HostTransport;
use super::{DeviceQueue, Pending, Transport};
use crate::group::{gather, variable};
use crate::support::{lock, warn};
use crate::{Error, HostGroup, ReduceOp, Result};

pub(super) const HOST: &str = "host";
pub(crate) const NCCL: &str = "nccl";

/// NCCL, as far as selection needs to know it.
pub(super) trait Connect: Debug + Send + Sync {
    /// The inner error says why these ranks cannot use it together. It is the same on all of them,
    /// and leaves the group unharmed.
    ///
    /// If it `must_wait`, the host waits for the device before and after each call.
    fn connect(
        &self,
        peers: &HostGroup,
        must_wait: bool,
    ) -> Result<Result<Arc<dyn Transport>, String>>;
}

/// Whether this rank asks for NCCL's waiting path.
fn asks_to_wait() -> Result<bool> {
    // NCCL's own variable lets it block the thread that would end a hung kernel.
    let is_blocking = std::env::var_os("NCCL_COMM_BLOCKING").is_some_and(|value| value == "1");
    let Switch(is_asked) = variable("BURN_DDP_NCCL_WAIT")?;
    Ok(is_asked || is_blocking)
}

/// NCCL on a rank's device, or why it cannot be had. `None` if that is not a CUDA device.
pub(super) type Probe = Option<Result<Box<dyn Connect>, String>>;

/// Every rank makes this call, or is inside [`Transport::regroup`] if this one is joining.
pub(crate) fn select(
    peers: &HostGroup,
    device: &Device,
    choice: TransportChoice,
) -> Result<Arc<dyn Transport>> {
    let nccl = match choice {
        TransportChoice::Host => None,
        _ => probe(device),
    };
    let transport = Selection::start(peers, choice, nccl)?;
    tracing::info!(rank = peers.rank(), ?device, "device chosen");
    Ok(transport)
}

#[cfg(feature = "cuda")]
fn probe(device: &Device) -> Probe {
    Some(super::nccl::cuda::open(device)?.map(|nccl| Box::new(nccl) as _))
}

#[cfg(not(feature = "cuda"))]
fn probe(_: &Device) -> Probe {
    None
}

/// Passes each call on to the transport that the current generation agreed on.
#[derive(Debug)]
pub(super) struct Selection {
    peers: HostGroup,
    choice: TransportChoice,
    nccl: Probe,
    must_wait: bool,
    /// With the bytes that its predecessors sent.
    current: Mutex<(Arc<dyn Transport>, u64)>,
}

impl Selection {
    pub(super) fn start(
        peers: &HostGroup,
        choice: TransportChoice,
        nccl: Probe,
    ) -> Result<Arc<dyn Transport>> {
        let selection = Self {
            peers: peers.clone(),
            choice,
            nccl,
            must_wait: asks_to_wait()?,
            current: Mutex::new((Arc::new(HostTransport::new(peers)), 0)),
        };
        selection.renew(peers.joined_late())?;
        Ok(Arc::new(selection))
    }

    fn current(&self) -> Arc<dyn Transport> {
        lock(&self.current).0.clone()
    }

    fn renew(&self, is_joining: bool) -> Result<()> {
        let next = match self.agree(is_joining) {
            // A faster rank may have seen this succeed before the generation ended. So that all
            // ranks meet the failure in the same place, it is left for the next call to report.
            Err(Error::Group(_)) if self.peers.check().is_err() => {
                Arc::new(HostTransport::new(&self.peers))
            }
            agreed => agreed?,
        };
        let (rank, ranks) = (self.peers.rank(), self.peers.world_size());
        tracing::info!(rank, ranks, transport = next.name(), "transport chosen");
        let sent = self.bytes_sent();
        // Closing NCCL takes time, so the old transport is dropped outside the lock.
        let old = std::mem::replace(&mut *lock(&self.current), (next, sent));
        drop(old);
        Ok(())
    }

    fn agree(&self, is_joining: bool) -> Result<Arc<dyn Transport>> {
        let peers = &self.peers;
        let own = Offer {
            choice: self.choice,
            is_joining,
            must_wait: self.must_wait,
            on_cuda: self.nccl.is_some(),
            obstacle: match &self.nccl {
                Some(nccl) => nccl.as_ref().err().cloned(),
                None => Some("the device is not a CUDA GPU".into()),
            },
        };
        let offers = gather(peers, "choice of transport", &own)?;
        let mut decision = decide(&offers, &peers.hosts());
        if let (Decision::Nccl, Some(Ok(nccl))) = (&decision, &self.nccl) {
            let must_wait = offers.iter().any(|offer| offer.must_wait);
            decision = match nccl.connect(peers, must_wait)? {
                Ok(transport) => return Ok(transport),
                // Ranks that were here before got on, so the last to come is to blame.
                Err(why) => without_nccl(self.choice, offers.len() - 1, &why),
            };
        }
        match decision {
            Decision::Refuse { rank, why } => {
                if offers[rank].is_joining && !offers[0].is_joining && rank != peers.rank() {
                    // That rank leaves, which ends this generation as any departure does.
                    warn(&format!("a process cannot join: {why}"));
                    peers.labelled("departure of a joiner").barrier()?;
                }
                return Err(Error::Transport(why));
            }
            Decision::FallBack(why) if peers.rank() == 0 => warn(&why),
            _ => {}
        }
        Ok(Arc::new(HostTransport::new(peers)))
    }
}

impl Transport for Selection {
    fn name(&self) -> &str {
        match self.current().name() {
            NCCL => NCCL,
            _ => HOST,
        }
    }

    fn all_reduce(&self, label: &str, tensor: Tensor<1>, op: ReduceOp) -> Box<dyn Pending> {
        self.current().all_reduce(label, tensor, op)
    }

    fn broadcast(&self, label: &str, tensor: Tensor<1>, root: usize) -> Box<dyn Pending> {
        self.current().broadcast(label, tensor, root)
    }

    fn all_gather(&self, label: &str, tensor: Tensor<1>) -> Box<dyn Pending> {
        self.current().all_gather(label, tensor)
    }

    fn reduce_scatter(&self, label: &str, tensor: Tensor<1>, op: ReduceOp) -> Box<dyn Pending> {
        self.current().reduce_scatter(label, tensor, op)
    }

    fn bytes_sent(&self) -> u64 {
        let (transport, earlier) = &*lock(&self.current);
        earlier + transport.bytes_sent()
    }

    fn regroup(&self) -> Result<()> {
        self.current().regroup()?;
        self.renew(false)
    }

    fn subgroup(&self, members: &HostGroup) -> Result<Arc<dyn Transport>> {
        self.current().subgroup(members)
    }

    fn device_queue(&self) -> Option<Arc<dyn DeviceQueue>> {
        self.current().device_queue()
    }
}
