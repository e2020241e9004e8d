//! Which device a rank trains on.

use std::str::FromStr;

#[cfg(any(feature = "flex", feature = "cpu", feature = "wgpu"))]
use burn::backend::DispatchDevice;
use burn::prelude::*;
#[cfg(any(feature = "wgpu", feature = "cuda", feature = "rocm"))]
use burn::tensor::DeviceType;
use serde::{Deserialize, Serialize};

use crate::support::{variable, warn};
use crate::{Error, HostGroup, Result, TransportChoice};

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
    /// The defaults, but for what `BURN_DDP_DEVICE` and `BURN_DDP_TRANSPORT` set.
    pub fn from_env() -> Result<Self> {
        Ok(Self {
            device: variable("BURN_DDP_DEVICE")?,
            transport: variable("BURN_DDP_TRANSPORT")?,
        })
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
    /// The first of CUDA, ROCm, Metal, Vulkan and wgpu that is compiled in and finds a GPU, or else
    /// the CPU, with a warning if any of those is compiled in.
    #[default]
    Auto,
    /// The CPU.
    Flex,
    /// Any GPU, through the system's graphics API. A software renderer serves if there is none.
    Wgpu,
    /// Vulkan, with kernels in SPIR-V.
    Vulkan,
    /// Apple's GPUs.
    Metal,
    /// NVIDIA's GPUs.
    Cuda,
    /// AMD's GPUs.
    Rocm,
    /// The CPU, through CubeCL's kernels. Its feature is `cpu`, and its name `cube-cpu`.
    CubeCpu,
}

impl FromStr for DeviceChoice {
    type Err = Error;

    fn from_str(name: &str) -> Result<Self> {
        match name.trim().to_lowercase().as_str() {
            "" | "auto" => Ok(Self::Auto),
            "flex" | "cpu" => Ok(Self::Flex),
            "wgpu" => Ok(Self::Wgpu),
            "vulkan" => Ok(Self::Vulkan),
            "metal" => Ok(Self::Metal),
            "cuda" => Ok(Self::Cuda),
            "rocm" => Ok(Self::Rocm),
            "cube-cpu" => Ok(Self::CubeCpu),
            _ => Err(Error::Device(format!(
                "unknown device {name:?}: try auto, flex, wgpu, vulkan, metal, cuda, rocm or \
                 cube-cpu"
            ))),
        }
    }
}

impl DeviceChoice {
    const GPUS: [Self; 5] = [
        Self::Cuda,
        Self::Rocm,
        Self::Metal,
        Self::Vulkan,
        Self::Wgpu,
    ];

    fn feature(self) -> String {
        match self {
            Self::CubeCpu => "cpu".into(),
            _ => format!("{self:?}").to_lowercase(),
        }
    }

    pub(super) fn open(self, peers: &HostGroup) -> Result<Device> {
        let device = self.find(peers)?;
        if self == Self::Auto && tier(&device) == Tier::Software {
            let built = Self::GPUS.into_iter().filter(|it| it.devices().is_some());
            let built: Vec<String> = built.map(Self::feature).collect();
            if !built.is_empty() {
                warn(&format!(
                    "rank {} trains on the CPU, because it finds no GPU for {}: check the GPU's \
                     driver, or set BURN_DDP_DEVICE=flex to choose the CPU without a warning",
                    peers.rank(),
                    built.join(" or ")
                ));
            }
        }
        Ok(device)
    }

    fn find(self, peers: &HostGroup) -> Result<Device> {
        let (rank, feature) = (peers.rank(), self.feature());
        let devices = self.devices().ok_or_else(|| {
            Error::Device(format!(
                "rank {rank} cannot train on {feature}: build with burn-ddp's `{feature}` feature"
            ))
        })?;
        pick(devices, peers.local_rank(), tier).ok_or_else(|| {
            Error::Device(match self {
                Self::Auto => format!(
                    "rank {rank} finds no device: build with burn-ddp's `flex` feature to train \
                     on the CPU, or with the feature for its GPU"
                ),
                _ => format!("rank {rank} finds no {feature} device: check the GPU's driver"),
            })
        })
    }

