//! Runs all ranks on one thread, over in-memory links that split, fill up and break.
//!
//! A rank that would have to wait is stopped, and run again from its start once a link that it
//! waits for has changed. So a hang shows at once, as does a rank that sends other bytes the second
//! time.

use std::{
    collections::BTreeMap,
    io,
    sync::{Arc, Mutex},
};

use fastrand::Rng;
use mio::Registry;

use crate::{
    algorithm::{Blocked, Stop, Topology, Wait},
    link::{Link, Links, MAX_PEEK, Wants},
    system::lock,
};

/// One direction of a link, with all that was ever sent on it.
#[derive(Default)]
struct Pipe {
    bytes: Vec<u8>,
    consumed: usize,
    capacity: usize,
    /// The sender dies rather than send more than this.
    cut: Option<usize>,
    is_closed: bool,
}

struct ReplayLink {
    outgoing: Arc<Mutex<Pipe>>,
    incoming: Arc<Mutex<Pipe>>,
    written: usize,
    read: usize,
    window: Vec<u8>,
    rng: Rng,
}

impl Link for ReplayLink {
    fn send(&mut self, head: &[u8], body: &[u8]) -> io::Result<usize> {
        let pipe = &mut *lock(&self.outgoing);
        let limit = match pipe.is_closed {
            true => pipe.bytes.len(),
            false => pipe.cut.unwrap_or(usize::MAX),
        };
        if self.written == limit {
            return Err(io::ErrorKind::BrokenPipe.into());
        }
        let room = limit.min(pipe.consumed + pipe.capacity) - self.written;
        // What was sent before goes at once, or the answer to it could overtake it.
        let most = pipe.bytes.len() - self.written + self.rng.usize(1..200);
        let count = room.min(head.len() + body.len()).min(most);
        for &byte in head.iter().chain(body).take(count) {
            match pipe.bytes.get(self.written) {
                Some(&earlier) => assert_eq!(byte, earlier, "what is sent depends on timing"),
                None => pipe.bytes.push(byte),
            }
            self.written += 1;
        }
        Ok(count)
    }

    fn peek(&mut self, least: usize) -> io::Result<&[u8]> {
        let pipe = lock(&self.incoming);
        let arrived = &pipe.bytes[self.read..];
        self.window.clear();
        if arrived.len() >= least {
            let count = arrived.len().min(self.rng.usize(least..200));
            self.window.extend_from_slice(&arrived[..count]);
        } else if pipe.is_closed {
            return Err(io::ErrorKind::UnexpectedEof.into());
        }
        Ok(&self.window)
    }

    fn consume(&mut self, count: usize) {
        self.read += count;
        let mut pipe = lock(&self.incoming);
        pipe.consumed = pipe.consumed.max(self.read);
    }

    fn arm(&mut self, _: &Registry, _: Wants) -> io::Result<()> {
        Ok(())
    }
}

/// Stops a rank in place of waiting, and notes what for.
struct Halt(Option<Blocked>);

impl Wait for Halt {
    fn idle(&mut self, _: &mut Links, blocked: Blocked) -> Result<(), Stop> {
        self.0 = Some(blocked);
        Err(Stop::GenerationFailed)
    }

    fn progressed(&mut self) {}
}

pub struct Network {
    topologies: Vec<Topology>,
    /// By sender and receiver.
    pipes: BTreeMap<(usize, usize), Arc<Mutex<Pipe>>>,
    rng: Rng,
}

impl Network {
    pub fn new(hosts: &[u64], mut rng: Rng) -> Self {
        let ranks = 0..hosts.len();
        let topologies: Vec<_> = ranks.map(|rank| Topology::new(rank, hosts)).collect();
        let mut pipes = BTreeMap::new();
        for topology in &topologies {
            for peer in topology.peers() {
                let pipe = Pipe {
                    capacity: rng.usize(MAX_PEEK..1000),
                    ..Pipe::default()
                };
                pipes.insert((topology.rank, peer), Arc::new(pipe.into()));
            }
        }
        Self {
            topologies,
            pipes,
            rng,
        }
    }

    /// The bytes sent, by sender and receiver.
    pub fn traffic(&self) -> Vec<((usize, usize), usize)> {
        let pipes = self.pipes.iter();
        let lengths = pipes.map(|(&ends, pipe)| (ends, lock(pipe).bytes.len()));
        lengths.collect()
    }

    pub fn cut(&mut self, ends: (usize, usize), after: usize) {
        lock(&self.pipes[&ends]).cut = Some(after);
    }

    /// Runs `program` as every rank. One that fails closes its links, as it would to regroup.
    pub fn run(
        &mut self,
        mut program: impl FnMut(&Topology, &mut Links, &mut dyn Wait) -> Result<(), Stop>,
    ) -> Vec<Result<(), Stop>> {
        let size = self.topologies.len();
        let (mut outcomes, mut asleep) = (BTreeMap::new(), BTreeMap::new());
        while outcomes.len() < size {
            let is_awake = |rank: &usize| match asleep.get(rank) {
                Some(&(blocked, seen)) => self.news(*rank, blocked) != seen,
                None => !outcomes.contains_key(rank),
            };
            let awake: Vec<usize> = (0..size).filter(is_awake).collect();
            let Some(rank) = self.rng.choice(awake) else {
                panic!("a hang: {asleep:?}");
            };
            let (mut links, mut halt) = (self.links(rank), Halt(None));
            let outcome = program(&self.topologies[rank], &mut links, &mut halt);
            if let Some(blocked) = halt.0 {
                asleep.insert(rank, (blocked, self.news(rank, blocked)));
                continue;
            }
            for (&(from, to), pipe) in &self.pipes {
                lock(pipe).is_closed |= outcome.is_err() && (from == rank || to == rank);
            }
            asleep.remove(&rank);
            outcomes.insert(rank, outcome);
        }
        outcomes.into_values().collect()
    }

    /// A number that grows whenever something happens that would wake this rank.
    fn news(&self, rank: usize, blocked: Blocked) -> usize {
        let incoming = blocked.receiving_from.map_or(0, |from| {
            let pipe = lock(&self.pipes[&(from, rank)]);
            pipe.bytes.len() + usize::from(pipe.is_closed)
        });
        let outgoing = blocked.sending_to.map_or(0, |to| {
            let pipe = lock(&self.pipes[&(rank, to)]);
            pipe.consumed + usize::from(pipe.is_closed)
        });
        incoming + outgoing
    }

    fn links(&mut self, rank: usize) -> Vec<Option<Box<dyn Link>>> {
        let link = |peer| -> Option<Box<dyn Link>> {
            Some(Box::new(ReplayLink {
                outgoing: self.pipes.get(&(rank, peer))?.clone(),
                incoming: self.pipes[&(peer, rank)].clone(),
                written: 0,
                read: 0,
                window: Vec::new(),
                rng: self.rng.fork(),
            }))
        };
        (0..self.topologies.len()).map(link).collect()
    }
}
