//! Lets a step's own code ask about its batch.

use std::cell::Cell;

thread_local! {
    static CURRENT: Cell<Option<CurrentBatch>> = const { Cell::new(None) };
}

/// The batch that a `TrainStep`, or the closure of a [`Ddp`](crate::Ddp) step, is running on.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct CurrentBatch {
    weight: f64,
}

impl CurrentBatch {
    /// That of the step which runs on this thread. `None` outside one, as in plain Burn.
    pub fn get() -> Option<Self> {
        CURRENT.get()
    }

    /// How much the batch counts: its number of items, unless it is weighed by something else.
    pub fn weight(self) -> f64 {
        self.weight
    }

    /// Whether it counts for nothing, as when a rank has run out of data and runs an old batch
    /// only to keep pace. Leave such a batch out of whatever you count or log.
    pub fn is_replay(self) -> bool {
        self.weight == 0.0
    }

    /// Runs `body` with a batch of this `weight` as the current one.
    pub(crate) fn during<T>(weight: f64, body: impl FnOnce() -> T) -> T {
        struct Restore(Option<CurrentBatch>);
        impl Drop for Restore {
            fn drop(&mut self) {
                CURRENT.set(self.0);
            }
        }
        let _restore = Restore(CURRENT.replace(Some(Self { weight })));
        body()
    }
}
