//! What saving, loading and a handover cost, in bytes of heap and bytes sent.
//!
//! `CHECKPOINT_LAYERS=640 cargo test --workspace --test checkpoints memory::a_loop -- --nocapture`
//! tries records of over 4 GiB, and needs 17 GiB of memory.

use std::alloc::{GlobalAlloc, Layout, System};
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};

use burn::module::Param;
use burn::optim::{AdamConfig, GradientsParams, ModuleOptimizer};
use burn::prelude::*;
use burn::train::{
    ClassificationOutput, InferenceStep, Learner, SupervisedTraining, TrainOutput, TrainStep,
};
use burn_ddp::{CheckpointConfig, Ddp, DdpConfig, Distributed, ProcessGroup, digest};

use crate::common::models::{Classifier, Examples, Kind, loader};
use crate::common::{Job, Silent, device, eventually};

struct Counting;

static LIVE: AtomicUsize = AtomicUsize::new(0);
static PEAK: AtomicUsize = AtomicUsize::new(0);

// SAFETY: it passes each call on to the system's allocator, unchanged.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        PEAK.fetch_max(
            LIVE.fetch_add(layout.size(), SeqCst) + layout.size(),
            SeqCst,
        );
        // SAFETY: the caller's promises are those that this call needs.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        LIVE.fetch_sub(layout.size(), SeqCst);
        // SAFETY: as above.
        unsafe { System.dealloc(pointer, layout) }
    }
}

#[global_allocator]
static ALLOCATOR: Counting = Counting;

fn layers() -> usize {
    std::env::var("CHECKPOINT_LAYERS").map_or(16, |layers| layers.parse().unwrap())
}

/// The elements of a layer: 1 MiB of them, or 4 MiB in a large run.
fn width() -> usize {
    if layers() > 16 { 1 << 20 } else { 1 << 18 }
}

/// How far the heap grows during `work`, as a share of the model and Adam's two moments.
fn growth(what: &str, work: impl FnOnce()) -> f64 {
    let share = peak_above(live_bytes(), work) as f64 / state_bytes();
    eprintln!("{what}: {share:.3} of the state");
    share
}

pub fn live_bytes() -> usize {
    LIVE.load(SeqCst)
}

/// The most that the heap holds during `work`, less `floor`.
pub fn peak_above(floor: usize, work: impl FnOnce()) -> usize {
    PEAK.store(live_bytes(), SeqCst);
    work();
    PEAK.load(SeqCst) - floor
}

fn state_bytes() -> f64 {
    (3 * 4 * layers() * width()) as f64
}

#[derive(Module, Debug)]
struct Heavy {
    classifier: Classifier,
    layers: Vec<Param<Tensor<1>>>,
}

impl Heavy {
    fn new(value: f32) -> Self {
        let layer =
            |index| Param::from_tensor(Tensor::full([width()], value + index as f32, &device()));
        Self {
            classifier: Classifier::new(Kind::Mlp, 0, &device()),
            layers: (0..layers()).map(layer).collect(),
        }
    }

    /// Gives Adam its state, with no other rank and one layer's gradient at a time.
    fn warm_up(mut self, optim: &mut ModuleOptimizer) -> Self {
        for index in 0..layers() {
            let mut grads = GradientsParams::new();
            grads.register(
                self.layers[index].id,
                self.layers[index].val().inner() + 1.0,
            );
            self = optim.step(0.1, self, grads);
        }
        self
    }
}

impl TrainStep for Heavy {
    type Input = Examples;
    type Output = ClassificationOutput;

    fn step(&self, examples: Examples) -> TrainOutput<ClassificationOutput> {
        TrainStep::step(&self.classifier, examples)
    }
}

impl InferenceStep for Heavy {
    type Input = Examples;
    type Output = ClassificationOutput;

    fn step(&self, examples: Examples) -> ClassificationOutput {
        self.classifier.classify(examples)
    }
}

/// Burn's records are one copy of the state.
const RECORDS_AND_A_TENTH: f64 = 1.1;

