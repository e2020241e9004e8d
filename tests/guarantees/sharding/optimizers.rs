//! Every optimizer, its groups, and both kinds of clipping.

use burn::grad_clipping::GradientClipping;
use burn::module::{Param, ParamGroup};
use burn::optim::decay::WeightDecayConfig;
use burn::optim::momentum::MomentumConfig;
use burn::optim::*;
use burn::prelude::*;
use burn_ddp::{Batch, GroupConfig, Trainer};

use super::{SHARDED, chain, config};
use crate::common::{gradients, numbers, on_threads_with};
use crate::layers::Layers;

fn check(optimizer: fn(&Layers) -> ModuleOptimizer) {
    let mut case = chain(4);
    // These divide by the gradient's size, which magnifies its rounding.
    (case.optimizer, case.tolerance) = (optimizer, 2e-4);
    for shard in SHARDED {
        case.check_on(3, shard);
    }
}

#[test]
fn those_that_go_element_by_element() {
    check(|_| {
        let sgd = SgdConfig::new().with_momentum(Some(MomentumConfig::new()));
        sgd.with_weight_decay(Some(WeightDecayConfig::new(0.1)))
            .init()
    });
    check(|_| AdamConfig::new().init());
    check(|_| AdamWConfig::new().with_weight_decay(0.1).init());
    check(|_| AdanConfig::new().init());
    check(|_| AdaGradConfig::new().init());
    check(|_| RmsPropConfig::new().init());
    check(|_| LionConfig::new().init());
}

/// [DeepSpeed#7807]
#[test]
fn those_that_look_at_a_whole_matrix() {
    check(|_| LambConfig::new().init());
    check(|_| AdafactorConfig::new().init());
    check(|_| {
        let matrices = ParamGroup::from_predicate("weight");
        (AdamWConfig::new().init()).with_group(matrices, MuonConfig::new().build(), None)
    });
}

#[test]
fn groups_by_path_and_by_id_each_with_its_own_clipping() {
    check(|model| {
        let by_id = ParamGroup::from_ids(vec![model[2].weight.id]);
        let (by_norm, by_value) = (GradientClipping::Norm(0.01), GradientClipping::Value(0.002));
        let sgd = || SgdConfig::new().build();
        (AdamConfig::new().init())
            .with_group(ParamGroup::from_path("1.weight"), sgd(), Some(by_norm))
            .with_group(by_id, sgd(), Some(by_value))
    });
}

#[test]
fn the_global_norm_counts_sharded_and_whole_parameters() {
    let mut case = chain(4);
    case.configure = |config| config.with_max_grad_norm(0.05);
    case.by_hand = |model, all| {
        let squares = gradients(model, all)
            .into_values()
            .flatten()
            .map(|it| it * it);
        let norm = squares.sum::<f64>().sqrt();
        assert!(all.is_empty() || norm > 0.05);
        for layer in model {
            let (weight, bias) = (layer.weight.id, layer.bias.as_ref().unwrap().id);
            (all.remove::<2>(weight).into_iter())
                .for_each(|it| all.register(weight, it * (0.05 / norm)));
            (all.remove::<1>(bias).into_iter())
                .for_each(|it| all.register(bias, it * (0.05 / norm)));
        }
    };
    case.check();
}

/// [AReaL#312, VeOmni#184]
#[test]
fn three_and_four_on_two_ranks_have_the_norm_five_with_second_copies_too() {
    for (shard, has_copies) in SHARDED.into_iter().flat_map(|it| [(it, false), (it, true)]) {
        let copies = move |it: GroupConfig| if has_copies { it.with_min_ranks(1) } else { it };
        on_threads_with(2, copies, move |group| {
            let device = group.device().autodiff();
            let model = [(); 2].map(|()| Param::from_tensor(Tensor::<1>::zeros([1], &device)));
            let config = config(shard)
                .with_min_shard_bytes(0)
                .with_max_grad_norm(1.0);
            let mut trainer = Trainer::new(&group, model, SgdConfig::new().init(), config).unwrap();
            let loss = |[a, b]: &[Param<Tensor<1>>; 2], ()| a.val() * 3.0 + b.val() * 4.0;
            trainer.step(1.0, [Batch::new((), 1.0)], loss).unwrap();
            assert_eq!(trainer.ddp().statistics().unwrap().grad_norm, Some(5.0));
            let [a, b] = trainer.gather().unwrap().map(|it| numbers(it.val())[0]);
            assert!((a + 0.6).abs() < 1e-6 && (b + 0.8).abs() < 1e-6, "{a} {b}");
        });
    }
}
