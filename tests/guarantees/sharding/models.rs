//! What models do with their parameters.

use std::sync::Arc;

use burn::module::{Lora, Param, ParamGroup};
use burn::nn::{
    BatchNorm, BatchNormConfig, Embedding, EmbeddingConfig, LayerNormConfig, LinearConfig,
    LinearLayout, Lstm, LstmConfig,
};
use burn::optim::SgdConfig;
use burn::prelude::*;
use burn::tensor::DType;
use burn_ddp::{Batch, Precision, Shard, SyncBatchNorm, Trainer, autocast};

use super::{Case, SHARDED, chain, config, straight};
use crate::case::{batch, items, rank_of};
use crate::common::models::{Classifier, Kind, examples};
use crate::common::{assert_close, numbers, on_threads, seeded};
use crate::layers::{Layers, WIDTH, inputs, layers, loss, through};

#[test]
fn convolutions_and_a_transformer_with_every_parameter_sharded() {
    for kind in [Kind::Cnn, Kind::Transformer] {
        let loss = |model: &Classifier, items: &[usize]| {
            model.classify(examples(items, &model.devices()[0])).loss
        };
        let mut case = Case::new(
            move |seed, _, device| Classifier::new(kind, seed, device),
            loss,
        );
        case.configure = |config| config.with_min_shard_bytes(0);
        for shard in SHARDED {
            case.check_on(2, shard);
        }
    }
}

#[test]
fn gradient_checkpointing_with_a_transposed_weight() {
    let build =
        |seed, _: &_, device: &Device| layers(3, seed, &device.clone().gradient_checkpointing());
    let case = Case::new(build, |model: &Layers, items| {
        let x = through(model, 0..3, inputs(model, items));
        loss(x.matmul(model[1].weight.val().transpose() * 2.0))
    });
    case.check();
}

type Tied = (Embedding, Layers);

fn tied() -> Case<Tied> {
    let build = |seed, _: &_, device: &Device| {
        let embedding = EmbeddingConfig::new(7, WIDTH).init(device);
        (seeded(embedding, seed), layers(2, seed, device))
    };
    Case::new(build, |(embedding, layers): &Tied, items| {
        let tokens = Vec::from_iter(items.iter().map(|item| (item % 7) as i32));
        let tokens = TensorData::new(tokens, [items.len(), 1]);
        let x = embedding.forward(Tensor::from_data(tokens, &embedding.weight.device()));
        let x = through(layers, 0..2, autocast(x).flatten(1, 2));
        loss(
            x.matmul(autocast(embedding.weight.val()).transpose())
                .cast(DType::F32),
        )
    })
}

#[test]
fn an_embedding_that_is_also_the_head() {
    tied().check();
}

#[test]
fn a_layer_that_is_in_the_model_twice_stays_tied() {
    let build = |seed, _: &_, device: &Device| {
        let mut model = layers(2, seed, device);
        model.push(model[0].clone());
        model
    };
    let mut case = Case::new(build, straight);
    case.by_hand = |model, _| model[2] = model[0].clone();
    case.check();
}

/// [verl#7835, Megatron-LM#6799]
#[test]
fn lazily_made_weights_stay_tied_and_a_norms_scale_starts_at_one() {
    on_threads(2, |group| {
        let device = group.device().autodiff();
        let layer = LinearConfig::new(WIDTH, WIDTH).init(&device);
        let model = (
            layer.clone(),
            LayerNormConfig::new(WIDTH).init(&device),
            layer,
        );
        let config = config(Shard::Full).with_min_shard_bytes(0);
        let trainer = Trainer::new(&group, model, SgdConfig::new().init(), config).unwrap();
        let (first, norm, last) = trainer.gather().unwrap();
        assert_eq!(numbers(first.weight.val()), numbers(last.weight.val()));
        assert!(numbers(first.weight.val()).iter().all(|it| it.abs() > 0.0));
        assert_eq!(numbers(norm.gamma.val()), [1.0; WIDTH]);
    });
}

#[test]
fn a_recurrent_layer() {
    let build = |seed, _: &_, device: &Device| {
        seeded(LstmConfig::new(WIDTH, WIDTH, true).init(device), seed)
    };
    let case = Case::new(build, |model: &Lstm, items| {
        let x = inputs(model, items).unsqueeze_dim::<3>(1).repeat_dim(1, 5);
        loss(model.forward(x, None).0.flatten(1, 2))
    });
    for shard in SHARDED {
        case.check_on(2, shard);
    }
}

#[test]
fn layers_are_frozen_before_and_between_trained_ones_and_then_unfrozen() {
    let mut case = chain(4);
    case.modify = |step| match step {
        0 => Some(|it| it.freeze_group(ParamGroup::from_any_predicates(vec!["0.", "2."]))),
        2 => Some(Module::unfreeze),
        _ => None,
    };
    case.check();
}

