//! Makes a GPU's communicators, which each have a thread, launch in the order of their calls.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};

use crate::health::Health;
use crate::lock;

/// The tickets of the calls that have yet to launch, each with its communicator's health.
#[derive(Clone, Debug, Default)]
pub(crate) struct LaunchQueue(Arc<Mutex<BTreeMap<u64, Health>>>);

/// A call's place in the order, until it is dropped.
pub(crate) struct Ticket(LaunchQueue, u64);

impl LaunchQueue {
    pub fn take_ticket(&self, health: &Health) -> Ticket {
        let mut waiting = lock(&self.0);
        let number = waiting.last_key_value().map_or(0, |(last, _)| last + 1);
        waiting.insert(number, health.clone());
        Ticket(self.clone(), number)
    }
}

impl Ticket {
    /// Tickets of failed communicators are skipped, since their workers may be blocked in NCCL for
    /// good.
    pub fn is_next(&self) -> bool {
        let waiting = lock(&self.0.0);
        let mut earlier = waiting.range(..self.1);
        earlier.all(|(_, health)| health.check().is_err())
    }
}

impl Drop for Ticket {
    fn drop(&mut self) {
        // Outside the lock, since the last handle on a group waits for its calls.
        let _health = lock(&self.0.0).remove(&self.1);
    }
}
