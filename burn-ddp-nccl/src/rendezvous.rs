//! Gives NCCL's id to every rank, and refuses the groups on which NCCL would fail obscurely.

use std::hash::{DefaultHasher, Hash, Hasher};

use burn_ddp_gloo::Group;
use cudarc::nccl::sys::ncclUniqueId;

use crate::library::show_version;
use crate::{Error, Gpu, Result};

const SHARING_VARIABLE: &str = "NCCL_MULTI_RANK_GPU_ENABLE";
const OLDEST_VERSION_WITH_SHARING: i32 = 23000;

/// What each rank tells the others.
#[derive(Clone, Copy, bytemuck::Pod, bytemuck::Zeroable)]
#[repr(C)]
struct RankIdentity {
    uuid: [u8; 16],
    /// A hash of `NCCL_HOSTID`. NCCL takes ranks that differ in it to be on different hosts.
    host_id: u32,
    gpu_index: u32,
    version_code: i32,
    may_share_gpu: u32,
}

/// Whether the user lets NCCL put several ranks on one GPU.
pub(crate) fn may_share_gpu() -> bool {
    std::env::var_os(SHARING_VARIABLE).is_some_and(|value| value == "1")
}

/// Every rank gets the same id or the same refusal.
pub(crate) fn agree_on_id(group: &Group, gpu: &Gpu) -> Result<ncclUniqueId> {
    // The label is compared across ranks, so an id never crosses from one generation to another.
    let group = group.labelled(format!("NCCL id of generation {}", group.generation()));
    let version_code = gpu.library.version_code;
    let may_share_gpu = version_code >= OLDEST_VERSION_WITH_SHARING && may_share_gpu();
    let mut host_id = DefaultHasher::new();
    std::env::var_os("NCCL_HOSTID").hash(&mut host_id);
    let own = RankIdentity {
        uuid: gpu.uuid,
        host_id: host_id.finish() as u32,
        gpu_index: gpu.index as u32,
        version_code,
        may_share_gpu: may_share_gpu.into(),
    };
    let everyone: Vec<RankIdentity> = group
        .all_gather(bytemuck::bytes_of(&own))?
        .chunks_exact(size_of::<RankIdentity>())
        .map(bytemuck::pod_read_unaligned)
        .collect();
    match incompatibility(&everyone, &group.hosts()) {
        Some(incompatibility) => Err(Error::Unavailable(incompatibility)),
        None => share_id(&group, gpu),
    }
}

fn incompatibility(everyone: &[RankIdentity], hosts: &[String]) -> Option<String> {
    everyone.iter().zip(hosts).enumerate().find_map(|(rank, (this, host))| {
        if this.version_code != everyone[0].version_code {
            return Some(format!(
                "rank 0 ({}) has NCCL {} but rank {rank} ({host}) has {}. Install the same version \
                 everywhere",
                hosts[0],
                show_version(everyone[0].version_code),
                show_version(this.version_code),
            ));
        }
        let other = everyone[..rank].iter().position(|other| {
            (other.uuid, other.host_id) == (this.uuid, this.host_id)
                && (other.may_share_gpu == 0 || this.may_share_gpu == 0)
        })?;
        Some(format!(
            "ranks {other} and {rank} both use GPU {} of {host}, and NCCL needs a GPU for each \
             rank. Start at most one rank per GPU",
            this.gpu_index
        ))
    })
}

/// Rank 0 sends a byte that says whether it has an id, then the id or the reason.
fn share_id(group: &Group, gpu: &Gpu) -> Result<ncclUniqueId> {
    let mut message = [0u8; 512];
    if group.rank() == 0 {
        match gpu.library.unique_id() {
            Ok(id) => {
                message[0] = 1;
                message[1..=id.internal.len()].copy_from_slice(bytemuck::cast_slice(&id.internal));
            }
            Err(reason) => message[1..]
                .iter_mut()
                .zip(reason.bytes())
                .for_each(|(to, from)| *to = from),
        }
    }
    group.broadcast(&mut message, 0)?;
    if message[0] == 0 {
        return Err(Error::Unavailable(format!(
            "NCCL cannot start on rank 0: {}. If it found no network, set NCCL_SOCKET_IFNAME",
            String::from_utf8_lossy(&message[1..]).trim_end_matches('\0')
        )));
    }
    Ok(ncclUniqueId {
        internal: std::array::from_fn(|at| bytemuck::cast(message[1 + at])),
    })
}
