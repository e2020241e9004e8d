//! Ranks agree on a transport, at the start and in each new generation.

use std::fmt::Debug;
use std::sync::Arc;

use burn::prelude::*;

use super::Connection;
use super::choice::{Decision, Offer, Switch, TransportChoice, decide, without_nccl};
use super::host::HostTransport;
use crate::comm::gather;
use crate::support::{variable, warn};
use crate::{Error, HostGroup, Result};

/// The `tracing` target of what a rank has chosen, which programs filter by.
pub(super) const CHOICES: &str = "burn_ddp::transport::select";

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
    ) -> Result<Result<Arc<dyn Connection>, String>>;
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

#[cfg(feature = "cuda")]
pub(super) fn probe(device: &Device) -> Probe {
    Some(super::nccl::cuda::open(device)?.map(|nccl| Box::new(nccl) as _))
}

#[cfg(not(feature = "cuda"))]
pub(super) fn probe(_: &Device) -> Probe {
    None
}

/// What this rank brings to the choice. It makes a connection for each generation.
#[derive(Debug)]
pub(super) struct Selector {
    choice: TransportChoice,
    nccl: Probe,
    must_wait: bool,
}

impl Selector {
    pub(super) fn new(choice: TransportChoice, nccl: Probe) -> Result<Self> {
        let must_wait = asks_to_wait()?;
        Ok(Self {
            choice,
            nccl,
            must_wait,
        })
    }

    /// Every rank of the generation makes this call.
    pub(super) fn connect(
        &self,
        peers: &HostGroup,
        is_joining: bool,
    ) -> Result<Arc<dyn Connection>> {
        let connection = match self.agree(peers, is_joining) {
            // A faster rank may have seen this succeed before the generation ended. So that all
            // ranks meet the failure in the same place, it is left for the next call to report.
            Err(Error::Group(_)) if peers.check().is_err() => Arc::new(HostTransport::new(peers)),
            agreed => agreed?,
        };
        let (rank, ranks, transport) = (peers.rank(), peers.world_size(), connection.name());
        tracing::info!(target: CHOICES, rank, ranks, transport, "transport chosen");
        Ok(connection)
    }

    fn agree(&self, peers: &HostGroup, is_joining: bool) -> Result<Arc<dyn Connection>> {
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
                // NCCL worked among the earlier ranks, so the last to come is blamed.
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
