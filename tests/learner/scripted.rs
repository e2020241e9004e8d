//! A loader of the user's own, which gives the batches that a test has listed.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use burn::data::dataloader::batcher::Batcher;
use burn::data::dataloader::{DataLoader, DataLoaderIterator, Progress};
use burn::data::dataset::DatasetError;
use burn::prelude::*;

use crate::Loader;
use crate::common::device;
use crate::common::models::Examples;

#[derive(Clone)]
pub struct Scripted {
    batcher: Arc<dyn Batcher<usize, Examples>>,
    /// The batches of each pass. The last is repeated.
    passes: Arc<Vec<Vec<Vec<usize>>>>,
    made: Arc<AtomicUsize>,
    claimed: usize,
    device: Device,
}

impl Scripted {
    /// The same batches in each pass. It `claimed` a number of items, and cannot be sliced.
    pub fn stream(
        batcher: impl Batcher<usize, Examples> + 'static,
        batches: Vec<Vec<usize>>,
        claimed: usize,
    ) -> Loader {
        Arc::new(Self::new(batcher, vec![batches], claimed))
    }

    pub fn epochs(
        batcher: impl Batcher<usize, Examples> + 'static,
        passes: Vec<Vec<Vec<usize>>>,
    ) -> Loader {
        let items = passes[0].concat().len();
        Arc::new(Self::new(batcher, passes, items))
    }

    fn new(
        batcher: impl Batcher<usize, Examples> + 'static,
        passes: Vec<Vec<Vec<usize>>>,
        claimed: usize,
    ) -> Self {
        Self {
            batcher: Arc::new(batcher),
            passes: Arc::new(passes),
            made: Arc::default(),
            claimed,
            device: device(),
        }
    }
}

impl DataLoader<Examples> for Scripted {
    fn iter<'a>(&'a self) -> Box<dyn DataLoaderIterator<Examples> + 'a> {
        let pass = self.made.fetch_add(1, Ordering::Relaxed);
        Box::new(Pass(
            self,
            self.passes[pass.min(self.passes.len() - 1)].iter(),
            0,
        ))
    }

    fn num_items(&self) -> usize {
        self.claimed
    }

    fn to_device(&self, device: &Device) -> Loader {
        Arc::new(Self {
            device: device.clone(),
            ..self.clone()
        })
    }

    fn slice(&self, _: usize, _: usize) -> Loader {
        Arc::new(self.clone())
    }
}

struct Pass<'a>(&'a Scripted, std::slice::Iter<'a, Vec<usize>>, usize);

impl Iterator for Pass<'_> {
    type Item = Result<Examples, DatasetError>;

    fn next(&mut self) -> Option<Self::Item> {
        let items = self.1.next()?.clone();
        self.2 += items.len();
        Some(Ok(self.0.batcher.batch(items, &self.0.device)))
    }
}

impl DataLoaderIterator<Examples> for Pass<'_> {
    fn progress(&self) -> Progress {
        Progress::new(self.2, self.0.claimed, None)
    }
}
