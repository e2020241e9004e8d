//! Who talks to whom. It depends only on which ranks share a host, never on timing or link kind,
//! so the order of summation is the same on every run.

use std::collections::BTreeSet;

/// A rank to reduce with, and the number of ranks whose values its buffer covers by then.
#[derive(Clone, Copy, Debug)]
pub(crate) struct ReducePeer {
    pub rank: usize,
    pub covers: usize,
}

#[derive(Debug)]
pub(crate) struct Ring {
    pub members: Vec<usize>,
    pub position: usize,
    /// The chunk of the buffer that each position ends up owning.
    pub chunks: Vec<usize>,
    /// `covered[k]` is the number of ranks that this member and the `k` before it hold the values
    /// of.
    pub covered: Vec<usize>,
}

impl Ring {
    fn new(teams: &[&[usize]], position: usize, chunks: Vec<usize>) -> Self {
        let count = teams.len();
        let covered = (0..count).scan(0, |sum, back| {
            *sum += teams[(position + count - back) % count].len();
            Some(*sum)
        });
        Self {
            members: teams.iter().map(|team| team[0]).collect(),
            position,
            chunks,
            covered: covered.collect(),
        }
    }

    pub fn next(&self) -> usize {
        self.members[(self.position + 1) % self.members.len()]
    }

    pub fn previous(&self) -> usize {
        self.members[(self.position + self.members.len() - 1) % self.members.len()]
    }
}

/// One rank's place in the group.
///
/// Ranks form teams, led by their lowest rank. With several hosts a team is the ranks of a host;
/// on a single host each rank is its own team.
#[derive(Debug)]
pub(crate) struct Topology {
    pub rank: usize,
    pub size: usize,
    /// Ranks reduce up trees, whose roots are the first leaders: as many as make a power of two.
    pub parent: Option<usize>,
    pub children: Vec<ReducePeer>,
    /// For a root, the root that it exchanges with in each round of recursive doubling.
    pub partners: Vec<ReducePeer>,
    /// All ranks, team after team.
    pub everyone: Ring,
    /// The leaders, if this rank is one.
    pub leaders: Option<Ring>,
    pub team: Vec<usize>,
    pub index_in_team: usize,
    /// The leader of each rank's team.
    pub leader_of: Vec<usize>,
}

impl Topology {
    /// `hosts` has one key per rank.
    pub fn new(rank: usize, hosts: &[u64]) -> Self {
        let size = hosts.len();
        let one_host = hosts.iter().all(|&host| host == hosts[0]);
        let mut teams: Vec<Vec<usize>> = Vec::new();
        let mut leader_of = Vec::with_capacity(size);
        let (mut team_index, mut index_in_team) = (0, 0);
        for (member, &host) in hosts.iter().enumerate() {
            let found = teams.iter().position(|team| hosts[team[0]] == host);
            let index = found.filter(|_| !one_host).unwrap_or(teams.len());
            if index == teams.len() {
                teams.push(Vec::new());
            }
            if member == rank {
                (team_index, index_in_team) = (index, teams[index].len());
            }
            teams[index].push(member);
            leader_of.push(teams[index][0]);
        }

        let order = teams.concat();
        let singles: Vec<&[usize]> = order.chunks(1).collect();
        let position = teams[..team_index].iter().map(Vec::len).sum::<usize>() + index_in_team;
        let teams: Vec<&[usize]> = teams.iter().map(Vec::as_slice).collect();
        let mut topology = Self {
            rank,
            size,
            parent: None,
            children: Vec::new(),
            partners: Vec::new(),
            everyone: Ring::new(&singles, position, order.clone()),
            leaders: (index_in_team == 0)
                .then(|| Ring::new(&teams, team_index, (0..teams.len()).collect())),
            team: teams[team_index].to_vec(),
            index_in_team,
            leader_of,
        };
        topology.join_team_tree();
        if index_in_team == 0 {
            topology.join_leaders(&teams, team_index);
        }
        topology
    }

    /// A binomial tree: a rank's parent has its index without its lowest set bit.
    fn join_team_tree(&mut self) {
        let (team, index_in_team) = (&self.team, self.index_in_team);
        self.parent = (index_in_team > 0).then(|| team[index_in_team & (index_in_team - 1)]);
        let steps = (0..index_in_team.trailing_zeros()).map(|bit| 1 << bit);
        let children = steps.take_while(|step| index_in_team + step < team.len());
        self.children.extend(children.map(|step: usize| ReducePeer {
            rank: team[index_in_team + step],
            covers: step.min(team.len() - index_in_team - step),
        }));
    }

    fn join_leaders(&mut self, teams: &[&[usize]], index: usize) {
        let roots = 1 << teams.len().ilog2();
        if index >= roots {
            self.parent = Some(teams[index - roots][0]);
            return;
        }
        if let Some(extra) = teams.get(index + roots) {
            let (rank, covers) = (extra[0], extra.len());
            self.children.push(ReducePeer { rank, covers });
        }
        let under = |root: usize| -> usize {
            let folded = teams[root..].iter().step_by(roots);
            folded.map(|team| team.len()).sum()
        };
        for step in (0..roots.ilog2()).map(|bit| 1 << bit) {
            let partner = index ^ step;
            let first = partner & !(step - 1);
            self.partners.push(ReducePeer {
                rank: teams[partner][0],
                covers: (first..first + step).map(under).sum(),
            });
        }
    }

    /// The ranks that carry this rank's large messages.
    pub fn ring_neighbours(&self) -> BTreeSet<usize> {
        let rings = self.leaders.iter().chain([&self.everyone]);
        let neighbours = rings.flat_map(|ring| [ring.next(), ring.previous()]);
        neighbours.filter(|&rank| rank != self.rank).collect()
    }

    /// Every rank that this one needs a link to. Each of them needs a link to this one.
    pub fn peers(&self) -> BTreeSet<usize> {
        let mut peers = self.ring_neighbours();
        let others = self.children.iter().chain(&self.partners);
        peers.extend(others.map(|other| other.rank).chain(self.parent));
        peers
    }
}
