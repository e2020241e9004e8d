//! A seed that differs by rank is a habit from elsewhere, and would repeat and drop items.

use burn_ddp::{Ddp, DdpConfig, Error, Sampler};

use crate::common::models::{Classifier, Kind};
use crate::common::on_threads;

#[test]
fn samplers_that_differ_fail_the_first_step() {
    let errors = on_threads(3, |group| {
        let model = Classifier::new(Kind::Mlp, 0, &group.device().autodiff());
        let (mut ddp, mut model) = Ddp::new(&group, model, DdpConfig::new()).unwrap();
        let sampler = Sampler::shuffled(12, 2, (group.rank() / 2) as u64);
        let batch = sampler.epoch(&group, 0).next().unwrap();
        ddp.step_on(&mut model, batch, |model, items| model.backward(&items))
            .err()
    });
    for error in errors {
        assert!(
            matches!(&error, Some(Error::Mismatch(text)) if text.contains("rank 0 and rank 2")),
            "{error:?}"
        );
    }
}
