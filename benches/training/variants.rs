//! The ways to take a step, timed in turn so that drift hits them alike.

use std::time::Instant;

use burn::module::{ModuleVisitor, Param};
use burn::optim::{GradientsParams, SgdConfig};
use burn::prelude::*;
use burn_ddp::{Ddp, DdpConfig, ProcessGroup, ReduceOp, digest};

use crate::Row;
use crate::harness::{Result, slowest_median};
use crate::models::Workload;

pub const LEARNING_RATE: f64 = 0.01;
const WARM_UP_STEPS: usize = 1;

#[derive(Clone, Copy, PartialEq)]
pub enum Variant {
    /// Plain Burn on all ranks at once.
    Local,
    /// One buffer of the gradients' size, summed in place.
    AllReduce,
    /// Plain Burn, with the gradients averaged between backward and the optimizer.
    NoOverlap,
    Ddp,
}

impl Variant {
    pub const ALL: [Self; 4] = [Self::Local, Self::AllReduce, Self::NoOverlap, Self::Ddp];

    fn name(self) -> &'static str {
        match self {
            Self::Local => "local",
            Self::AllReduce => "all_reduce",
            Self::NoOverlap => "no_overlap",
            Self::Ddp => "ddp",
        }
    }
}

/// This rank's seconds for each timed step, by variant.
pub struct Times(Vec<(Variant, Vec<f64>)>);

impl Times {
    /// The slowest rank's median, for each variant.
    pub fn medians(&self, group: &ProcessGroup) -> Result<Row> {
        let median = |(variant, seconds): &(Variant, Vec<f64>)| {
            let median = slowest_median(group.host(), seconds.clone())?;
            Ok((variant.name(), median.into()))
        };
        self.0.iter().map(median).collect()
    }

    /// The median of what a `ddp` step takes more than the `local` step of its turn, each on its
    /// slowest rank. Waiting for a rank that is slower with no communication does not count.
    pub fn paired(&self, group: &ProcessGroup) -> Result<f64> {
        let slowest = |wanted: Variant| -> Result<Vec<f64>> {
            let found = self.0.iter().find(|(variant, _)| *variant == wanted);
            let mut seconds = found.ok_or("a variant was not timed")?.1.clone();
            group.host().all_reduce(&mut seconds, ReduceOp::Max)?;
            Ok(seconds)
        };
        let pairs = std::iter::zip(slowest(Variant::Ddp)?, slowest(Variant::Local)?);
        slowest_median(
            group.host(),
            pairs.map(|(ddp, local)| ddp - local).collect(),
        )
    }
}

pub fn time<W: Workload>(
    group: &ProcessGroup,
    model: W,
    batch: usize,
    steps: usize,
    variants: &[Variant],
) -> Result<Times> {
    let (mut ddp, mut model) = Ddp::new(group, model, DdpConfig::new())?;
    // `Ddp::new` has given each rank a random stream of its own.
    let input = W::input(batch, &group.device().autodiff());
    check_gradients(group, &mut ddp, &mut model, &input)?;

    let mut optimizer = SgdConfig::new().init();
    let mut models = vec![Some(model); variants.len()];
    let mut seconds = vec![Vec::new(); variants.len()];
    let mut buffer = Vec::new();
    for step in 0..WARM_UP_STEPS + steps {
        // Who goes first changes, since a variant leaves caches and the heap to the next.
        for turn in (0..variants.len()).map(|turn| (turn + step) % variants.len()) {
            let mut model = models[turn].take().ok_or("a model is missing")?;
            if variants[turn] == Variant::AllReduce {
                buffer.clear();
                buffer.resize(model.num_params(), group.rank() as f32 + 1.0);
            }
            group.barrier()?;
            let started = Instant::now();
            let gradients = match variants[turn] {
                Variant::Local => Some(model.gradients(&input)),
                Variant::AllReduce => {
                    group.host().all_reduce(&mut buffer, ReduceOp::Sum)?;
                    None
                }
                Variant::NoOverlap => Some(average(group, &model, model.gradients(&input))?),
                Variant::Ddp => Some(ddp.step(&mut model, |model| model.gradients(&input))?),
            };
            if let Some(gradients) = gradients {
                model = optimizer.step(LEARNING_RATE, model, gradients);
                group.device().sync()?;
            }
            seconds[turn].push(started.elapsed().as_secs_f64());
            models[turn] = Some(model);
            group.barrier()?;
            let sum = (1..=group.world_size()).sum::<usize>() as f32;
            if buffer.drain(..).any(|value| value != sum) {
                return Err("the all-reduce gave wrong values".into());
            }
        }
    }

    let results = variants.iter().zip(models.iter().flatten()).zip(seconds);
    let times = results.map(|((&variant, model), mut seconds)| {
        if variant != Variant::Local {
            check_replicas(group, model, variant)?;
        }
        Ok((variant, seconds.split_off(WARM_UP_STEPS)))
    });
    times.collect::<Result<_>>().map(Times)
}

