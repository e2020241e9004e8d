//! Gradients cross between device and host once each way, and not on the thread that runs backward.

use std::fmt::Debug;
use std::sync::Mutex;
use std::thread::{self, ThreadId};

use burn_ddp::{Ddp, DdpConfig};
use tracing::field::{Field, Visit};
use tracing_subscriber::layer::{Context, Layer, SubscriberExt};

use crate::common::models::{Classifier, Kind};
use crate::common::{Job, weights};

/// The trace event that the library gives for each copy.
#[derive(Debug)]
struct Transfer {
    message: String,
    elements: u64,
    thread: ThreadId,
}

static TRANSFERS: Mutex<Vec<Transfer>> = Mutex::new(Vec::new());

impl Visit for Transfer {
    fn record_u64(&mut self, _: &Field, elements: u64) {
        self.elements = elements;
    }

    fn record_debug(&mut self, _: &Field, message: &dyn Debug) {
        self.message = format!("{message:?}");
    }
}

struct Recorder;

impl<S: tracing::Subscriber> Layer<S> for Recorder {
    fn on_event(&self, event: &tracing::Event<'_>, _: Context<'_, S>) {
        if event
            .metadata()
            .target()
            .starts_with("burn_ddp::transport::")
            && *event.metadata().level() == tracing::Level::TRACE
        {
            let mut transfer = Transfer {
                message: String::new(),
                elements: 0,
                thread: thread::current().id(),
            };
            event.record(&mut transfer);
            TRANSFERS.lock().unwrap().push(transfer);
        }
    }
}

#[test]
fn each_bucket_is_copied_once_each_way_off_the_backward_thread() {
    let job = Job::new().with_env("BURN_DDP_TRANSPORT", "host");
    job.run(2, |group| {
        let subscriber = tracing_subscriber::registry().with(Recorder);
        tracing::subscriber::set_global_default(subscriber).unwrap();
        // The MLP has four parameters, which get a bucket each, or one together.
        // On a GPU, the first three in a bucket are padded to 512 bytes.
        let on_gpu = group.device() != burn::prelude::Device::flex();
        let gaps = usize::from(on_gpu) * (3 * 128 - (2 + 32 + 16));
        for (bucket_bytes, buckets, gaps) in [(1, 4, 0), (1 << 20, 1, gaps)] {
            let model = Classifier::new(Kind::Mlp, 0, &group.device().autodiff());
            let elements: usize = weights(&model).values().map(Vec::len).sum();
            let config = DdpConfig::new().with_bucket_bytes(bucket_bytes);
            let (mut ddp, mut model) = Ddp::new(&group, model, config).unwrap();
            for step in 0..3 {
                TRANSFERS.lock().unwrap().clear();
                let items = [2 * step + group.rank()];
                ddp.step(&mut model, |model| model.backward(&items))
                    .unwrap();

                let all = std::mem::take(&mut *TRANSFERS.lock().unwrap());
                assert!(
                    all.iter().all(|it| it.thread != thread::current().id()),
                    "{all:?}"
                );
                for direction in ["copy to the host", "copy to the device"] {
                    let copies = all.iter().filter(|it| it.message == direction);
                    let sizes: Vec<u64> = copies.map(|it| it.elements).collect();
                    assert_eq!(
                        (sizes.len(), sizes.iter().sum()),
                        (buckets, (elements + gaps) as u64),
                        "{all:?}"
                    );
                }
            }
        }
    });
}
