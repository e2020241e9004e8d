//! Lets the layers above keep a value for each group, without the group knowing of it.

use std::sync::{Arc, Mutex, Weak};

use super::group::{ProcessGroup, Shared};
use crate::support::lock;

/// A value for each group, as a thread-local is for each thread. Those of groups that are gone
/// are dropped when the next value is made.
pub(crate) struct PerGroup<T>(Mutex<Vec<(Weak<Shared>, Arc<T>)>>);

impl<T> PerGroup<T> {
    pub(crate) const fn new() -> Self {
        Self(Mutex::new(Vec::new()))
    }

    /// The value of `group`, which `make` gives if it has none yet.
    pub(crate) fn get_or(&self, group: &ProcessGroup, make: impl FnOnce() -> T) -> Arc<T> {
        let (mut values, key) = (lock(&self.0), Arc::downgrade(&group.shared));
        if let Some((_, value)) = values.iter().find(|(owner, _)| owner.ptr_eq(&key)) {
            return value.clone();
        }
        values.retain(|(owner, _)| owner.strong_count() > 0);
        values.push_mut((key, Arc::new(make()))).1.clone()
    }
}
