//! Which device a rank trains on.

use std::str::FromStr;

use burn::backend::DispatchDevice;
use burn::prelude::*;
use serde::{Deserialize, Serialize};

use crate::{Error, Result, TransportChoice};

/// Where a rank computes, and how its tensors travel.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct Placement {
    /// The kind of device. Among several of a kind, the local rank picks one.
    pub device: DeviceChoice,
    /// The transport.
    pub transport: TransportChoice,
}

impl Placement {
    /// The defaults, but for what `BURN_DDP_DEVICE` sets.
    pub fn from_env() -> Result<Self> {
        let device = std::env::var("BURN_DDP_DEVICE").unwrap_or_default();
        Ok(Self::default().with_device(device.parse()?))
    }

    /// Sets [`device`](Self::device).
    #[must_use]
    pub fn with_device(mut self, device: DeviceChoice) -> Self {
        self.device = device;
        self
    }

    /// Sets [`transport`](Self::transport).
    #[must_use]
    pub fn with_transport(mut self, transport: TransportChoice) -> Self {
        self.transport = transport;
        self
    }
}

/// A Burn back end. Each needs the burn-ddp feature of its name.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub enum DeviceChoice {
    /// The fastest that is compiled in.
    #[default]
    Auto,
    /// The CPU.
    Flex,
}

impl FromStr for DeviceChoice {
    type Err = Error;

    fn from_str(name: &str) -> Result<Self> {
        match name.trim().to_lowercase().as_str() {
            "" | "auto" => Ok(Self::Auto),
            "flex" | "cpu" => Ok(Self::Flex),
            _ => Err(Error::Device(format!(
                "unknown device {name:?}: try auto or flex"
            ))),
        }
    }
}

impl DeviceChoice {
    pub(super) fn open(self, _local_rank: usize) -> Result<Device> {
        #[cfg(feature = "flex")]
        return Ok(Device::flex());
        #[cfg(not(feature = "flex"))]
        Err(Error::Device("turn on burn-ddp's `flex` feature".into()))
    }
}

/// Fails unless the decorator was compiled for the back end of `device`.
pub(crate) fn ensure_supported(device: &Device) -> Result<()> {
    match device.clone().inner().as_dispatch() {
        #[cfg(feature = "flex")]
        DispatchDevice::Flex(_) => Ok(()),
        #[cfg(any(feature = "wgpu", feature = "cuda", feature = "rocm"))]
        DispatchDevice::Cube(_) => Ok(()),
        _ => Err(Error::Device(format!(
            "burn-ddp was built without support for {device:?}: turn on its feature for that back \
             end (flex, wgpu, vulkan, metal, cuda or rocm)"
        ))),
    }
}

/// Describes how `device` rounds. Ranks with equal descriptions compute equal optimizer steps.
pub(crate) fn arithmetic(device: &Device) -> String {
    #[cfg(target_arch = "x86_64")]
    let vectors = [
        is_x86_feature_detected!("fma"),
        is_x86_feature_detected!("avx2"),
        is_x86_feature_detected!("avx512f"),
    ];
    #[cfg(not(target_arch = "x86_64"))]
    let vectors = ();
    let kind = format!("{:?}", device.clone().inner()).replace(char::is_numeric, "");
    let (os, arch) = (std::env::consts::OS, std::env::consts::ARCH);
    format!("{kind} on {os} {arch} {vectors:?}")
}
