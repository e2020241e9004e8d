//! Metrics and outputs of a user's own.

use std::sync::Arc;

use burn::prelude::*;
use burn::tensor::activation::log_softmax;
use burn::tensor::{ExecutionError, TensorReadError};
use burn::train::metric::{
    Adaptor, ItemLazy, Metric, MetricMetadata, MetricName, Numeric, NumericEntry, SerializedEntry,
};
use burn::train::{
    ClassificationOutput, InferenceStep, Learner, SupervisedTraining, TrainOutput, TrainStep,
};
use burn_ddp::{DdpConfig, Distributed, Merge, PortableOutput};

use crate::common::models::{Classifier, Examples, examples, loader};
use crate::common::{Job, Silent, device, numbers};
use crate::jobs::logs;
use crate::{across, in_folder, mlp, sgd, training};

/// The highest loss of any one row.
#[derive(Clone, Default)]
pub(crate) struct WorstLoss {
    of_batch: f64,
    so_far: f64,
}

pub(crate) struct RowLosses(Tensor<1>);

impl Adaptor<RowLosses> for ClassificationOutput {
    fn adapt(&self) -> RowLosses {
        let chosen = self.targets.clone().unsqueeze_dim(1);
        RowLosses(
            -log_softmax(self.output.clone(), 1)
                .gather(1, chosen)
                .reshape([-1]),
        )
    }
}

fn entry(value: NumericEntry) -> Result<SerializedEntry, TensorReadError> {
    Ok(SerializedEntry::new(String::new(), value.serialize()))
}

impl Metric for WorstLoss {
    type Input = RowLosses;

    fn name(&self) -> MetricName {
        Arc::new("Worst".into())
    }

    fn update(
        &mut self,
        rows: &RowLosses,
        _: &MetricMetadata,
    ) -> Result<SerializedEntry, TensorReadError> {
        self.of_batch = rows.0.clone().max().try_into_scalar()?;
        self.so_far = self.so_far.max(self.of_batch);
        entry(NumericEntry::Value(self.of_batch))
    }

    fn compute(&mut self) -> Result<SerializedEntry, TensorReadError> {
        entry(self.final_value())
    }

    fn clear(&mut self) {
        *self = Self::default();
    }
}

impl Numeric for WorstLoss {
    fn value(&self) -> Option<NumericEntry> {
        Some(NumericEntry::Value(self.of_batch))
    }

    fn running_value(&self) -> Option<NumericEntry> {
        Some(NumericEntry::Value(self.so_far))
    }

    fn final_value(&self) -> NumericEntry {
        NumericEntry::Final(self.so_far)
    }
}

/// An output type that burn-ddp does not know.
pub struct Losses(Tensor<1>);

impl ItemLazy for Losses {
    fn sync(self) -> Result<Self, ExecutionError> {
        Ok(Self(self.0.without_autodiff()))
    }
}

impl Adaptor<RowLosses> for Losses {
    fn adapt(&self) -> RowLosses {
        RowLosses(self.0.clone())
    }
}

impl PortableOutput for Losses {
    fn to_data(&self) -> Result<Vec<TensorData>, TensorReadError> {
        Ok(vec![self.0.try_to_data()?])
    }

    fn from_data(mut data: Vec<TensorData>, device: &Device) -> Option<Self> {
        Some(Self(Tensor::from_data(data.pop()?, device)))
    }
}

#[derive(Module, Debug)]
pub struct WithOwnOutput {
    pub inner: Classifier,
}

fn losses(output: &ClassificationOutput) -> Losses {
    Losses(Adaptor::<RowLosses>::adapt(output).0)
}

impl TrainStep for WithOwnOutput {
    type Input = Examples;
    type Output = Losses;

    fn step(&self, examples: Examples) -> TrainOutput<Losses> {
        let TrainOutput { grads, item } = TrainStep::step(&self.inner, examples);
        let output = ClassificationOutput {
            output: item.output.detach(),
            ..item
        };
        TrainOutput {
            grads,
            item: losses(&output),
        }
    }
}

impl InferenceStep for WithOwnOutput {
    type Input = Examples;
    type Output = Losses;

    fn step(&self, examples: Examples) -> Losses {
        losses(&self.inner.classify(examples))
    }
}

pub fn worst_loss(items: impl Iterator<Item = usize>) -> f64 {
    let output = mlp().classify(examples(&Vec::from_iter(items), &device()));
    numbers(losses(&output).0.max())[0]
}

#[test]
fn an_unknown_metric_on_an_unknown_output_is_exact_or_says_that_it_is_not() {
    let job = Job::new();
    let warnings = [
        "send each other",
        "validates alone",
        "covers 6 of 18",
        "do not follow",
    ];
    let cases = [
        ("nothing", [false, true], [0, 1, 1, 0]),
        ("portable", [true, true], [1, 0, 0, 0]),
        ("merge", [true, true], [0, 0, 0, 0]),
        ("wrong merge", [false, true], [0, 1, 1, 1]),
    ];
    for (said, are_exact, counts) in cases {
        let folder = job.folder().join(said);
        let endings = job.try_run(3, |group| {
            let training = SupervisedTraining::new(&folder, loader(0..18, 2), loader(20..38, 2))
                .metrics((WorstLoss::default(),))
                .renderer(Box::new(Silent))
                .num_epochs(2)
                .distributed(&group, &folder, DdpConfig::new());
            let training = match said {
                "portable" => training.with_portable_outputs(),
                "merge" => training.with_merge(&WorstLoss::default(), Merge::Max),
                "wrong merge" => training.with_merge(&WorstLoss::default(), Merge::Mean),
                _ => training,
            };
            let optim = burn::optim::SgdConfig::new().init();
            let idle = Learner::new(WithOwnOutput { inner: mlp() }, optim, 0.0);
            assert!(training.launch(idle).error.is_none());
        });
        if job.is_test() {
            let output = endings.iter().map(|it| &*it.output).collect::<String>();
            assert_eq!(
                warnings.map(|it| output.matches(it).count()),
                counts,
                "{said}: {output}"
            );
            let (logs, splits) = (logs(&folder), [("train", 0..18), ("valid", 20..38)]);
            for ((split, items), _) in splits.into_iter().zip(are_exact).filter(|it| it.1) {
                for epoch in [1, 2] {
                    let found = logs[&format!("{split}/epoch-{epoch}/Worst.log")]
                        .last()
                        .unwrap();
                    assert!(
                        (found - worst_loss(items.clone())).abs() < 1e-5,
                        "{said}, {split}"
                    );
                }
            }
        }
    }
}

#[test]
fn a_merge_for_a_metric_that_is_not_there_is_an_error() {
    in_folder(2, |group, folder| {
        let training = across(
            group,
            folder,
            training(folder, loader(0..4, 2), loader(0..4, 2)),
        );
        let result = training
            .with_merge(&WorstLoss::default(), Merge::Max)
            .launch(sgd(mlp()));
        assert!(result.error.unwrap().to_string().contains("`Worst`"));
    });
}
