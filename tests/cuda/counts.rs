//! What a steady step costs on top of plain Burn's. Kernels are skipped, on a pretend H100.

use std::ops::Sub;
use std::sync::Mutex;
use std::thread;

use burn::data::dataloader::DataLoaderBuilder;
use burn::data::dataloader::batcher::Batcher;
use burn::module::Param;
use burn::nn::conv::{Conv2d, Conv2dConfig};
use burn::nn::transformer::{
    TransformerEncoder, TransformerEncoderConfig, TransformerEncoderInput,
};
use burn::nn::{BatchNorm, BatchNormConfig};
use burn::optim::{GradientsParams, SgdConfig};
use burn::prelude::*;
use burn::train::{InferenceStep, Learner, SupervisedTraining, TrainOutput, TrainStep};
use burn_ddp::{
    Ddp, DdpConfig, Distributed, HostGroup, Placement, ProcessGroup, SyncBatchNorm, TransportChoice,
};
use nccl_double::{Fault, inject, report};
use serde::{Deserialize, Serialize};

use crate::common::Job;
use crate::common::models::dataset;
use crate::{gpu_of, job};

const WARM_UP: usize = 3;
const STEPS: i64 = 4;
/// The last step only marks the end of those that are counted.
const ALL_STEPS: usize = WARM_UP + STEPS as usize + 1;

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
struct Counts {
    host_waits: i64,
    copies_to_host: i64,
    round_trips: i64,
    threads: i64,
    kernels: i64,
    nccl_calls: i64,
}

impl Sub for Counts {
    type Output = Self;

    fn sub(self, other: Self) -> Self {
        Self {
            host_waits: self.host_waits - other.host_waits,
            copies_to_host: self.copies_to_host - other.copies_to_host,
            round_trips: self.round_trips - other.round_trips,
            threads: self.threads - other.threads,
            kernels: self.kernels - other.kernels,
            nccl_calls: self.nccl_calls - other.nccl_calls,
        }
    }
}

/// The ranks' group, and the counts at the start of each step so far.
static SEEN: Mutex<Option<(HostGroup, Vec<Counts>)>> = Mutex::new(None);

fn note_step(device: &Device) {
    let mut seen = SEEN.lock().unwrap();
    let (peers, seen) = seen.as_mut().unwrap();
    // Launches are queued on CubeCL's threads. Plain Burn's step pays for this wait too.
    device.sync().unwrap();
    let report = report(gpu_of(device));
    // Rust numbers its threads as they start.
    let newest = thread::spawn(|| format!("{:?}", thread::current().id()));
    seen.push(Counts {
        host_waits: report.host_waits as i64,
        copies_to_host: report.copies_to_host as i64,
        round_trips: peers.collectives() as i64,
        threads: (newest
            .join()
            .unwrap()
            .trim_matches(|it: char| !it.is_numeric())
            .parse())
        .unwrap(),
        kernels: report.kernels as i64,
        nccl_calls: report.launched as i64,
    });
}

