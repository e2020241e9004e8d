//! PowerSGD with error feedback.
//!
//! A gradient matrix M becomes P Qᵀ in two rounds: P = Σ M Q, made orthonormal, then Q = Σ Mᵀ P.
//! Q starts the next step, and what P Qᵀ missed of a rank's M is added to its next gradient.

use std::collections::HashMap;

use burn::prelude::*;
use burn::tensor::DType;

use super::{CommHook, Reduction};
use crate::support::mix;
use crate::tensor::{flatten, pack, unpack};
use crate::{GradBucket, HookState};

pub(super) struct PowerSgd {
    rank: usize,
    warmup_steps: u64,
    /// By bucket, those that have a matrix worth compressing.
    under_way: HashMap<usize, (Round, Vec<Part>)>,
    /// By number of rows, the random factor that Q starts from.
    random_factors: HashMap<usize, Tensor<2>>,
}

enum Round {
    First,
    Second,
}

#[allow(
    clippy::large_enum_variant,
    reason = "a tensor's handle is large, and there are few"
)]
enum Part {
    /// Too small to compress: it travels whole in the first round.
    Whole(Tensor<1>),
    Factored {
        key: String,
        m: Tensor<2>,
        p: Tensor<2>,
    },
}

impl PowerSgd {
    pub(super) fn new(rank: usize, warmup_steps: u64) -> Self {
        Self {
            rank,
            warmup_steps,
            under_way: HashMap::new(),
            random_factors: HashMap::new(),
        }
    }

    /// The rows and columns of a parameter whose factors are at most half its size.
    fn as_matrix(&self, shape: &Shape) -> Option<[usize; 2]> {
        let rows = *shape.first()?;
        let columns = shape.num_elements() / rows;
        (2 * self.rank.saturating_mul(rows + columns) <= rows * columns).then_some([rows, columns])
    }

    fn start_factor(
        &mut self,
        rows: usize,
        last: Option<&Tensor<1>>,
        device: &Device,
    ) -> Tensor<2> {
        let shape = [rows, self.rank];
        let random = self.random_factors.entry(rows).or_insert_with(|| {
            let uniform = |index| (mix(&[index as u64]) >> 40) as f32 / (1 << 23) as f32 - 1.0;
            let values: Vec<f32> = (0..rows * self.rank).map(uniform).collect();
            Tensor::from_data(TensorData::new(values, shape), (device, DType::F32))
        });
        // A checkpoint may hold a Q of another width. A little noise is added, because a zero
        // gradient makes Q zero, and it would stay so.
        orthonormal(
            match last.filter(|last| last.dims() == [rows * self.rank]) {
                Some(last) => last.clone().reshape(shape) + random.clone() * 1e-12,
                None => random.clone(),
            },
        )
    }
}

impl CommHook for PowerSgd {
    fn reduce(&mut self, bucket: GradBucket, state: &mut HookState) -> Reduction {
        self.under_way.remove(&bucket.index);
        let compressible = bucket
            .params()
            .iter()
            .any(|param| self.as_matrix(&param.shape).is_some());
        if bucket.step < self.warmup_steps || !compressible {
            return Reduction::Sum(bucket.into_tensor());
        }
        let parts = bucket.params().iter().map(|param| {
            let gradient = bucket.view(param).cast(DType::F32);
            let Some(shape) = self.as_matrix(&param.shape) else {
                return Part::Whole(gradient);
            };
            let key = key(bucket.backward, &param.path);
            let m = match state.local.remove(&key) {
                Some(missed) => gradient + missed,
                None => gradient,
            };
            let q = self.start_factor(shape[1], state.shared.get(&key), &m.device());
            let m = m.reshape(shape);
            let p = m.clone().matmul(q);
            Part::Factored { key, m, p }
        });
        let parts: Vec<Part> = parts.collect();
        let message = pack(parts.iter().map(Part::first_message));
        self.under_way.insert(bucket.index, (Round::First, parts));
        Reduction::Sum(message)
    }

