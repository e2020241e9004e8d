//! Parameters with more than one use.

use burn::nn::{Embedding, EmbeddingConfig, Lstm, LstmConfig};
use burn::prelude::*;
use burn_ddp::{Ddp, DdpConfig};

use crate::at_each_size;
use crate::case::Case;
use crate::common::{rows, seeded};
use crate::hooks::record_buckets;
use crate::layers::{Layers, WIDTH, backward, inputs, layers, straight, through};

#[test]
fn an_embedding_that_is_also_the_head() {
    type Model = (Embedding, Layers);
    let build = |seed, device: &Device| {
        let embedding = EmbeddingConfig::new(7, WIDTH).init(device);
        (seeded(embedding, seed), layers(2, seed, device))
    };
    let body = |model: &Model, items: &[usize]| {
        let (embedding, layers) = model;
        let tokens = Vec::from_iter(items.iter().map(|item| (item % 7) as i32));
        let tokens = TensorData::new(tokens, [items.len(), 1]);
        let x = embedding.forward(Tensor::from_data(tokens, &embedding.weight.device()));
        let x = through(layers, 0..2, x.flatten(1, 2));
        backward(model, x.matmul(embedding.weight.val().transpose()))
    };
    let mut case = Case::new(build, body);
    case.config = DdpConfig::new().with_bucket_bytes(1);
    case.check();
}

fn with_a_clone(seed: u64, device: &Device) -> Layers {
    let mut model = layers(2, seed, device);
    model.push(model[0].clone());
    model
}

#[test]
fn a_layer_that_is_in_the_model_twice() {
    // Burn's optimizers update only the first of two clones, so models tie them again.
    let mut case = Case::new(with_a_clone, straight);
    case.check();
    case.before_step = |mut model, _| {
        model[2] = model[0].clone();
        model
    };
    case.check();
}

#[test]
fn a_tied_parameter_is_sent_once() {
    at_each_size(|group| {
        let model = with_a_clone(0, &group.device().autodiff());
        let (mut ddp, mut model) = Ddp::new(&group, model, DdpConfig::new()).unwrap();
        let buckets = record_buckets(&mut ddp);
        ddp.step(&mut model, |model| straight(model, &[1])).unwrap();
        let sent = buckets.try_iter().map(|bucket| bucket.params().len());
        assert_eq!(sent.sum::<usize>(), 4);
    });
}

#[test]
fn a_layer_used_a_different_number_of_times_for_each_item() {
    let body = |model: &Layers, items: &[usize]| {
        crate::layers::routed(model, items, |item| {
            [vec![0; 1 + item % 13], vec![1]].concat()
        })
    };
    Case::new(|seed, device| layers(2, seed, device), body).check();
}

#[test]
fn an_lstm() {
    let build = |seed, device: &Device| seeded(LstmConfig::new(2, 3, true).init(device), seed);
    let body = |model: &Lstm, items: &[usize]| {
        let x = rows(items, 10, &model.devices()[0]).reshape([items.len(), 5, 2]);
        backward(model, model.forward(x, None).0.flatten(1, 2))
    };
    Case::new(build, body).check();
}

#[test]
fn a_parameter_that_is_also_used_without_val() {
    let body = |model: &Layers, items: &[usize]| {
        let x = through(model, 0..3, inputs(model, items));
        backward(
            model,
            x.matmul(model[2].weight.base())
                .matmul(model[0].weight.base()),
        )
    };
    Case::new(|seed, device| layers(3, seed, device), body).check();
}
