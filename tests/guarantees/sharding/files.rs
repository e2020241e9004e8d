//! Loading weights into a sharded model, and exporting it.

use burn::lr_scheduler::module_lr_scheduler::ModuleLrScheduler;
use burn::module::{Lora, ParamGroup};
use burn::optim::{GradientsParams, SgdConfig};
use burn::prelude::*;
use burn::store::{ModuleSnapshot, SafetensorsStore};
use burn_ddp::{Batch, ProcessGroup, Shard, Trainer, digest};
use tempfile::TempDir;

use super::models::in_columns;
use super::{MODES, config, straight};
use crate::case::TOLERANCE;
use crate::common::{assert_close, device, on_threads, seeded, unanimous, weights};
use crate::layers::{Layers, layers};

fn trainer(group: &ProcessGroup, model: Layers, shard: Shard) -> Trainer<Layers> {
    Trainer::new(group, model, SgdConfig::new().init(), config(shard)).unwrap()
}

#[test]
fn a_record_and_safetensors_load_in_every_mode() {
    let (folder, saved) = (TempDir::new().unwrap(), layers(3, 5, &device()));
    let (record, tensors) = (
        folder.path().join("it.bpk"),
        folder.path().join("it.safetensors"),
    );
    saved.clone().save_file(&record).unwrap();
    saved
        .save_into(&mut SafetensorsStore::from_file(&tensors))
        .unwrap();
    for (shard, is_record) in MODES.into_iter().flat_map(|it| [(it, false), (it, true)]) {
        let (record, tensors, expected) =
            (record.clone(), tensors.clone(), digest(&saved).unwrap());
        on_threads(2, move |group| {
            let mut trainer = trainer(&group, layers(3, 0, &group.device().autodiff()), shard);
            // So that every rank has copies that the load makes stale.
            trainer
                .evaluate([0], |it, item| straight(it, &[item]))
                .unwrap();
            let store = &mut SafetensorsStore::from_file(&tensors);
            match is_record {
                true => trainer.modify(|it| it.try_load_file(&record)),
                false => trainer.modify(|mut it| it.load_from(store).map(|_| it)),
            }
            .unwrap();
            assert_eq!(trainer.digest().unwrap(), expected);
            let loss = trainer.step(0.1, [Batch::new(0, 1.0)], |it, item| straight(it, &[item]));
            let plain = straight(&layers(3, 5, &group.device().autodiff()), &[0]);
            assert_eq!(loss.unwrap()[0].0.to_data(), plain.to_data());
            assert_ne!(trainer.digest().unwrap(), expected);
        });
    }
}

#[test]
fn only_what_comes_back_is_loaded_and_groups_by_id_still_match() {
    let load = |mut model: Layers, device: &Device| {
        let loaded = model
            .clone()
            .load_record(layers(2, 5, device).into_record());
        model[0] = loaded[0].clone();
        model
    };
    // It leaves the first layer as it is.
    let rate = |model: &Layers| {
        let group = ParamGroup::ids_from_module(model[0].clone());
        let mut rates = ModuleLrScheduler::from(0.1).with_group(group, 0.0);
        rates.step()
    };
    let model = load(layers(2, 0, &device()), &device());
    let gradients = GradientsParams::from_grads(straight(&model, &[0]).backward(), &model);
    let expected = weights(&SgdConfig::new().init().step(rate(&model), model, gradients));
    for shard in MODES {
        let actual = unanimous(on_threads(2, move |group| {
            let model = layers(2, 0, &group.device().autodiff());
            let (rate, mut trainer) = (rate(&model), trainer(&group, model, shard));
            (trainer.modify(|it| Ok::<_, String>(load(it, &group.device().autodiff())))).unwrap();
            (trainer.step(rate, [Batch::new((), 1.0)], |it, ()| straight(it, &[0]))).unwrap();
            weights(&trainer.gather().unwrap())
        }));
        assert_close(&actual, &expected, TOLERANCE);
    }
}

#[test]
fn the_record_of_a_tied_model_ties_nothing_in_silence() {
    for shard in MODES {
        on_threads(1, move |group| {
            let device = group.device().autodiff();
            let tied = vec![layers(1, 5, &device).remove(0); 2].into_record();
            let mut trainer = trainer(&group, layers(2, 0, &device), shard);
            let error = trainer.modify(|it| it.try_load_record(tied)).unwrap_err();
            assert!(error.to_string().contains("came back tied"), "{error}");
        });
    }
}

#[test]
fn ranks_that_load_different_weights_or_fail_to_are_all_told() {
    for (is_missing, words) in [
        (false, "`0.weight` differently"),
        (true, "rank 1: no such file"),
    ] {
        on_threads(2, move |group| {
            let mut trainer = trainer(
                &group,
                layers(2, 0, &group.device().autodiff()),
                Shard::Full,
            );
            let result = trainer.modify(|it| match (group.rank(), is_missing) {
                (0, _) => Ok(it.load_record(layers(2, 5, &group.device()).into_record())),
                (_, true) => Err("no such file"),
                (_, false) => Ok(it),
            });
            let error = result.unwrap_err().to_string();
            assert!(error.contains(words), "{error}");
        });
    }
}

#[test]
fn plain_burn_loads_an_export() {
    let builds: [fn(u64, &Device) -> Layers; 3] = [
        |seed, device| layers(12, seed, device),
        |seed, device| seeded(layers(2, seed, device).apply_lora(Lora::new(2, 1.0)), seed),
        |seed, device| vec![layers(1, seed, device).remove(0); 2],
    ];
    for (build, shard) in builds
        .into_iter()
        .flat_map(|it| MODES.map(|shard| (it, shard)))
    {
        let folder = TempDir::new().unwrap();
        let path = folder.path().join("model.bpk");
        let file = path.clone();
        let (expected, hash) = unanimous(on_threads(3, move |group| {
            let mut trainer = trainer(&group, build(0, &group.device().autodiff()), shard);
            let batch = Batch::new(group.rank(), 1.0);
            trainer
                .step(0.1, [batch], |it, item| straight(it, &[item]))
                .unwrap();
            // A file that cannot be written is an error on all, and leaves the group whole.
            let error = trainer.export(file.join("missing/model.bpk")).unwrap_err();
            assert!(error.to_string().contains("missing"), "{error}");
            trainer.export(&file).unwrap();
            (
                weights(&trainer.gather().unwrap()),
                trainer.digest().unwrap(),
            )
        }));
        let loaded = build(7, &device()).load_file(&path);
        assert_eq!(
            (weights(&loaded), digest(&loaded).unwrap()),
            (expected, hash)
        );
    }
}

#[test]
fn an_export_has_the_layout_of_burns_own_record() {
    let folder = TempDir::new().unwrap();
    let (ours, burns) = (
        folder.path().join("ours.bpk"),
        folder.path().join("burns.bpk"),
    );
    in_columns(0, &device()).save_file(&burns).unwrap();
    let file = ours.clone();
    on_threads(2, move |group| {
        let trainer = trainer(
            &group,
            in_columns(0, &group.device().autodiff()),
            Shard::Full,
        );
        trainer.export(&file).unwrap();
    });
    let tensors = |path| {
        let mut store = burn::store::BurnpackStore::from_file(path);
        let all = burn::store::ModuleStore::get_all_tensors(&mut store)
            .unwrap()
            .values();
        Vec::from_iter(all.map(|it| {
            (
                it.name.clone(),
                it.shape.clone(),
                it.to_bytes().unwrap().to_vec(),
            )
        }))
    };
    assert_eq!(tensors(ours), tensors(burns));
}
