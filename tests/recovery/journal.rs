//! What the ranks really trained on, and what one plain Burn process makes of it.

use std::collections::BTreeMap;
use std::fs;
use std::io::Write;
use std::path::Path;

use burn::optim::GradientsAccumulator;
use burn_ddp::digest;
use serde::{Deserialize, Serialize};

use crate::common::models::examples;
use crate::common::{Ending, assert_close, device, unanimous, weights};
use crate::training::{ITEMS, Net, Outcome, Trained, optimizer, scheduler};

/// One rank's try at one step, written down before it sends any gradient.
#[derive(Debug, Serialize, Deserialize)]
pub struct Attempt {
    /// The run and the generation.
    pub era: (usize, u64),
    pub step: usize,
    pub rank: usize,
    pub who: usize,
    /// The items of each micro-batch.
    pub batches: Vec<Vec<usize>>,
    pub model: String,
    /// The steps that the hook's shared state has counted.
    pub hook_steps: usize,
    pub first_bucket: Vec<String>,
}

impl Attempt {
    pub fn items(&self) -> Vec<usize> {
        self.batches.concat()
    }

    pub fn record(&self, folder: &Path) {
        let path = folder.join(format!("{}-{}.journal", self.era.0, self.who));
        let mut file = fs::File::options()
            .create(true)
            .append(true)
            .open(path)
            .unwrap();
        let line = serde_json::to_string(self).unwrap() + "\n";
        file.write_all(line.as_bytes()).unwrap();
    }
}

/// All attempts, by era, step and rank.
pub struct Journal(pub Vec<Attempt>);

impl Journal {
    pub fn read(folder: &Path) -> Self {
        let mut attempts: Vec<Attempt> = Vec::new();
        for path in fs::read_dir(folder)
            .unwrap()
            .map(|file| file.unwrap().path())
        {
            if path.extension().is_some_and(|kind| kind == "journal") {
                let text = fs::read_to_string(path).unwrap();
                let whole = text
                    .split_inclusive('\n')
                    .filter(|line| line.ends_with('\n'));
                attempts.extend(whole.map(|line| serde_json::from_str::<Attempt>(line).unwrap()));
            }
        }
        attempts.sort_by_key(|attempt| (attempt.era, attempt.step, attempt.rank));
        Self(attempts)
    }

    /// For each step, its last attempts: the ones that stood.
    pub fn steps(&self) -> Vec<&[Attempt]> {
        let tries = self.0.chunk_by(|a, b| (a.era, a.step) == (b.era, b.step));
        let last: BTreeMap<_, _> = tries.map(|ranks| (ranks[0].step, ranks)).collect();
        last.into_values().collect()
    }

    /// The number of ranks in each step that stood.
    pub fn sizes(&self) -> Vec<usize> {
        self.steps().iter().map(|ranks| ranks.len()).collect()
    }

    /// Checks that `trained` is the result of `epochs` whole epochs, each step applied once.
    pub fn audit(&self, trained: &Trained, epochs: usize) {
        let steps = self.steps();
        let used = steps.iter().copied().flatten().flat_map(Attempt::items);
        let mut used: Vec<usize> = used.collect();
        assert_eq!(used.len(), epochs * ITEMS);
        for epoch in used.chunks_mut(ITEMS) {
            epoch.sort();
            assert_eq!(*epoch, Vec::from_iter(0..ITEMS));
        }
        self.replay(trained);
    }

    /// Checks that plain Burn gets `trained` from the steps that stood.
    pub fn replay(&self, trained: &Trained) {
        for pair in self.0.windows(2) {
            let is_same_run = pair[0].era.0 == pair[1].era.0;
            assert!(
                !is_same_run || pair[0].step <= pair[1].step,
                "a step was lost: {pair:?}"
            );
        }
        for attempt in &self.0 {
            assert_eq!(attempt.hook_steps, attempt.step, "{attempt:?}");
            assert_eq!(attempt.first_bucket, self.0[0].first_bucket);
        }
        let (steps, device) = (self.steps(), device());
        let mut founders = (0..4).map(|seed| Net::new(seed, &device));
        let founder = founders.find(|model| digest(model).unwrap() == steps[0][0].model);
        let (mut model, mut optim, mut scheduler) = (founder.unwrap(), optimizer(), scheduler());
        for ranks in steps {
            unanimous(ranks.iter().map(|attempt| &attempt.model).collect());
            let mut sum = GradientsAccumulator::new();
            for (index, first) in ranks[0].batches.iter().enumerate() {
                let union = ranks.iter().filter_map(|a| a.batches.get(index)).flatten();
                model.observe(&examples(first, &device));
                sum.accumulate(
                    &model,
                    model.classifier.backward(&Vec::from_iter(union.copied())),
                );
            }
            model = optim.step(scheduler.step(), model, sum.grads());
        }
        assert_close(&trained.weights, &weights(&model), 2e-5);
    }
}

/// The common result of the ranks that are not `lost`. Those that are must have none.
pub fn survivors(endings: &[Ending<Outcome>], lost: &[usize]) -> Trained {
    let outputs: Vec<&str> = endings.iter().map(|ending| &*ending.output).collect();
    let mut results = Vec::new();
    for (rank, ending) in endings.iter().enumerate() {
        match (&ending.result, lost.contains(&rank)) {
            (Some(Ok(trained)), false) => results.push(trained.clone()),
            (None | Some(Err(_)), true) => {}
            (result, _) => panic!("rank {rank} ended with {result:?}:\n{}", outputs.join("\n")),
        }
    }
    unanimous(results)
}

#[track_caller]
pub fn assert_fails_with(ending: &Ending<Outcome>, words: &[&str]) {
    let fits = |error: &String| words.iter().all(|word| error.contains(word));
    assert!(
        matches!(&ending.result, Some(Err(error)) if fits(error)),
        "expected {words:?}, and got {:?}:\n{}",
        ending.result,
        ending.output
    );
}
