//! Loads batches ahead on threads, and hands them over in a fixed order.

use std::collections::VecDeque;
use std::sync::{Arc, mpsc};
use std::{io, thread};

use burn::data::dataset::DatasetError;

/// How many batches each worker may be ahead.
const AHEAD: usize = 2;

/// A batch, and its number of items.
pub(crate) type Loaded<O> = Result<(O, usize), DatasetError>;

/// Loads one batch, as often as it is called.
pub(crate) type Load<O> = Arc<dyn Fn() -> Loaded<O> + Send + Sync>;

type Order<O> = (Load<O>, mpsc::Sender<Loaded<O>>);

pub(crate) struct Prefetch<'a, O> {
    loads: Box<dyn Iterator<Item = Load<O>> + 'a>,
    /// They take the loads in turn, and end when these are dropped.
    workers: VecDeque<mpsc::Sender<Order<O>>>,
    under_way: VecDeque<(Load<O>, mpsc::Receiver<Loaded<O>>)>,
}

impl<'a, O: Send + 'static> Prefetch<'a, O> {
    /// Until it has workers, it loads each batch when that is asked for.
    pub(crate) fn new(loads: impl Iterator<Item = Load<O>> + 'a) -> Self {
        Self {
            loads: Box::new(loads.fuse()),
            workers: VecDeque::new(),
            under_way: VecDeque::new(),
        }
    }

    pub(crate) fn start_workers(&mut self, count: usize) {
        self.workers.extend((0..count).map(|_| {
            let (sender, orders) = mpsc::channel::<Order<O>>();
            let work = move || {
                orders
                    .iter()
                    .try_for_each(|(load, to)| to.send(load()).ok())
            };
            // A worker that cannot start drops its orders, which `next` reports.
            drop(thread::Builder::new().spawn(work));
            sender
        }));
        self.fill();
    }

    fn fill(&mut self) {
        while self.under_way.len() < AHEAD * self.workers.len()
            && let Some(load) = self.loads.next()
        {
            let (sender, receiver) = mpsc::channel();
            drop(self.workers[0].send((load.clone(), sender)));
            self.workers.rotate_left(1);
            self.under_way.push_back((load, receiver));
        }
    }
}

impl<O: Send + 'static> Iterator for Prefetch<'_, O> {
    /// With the way to load the batch again.
    type Item = (Loaded<O>, Load<O>);

    fn next(&mut self) -> Option<Self::Item> {
        let Some((load, receiver)) = self.under_way.pop_front() else {
            return self.loads.next().map(|load| (load(), load));
        };
        let lost = |_| {
            Err(data_error(
                "a loader thread panicked or could not start".into(),
            ))
        };
        let loaded = receiver.recv().unwrap_or_else(lost);
        self.fill();
        Some((loaded, load))
    }
}

pub(crate) fn data_error(message: String) -> DatasetError {
    DatasetError::new(io::Error::other(message))
}
