//! Which ranks own which parameter. It follows from their sizes and the ranks' hosts alone.

use std::cmp::Reverse;

use crate::{DdpConfig, ProcessGroup};

#[derive(Debug, PartialEq)]
pub(crate) struct Ownership {
    /// The sets of ranks that hold a whole model between them: each host's, or else all.
    replicas: Vec<Vec<usize>>,
    /// By parameter: its owner in each replica, and then the rank with its second copy, if any.
    owners: Vec<Vec<usize>>,
}

impl Ownership {
    pub(super) fn in_group(group: &ProcessGroup, config: &DdpConfig, lengths: &[usize]) -> Self {
        let peers = group.host();
        let recovers = peers.min_ranks().is_some();
        Self::new(&peers.hosts(), config.shard_within_hosts, recovers, lengths)
    }

    fn new(hosts: &[String], within_hosts: bool, recovers: bool, lengths: &[usize]) -> Self {
        let mut replicas: Vec<Vec<usize>> = Vec::new();
        for (rank, host) in hosts.iter().enumerate() {
            let fits = |it: &&mut Vec<usize>| !within_hosts || hosts[it[0]] == *host;
            match replicas.iter_mut().find(fits) {
                Some(replica) => replica.push(rank),
                None => replicas.push(vec![rank]),
            }
        }
        // The largest first, each to the rank that has least so far.
        let mut order = Vec::from_iter(0..lengths.len());
        order.sort_by_key(|&index| Reverse(lengths[index]));
        let (mut owners, mut loads) = (vec![Vec::new(); lengths.len()], vec![0; hosts.len()]);
        for index in order {
            for replica in &replicas {
                let lightest = replica.iter().copied().min_by_key(|&rank| loads[rank]);
                owners[index].extend(lightest.inspect(|&rank| loads[rank] += lengths[index]));
            }
        }
        if recovers && replicas.len() == 1 && hosts.len() > 1 {
            let partners = partners(hosts);
            owners.iter_mut().for_each(|it| it.push(partners[it[0]]));
        }
        Self { replicas, owners }
    }

    pub(crate) fn owners(&self, param: usize) -> &[usize] {
        &self.owners[param]
    }

    pub(super) fn replicas(&self) -> &[Vec<usize>] {
        &self.replicas
    }

    /// The owner that `rank` fetches from, as their replica numbers it.
    pub(super) fn source(&self, param: usize, rank: usize) -> usize {
        let mut replicas = self.replicas.iter().zip(&self.owners[param]);
        let own = replicas.find(|(ranks, _)| ranks.contains(&rank));
        let source = own.and_then(|(ranks, owner)| ranks.iter().position(|it| it == owner));
        source.unwrap_or(0)
    }
}

/// By rank, who has the second copy of its share: a rank on another host, if there is one. With
/// one partner each, few pairs of ranks can lose a share by dying together.
fn partners(hosts: &[String]) -> Vec<usize> {
    let (size, mut copies) = (hosts.len(), vec![0; hosts.len()]);
    let partner = |rank: usize| {
        let others = (1..size).map(|step| (rank + step) % size);
        let best = others.min_by_key(|&other| (hosts[other] == hosts[rank], copies[other]));
        best.inspect(|&other| copies[other] += 1).unwrap_or(rank)
    };
    (0..size).map(partner).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn plan(hosts: &str, within_hosts: bool, recovers: bool, lengths: &[usize]) -> Ownership {
        let hosts = Vec::from_iter(hosts.chars().map(String::from));
        Ownership::new(&hosts, within_hosts, recovers, lengths)
    }

    #[test]
    fn the_largest_parameter_is_alone_while_the_others_have_less() {
        let owners = plan("aaa", false, false, &[2, 9, 3, 3, 2]).owners;
        assert_eq!(owners, [[1], [0], [1], [2], [2]]);
    }

    #[test]
    fn a_second_copy_is_on_another_host_if_there_is_one() {
        let owners = |hosts| plan(hosts, false, true, &[1; 4]).owners;
        assert_eq!(owners("aabb"), [[0, 2], [1, 3], [2, 0], [3, 1]]);
        assert_eq!(owners("aaab"), [[0, 3], [1, 3], [2, 3], [3, 0]]);
        assert_eq!(owners("aaaa"), [[0, 1], [1, 2], [2, 3], [3, 0]]);
        assert_eq!(owners("a"), [[0]; 4]);
    }

    #[test]
    fn within_hosts_each_has_one_copy_however_many_ranks_it_has() {
        let plan = plan("ababa", true, true, &[1; 3]);
        assert_eq!(plan.owners, [[0, 1], [2, 3], [4, 1]]);
        assert_eq!((plan.source(2, 0), plan.source(1, 1)), (2, 1));
    }
}
