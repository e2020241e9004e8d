//! Burn's `cpu` back end lends its memory to the double, which reduces CubeCL's tensors in place.

#[allow(dead_code, reason = "shared with the workspace's tests")]
#[path = "../../../../../../tests/common/models.rs"]
mod models;
#[allow(dead_code, reason = "shared with the workspace's tests")]
#[path = "../../../../../../tests/common/values.rs"]
mod values;

use burn::optim::SgdConfig;
use burn_cubecl::cubecl::cpu::CpuRuntime;
use burn_cubecl::cubecl::future::block_on;
use cubecl_runtime::runtime::Runtime;

use super::*;
use crate::Batch;
use crate::tensor::cube;
use models::{Classifier, Kind};
use values::{assert_close, noise, rows, seeded, weights};

const STEPS: usize = 5;

thread_local! {
    /// The double's GPU that this rank has.
    static GPU: std::cell::Cell<usize> = const { std::cell::Cell::new(0) };
}

/// This back end has no CUDA stream, so the host waits for its kernels and for NCCL's.
fn lend(_: &Gpu, tensor: Tensor<1>, element: ElementType, _: Ordering) -> Result<LentMemory> {
    let [len] = tensor.dims();
    let tensor = cube::exclusive(tensor)?;
    block_on(tensor.client.sync_buffers([&tensor.handle])).unwrap();
    let pinned =
        (tensor.client).get_resource::<<CpuRuntime as Runtime>::Server>(tensor.handle.clone());
    let pinned = pinned.unwrap();
    let (address, bytes) = pinned.resource().get_write_ptr_and_length();
    // SAFETY: the memory is this tensor's alone, it has been written, and `pinned` keeps it.
    let buffer = unsafe {
        nccl_double::lend_memory(GPU.get(), address as usize, bytes);
        Buffer::from_raw(address as u64, len, element, pinned)
    };
    Ok(LentMemory {
        buffer,
        reclaim: Box::new(move |_| Ok(cube::register(tensor))),
    })
}

fn parity(kind: Kind, ranks: usize) {
    let items =
        |step: usize, rank: usize| Vec::from_iter((0..=rank).map(|it| 100 * step + 10 * rank + it));
    let mut model = Classifier::new(kind, 0, &Device::flex().autodiff());
    let mut optim = SgdConfig::new().init();
    for step in 0..STEPS {
        let grads = model.backward(&Vec::from_iter(
            (0..ranks).flat_map(|rank| items(step, rank)),
        ));
        model = optim.step(0.1, model, grads);
    }
    let expected = weights(&model);

    on_ranks(ranks, |peers, gpu| {
        GPU.set(gpu);
        let library = Library::load_from(nccl_double::path()).unwrap();
        let nccl = Nccl {
            gpu: Gpu::open(&library, gpu).unwrap(),
            device: Device::cpu(),
            lend,
        };
        let group = join(&peers, TransportChoice::Nccl, Some(Ok(Box::new(nccl)))).unwrap();
        let model = Classifier::new(kind, group.rank() as u64, &Device::cpu().autodiff());
        let config = DdpConfig::new().with_bucket_bytes(256);
        let (mut ddp, mut model) = Ddp::new(&group, model, config).unwrap();
        let mut optim = SgdConfig::new().init();
        for step in 0..STEPS {
            let own = items(step, group.rank());
            let batch = Batch::new(&own, own.len() as f64);
            let grads = ddp.step_on(&mut model, batch, |model, own| model.backward(own));
            model = optim.step(0.1, model, grads.unwrap());
        }
        assert_close(&weights(&model), &expected, 5e-5);
        assert!(report(gpu).launched > 2 * STEPS);
        group.barrier().unwrap();
    });
}

#[test]
fn an_mlp_equals_one_process() {
    parity(Kind::Mlp, 3);
}

#[test]
fn a_cnn_equals_one_process() {
    parity(Kind::Cnn, 2);
}

#[test]
fn a_transformer_equals_one_process() {
    parity(Kind::Transformer, 2);
}
