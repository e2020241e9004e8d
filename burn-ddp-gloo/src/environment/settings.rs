//! Our own `BURN_DDP_*` variables.

use super::address;
use super::variables::Variables;
use crate::{GroupConfig, LinkKind, Result};

pub(super) fn apply(mut config: GroupConfig, variables: &Variables) -> Result<GroupConfig> {
    if let Some(secret) = variables.get("BURN_DDP_SECRET") {
        config = config.with_secret(secret);
    }
    if let Some(job_id) = variables.get("BURN_DDP_JOB_ID") {
        config = config.with_job_id(job_id);
    }
    if let Some(trusted) = variables.flag("BURN_DDP_TRUSTED_NETWORK")? {
        config = config.with_trusted_network(trusted);
    }
    if let Some(min_ranks) = variables.count("BURN_DDP_MIN_RANKS")? {
        if !(1..=config.world_size).contains(&min_ranks) {
            let advice = format!("it must be from 1 to the world size, {}", config.world_size);
            return Err(variables.error("BURN_DDP_MIN_RANKS", advice));
        }
        config = config.with_min_ranks(min_ranks);
    }
    config.link = variables
        .parse("BURN_DDP_LINK", "it must be tcp, shm or auto", link)?
        .flatten();
    config.advertised_address = variables.parse(
        "BURN_DDP_ADDRESS",
        "it must be the IP address, without a port, at which the other ranks reach this host",
        |value| address::ip(value).filter(|ip| !ip.is_unspecified()),
    )?;
    for (name, timeout) in [
        ("BURN_DDP_TIMEOUT", &mut config.collective_timeout),
        (
            "BURN_DDP_RENDEZVOUS_TIMEOUT",
            &mut config.rendezvous_timeout,
        ),
        ("BURN_DDP_HEARTBEAT_TIMEOUT", &mut config.heartbeat_timeout),
    ] {
        *timeout = variables.duration(name)?.unwrap_or(*timeout);
    }
    Ok(config)
}

fn link(value: &str) -> Option<Option<LinkKind>> {
    match value.to_ascii_lowercase().as_str() {
        "tcp" => Some(Some(LinkKind::Tcp)),
        "shm" | "shared_memory" => Some(Some(LinkKind::SharedMemory)),
        "auto" => Some(None),
        _ => None,
    }
}
