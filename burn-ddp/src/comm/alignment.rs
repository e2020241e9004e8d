//! Lets a sharded model bring the ranks to one place in its own calls before a user's collective.
//! On different paths through the model, one rank could otherwise wait there for another that waits
//! for a weight.

use std::cell::RefCell;
use std::sync::{Mutex, Weak};

use super::{PerGroup, ProcessGroup};
use crate::support::lock;

pub(crate) trait Align: Send + Sync {
    /// Returns when this rank can make a collective call on `group`.
    fn align(&self, group: &ProcessGroup);
}

type Slot = Option<Weak<dyn Align>>;

/// For forward on any thread.
static ON_GROUP: PerGroup<Mutex<Slot>> = PerGroup::new();

thread_local! {
    /// For a collective on another group, such as a sub-group.
    static ON_THIS_THREAD: RefCell<Slot> = const { RefCell::new(None) };
}

impl ProcessGroup {
    /// Runs `work` with `aligner` in charge. One model's may run inside another's, as a teacher does.
    pub(crate) fn aligned_by<T>(&self, aligner: Weak<dyn Align>, work: impl FnOnce() -> T) -> T {
        let slot = ON_GROUP.get_or(self, Mutex::default);
        let outer_on_group = lock(&slot).replace(aligner.clone());
        let outer_on_thread = ON_THIS_THREAD.replace(Some(aligner));
        let result = work();
        *lock(&slot) = outer_on_group;
        ON_THIS_THREAD.set(outer_on_thread);
        result
    }

    /// Comes before each collective call that a model can make.
    pub(crate) fn align(&self) {
        let upgrade = |it: &Slot| it.as_ref()?.upgrade();
        let own = upgrade(&lock(&ON_GROUP.get_or(self, Mutex::default)));
        if let Some(aligner) = own.or_else(|| ON_THIS_THREAD.with_borrow(upgrade)) {
            aligner.align(self);
        }
    }
}