#[test]
fn lora_on_a_sharded_base() {
    let mut case = chain(3);
    // Seeding also moves the second factors off zero.
    case.modify = |step| (step == 0).then_some(|it| seeded(it.apply_lora(Lora::new(2, 3.0)), 9));
    case.check();

    let adapted = |seed, _: &_, device: &Device| {
        let device = device.clone().gradient_checkpointing();
        seeded(
            layers(3, seed, &device)
                .apply_lora(Lora::new(2, 3.0))
                .unfreeze(),
            seed,
        )
    };
    Case::new(adapted, straight).check();
}

#[test]
fn sync_batch_norm_between_layers_that_only_some_ranks_use() {
    type Model = (Layers, Vec<SyncBatchNorm>);
    let build = |seed, group: &_, device: &Device| {
        let norm = || SyncBatchNorm::new(group, seeded(BatchNormConfig::new(1).init(device), 3));
        (layers(4, seed, device), vec![norm(), norm()])
    };
    let mut case = Case::new(build, |(layers, norms): &Model, items| {
        let normalized = |x: Tensor<2>, at: usize| {
            norms[at]
                .forward(x.unsqueeze_dim::<3>(1))
                .flatten::<2>(1, 2)
        };
        let x: Tensor<2> = normalized(through(layers, [0], inputs(layers, items)), 0);
        let own = |(row, &item)| {
            through(
                layers,
                1..=1 + rank_of(item) % 2,
                x.clone().narrow(0, row, 1),
            )
        };
        let x = Tensor::cat(items.iter().enumerate().map(own).collect(), 0);
        loss(through(layers, [3], normalized(x, 1)))
    });
    case.configure = |config| config.with_min_shard_bytes(0);
    case.tolerance = 2e-4;
    case.check();
}

#[test]
fn plain_batch_norm_does_what_it_does_unsharded() {
    let build = |seed, _: &_, device: &Device| {
        (
            layers(2, seed, device),
            BatchNormConfig::new(WIDTH).init(device),
        )
    };
    let mut case = Case::new(build, |(layers, norm): &(Layers, BatchNorm), items| {
        let x = norm.forward(through(layers, [0], inputs(layers, items)).unsqueeze_dim::<3>(2));
        loss(through(layers, [1], x.flatten(1, 2)))
    });
    case.batches = Arc::new(|step, rank| {
        vec![
            batch(items(step, rank + 3)),
            batch(items(9 + step, rank + 2)),
        ]
    });
    case.configure = |config| config.with_min_shard_bytes(0);
    let expected = case.on_ranks(2, Shard::None).unwrap();
    for shard in SHARDED {
        assert_close(&case.on_ranks(2, shard).unwrap(), &expected, 1e-5);
    }
}

#[test]
fn mixed_precision_does_what_it_does_unsharded() {
    let (mut plain, mut adapted) = (tied(), tied());
    adapted.modify = |step| (step == 0).then_some(|it| seeded(it.apply_lora(Lora::new(2, 2.0)), 9));
    for case in [&mut plain, &mut adapted] {
        let in_f32 = case.on_one_process(2);
        let settings: [fn(_) -> _; 2] = [
            |it: burn_ddp::DdpConfig| it.with_precision(Precision::Bf16),
            |it| it.with_precision(Precision::F16),
        ];
        for configure in settings {
            case.configure = configure;
            let expected = case.on_ranks(2, Shard::None).unwrap();
            assert_ne!(expected, in_f32);
            for shard in SHARDED {
                assert_close(&case.on_ranks(2, shard).unwrap(), &expected, 1e-5);
            }
        }
    }
}

#[test]
fn an_overflow_in_one_ranks_sharded_gradient_skips_the_step_on_all() {
    on_threads(2, |group| {
        let model = Param::from_tensor(Tensor::<1>::ones(
            [WIDTH * WIDTH],
            &group.device().autodiff(),
        ));
        let config = config(Shard::Full).with_precision(Precision::F16);
        let mut trainer = Trainer::new(&group, model, SgdConfig::new().init(), config).unwrap();
        let loss = |it: &Param<Tensor<1>>, slope: f64| it.val().cast(DType::F32).sum() * slope;
        for (slope, is_skipped, expected) in [(1e3, true, 1.0), (0.5, false, 0.75)] {
            let batch = Batch::new(slope * group.rank() as f64, 1.0);
            trainer.step(1.0, [batch], loss).unwrap();
            assert_eq!(trainer.ddp().statistics().unwrap().skipped, is_skipped);
            assert_eq!(
                numbers(trainer.gather().unwrap().val()),
                [expected; WIDTH * WIDTH]
            );
        }
    });
}

pub(super) fn in_columns(seed: u64, device: &Device) -> Layers {
    let layer =
        |(inputs, outputs)| LinearConfig::new(inputs, outputs).with_layout(LinearLayout::Col);
    seeded(
        [(WIDTH, 6), (6, WIDTH)]
            .map(|it| layer(it).init(device))
            .into(),
        seed,
    )
}

#[test]
fn weights_in_the_column_layout() {
    Case::new(|seed, _, device| in_columns(seed, device), straight).check();
}