/// What `train` does in its steady steps.
fn count(group: &ProcessGroup, train: impl FnOnce()) -> Counts {
    *SEEN.lock().unwrap() = Some((group.host().clone(), Vec::new()));
    train();
    let (_, seen) = SEEN.lock().unwrap().take().unwrap();
    assert_eq!(seen.len(), ALL_STEPS);
    seen[ALL_STEPS - 1] - seen[WARM_UP]
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Kind {
    Cnn,
    SyncCnn,
    Transformer,
}

#[derive(Module, Debug)]
struct Model {
    conv: Option<Conv2d>,
    norms: Vec<BatchNorm>,
    sync_norms: Vec<SyncBatchNorm>,
    encoder: Option<TransformerEncoder>,
    /// Buffers with no node on the tape to tell their version by.
    positions: Param<Tensor<1, Int>>,
    mask: Param<Tensor<1, Bool>>,
    frozen: BatchNorm,
}

impl Model {
    fn new(kind: Kind, group: &ProcessGroup) -> Self {
        let device = group.device().autodiff();
        let norm = || BatchNormConfig::new(4).init(&device);
        let layers = |of| 0..if kind == of { 2 } else { 0 };
        let is_transformer = kind == Kind::Transformer;
        let encoder = TransformerEncoderConfig::new(4, 8, 1, 2).with_dropout(0.0);
        let positions = Tensor::<1, Int>::from_ints([0, 1, 2], &device);
        Self {
            conv: (!is_transformer).then(|| Conv2dConfig::new([4, 4], [1, 1]).init(&device)),
            norms: layers(Kind::Cnn).map(|_| norm()).collect(),
            sync_norms: (layers(Kind::SyncCnn).map(|_| SyncBatchNorm::new(group, norm())))
                .collect(),
            encoder: is_transformer.then(|| encoder.init(&device)),
            mask: Param::initialized(Default::default(), positions.clone().bool()),
            positions: Param::initialized(Default::default(), positions),
            frozen: norm().valid(),
        }
    }

    fn gradients(&self, device: &Device) -> GradientsParams {
        let x = Tensor::<4>::ones([2, 4, 2, 2], device);
        let x = self.conv.iter().fold(x, |x, conv| conv.forward(x));
        let x = self.norms.iter().fold(x, |x, norm| norm.forward(x));
        let x = self.sync_norms.iter().fold(x, |x, norm| norm.forward(x));
        let encode = |x, it: &TransformerEncoder| it.forward(TransformerEncoderInput::new(x));
        let x = self.encoder.iter().fold(x.reshape([2, 4, 4]), encode);
        GradientsParams::from_grads(x.sum().backward(), self)
    }
}

#[derive(Clone, Debug)]
struct OnDevice(Device);

impl Batcher<usize, OnDevice> for OnDevice {
    fn batch(&self, _: Vec<usize>, _: &Device) -> Self {
        self.clone()
    }
}

impl TrainStep for Model {
    type Input = OnDevice;
    type Output = ();

    fn step(&self, OnDevice(device): OnDevice) -> TrainOutput<()> {
        note_step(&device);
        TrainOutput {
            grads: self.gradients(&device),
            item: (),
        }
    }
}

impl InferenceStep for Model {
    type Input = OnDevice;
    type Output = ();

    fn step(&self, _: OnDevice) {}
}

fn in_a_loop(kind: Kind, group: &ProcessGroup, config: Option<DdpConfig>) -> Counts {
    count(group, || {
        let (mut model, mut optim) = (Model::new(kind, group), SgdConfig::new().init());
        let mut ddp = config.map(|config| {
            let (ddp, wrapped) = Ddp::new(group, model.clone(), config).unwrap();
            model = wrapped;
            ddp
        });
        let body =
            |model: &Model| TrainStep::step(model, OnDevice(group.device().autodiff())).grads;
        for _ in 0..ALL_STEPS {
            let grads = match &mut ddp {
                Some(ddp) => ddp.step(&mut model, body).unwrap(),
                None => body(&model),
            };
            model = optim.step(0.1, model, grads);
        }
    })
}

fn in_the_learner(kind: Kind, group: &ProcessGroup, job: &Job) -> Counts {
    count(group, || {
        let loader = |items| {
            let builder = DataLoaderBuilder::new(OnDevice(group.device().autodiff()));
            builder.batch_size(1).build(dataset(0..items))
        };
        let result = SupervisedTraining::new(job.folder(), loader(2 * ALL_STEPS), loader(2))
            .distributed(group, job.folder(), DdpConfig::new())
            .launch(Learner::new(
                Model::new(kind, group),
                SgdConfig::new().init(),
                0.1,
            ));
        assert!(result.error.is_none(), "{:?}", result.error);
    })
}

/// A bucket for each parameter.
fn many_buckets() -> DdpConfig {
    DdpConfig::new().with_bucket_bytes(1)
}

fn skipping_job() -> Job {
    let job = job().with_env("NCCL_DOUBLE_SKIP_KERNELS", "1");
    // A progress line would add its messages to whichever step the clock picks.
    let job = job.with_env("BURN_DDP_LOG_INTERVAL", "1h");
    job.with_env("NCCL_DOUBLE_ARCH", "90")
}

/// The most waits of one step, and its copies to the host, round trips and threads.
#[track_caller]
fn assert_each_step(what: &str, extra: Counts, [waits, rest @ ..]: [i64; 4]) {
    println!("{what}, in {STEPS} steps: {extra:?}");
    assert!(extra.host_waits <= waits * STEPS, "{what}");
    let found = [extra.copies_to_host, extra.round_trips, extra.threads];
    assert_eq!(found, rest.map(|count| count * STEPS), "{what}");
}

fn through_nccl(kind: Kind, job: Job, waits: i64) {
    let results = job.run(2, |group| {
        let plain = in_a_loop(kind, &group, None);
        let placement = Placement::from_env()
            .unwrap()
            .with_transport(TransportChoice::Host);
        let on_the_host = ProcessGroup::new(group.host().clone(), placement).unwrap();
        let all = [
            in_a_loop(kind, &group, Some(DdpConfig::new())),
            in_a_loop(kind, &group, Some(many_buckets())),
            in_the_learner(kind, &group, &job),
            in_a_loop(kind, &on_the_host, Some(many_buckets())),
        ];
        group.barrier().unwrap();
        all.map(|counts| counts - plain)
    });
    for [one_bucket, many_buckets, learner, mut on_the_host] in results {
        assert_each_step("one bucket", one_bucket, [waits, 0, 3, 0]);
        assert_each_step("many buckets", many_buckets, [waits, 0, 3, 0]);
        assert_each_step("the Learner", learner, [waits, 0, 3, 0]);
        let calls = many_buckets.nccl_calls / STEPS;
        assert!(calls >= 6, "{many_buckets:?}");
        // CubeCL itself waits once in 64 uploads, before it reuses their host memory.
        on_the_host.host_waits -= (on_the_host.copies_to_host + 63) / 64;
        assert_each_step(
            "the host transport",
            on_the_host,
            [calls, calls, 3 + calls, 0],
        );
        if kind == Kind::Transformer {
            // Neither packing nor unpacking takes a launch for each of its 32 parameters.
            assert_eq!(one_bucket.nccl_calls, STEPS);
            assert!(one_bucket.kernels <= 4 * STEPS);
        }
    }
}

#[test]
fn a_batch_norm_cnn_never_waits() {
    through_nccl(Kind::Cnn, skipping_job(), 0);
}

#[test]
fn a_transformer_never_waits() {
    through_nccl(Kind::Transformer, skipping_job(), 0);
}

#[test]
fn with_recovery_a_batch_norm_cnn_waits_at_most_once() {
    through_nccl(
        Kind::Cnn,
        skipping_job().with_env("BURN_DDP_MIN_RANKS", "1"),
        1,
    );
}

#[test]
fn with_recovery_a_transformer_waits_at_most_once() {
    through_nccl(
        Kind::Transformer,
        skipping_job().with_env("BURN_DDP_MIN_RANKS", "1"),
        1,
    );
}

#[test]
fn sync_batch_norm_never_waits() {
    let results = skipping_job().run(2, |group| {
        let plain = in_a_loop(Kind::SyncCnn, &group, None);
        in_a_loop(Kind::SyncCnn, &group, Some(DdpConfig::new())) - plain
    });
    for extra in results {
        // Each layer's two calls are compared, and the ranks agree on the buckets that go before it.
        assert_each_step("two layers", extra, [0, 0, 3 + 2 * 3, 0]);
    }
}

/// The counts would miss a wait for NCCL's own thread. This does not.
#[test]
fn steps_end_while_no_collective_does() {
    skipping_job().run(2, |group| {
        let (device, gpu) = (group.device().autodiff(), gpu_of(&group.device()));
        let (mut ddp, mut model) =
            Ddp::new(&group, Model::new(Kind::Cnn, &group), many_buckets()).unwrap();
        let mut optim = SgdConfig::new().init();
        for step in 0..WARM_UP + 2 {
            if step == WARM_UP {
                ddp.finish().unwrap();
                // CubeCL now and then waits for uploads. This sets its count of them to zero.
                device.flush().unwrap();
                inject(gpu, Fault::KernelHangs);
            }
            let grads = ddp.step(&mut model, |model| model.gradients(&device));
            model = optim.step(0.1, model, grads.unwrap());
        }
        inject(gpu, Fault::None);
        ddp.finish().unwrap();
        group.barrier().unwrap();
    });
}

#[test]
fn one_variable_brings_the_waits_back() {
    let results = skipping_job()
        .with_env("BURN_DDP_NCCL_WAIT", "1")
        .run(2, |group| {
            let plain = in_a_loop(Kind::Cnn, &group, None);
            in_a_loop(Kind::Cnn, &group, Some(many_buckets())) - plain
        });
    for extra in results {
        assert!(extra.nccl_calls >= 6 * STEPS, "{extra:?}");
        assert!(extra.host_waits >= extra.nccl_calls, "{extra:?}");
        assert_eq!(extra.round_trips, 3 * STEPS + 2 * extra.nccl_calls);
    }
}