/// Replaces each gradient of `model` with what `change` makes of it, flat.
fn map_gradients<M: Module>(
    model: &M,
    gradients: &mut GradientsParams,
    change: impl FnMut(Option<Tensor<1>>) -> Option<Tensor<1>>,
) {
    struct Visitor<'a, F>(&'a mut GradientsParams, F);

    impl<F: FnMut(Option<Tensor<1>>) -> Option<Tensor<1>>> ModuleVisitor for Visitor<'_, F> {
        fn visit_float<const D: usize>(&mut self, param: &Param<Tensor<D>>) {
            let flat = self.0.remove::<D>(param.id).map(|it| it.reshape([-1]));
            if let Some(flat) = self.1(flat) {
                self.0
                    .register::<D>(param.id, flat.reshape(param.base().shape()));
            }
        }
    }

    model.visit(&mut Visitor(gradients, change));
}

fn take_all<M: Module>(model: &M, mut gradients: GradientsParams) -> Vec<Tensor<1>> {
    let mut all = Vec::new();
    map_gradients(model, &mut gradients, |gradient| {
        all.extend(gradient);
        None
    });
    all
}

/// Averages without the reducer: a call for each tensor, all queued at once.
fn average<M: Module>(
    group: &ProcessGroup,
    model: &M,
    gradients: GradientsParams,
) -> Result<GradientsParams> {
    let start = |tensor| (group.transport()).all_reduce("gradient", tensor, ReduceOp::Mean);
    let pending = Vec::from_iter(take_all(model, gradients).into_iter().map(start));
    let means = pending.into_iter().map(|pending| pending.wait());
    let mut means = means.collect::<burn_ddp::Result<Vec<_>>>()?.into_iter();
    let mut gradients = GradientsParams::new();
    map_gradients(model, &mut gradients, |_| means.next());
    Ok(gradients)
}

/// Compares a step's gradients with the mean of plain Burn's.
fn check_gradients<W: Workload>(
    group: &ProcessGroup,
    ddp: &mut Ddp,
    model: &mut W,
    input: &Tensor<2>,
) -> Result<()> {
    let expected = take_all(model, average(group, model, model.gradients(input))?);
    let actual = ddp.step(model, |model| model.gradients(input))?;
    let actual = take_all(model, actual);
    if actual.len() != expected.len() {
        return Err(format!("{} gradients of {}", actual.len(), expected.len()).into());
    }
    let largest = |tensor: Tensor<1>| tensor.abs().max().into_scalar::<f32>();
    for (index, (actual, expected)) in actual.into_iter().zip(expected).enumerate() {
        let (size, error) = (largest(expected.clone()), largest(actual - expected));
        if error.is_nan() || error > 1e-3 * size {
            return Err(format!("gradient {index} reaches {size:e}, and is {error:e} off").into());
        }
    }
    Ok(())
}

fn check_replicas<M: Module>(group: &ProcessGroup, model: &M, variant: Variant) -> Result<()> {
    let own = digest(model)?;
    let all = group.host().all_gather(own.as_bytes())?;
    match all.chunks(own.len()).all(|other| other == own.as_bytes()) {
        true => Ok(()),
        false => Err(format!("the ranks' weights differ after `{}`", variant.name()).into()),
    }
}
