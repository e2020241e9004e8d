//! Makes a GPU's communicators, which each have a thread, launch in the order of their calls.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};

use crate::lock;
use crate::watch::Watch;

/// The tickets of the calls that have yet to launch, each with its communicator's watch.
#[derive(Clone, Debug, Default)]
pub(crate) struct LaunchOrder(Arc<Mutex<BTreeMap<u64, Watch>>>);

/// A call's place in the order, until it is dropped.
pub(crate) struct Ticket(LaunchOrder, u64);

impl LaunchOrder {
    pub fn take_ticket(&self, watch: &Watch) -> Ticket {
        let mut waiting = lock(&self.0);
        let number = waiting.last_key_value().map_or(0, |(last, _)| last + 1);
        waiting.insert(number, watch.clone());
        Ticket(self.clone(), number)
    }
}

impl Ticket {
    /// A communicator that has failed holds nobody up, though NCCL may hold its thread for good.
    pub fn is_next(&self) -> bool {
        let waiting = lock(&self.0.0);
        let mut earlier = waiting.range(..self.1);
        earlier.all(|(_, watch)| watch.check().is_err())
    }
}

impl Drop for Ticket {
    fn drop(&mut self) {
        // Outside the lock, since the last handle on a group waits for its calls.
        let _watch = lock(&self.0.0).remove(&self.1);
    }
}
