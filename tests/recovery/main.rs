//! Training through the loss and return of ranks, in the Learner and in a custom loop.
//!
//! Ranks keep a journal of the batches that they try. A run is right if the steps that stood use
//! each item once in an epoch, and plain Burn gets the same weights from them in one process.

#[path = "../common/mod.rs"]
mod common;

/// Makes a test of each function for each way to train.
macro_rules! for_each_driver {
    ($($name:ident),* $(,)?) => {$(
        mod $name {
            #[test]
            fn in_a_loop() {
                super::$name($crate::training::Driver::Loop);
            }

            #[test]
            fn in_the_learner() {
                super::$name($crate::training::Driver::Learner);
            }
        }
    )*};
}

mod deaths;
mod joiners;
mod journal;
mod misfits;
mod mixed_precision;
mod outputs;
mod probe;
mod schedules;
#[cfg(unix)]
mod signals;
mod stuck;
mod training;
