//! Makes a GPU's communicators, which each have a thread, launch in the order of their calls.

use std::collections::BTreeSet;
use std::sync::{Arc, Mutex};

use crate::lock;

/// The tickets of the calls that have yet to launch.
#[derive(Clone, Debug, Default)]
pub(crate) struct LaunchOrder(Arc<Mutex<BTreeSet<u64>>>);

/// A call's place in the order, until it is dropped.
pub(crate) struct Ticket(LaunchOrder, u64);

impl LaunchOrder {
    pub fn take_ticket(&self) -> Ticket {
        let mut waiting = lock(&self.0);
        let number = waiting.last().map_or(0, |last| last + 1);
        waiting.insert(number);
        Ticket(self.clone(), number)
    }
}

impl Ticket {
    pub fn is_next(&self) -> bool {
        lock(&self.0.0).first() == Some(&self.1)
    }
}

impl Drop for Ticket {
    fn drop(&mut self) {
        lock(&self.0.0).remove(&self.1);
    }
}
