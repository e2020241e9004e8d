//! Runs ranks as processes: copies of this test program, which take the part of a rank when they
//! reach [`Job::start`] in the same test.

#![allow(dead_code, reason = "some of it is only used on some systems")]

use std::{
    collections::VecDeque,
    env,
    io::{BufRead, BufReader, Read},
    process::{Child, Command, Stdio},
    sync::mpsc::{self, Receiver, Sender},
    thread,
    time::{Duration, Instant},
};

use burn_ddp_gloo::{Group, GroupConfig, LinkKind, ReduceOp};

use crate::common::{DEADLINE, bounded, eventually, free_port};

const ROLE: &str = "TEST_ROLE";
const MARK: &str = "EVENT ";

#[derive(Clone, Copy, serde::Serialize, serde::Deserialize)]
pub struct Plan {
    pub size: usize,
    pub port: u16,
    pub min_ranks: Option<usize>,
    pub link: Option<LinkKind>,
    pub heartbeat: Duration,
    /// Whether ranks stop calling after one all-reduce.
    pub is_idle: bool,
}

impl Plan {
    pub fn new(size: usize) -> Self {
        Self {
            size,
            port: free_port(),
            min_ranks: None,
            link: None,
            heartbeat: DEADLINE,
            is_idle: false,
        }
    }
}

/// A process id, and an event that it printed.
type Line = (u32, String);

struct Rank {
    child: Child,
    events: VecDeque<String>,
}

impl Drop for Rank {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}

/// Processes are known by the rank that they were started with.
pub struct Job {
    plan: Plan,
    ranks: Vec<Option<Rank>>,
    lines: (Sender<Line>, Receiver<Line>),
    frozen: Vec<usize>,
}

fn this_test(role: &str) -> Command {
    let mut command = Command::new(env::current_exe().unwrap());
    command.args(["--exact", thread::current().name().unwrap(), "--nocapture"]);
    command.env(ROLE, role);
    command
}

/// Runs `body` where no other test's threads and sockets are.
pub fn alone_in_a_process(body: impl FnOnce()) {
    if env::var(ROLE).is_ok() {
        return body();
    }
    let output = this_test("alone").output().unwrap();
    let passed = String::from_utf8_lossy(&output.stdout).contains("1 passed");
    assert!(passed, "{}", String::from_utf8_lossy(&output.stderr));
}

impl Job {
    /// Returns once every rank has finished an all-reduce.
    pub fn start(plan: Plan) -> Self {
        if let Ok(role) = env::var(ROLE) {
            let bytes: Vec<u8> = role.split(' ').map(|byte| byte.parse().unwrap()).collect();
            let (rank, plan) = postcard::from_bytes(&bytes).unwrap();
            be_rank(rank, plan);
        }
        let mut job = Self {
            plan,
            ranks: (0..plan.size).map(|_| None).collect(),
            lines: mpsc::channel(),
            frozen: Vec::new(),
        };
        (0..plan.size).for_each(|rank| job.spawn(rank));
        for rank in 0..plan.size {
            job.expect(rank, "step");
        }
        job
    }

    pub fn spawn(&mut self, rank: usize) {
        let role = postcard::to_allocvec(&(rank, self.plan)).unwrap();
        let role: Vec<String> = role.iter().map(u8::to_string).collect();
        let mut command = this_test(&role.join(" "));
        let mut child = command
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .spawn()
            .unwrap();
        let (id, output, sender) = (
            child.id(),
            child.stdout.take().unwrap(),
            self.lines.0.clone(),
        );
        thread::spawn(move || {
            for line in BufReader::new(output).lines().map_while(Result::ok) {
                if let Some((_, event)) = line.split_once(MARK) {
                    let _ = sender.send((id, event.to_owned()));
                }
            }
        });
        let events = VecDeque::new();
        self.ranks[rank] = Some(Rank { child, events });
    }

    pub fn kill(&mut self, rank: usize) {
        self.ranks[rank] = None;
    }

    pub fn process_id(&self, rank: usize) -> u32 {
        self.ranks[rank].as_ref().unwrap().child.id()
    }

