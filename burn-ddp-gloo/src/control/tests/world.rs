//! Processes that train in steps around real membership machines, on a clock of their own.
//!
//! Whatever can happen next does so in a random order. The clock only moves when nothing can.

use std::{
    collections::{BTreeMap, BTreeSet},
    net::Ipv4Addr,
    time::Duration,
};

use fastrand::Rng;

use super::connections::Connections;
use crate::control::{
    Member, MemberId, View,
    membership::{Input, Membership},
};

pub const TIMEOUT: Duration = Duration::from_secs(8);
pub const TICK: Duration = Duration::from_secs(1);

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Phase {
    Joining,
    /// In a generation's first call, all adopt the most advanced state. The others are steps.
    Calling {
        generation: u64,
        call: usize,
    },
    Voted {
        generation: u64,
    },
    Dead,
}

pub struct Process {
    pub phase: Phase,
    pub machine: Option<Membership>,
    /// The generation in which each step so far was taken.
    pub steps: Vec<u64>,
    pub frozen_until: Duration,
    /// Until then it makes no call and does not vote, but its control thread runs.
    pub busy_until: Duration,
    born: Duration,
    ticked: Duration,
}

impl Process {
    /// Its machine, while it takes part.
    pub fn member(&self) -> Option<&Membership> {
        let machine = self.machine.as_ref();
        machine.filter(|machine| self.phase != Phase::Dead && machine.halted.is_none())
    }
}

#[derive(Clone, Copy)]
enum Action {
    Deliver(usize),
    Tick,
    Start { told_by: usize },
    Contribute((u64, usize)),
    Finish((u64, usize)),
    Vote(u64),
    Resume,
}

/// A process's steps so far, and whether it knows of joiners.
type Contribution = (Vec<u64>, bool);

pub struct World {
    pub now: Duration,
    /// By member id.
    pub processes: Vec<Process>,
    /// Until when nothing passes from one process to another.
    pub cut_until: BTreeMap<(usize, usize), Duration>,
    pub views: BTreeMap<u64, View>,
    min_ranks: usize,
    pub connections: Connections,
    calls: BTreeMap<(u64, usize), BTreeMap<usize, Contribution>>,
    rng: Rng,
}

pub fn member(id: usize) -> Member {
    Member {
        id: id as MemberId,
        address: (Ipv4Addr::LOCALHOST, 1).into(),
        host: String::new(),
        host_key: 0,
        local_rank: Some(id),
    }
}

impl World {
    pub fn new(size: usize, min_ranks: usize, rng: Rng) -> Self {
        let mut world = Self {
            now: Duration::ZERO,
            processes: Vec::new(),
            cut_until: BTreeMap::new(),
            views: BTreeMap::new(),
            min_ranks,
            connections: Connections::default(),
            calls: BTreeMap::new(),
            rng,
        };
        (0..size).for_each(|_| world.spawn());
        let view = View::new(0, (0..size).map(member).collect());
        (0..size).for_each(|id| world.start(id, view.clone()));
        world
    }

    pub fn spawn(&mut self) {
        self.processes.push(Process {
            phase: Phase::Joining,
            machine: None,
            steps: Vec::new(),
            frozen_until: self.now,
            busy_until: self.now,
            born: self.now,
            ticked: self.now,
        });
    }

    pub fn kill(&mut self, id: usize) {
        self.processes[id].phase = Phase::Dead;
        self.connections.hang_up(id as MemberId, &mut self.rng);
    }

    /// Lets one thing happen, or else time pass.
    pub fn advance(&mut self) {
        let actions = self.possible_actions();
        match self.rng.choice(actions) {
            Some((id, action)) => self.act(id, action),
            None => self.now += TICK,
        }
    }

    pub fn advance_by(&mut self, time: Duration) {
        let until = self.now + time;
        while self.now < until {
            self.advance();
        }
    }

    fn reaches(&self, from: usize, to: usize) -> bool {
        let cut = self.cut_until.get(&(from, to));
        cut.is_none_or(|&until| until <= self.now)
    }

    pub fn is_awake(&self, id: usize) -> bool {
        self.processes[id].frozen_until <= self.now
    }

    fn can_talk(&self, a: usize, b: usize) -> bool {
        self.is_awake(a) && self.is_awake(b) && self.reaches(a, b) && self.reaches(b, a)
    }

    fn possible_actions(&self) -> Vec<(usize, Action)> {
        let mut actions = Vec::new();
        for (end, to, from) in self.connections.pending() {
            let (to, from) = (to as usize, from as usize);
            let phase = self.processes[to].phase;
            let is_reading = phase == Phase::Dead || phase != Phase::Joining && self.is_awake(to);
            if is_reading && self.reaches(from, to) {
                actions.push((to, Action::Deliver(end)));
            }
        }
        for (id, process) in self.processes.iter().enumerate() {
            if self.is_awake(id) && process.member().is_some() && process.ticked < self.now {
                actions.push((id, Action::Tick));
            }
            if self.is_awake(id) && process.busy_until <= self.now {
                actions.extend(self.next_move(id).map(|action| (id, action)));
            }
        }
        actions
    }

