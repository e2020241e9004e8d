//! What the Learner prints without a terminal.

use burn::train::metric::{AccuracyMetric, LossMetric};
use burn::train::renderer::CliMetricsRenderer;
use burn::train::{EvaluatorBuilder, SupervisedTraining};
use burn_ddp::DistributedEvaluation;

use crate::common::models::{ExampleBatcher, dataset, examples, loader};
use crate::common::{Job, Silent, device, numbers};
use crate::{across, mlp, sgd, trained};

/// Each rank's output.
fn outputs(job: &Job, ranks: usize, has_renderer: bool) -> Vec<String> {
    let endings = job.try_run(ranks, |group| {
        let folder = job.folder().join(format!("{ranks}-{has_renderer}"));
        let train = burn_ddp::SampledLoader::new(dataset(0..12), ExampleBatcher, 12 / ranks, 0);
        let mut training = SupervisedTraining::new(&folder, train.build(&group), loader(20..27, 2))
            .metrics((AccuracyMetric::new(), LossMetric::new()))
            .num_epochs(2)
            .summary();
        if has_renderer {
            training = training.renderer(Box::new(Silent));
        }
        let model = trained(across(&group, &folder, training).launch(sgd(mlp())));
        let mut evaluator = EvaluatorBuilder::new(&folder).metric_numeric(LossMetric::new());
        if has_renderer {
            evaluator = evaluator.renderer(Box::new(CliMetricsRenderer::new()));
        }
        let evaluator = evaluator.distributed(&group).build(model);
        assert!(evaluator.eval("test", loader(0..4, 2)).error.is_none());
    });
    assert!(
        endings.iter().all(|it| it.result.is_some()),
        "{}",
        endings[0].output
    );
    endings.into_iter().map(|it| it.output).collect()
}

#[test]
fn lines_have_the_metrics_of_all_ranks_unless_the_user_has_a_renderer() {
    let job = Job::new().with_env("BURN_DDP_LOG_INTERVAL", "0.000001");
    let [alone, two, own] = [(1, false), (2, false), (2, true)].map(|it| outputs(&job, it.0, it.1));
    let loss = mlp()
        .classify(examples(&Vec::from_iter(0..12), &device()))
        .loss;
    let loss = format!(", Loss {:.4}, ", numbers(loss)[0]);
    for output in [&alone[0], &two[0]] {
        let first = output
            .lines()
            .find(|it| it.contains("epoch 1/2, step 1: Accuracy "));
        assert!(
            first.is_some_and(|it| it.contains(&loss) && it.contains(" left")),
            "{output}"
        );
        for part in [
            "epoch 2/2, step 2: ",
            "epoch 2/2, whole validation set: Accuracy",
            "Summary",
        ] {
            assert!(output.contains(part), "{output}");
        }
        assert!(!output.contains("ProgressSnapshot"), "{output}");
    }
    for output in [&two[1], &own[0], &own[1]] {
        assert!(!output.contains("epoch 1/2"), "{output}");
    }
    assert!(own[0].contains("Starting evaluation"), "{}", own[0]);
}