#[test]
fn a_loop_saves_and_resumes_with_one_copy() {
    let job = Job::new();
    let config = || CheckpointConfig::new(job.folder().join("checkpoint"));
    let run = |is_saving: bool| {
        let play = |group: ProcessGroup| {
            let model = Heavy::new(is_saving.into());
            let (mut ddp, mut model) = Ddp::new(&group, model, DdpConfig::new()).unwrap();
            let mut optim = AdamConfig::new().init();
            let mut share = growth("resuming", || {
                ddp.resume(config(), &mut model, &mut [&mut optim]).unwrap()
            });
            if is_saving {
                model = model.warm_up(&mut optim);
                share = growth("saving", || ddp.save(&model, &mut [&mut optim]).unwrap());
            }
            (share, digest(&model.warm_up(&mut optim)).unwrap())
        };
        job.run(if is_saving || layers() > 16 { 1 } else { 2 }, play)
    };
    let (saved, resumed) = (run(true).remove(0), run(false));
    eprintln!("saving and resuming: {saved:?}, {resumed:?}");
    assert!(saved.0 <= RECORDS_AND_A_TENTH, "{saved:?}");
    assert!(
        resumed
            .iter()
            .all(|it| it.0 <= RECORDS_AND_A_TENTH && it.1 == saved.1),
        "{resumed:?}"
    );
}

#[test]
fn the_learner_saves_and_resumes_with_one_copy() {
    let job = Job::new();
    let run = |epochs| {
        job.run(1, |group| {
            let mut optim = AdamConfig::new().init();
            let learner = Learner::new(Heavy::new(0.0).warm_up(&mut optim), optim, 0.1);
            let training = SupervisedTraining::new(job.folder(), loader(0..2, 2), loader(0..2, 2))
                .renderer(Box::new(Silent))
                .num_epochs(epochs)
                .distributed(&group, job.folder(), DdpConfig::new());
            growth("the Learner", || {
                assert!(training.resume_latest().launch(learner).error.is_none())
            })
        })[0]
    };
    let shares = [run(2), run(3)];
    eprintln!("the Learner: {shares:?}");
    assert!(
        shares
            .iter()
            .all(|share| (0.9..=RECORDS_AND_A_TENTH).contains(share)),
        "{shares:?}"
    );
}

#[test]
fn a_handover_costs_the_sender_little_and_a_bystander_nothing() {
    let job = Job::new().with_env("BURN_DDP_MIN_RANKS", "2");
    let play = |group: ProcessGroup| {
        let is_joiner = group.is_joining();
        let (mut ddp, mut model) =
            Ddp::new(&group, Heavy::new(is_joiner.into()), DdpConfig::new()).unwrap();
        let mut optim = AdamConfig::new().init();
        if !is_joiner {
            model = model.warm_up(&mut optim);
            let _ = group.barrier();
            if group.rank() == 2 {
                std::process::exit(9);
            }
            eventually("the joiner", || group.host().has_waiting_joiners());
        }
        let (error, sent) = (ddp.finish().unwrap_err(), group.bytes_sent());
        let share = growth("handover", || {
            ddp.recover(error, &mut model, &mut [&mut optim]).unwrap()
        });
        let sent = (group.bytes_sent() - sent) as f64 / state_bytes();
        let digest = digest(&model.warm_up(&mut optim)).unwrap();
        ddp.finish().unwrap();
        (share, sent, digest)
    };
    let endings = job.direct(3, play, |processes| processes.restart(2));
    let [sender, bystander, joiner] =
        [0, 1, 2].map(|it| endings[it].result.clone().expect(&endings[it].output));
    eprintln!("sender, bystander and joiner: {sender:?}, {bystander:?}, {joiner:?}");
    assert!(
        sender.0 <= 0.1 && (1.0..1.01).contains(&sender.1),
        "{sender:?}"
    );
    assert!(bystander.0 <= 0.05 && bystander.1 < 0.01, "{bystander:?}");
    assert!(
        joiner.0 <= RECORDS_AND_A_TENTH && joiner.2 == sender.2,
        "{joiner:?}"
    );
}