    /// What the process's own thread can do next.
    fn next_move(&self, id: usize) -> Option<Action> {
        let process = &self.processes[id];
        if process.phase == Phase::Joining {
            let knows = |&other: &usize| {
                let machine = self.processes[other].member();
                machine.is_some_and(|machine| machine.view.rank_of(id as MemberId).is_some())
                    && self.can_talk(id, other)
            };
            let told_by = (0..self.processes.len()).find(knows)?;
            return Some(Action::Start { told_by });
        }
        let machine = process.member()?;
        match process.phase {
            Phase::Voted { generation } if generation < machine.view.generation => {
                Some(Action::Resume)
            }
            Phase::Calling { generation, .. } if machine.status.failure.is_some() => {
                Some(Action::Vote(generation))
            }
            Phase::Calling { generation, call } => {
                let key = (generation, call);
                let Some(given) = self.calls.get(&key).filter(|given| given.contains_key(&id))
                else {
                    return Some(Action::Contribute(key));
                };
                let has_all = given.len() == machine.view.members.len()
                    && given.keys().all(|&from| self.reaches(from, id));
                has_all.then_some(Action::Finish(key))
            }
            _ => None,
        }
    }

    fn act(&mut self, id: usize, action: Action) {
        match action {
            Action::Deliver(end) => {
                let is_listening = self.processes[id].member().is_some();
                if let Some(input) = self.connections.deliver(end, is_listening) {
                    self.handle(id, input);
                }
            }
            Action::Tick => self.tick(id),
            Action::Start { told_by } => {
                let view = &self.processes[told_by].member().unwrap().view;
                self.start(id, View::clone(view));
            }
            Action::Contribute(key) => {
                let process = &self.processes[id];
                let has_joiners = process.member().unwrap().status.joiner_epoch % 2 == 1;
                let given = self.calls.entry(key).or_default();
                given.insert(id, (process.steps.clone(), has_joiners));
            }
            Action::Finish(key) => self.finish(id, key),
            Action::Vote(generation) => self.vote(id, generation),
            Action::Resume => {
                let process = &mut self.processes[id];
                let (generation, call) = (process.member().unwrap().view.generation, 0);
                process.phase = Phase::Calling { generation, call };
            }
        }
    }

    fn start(&mut self, id: usize, view: View) {
        let (generation, rank) = (view.generation, view.rank_of(id as MemberId).unwrap());
        let process = &mut self.processes[id];
        process.machine = Some(Membership::new(view, rank, Some(self.min_ranks), TIMEOUT));
        process.born = self.now;
        process.phase = Phase::Calling {
            generation,
            call: 0,
        };
        self.handle(id, Input::Tick);
    }

    fn vote(&mut self, id: usize, generation: u64) {
        self.processes[id].phase = Phase::Voted { generation };
        self.handle(id, Input::Regroup(generation));
    }

    fn finish(&mut self, id: usize, (generation, call): (u64, usize)) {
        let (given, process) = (&self.calls[&(generation, call)], &mut self.processes[id]);
        let states = || given.values().map(|(steps, _)| steps);
        let newest = states().max_by_key(|steps| steps.len()).unwrap();
        for steps in states() {
            // Only a joiner, which has none, may lack more than the step that was cut short.
            let may_lack = usize::from(call == 0);
            assert!(newest.starts_with(steps), "{steps:?} against {newest:?}");
            assert!(steps.is_empty() || newest.len() - steps.len() <= may_lack);
        }
        process.steps = newest.clone();
        if call > 0 {
            process.steps.push(generation);
            process.busy_until = self.now + TICK;
        }
        let call = call + 1;
        process.phase = Phase::Calling { generation, call };
        if call > 1 && given.values().any(|&(_, has_joiners)| has_joiners) {
            self.vote(id, generation);
        }
    }

    /// Tells the machine what the join queue and a stuck call would.
    fn tick(&mut self, id: usize) {
        self.processes[id].ticked = self.now;
        let machine = self.processes[id].member().unwrap();
        let is_waiting = |&other: &usize| {
            self.processes[other].phase == Phase::Joining
                && machine.coordinator() == machine.rank
                && self.can_talk(id, other)
        };
        let joiners = (0..self.processes.len()).filter(is_waiting).map(member);
        let mut inputs = vec![Input::Joiners(joiners.collect()), Input::Tick];
        if let Phase::Calling { generation, call } = self.processes[id].phase
            && let Some(given) = self.calls.get(&(generation, call))
            && given.contains_key(&id)
            && let ids = machine.view.members.iter().map(|member| member.id as usize)
            && let Some((rank, other)) = { ids }
                .enumerate()
                .find(|(_, other)| !given.contains_key(other) || !self.reaches(*other, id))
        {
            let peer = &self.processes[other];
            let has_closed = match peer.phase {
                Phase::Joining => false,
                phase => peer.member().is_none() || phase == Phase::Voted { generation },
            };
            if has_closed && self.reaches(other, id) {
                inputs.push(Input::LinkBroke(generation, rank));
            } else if !machine.status.gone.is_empty() || !self.reaches(other, id) {
                inputs.push(Input::Awaiting(generation, rank));
            }
        }
        inputs.into_iter().for_each(|input| self.handle(id, input));
    }

    /// Does what the control thread does with an input.
    pub fn handle(&mut self, index: usize, input: Input) {
        let (id, process) = (index as MemberId, &mut self.processes[index]);
        let Some(machine) = process.machine.as_mut() else {
            return;
        };
        let before = machine.view.generation;
        machine.handle(self.now - process.born, input);
        for output in machine.take_outputs() {
            self.connections.send(id, output);
        }
        let view = &*machine.view;
        let watched: BTreeSet<MemberId> = machine.watched().map(|member| member.id).collect();
        self.connections.release(id, |other, dialled| {
            machine.halted.is_some()
                || (dialled && !watched.contains(&other))
                || (view.generation != before && view.rank_of(other).is_none())
        });
        for &other in &watched {
            self.connections.dial_unless_linked(id, other);
        }
        let agreed = self.views.entry(view.generation);
        assert_eq!(agreed.or_insert_with(|| view.clone()), view, "two groups");
        assert!(view.members.len() >= self.min_ranks);
    }
}