    /// The devices of this kind, or `None` if its feature is off.
    fn devices(self) -> Option<Vec<Device>> {
        match self {
            Self::Auto => {
                let found = |kind: &Self| kind.devices().unwrap_or_default();
                let has_gpu = |all: &Vec<Device>| all.iter().any(|it| tier(it) != Tier::Software);
                let gpus = Self::GPUS.iter().map(found).find(has_gpu);
                let any = || Self::GPUS.iter().flat_map(found).collect();
                let cpu = || Self::Flex.devices().or_else(|| Self::CubeCpu.devices());
                Some(gpus.or_else(cpu).unwrap_or_else(any))
            }
            #[cfg(feature = "flex")]
            Self::Flex => Some(vec![Device::flex()]),
            #[cfg(feature = "cpu")]
            Self::CubeCpu => Some(vec![Device::cpu()]),
            #[cfg(feature = "wgpu")]
            Self::Wgpu => Some(Device::enumerate(DeviceType::Wgpu).into_vec()),
            #[cfg(feature = "vulkan")]
            Self::Vulkan => Some(Device::enumerate(DeviceType::Vulkan).into_vec()),
            #[cfg(feature = "metal")]
            Self::Metal => Some(Device::enumerate(DeviceType::Metal).into_vec()),
            #[cfg(feature = "cuda")]
            Self::Cuda => Some(Device::enumerate(DeviceType::Cuda).into_vec()),
            #[cfg(feature = "rocm")]
            Self::Rocm => Some(Device::enumerate(DeviceType::Rocm).into_vec()),
            #[allow(unreachable_patterns, reason = "every feature may be on")]
            _ => None,
        }
    }
}

/// wgpu lists integrated GPUs and software renderers beside the real cards. The best comes first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
#[cfg_attr(not(feature = "wgpu"), allow(dead_code))]
enum Tier {
    Discrete,
    Integrated,
    Software,
}

fn tier(device: &Device) -> Tier {
    match device.as_dispatch() {
        #[cfg(feature = "wgpu")]
        DispatchDevice::Cube(burn::backend::CubeDevice::Wgpu(adapter)) => match adapter.kind {
            burn::backend::WgpuDeviceKind::DiscreteGpu(_) => Tier::Discrete,
            burn::backend::WgpuDeviceKind::Cpu => Tier::Software,
            _ => Tier::Integrated,
        },
        #[cfg(feature = "cpu")]
        DispatchDevice::Cube(burn::backend::CubeDevice::Cpu(_)) => Tier::Software,
        #[cfg(feature = "flex")]
        DispatchDevice::Flex(_) => Tier::Software,
        #[allow(unreachable_patterns, reason = "the CPU may be the only back end")]
        _ => Tier::Discrete,
    }
}

/// Assigns the devices of the best tier to the ranks of a host, round-robin.
fn pick<T>(mut devices: Vec<T>, local_rank: usize, tier: impl Fn(&T) -> Tier) -> Option<T> {
    let best = devices.iter().map(&tier).min()?;
    devices.retain(|device| tier(device) == best);
    Some(devices.swap_remove(local_rank % devices.len()))
}

#[cfg(test)]
mod tests {
    use super::Tier::*;
    use super::*;

    #[test]
    fn local_ranks_share_out_the_best_devices() {
        let devices = [(0, Integrated), (1, Discrete), (2, Software), (3, Discrete)];
        let picked = |from: &[(u8, Tier)], rank| Some(pick(from.to_vec(), rank, |it| it.1)?.0);
        assert_eq!(
            [0, 1, 2].map(|rank| picked(&devices, rank)),
            [1, 3, 1].map(Some)
        );
        assert_eq!(picked(&devices[2..3], 1), Some(2));
        assert_eq!(picked(&[], 0), None);
    }

    #[test]
    fn each_name_is_that_of_its_feature() {
        for kind in DeviceChoice::GPUS.into_iter().chain([DeviceChoice::Flex]) {
            assert_eq!(format!(" {kind:?}").parse::<DeviceChoice>().unwrap(), kind);
        }
    }
}
