//! Runs ranks as threads, over real links.

#![allow(dead_code, reason = "each test file uses its own part")]

use std::{
    fmt,
    net::TcpListener,
    sync::{Arc, Mutex},
    time::{Duration, Instant},
};

use burn_ddp_gloo::{Group, GroupConfig, LinkKind};
use tracing::span;

/// Long enough for a loaded machine, short enough to end a test that hangs.
pub const DEADLINE: Duration = Duration::from_secs(60);

pub const LINKS: &[LinkKind] = if cfg!(any(target_os = "linux", windows)) {
    &[LinkKind::Tcp, LinkKind::SharedMemory]
} else {
    &[LinkKind::Tcp]
};

pub fn bounded(config: GroupConfig) -> GroupConfig {
    config
        .with_collective_timeout(DEADLINE)
        .with_rendezvous_timeout(DEADLINE)
}

pub fn groups(size: usize, configure: impl Fn(GroupConfig) -> GroupConfig) -> Vec<Group> {
    Group::local_with(size, |config| configure(bounded(config))).unwrap()
}

/// Runs `body` on each item in a thread of its own, and gives the results in order.
pub fn each<T: Send, R: Send>(items: Vec<T>, body: impl Fn(T) -> R + Sync) -> Vec<R> {
    std::thread::scope(|scope| {
        let start = |item| scope.spawn(|| body(item));
        let threads: Vec<_> = items.into_iter().map(start).collect();
        threads.into_iter().map(|t| t.join().unwrap()).collect()
    })
}

pub fn ranks<R: Send>(size: usize, link: LinkKind, body: impl Fn(Group) -> R + Sync) -> Vec<R> {
    each(groups(size, |config| config.with_link(link)), body)
}

#[track_caller]
pub fn eventually(what: &str, mut condition: impl FnMut() -> bool) {
    let started = Instant::now();
    while !condition() {
        assert!(started.elapsed() < DEADLINE, "never happened: {what}");
        std::thread::sleep(Duration::from_millis(2));
    }
}

#[track_caller]
pub fn assert_mentions(text: impl ToString, parts: &[&str]) {
    let text = text.to_string();
    for part in parts {
        assert!(text.contains(part), "no {part:?} in: {text}");
    }
}

/// A free port below the range that the system hands out, so that no other socket takes it.
pub fn free_port() -> u16 {
    use std::hash::{BuildHasher, RandomState};
    let candidates = (0..).map(|i| 10_000 + (RandomState::new().hash_one(i) % 19_000) as u16);
    let mut candidates = candidates.take(100);
    let port = candidates.find(|&port| TcpListener::bind(("127.0.0.1", port)).is_ok());
    port.expect("a free port")
}

/// Collects what is logged by the threads that it is made the default for.
#[derive(Clone, Default)]
pub struct Log(Arc<Mutex<String>>);

impl Log {
    pub fn capture<R>(&self, body: impl FnOnce() -> R) -> R {
        // With only one subscriber, `tracing` lets a thread that has none switch an event off for all.
        let _second = tracing::Dispatch::new(Self::default());
        tracing::subscriber::with_default(self.clone(), body)
    }

    pub fn text(&self) -> String {
        self.0.lock().unwrap().clone()
    }
}

impl tracing::Subscriber for Log {
    fn event(&self, event: &tracing::Event<'_>) {
        let mut text = self.0.lock().unwrap();
        event.record(
            &mut |field: &tracing::field::Field, value: &dyn fmt::Debug| {
                *text += &format!("{field}={value:?}\n");
            },
        );
    }

    fn enabled(&self, _: &tracing::Metadata<'_>) -> bool {
        true
    }

    fn new_span(&self, _: &span::Attributes<'_>) -> span::Id {
        span::Id::from_u64(1)
    }

    fn record(&self, _: &span::Id, _: &span::Record<'_>) {}
    fn record_follows_from(&self, _: &span::Id, _: &span::Id) {}
    fn enter(&self, _: &span::Id) {}
    fn exit(&self, _: &span::Id) {}
}
