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

/// For forward on any thread.
static ON_GROUP: PerGroup<Mutex<Option<Weak<dyn Align>>>> = PerGroup::new();

thread_local! {
    /// For a collective on another group, such as a sub-group.
    static ON_THIS_THREAD: RefCell<Option<Weak<dyn Align>>> = const { RefCell::new(None) };
}

impl ProcessGroup {
    /// It lasts as long as `aligner` does.
    pub(crate) fn align_by(&self, aligner: Weak<dyn Align>) {
        *lock(&ON_GROUP.get_or(self, Mutex::default)) = Some(aligner.clone());
        ON_THIS_THREAD.set(Some(aligner));
    }

    /// Comes before each collective call that a model can make.
    pub(crate) fn align(&self) {
        let upgrade = |it: &Option<Weak<dyn Align>>| it.as_ref()?.upgrade();
        let own = upgrade(&lock(&ON_GROUP.get_or(self, Mutex::default)));
        if let Some(aligner) = own.or_else(|| ON_THIS_THREAD.with_borrow(upgrade)) {
            aligner.align(self);
        }
    }
}
