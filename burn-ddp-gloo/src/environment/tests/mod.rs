mod books;
mod fuzz;
mod launchers;
mod values;

use super::{Ancestor, Variables};
use crate::{Error, GroupConfig, Result};

const BY_HAND: &str = "RANK=1 WORLD_SIZE=4 MASTER_ADDR=box MASTER_PORT=1234";

/// Reads `NAME=value` words. A later one replaces an earlier one.
fn variables(words: &str) -> Variables {
    pairs(words).collect()
}

fn pairs(words: &str) -> impl Iterator<Item = (&str, &str)> {
    words
        .split_whitespace()
        .map(|word| word.split_once('=').unwrap())
}

fn read(words: &str) -> Result<GroupConfig> {
    read_below(words, &[])
}

/// `ancestors` holds each one's identity and variables, from the parent upwards.
fn read_below(words: &str, ancestors: &[(&str, &str)]) -> Result<GroupConfig> {
    let ancestor = |&(identity, words): &(&str, &str)| Ancestor {
        identity: identity.into(),
        variables: variables(words),
    };
    super::read(&variables(words), &|| {
        ancestors.iter().map(ancestor).collect()
    })
}

/// [`BY_HAND`] with changes, whose values may hold spaces.
fn read_with(changes: &[(&str, &str)]) -> Result<GroupConfig> {
    let variables = pairs(BY_HAND).chain(changes.iter().copied()).collect();
    super::read(&variables, &Vec::new)
}

fn summary(config: Result<GroupConfig>) -> String {
    let config = config.unwrap();
    let (rank, size, host) = (config.rank, config.world_size, config.master_host);
    let local = config
        .local_rank
        .map_or("?".into(), |rank| rank.to_string());
    match config.address_book {
        Some(_) => format!("{rank}/{size} local {local} at {host} by book"),
        None => format!(
            "{rank}/{size} local {local} at {host} port {}",
            config.master_port
        ),
    }
}

fn blamed_variable(config: Result<GroupConfig>) -> String {
    match config {
        Err(Error::Environment { name, .. }) => name,
        other => panic!("expected an error about a variable, got {other:?}"),
    }
}