    #[cfg(unix)]
    pub fn signal(&mut self, rank: usize, signal: i32) {
        // SAFETY: the call touches no memory, and the id is that of a child not yet waited for.
        let status = unsafe { libc::kill(self.process_id(rank) as i32, signal) };
        assert_eq!(status, 0);
        self.frozen.retain(|&other| other != rank);
        self.frozen
            .extend((signal == libc::SIGSTOP).then_some(rank));
    }

    fn collect(&mut self) {
        for (id, event) in self.lines.1.try_iter() {
            let mut ranks = self.ranks.iter_mut().flatten();
            if let Some(rank) = ranks.find(|rank| rank.child.id() == id) {
                rank.events.push_back(event);
            }
        }
    }

    /// The rest of the rank's next event of this kind.
    #[track_caller]
    pub fn expect(&mut self, rank: usize, kind: &str) -> String {
        let mut found = None;
        eventually(&format!("{kind} on rank {rank}"), || {
            self.collect();
            let events = &mut self.ranks[rank].as_mut().unwrap().events;
            found = std::iter::from_fn(|| events.pop_front()).find_map(|event| {
                let rest = event.strip_prefix(kind).map(|rest| rest.trim().to_owned());
                assert!(
                    rest.is_some() || !event.starts_with("stopped"),
                    "rank {rank} {event}"
                );
                rest
            });
            found.is_some()
        });
        found.unwrap()
    }

    /// Waits until all running processes step as one group of `size`, and gives its generation.
    #[track_caller]
    pub fn expect_group(&mut self, size: usize) -> u64 {
        self.collect();
        self.ranks
            .iter_mut()
            .flatten()
            .for_each(|rank| rank.events.retain(|e| !e.starts_with("step")));
        let is_running = |rank: &usize| self.ranks[*rank].is_some() && !self.frozen.contains(rank);
        let running: Vec<usize> = (0..self.plan.size).filter(is_running).collect();
        assert_eq!(running.len(), size);
        let started = Instant::now();
        loop {
            let steps: Vec<String> = running
                .iter()
                .map(|&rank| self.expect(rank, "step"))
                .collect();
            let (ranks, generation) = steps[0].split_once(' ').unwrap();
            if ranks == size.to_string() && steps.iter().all(|step| *step == steps[0]) {
                return generation.parse().unwrap();
            }
            assert!(
                started.elapsed() < DEADLINE,
                "no group of {size}: {steps:?}"
            );
        }
    }
}

fn be_rank(rank: usize, plan: Plan) -> ! {
    // Standard input ends with the test, however that ends.
    let watchdog = thread::spawn(|| {
        let _ = std::io::stdin().read(&mut [0]);
        std::process::exit(0);
    });
    let config = bounded(GroupConfig::new(rank, plan.size, "127.0.0.1", plan.port));
    let config = config.with_heartbeat_timeout(plan.heartbeat);
    let config = plan.link.into_iter().fold(config, GroupConfig::with_link);
    let config = plan
        .min_ranks
        .into_iter()
        .fold(config, GroupConfig::with_min_ranks);
    let group = config.connect().and_then(|group| {
        println!("{MARK}joined late={}", group.joined_late());
        train(&group, plan).map(|()| group)
    });
    if let Err(error) = &group {
        println!("{MARK}stopped {error}");
    }
    let _ = watchdog.join();
    std::process::exit(0);
}

/// Spends nearly all its time inside all-reduces, so that is where a kill lands.
fn train(group: &Group, plan: Plan) -> burn_ddp_gloo::Result<()> {
    let mut step = 0;
    loop {
        let (size, length) = (group.world_size() as u32, [1, 200_000][step % 2]);
        let mut data = vec![group.rank() as u32 + 1; length + 1];
        data[0] = group.has_waiting_joiners().into();
        match group.all_reduce(&mut data, ReduceOp::Sum) {
            Ok(()) => {
                assert!(data[1..] == vec![size * (size + 1) / 2; length]);
                if step % 10 == 0 {
                    println!("{MARK}step {size} {}", group.generation());
                }
                step += 1;
                if plan.is_idle {
                    return Ok(());
                }
                if data[0] == 0 {
                    continue;
                }
            }
            Err(error) => println!("{MARK}failed {error}"),
        }
        group.regroup()?;
        step = 0;
    }
}