    fn resume(&mut self, index: usize, result: Tensor<1>, state: &mut HookState) -> Reduction {
        match self.under_way.remove(&index) {
            None => Reduction::Done(result),
            Some((Round::First, mut parts)) => {
                let lengths: Vec<usize> = parts
                    .iter()
                    .map(|part| part.first_message().dims()[0])
                    .collect();
                let sums = parts.iter_mut().zip(unpack(result, lengths.into_iter()));
                let message = pack(sums.filter_map(|(part, sum)| part.second_message(sum, state)));
                self.under_way.insert(index, (Round::Second, parts));
                Reduction::Sum(message)
            }
            Some((Round::Second, parts)) => {
                let mut start = 0;
                Reduction::Done(pack(parts.into_iter().map(|part| match part {
                    Part::Whole(sum) => sum,
                    Part::Factored { key, m, p } => {
                        let shape = [m.dims()[1], self.rank];
                        let q = result.clone().narrow(0, start, shape[0] * shape[1]);
                        start += shape[0] * shape[1];
                        state.shared.insert(key, finite(q.clone()));
                        flatten(p.matmul(q.reshape(shape).transpose()))
                    }
                })))
            }
        }
    }
}

impl Part {
    fn first_message(&self) -> Tensor<1> {
        match self {
            Self::Whole(gradient) => gradient.clone(),
            Self::Factored { p, .. } => flatten(p.clone()),
        }
    }

    /// Takes the `sum` of the first messages.
    fn second_message(&mut self, sum: Tensor<1>, state: &mut HookState) -> Option<Tensor<1>> {
        let Self::Factored { key, m, p } = self else {
            *self = Self::Whole(sum);
            return None;
        };
        *p = orthonormal(sum.reshape(p.shape()));
        let q = m.clone().transpose().matmul(p.clone());
        let missed = m.clone() - p.clone().matmul(q.clone().transpose());
        state.local.insert(key.clone(), finite(flatten(missed)));
        Some(flatten(q))
    }
}

/// The name of a parameter's tensors in the hook's state.
fn key(backward: usize, path: &str) -> String {
    format!("{backward}/{path}")
}

/// What was sent for a parameter that no rank used is thrown away, so it must stay owed.
pub(super) fn keep_residual(backward: usize, path: &str, before: &HookState, now: &mut HookState) {
    let key = key(backward, path);
    for (before, now) in [
        (&before.local, &mut now.local),
        (&before.shared, &mut now.shared),
    ] {
        now.extend(before.get(&key).map(|it| (key.clone(), it.clone())));
    }
}

/// One overflow, which loss scaling provokes on purpose, must not stay in the state for ever.
fn finite(tensor: Tensor<1>) -> Tensor<1> {
    let broken = tensor.clone().is_finite().bool_not();
    tensor.mask_fill(broken, 0.0)
}

/// Gram-Schmidt on the columns. A column with nothing new in it becomes zero.
fn orthonormal(matrix: Tensor<2>) -> Tensor<2> {
    let norm = |column: &Tensor<2>| column.clone().square().sum_dim(0).sqrt();
    // Otherwise the squares of large entries overflow, and those of small ones vanish.
    let largest = matrix.clone().abs().max_dim(0).clamp_min(1e-30);
    let matrix = matrix / largest;
    let mut columns: Vec<Tensor<2>> = Vec::new();
    for mut column in matrix.iter_dim(1) {
        let noise = norm(&column) * 1e-6;
        // Twice, because once leaves a nearly dependent column far from orthogonal.
        for done in columns.iter().chain(&columns) {
            column = column.clone() - done.clone() * (done.clone() * column).sum_dim(0);
        }
        let length = norm(&column);
        let scale = length
            .clone()
            .recip()
            .mask_fill(length.lower_equal(noise), 0.0);
        columns.push(column * scale);
    }
    Tensor::cat(columns, 1)
}
