//! What cannot work is an error that names it, on every rank, and no stand-in passes for a weight.

use std::panic::{AssertUnwindSafe, catch_unwind};

use burn::module::{ModuleMapper, Param};
use burn::nn::Linear;
use burn::optim::{AdamConfig, GradientsParams, SgdConfig};
use burn::prelude::*;
use burn_ddp::{Batch, Compression, Ddp, DdpConfig, ProcessGroup, Shard, Trainer};

use super::{Case, config, straight};
use crate::case::rank_of;
use crate::common::{numbers, on_threads};
use crate::layers::{Layers, inputs, layers, loss, through};

fn trainer(
    group: &ProcessGroup,
    count: usize,
    config: DdpConfig,
) -> burn_ddp::Result<Trainer<Layers>> {
    let model = layers(count, 0, &group.device().autodiff());
    Trainer::new(group, model, SgdConfig::new().init(), config)
}

#[track_caller]
fn assert_says<T>(result: Result<T, impl ToString>, words: &str) {
    let error = result.err().map(|it| it.to_string()).unwrap_or_default();
    assert!(error.contains(words), "`{error}` does not say `{words}`");
}

struct Doubler;

impl ModuleMapper for Doubler {
    fn map_float<const D: usize>(&mut self, param: Param<Tensor<D>>) -> Param<Tensor<D>> {
        param.map(|it| it * 2.0)
    }
}

#[test]
fn settings_that_cannot_work() {
    let alone = |call: fn(&ProcessGroup) -> burn_ddp::Result<()>| {
        on_threads(1, move |group| call(&group)).remove(0)
    };
    let compressed = alone(|it| {
        trainer(
            it,
            1,
            config(Shard::Full).with_compression(Compression::Bf16),
        )
        .map(drop)
    });
    assert_says(compressed, "`compression` does not work with `shard`");
    let unsharded =
        alone(|it| trainer(it, 1, DdpConfig::new().with_shard_within_hosts(true)).map(drop));
    assert_says(unsharded, "`shard_within_hosts` needs");
    let held = alone(|it| {
        Ddp::new(
            it,
            layers(1, 0, &it.device().autodiff()),
            config(Shard::Full),
        )
        .map(drop)
    });
    assert_says(held, "`Trainer`");
    let used = alone(|it| {
        let (model, mut adam) = (
            layers(1, 0, &it.device().autodiff()),
            AdamConfig::new().init(),
        );
        let gradients = GradientsParams::from_grads(straight(&model, &[0]).backward(), &model);
        let model = adam.step(0.1, model, gradients);
        Trainer::new(it, model, adam, config(Shard::Full)).map(drop)
    });
    assert_says(used, "needs a new optimizer");
}

#[test]
fn ranks_with_different_models_or_modes() {
    on_threads(2, |it| {
        assert_says(
            trainer(&it, 2 + it.rank(), config(Shard::Full)),
            "`2.weight`",
        )
    });
    on_threads(2, |it| {
        assert_says(
            trainer(&it, 2, config(super::SHARDED[it.rank()])),
            "Optimizer",
        )
    });
    on_threads(2, |it| {
        let mut model = layers(1, 0, &it.device().autodiff());
        model[0].weight = model[0].weight.clone().set_require_grad(it.rank() == 0);
        let trainer = Trainer::new(&it, model, SgdConfig::new().init(), config(Shard::Full));
        assert_says(trainer, "rank 1 has the frozen `0.weight`");
    });
}

#[test]
fn a_weight_that_one_rank_reads_around_val_is_right_or_is_named() {
    let reads: [fn(&Layers, Tensor<2>) -> Tensor<2>; 2] = [
        |model, x| x.matmul(model[1].weight.base()),
        |model, x| x.matmul(model[1].weight.clone().map(|it| it * 2.0).val()),
    ];
    for (read, is_frozen) in reads.into_iter().flat_map(|it| [(it, false), (it, true)]) {
        let mut case = Case::new(
            |seed, _, device| layers(2, seed, device),
            move |model: &Layers, items| {
                let output = |&item: &usize| {
                    let x = through(model, [0], inputs(model, &[item]));
                    if rank_of(item) == 1 {
                        read(model, x)
                    } else {
                        through(model, [1], x)
                    }
                };
                loss(Tensor::cat(items.iter().map(output).collect(), 0))
            },
        );
        if is_frozen {
            case.modify = |_| Some(|it| vec![it[0].clone(), it[1].clone().freeze()]);
        }
        case.check_on(2, Shard::Optimizer);
        let errors = case.on_ranks(2, Shard::Full).unwrap_err();
        assert_eq!(
            errors.matches("`1.weight` is sharded").count(),
            2,
            "{errors}"
        );
    }
}

