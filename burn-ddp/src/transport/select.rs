//! Picks the transport.

use std::sync::Arc;

use burn::prelude::*;
use serde::{Deserialize, Serialize};

use super::{Transport, host::HostTransport};
use crate::{HostGroup, Result};

/// Which transport carries tensors.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub enum TransportChoice {
    /// The fastest that every rank can use.
    #[default]
    Auto,
    /// Through host memory: shared memory on one host, TCP between hosts.
    Host,
}

pub(crate) fn select(
    peers: &HostGroup,
    _device: &Device,
    _choice: TransportChoice,
) -> Result<Arc<dyn Transport>> {
    Ok(Arc::new(HostTransport::new(peers)))
}
