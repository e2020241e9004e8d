//! Numbers that do not come from the device's random stream, and ways to compare them.

use std::collections::BTreeMap;

use burn::module::{ModuleMapper, ModuleVisitor, Param};
use burn::optim::GradientsParams;
use burn::prelude::*;
use burn_ddp::{HostGroup, Placement, ProcessGroup, TransportChoice};

/// Float tensors by their path in a module.
pub type Values = BTreeMap<String, Vec<f64>>;

/// The device that ranks get, for a reference that runs without them.
pub fn device() -> Device {
    let alone = HostGroup::local(1).unwrap().remove(0);
    // Through NCCL this group would run a trial on GPU 0, behind a call of rank 0's that may be
    // waiting for the very rank that is asking here.
    let placement = Placement::from_env().unwrap();
    let placement = placement.with_transport(TransportChoice::Host);
    let group = ProcessGroup::new(alone, placement).unwrap();
    group.device().autodiff()
}

/// `len` numbers from -1 to 1 that depend on `seed` alone.
pub fn noise(seed: u64, len: usize) -> Vec<f32> {
    let mut bytes = vec![0; 2 * len];
    blake3::Hasher::new()
        .update(&seed.to_le_bytes())
        .finalize_xof()
        .fill(&mut bytes);
    bytes
        .as_chunks()
        .0
        .iter()
        .map(|pair| f32::from(i16::from_le_bytes(*pair)) / 32768.0)
        .collect()
}

/// One row of noise for each of `items`, so that a batch is the same wherever it is made.
pub fn rows(items: &[usize], width: usize, device: &Device) -> Tensor<2> {
    let values: Vec<f32> = items
        .iter()
        .flat_map(|&item| noise(item as u64, width))
        .collect();
    Tensor::from_data(TensorData::new(values, [items.len(), width]), device)
}

/// Gives the trainable parameters values that depend on `seed` alone.
pub fn seeded<M: Module>(module: M, seed: u64) -> M {
    struct Seeder(u64);
    impl ModuleMapper for Seeder {
        fn map_float<const D: usize>(&mut self, param: Param<Tensor<D>>) -> Param<Tensor<D>> {
            self.0 += 1;
            param.map(|old| {
                if !old.is_require_grad() {
                    return old;
                }
                let data = TensorData::new(noise(self.0, old.shape().num_elements()), old.shape());
                (Tensor::from_data(data, (&old.device(), old.dtype())) * 0.4).require_grad()
            })
        }
    }
    module.map(&mut Seeder((seed + 1) << 32))
}

pub fn numbers<const D: usize>(tensor: Tensor<D>) -> Vec<f64> {
    tensor.into_data().iter::<f64>().collect()
}

/// All float parameters and buffers.
pub fn weights<M: Module>(module: &M) -> Values {
    drop(module.valid()); // flushes batch-norm statistics
    collect(module, None)
}

/// The gradients that there are.
pub fn gradients<M: Module>(module: &M, gradients: &GradientsParams) -> Values {
    collect(module, Some(gradients))
}

fn collect<M: Module>(module: &M, gradients: Option<&GradientsParams>) -> Values {
    struct Collector<'a>(Vec<String>, Option<&'a GradientsParams>, Values);
    impl ModuleVisitor for Collector<'_> {
        fn enter_module(&mut self, name: &str, _: &str) {
            self.0.push(name.into());
        }
        fn exit_module(&mut self, _: &str, _: &str) {
            self.0.pop();
        }
        fn visit_float<const D: usize>(&mut self, param: &Param<Tensor<D>>) {
            let tensor = self
                .1
                .map_or_else(|| Some(param.base()), |all| all.get::<D>(param.id));
            self.2
                .extend(tensor.map(|tensor| (self.0.join("."), numbers(tensor))));
        }
    }
    let mut collector = Collector(Vec::new(), gradients, Values::new());
    module.visit(&mut collector);
    collector.2
}

/// `tolerance` is relative to the largest expected value of each tensor.
///
/// Relative to each value, it would fail on the rounding of a sum that cancels. Relative to the
/// whole model, it would pass anything in a small tensor. So an expected tensor of zeros must be
/// met exactly, and one that holds only rounding errors cannot be compared. Nothing is close to a
/// NaN or an infinity.
#[track_caller]
pub fn assert_close(actual: &Values, expected: &Values, tolerance: f64) {
    assert_eq!(
        Vec::from_iter(actual.keys()),
        Vec::from_iter(expected.keys())
    );
    for ((path, actual), expected) in actual.iter().zip(expected.values()) {
        assert_eq!(actual.len(), expected.len(), "`{path}`");
        let allowed = tolerance * magnitude(expected);
        for (index, (a, e)) in actual.iter().zip(expected).enumerate() {
            assert!(
                (a - e).abs() <= allowed,
                "`{path}`[{index}] is {a:e}, not within {allowed:.1e} of {e:e}"
            );
        }
    }
}

/// The largest absolute value. All must be finite.
#[track_caller]
pub fn magnitude(values: &[f64]) -> f64 {
    assert!(values.iter().all(|value| value.is_finite()), "{values:?}");
    values.iter().map(|value| value.abs()).fold(0.0, f64::max)
}

/// Checks that all ranks have the same result, and returns it.
#[track_caller]
pub fn unanimous<T: PartialEq + std::fmt::Debug>(mut results: Vec<T>) -> T {
    for (rank, result) in results.iter().enumerate() {
        assert_eq!(*result, results[0], "rank {rank} differs from rank 0");
    }
    results.swap_remove(0)
}