/// No gradient comes back from these reads, and a comparison swallows NaN.
#[test]
fn a_read_around_val_that_leaves_no_trace_in_the_loss_is_named() {
    let reads: [fn(Tensor<2>) -> Tensor<2>; 3] = [
        |weight| weight.greater_elem(0.0).float(),
        |weight| weight.detach(),
        |weight| weight.ones_like() * numbers(weight)[0].max(1.0),
    ];
    for read in reads {
        let forward =
            move |it: &Layers, ()| loss(inputs(it, &[0]).matmul(read(it[0].weight.base())));
        let new = |group: &ProcessGroup| trainer(group, 1, config(Shard::Full)).unwrap();
        on_threads(1, move |group| {
            let result = new(&group).step(0.1, [Batch::new((), 1.0)], forward);
            assert_says(result, "`0.weight` is sharded");
        });
        on_threads(1, move |group| {
            assert_says(new(&group).evaluate([()], forward), "`0.weight` is sharded");
        });
    }
}

#[test]
fn a_second_backward_is_refused_and_the_advice_works() {
    /// One step up the gradient of the input, through `model`.
    fn attack(model: &Layers, x: Tensor<2>) -> Tensor<2> {
        let x = x.require_grad();
        let gradients = loss(through(model, 0..2, x.clone())).backward();
        x.clone().detach() + Tensor::from_inner(x.grad(&gradients).unwrap())
    }
    let defended = |probe: fn(&Layers) -> Layers, has_biases: bool| {
        let build = move |seed, _: &ProcessGroup, device: &Device| {
            let mut model = layers(2, seed, device);
            (model.iter_mut()).for_each(|it| it.bias = it.bias.take().filter(|_| has_biases));
            model
        };
        Case::new(build, move |model: &Layers, items| {
            let each = |&item: &usize| attack(&probe(model), inputs(model, &[item]));
            let x = Tensor::cat(items.iter().map(each).collect(), 0);
            loss(through(model, 0..2, x.set_require_grad(false)))
        })
    };
    for shard in super::SHARDED {
        for has_biases in [false, true] {
            assert_says(
                defended(Layers::clone, has_biases).on_ranks(2, shard),
                "one `backward()`",
            );
        }
        defended(|it| it.clone().no_grad(), true).check_on(2, shard);
    }
}

#[test]
fn a_model_without_autodiff_is_named() {
    on_threads(1, |group| {
        let (model, sgd) = (layers(1, 0, &group.device()), SgdConfig::new().init());
        let step = |mut it: Trainer<Layers>| {
            it.step(0.1, [Batch::new((), 1.0)], |it, ()| straight(it, &[0]))
        };
        assert_says(
            Trainer::new(&group, model, sgd, config(Shard::Full)).and_then(step),
            "autodiff",
        );
    });
}

#[test]
fn nothing_is_made_of_a_stand_in() {
    let changes: [fn(&mut Layers); 5] = [
        |it| it[0].weight = it[0].weight.clone().to_device(&it[0].weight.device()),
        |it| it.push(it[0].clone()),
        |it| {
            it[0].bias = Some(Param::from_tensor(
                it[0].weight.valid().val().sum_dim(0).flatten(0, 1),
            ))
        },
        |it| {
            it[0].bias = Some(Param::from_tensor(
                it[0]
                    .weight
                    .val()
                    .greater_elem(0.0)
                    .float()
                    .sum_dim(0)
                    .flatten(0, 1),
            ))
        },
        |it| {
            let weight = Param::from_tensor(it[0].weight.val().detach());
            it.push(Linear { weight, bias: None });
        },
    ];
    for change in changes {
        on_threads(1, move |group| {
            let mut trainer = trainer(&group, 1, config(Shard::Optimizer)).unwrap();
            let before = trainer.digest().unwrap();
            let result = trainer.modify(|mut it| {
                change(&mut it);
                Ok::<_, String>(it)
            });
            assert_says(result, ".weight` is ");
            assert_eq!(trainer.digest().unwrap(), before);
        });
    }
}

#[test]
fn a_mapper_inside_a_closure_is_never_ignored() {
    on_threads(1, |group| {
        let mut trainer = trainer(&group, 1, config(Shard::Full)).unwrap();
        let doubled =
            |model: &Layers, ()| numbers(Module::map(model.clone(), &mut Doubler)[0].weight.val());
        assert_says(trainer.evaluate([()], doubled), "`0.weight` is sharded");
    });
}

#[test]
fn a_stand_in_cannot_be_mapped_saved_or_taken_along() {
    on_threads(1, |group| {
        let mut trainer = trainer(&group, 1, config(Shard::Full)).unwrap();
        let panic_of = |call: &mut dyn FnMut()| {
            let panic = catch_unwind(AssertUnwindSafe(call)).unwrap_err();
            Err::<(), _>(*panic.downcast::<String>().unwrap())
        };
        let mut taken = None;
        let take = |model: &Layers, ()| straight(taken.insert(model.clone()), &[0]);
        trainer.step(0.1, [Batch::new((), 1.0)], take).unwrap();
        let taken = taken.unwrap();
        assert_says(
            panic_of(&mut || drop(taken[0].weight.val())),
            "`Trainer::gather`",
        );
        assert_says(
            panic_of(&mut || drop(taken.clone().into_record())),
            "`Trainer::export`",
        );
        assert!(numbers(taken[0].weight.base()).iter().all(|it| it.is_nan()));

        let before = trainer.digest().unwrap();
        assert_says(
            trainer.modify(|it| Ok::<_, String>(it.map(&mut Doubler))),
            "`0.weight` is sharded",
        );
        assert_eq!(trainer.digest().unwrap(), before);
    });
}
