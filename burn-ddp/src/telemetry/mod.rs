//! Where the time of a step goes, and how far training has come.

mod meter;
mod pace;
mod progress;
mod timeline;

use std::time::Duration;

use serde::{Deserialize, Serialize};

pub(crate) use meter::{Activity, Meter};
pub(crate) use pace::ReportPace;
pub(crate) use progress::{Place, Reporter};

/// One step as this rank saw it, with all of its micro-batches.
///
/// Times are taken on the host. A GPU runs behind it, so there some of `backward` shows as
/// `exposed`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct StepStatistics {
    /// The step's number, from 0.
    pub step: u64,
    /// From the first gradient to the last. Zero in a group of one, which runs plain Burn.
    pub backward: Duration,
    /// How long anything was under way between this rank and the others.
    pub communication: Duration,
    /// The part of `communication` in which training stood still, waiting for the link or for a
    /// slower rank.
    pub exposed: Duration,
    /// The bytes that this rank sent.
    pub bytes_sent: u64,
    /// The rank that worked longest since the step before, loading data included. All ranks name
    /// the same.
    pub slowest_rank: usize,
    /// The global L2 norm of the step's gradients before they were clipped, if
    /// [`DdpConfig::max_grad_norm`](crate::DdpConfig::max_grad_norm) is set and the step was not
    /// skipped. It is the same on all ranks.
    #[serde(default)]
    pub grad_norm: Option<f64>,
    /// What the loss was multiplied by, under [`Precision::F16`](crate::Precision::F16).
    #[serde(default)]
    pub loss_scale: Option<f64>,
    /// Whether f16 overflowed on any rank, so that the step returned no gradients on all.
    #[serde(default)]
    pub skipped: bool,
}
