//! Checkpoints of custom loops and of the Learner. A resumed run is compared with an unbroken one.

#[path = "../common/mod.rs"]
mod common;

mod damage;
mod folders;
mod ids;
mod layouts;
mod loops;
mod memory;
mod models;
mod program;
mod sharded_memory;
mod stored;
#[cfg(target_os = "linux")]
mod strikes;
mod unbroken;

use std::fs;
use std::path::Path;

/// The names in `folder`, sorted.
fn names_in(folder: &Path) -> Vec<String> {
    let entries = fs::read_dir(folder).into_iter().flatten().flatten();
    let mut names = Vec::from_iter(entries.map(|it| it.file_name().into_string().unwrap()));
    names.sort();
    names
}

/// The names of the checkpoints in `folder`, which must hold no stray file.
#[track_caller]
fn checkpoints_in(folder: &Path) -> Vec<String> {
    let files = names_in(folder);
    let name = |file: &String| {
        Some(
            file.strip_prefix("ddp-")?
                .strip_suffix(".msgpack")?
                .to_owned(),
        )
    };
    let names = Vec::from_iter(files.iter().filter_map(name));
    for file in &files {
        let part_of = file.strip_suffix(".bpk").and_then(|it| it.split_once('-'));
        let is_part = part_of.is_some_and(|(_, name)| names.iter().any(|it| it == name));
        assert!(
            is_part || file.starts_with("ddp-") || file.starts_with("earlier-"),
            "{file} in {files:?}"
        );
    }
    names
}

fn copy_folder(from: &Path, to: &Path) {
    fs::create_dir_all(to).unwrap();
    for name in names_in(from) {
        match from.join(&name).is_dir() {
            true => copy_folder(&from.join(&name), &to.join(&name)),
            false => drop(fs::copy(from.join(&name), to.join(&name)).unwrap()),
        }
    }
}

#[track_caller]
fn assert_says(text: &str, words: &[&str]) {
    assert!(
        words.iter().all(|word| text.contains(word)),
        "{words:?} in: {text}"
    );
}
