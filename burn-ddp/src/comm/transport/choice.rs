//! Which transport a group takes, as a function of what its ranks ask for and have.

use std::str::FromStr;

use serde::{Deserialize, Serialize};

use crate::{Error, Result};

/// Which transport carries tensors. Every rank makes the same choice.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub enum TransportChoice {
    /// NCCL if every rank can use it, or else [`Host`](Self::Host), with a warning if any rank
    /// trains on CUDA.
    #[default]
    Auto,
    /// Through host memory: shared memory on one host, TCP between hosts.
    Host,
    /// NCCL, or an error. It needs Linux, the `cuda` feature and a GPU for each rank.
    Nccl,
}

impl FromStr for TransportChoice {
    type Err = Error;

    fn from_str(name: &str) -> Result<Self> {
        match name.trim().to_lowercase().as_str() {
            "" | "auto" => Ok(Self::Auto),
            "host" => Ok(Self::Host),
            "nccl" => Ok(Self::Nccl),
            _ => Err(Error::Usage(format!(
                "unknown transport {name:?}: try auto, host or nccl"
            ))),
        }
    }
}

/// A variable that turns something on.
pub(super) struct Switch(pub(super) bool);

impl FromStr for Switch {
    type Err = Error;

    fn from_str(value: &str) -> Result<Self> {
        match value.trim().to_lowercase().as_str() {
            "" | "0" | "false" => Ok(Self(false)),
            "1" | "true" => Ok(Self(true)),
            _ => Err(Error::Usage(format!("unknown value {value:?}: try 1 or 0"))),
        }
    }
}

/// What a rank tells the others.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(super) struct Offer {
    pub(super) choice: TransportChoice,
    pub(super) is_joining: bool,
    pub(super) on_cuda: bool,
    pub(super) must_wait: bool,
    /// Why this rank cannot use NCCL.
    pub(super) obstacle: Option<String>,
}

#[derive(Debug, PartialEq, Eq)]
pub(super) enum Decision {
    Nccl,
    Host,
    /// The host transport, for a reason that the user should hear of.
    FallBack(String),
    /// No transport, because of `rank`.
    Refuse {
        rank: usize,
        why: String,
    },
}

/// `offers` and `hosts` are by rank, so joiners come last.
pub(super) fn decide(offers: &[Offer], hosts: &[String]) -> Decision {
    let choice = offers[0].choice;
    if let Some(rank) = offers.iter().position(|offer| offer.choice != choice) {
        let why = format!(
            "give every rank the same transport: rank 0 ({}) asks for {choice:?}, and rank {rank} \
             ({}) for {:?}",
            hosts[0], hosts[rank], offers[rank].choice
        );
        return Decision::Refuse { rank, why };
    }
    let obstacle = offers.iter().enumerate().find_map(|(rank, offer)| {
        let obstacle = offer.obstacle.as_ref()?;
        Some((
            rank,
            format!("on rank {rank} ({}), {obstacle}", hosts[rank]),
        ))
    });
    match (choice, obstacle) {
        (TransportChoice::Host, _) => Decision::Host,
        (_, None) => Decision::Nccl,
        (TransportChoice::Auto, _) if !offers.iter().any(|offer| offer.on_cuda) => Decision::Host,
        (_, Some((rank, why))) => without_nccl(choice, rank, &why),
    }
}

/// What follows when NCCL is wanted but cannot be had.
pub(super) fn without_nccl(choice: TransportChoice, rank: usize, why: &str) -> Decision {
    match choice {
        TransportChoice::Nccl => Decision::Refuse {
            rank,
            why: format!("NCCL was asked for but cannot be used: {why}"),
        },
        _ => Decision::FallBack(format!(
            "tensors go through host memory, which is slower than NCCL: {why}. Set \
             BURN_DDP_TRANSPORT=host to choose that without a warning"
        )),
    }
}

#[cfg(test)]
mod tests {
    use super::TransportChoice::{Auto, Host, Nccl};
    use super::*;

    const READY: (bool, Option<&str>) = (true, None);
    const NO_LIBRARY: (bool, Option<&str>) = (true, Some("no library"));
    const CPU: (bool, Option<&str>) = (false, Some("no CUDA"));

    fn decided(choices: [TransportChoice; 2], ranks: [(bool, Option<&str>); 2]) -> Decision {
        let offers = [0, 1].map(|rank| Offer {
            choice: choices[rank],
            is_joining: false,
            must_wait: false,
            on_cuda: ranks[rank].0,
            obstacle: ranks[rank].1.map(String::from),
        });
        decide(&offers, &["a".into(), "b".into()])
    }

    #[test]
    fn auto_takes_nccl_only_if_every_rank_has_it() {
        assert_eq!(decided([Auto; 2], [READY; 2]), Decision::Nccl);
        assert_eq!(decided([Auto; 2], [CPU; 2]), Decision::Host);
        for (ranks, cause) in [
            ([READY, NO_LIBRARY], "rank 1 (b), no library"),
            ([CPU, READY], "rank 0 (a), no CUDA"),
        ] {
            let decision = decided([Auto; 2], ranks);
            assert!(
                matches!(&decision, Decision::FallBack(why) if why.contains(cause)),
                "{decision:?}"
            );
        }
    }

    #[test]
    fn an_explicit_choice_never_falls_back() {
        assert_eq!(decided([Host; 2], [READY; 2]), Decision::Host);
        assert_eq!(decided([Host; 2], [READY, NO_LIBRARY]), Decision::Host);
        assert_eq!(decided([Nccl; 2], [READY; 2]), Decision::Nccl);
        let decision = decided([Nccl; 2], [READY, NO_LIBRARY]);
        assert!(matches!(decision, Decision::Refuse { rank: 1, .. }));
        let decision = decided([Nccl; 2], [CPU; 2]);
        assert!(matches!(decision, Decision::Refuse { rank: 0, .. }));
    }

    #[test]
    fn different_choices_are_refused() {
        for choices in [[Auto, Nccl], [Nccl, Host], [Host, Auto]] {
            let decision = decided(choices, [READY; 2]);
            assert!(matches!(decision, Decision::Refuse { rank: 1, .. }));
        }
    }
}
