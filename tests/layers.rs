//! The layers of burn-ddp: a top-level module uses only those below it in the diagram of
//! `docs/architecture.md`, so there is no cycle. Only `tape` reaches into Burn's autodiff.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::Path;

use proc_macro2::{Delimiter, TokenStream, TokenTree};

/// Source files, by their path below `src`.
type Sources = BTreeMap<String, String>;

/// Words, punctuation marks and brackets. Comments and literals are left out.
fn words(source: &str) -> Vec<String> {
    fn flatten(stream: TokenStream) -> Vec<String> {
        let each = |token| match token {
            TokenTree::Group(group) => {
                let [open, close] = match group.delimiter() {
                    Delimiter::Brace => ["{", "}"],
                    _ => ["(", ")"],
                };
                [
                    vec![open.into()],
                    flatten(group.stream()),
                    vec![close.into()],
                ]
                .concat()
            }
            TokenTree::Literal(_) => Vec::new(),
            other => vec![other.to_string()],
        };
        stream.into_iter().flat_map(each).collect()
    }
    flatten(source.parse().unwrap())
}

fn starts_with(words: &[String], start: &str) -> bool {
    start
        .split(' ')
        .enumerate()
        .all(|(at, word)| words.get(at).is_some_and(|it| it == word))
}

/// What lies inside the braces that `words` start with, each with its depth below them.
fn inside_braces(words: &[String]) -> Vec<(usize, &[String])> {
    let (mut depth, mut inside) = (0, Vec::new());
    for at in 1..words.len() {
        match words[at].as_str() {
            "}" if depth == 0 => break,
            "}" => depth -= 1,
            "{" => depth += 1,
            _ => inside.push((depth, &words[at - 1..])),
        }
    }
    inside
}

/// The first name of each path in the tree that `words` start with, such as `{a::b, c}`.
fn first_names(words: &[String]) -> Vec<&str> {
    if words[0] != "{" {
        return vec![&words[0]];
    }
    let starts = inside_braces(words).into_iter();
    let starts = starts.filter(|(depth, it)| *depth == 0 && (it[0] == "{" || it[0] == ","));
    starts.map(|(_, it)| it[1].as_str()).collect()
}

/// The names that a file, `depth` modules below the crate's root, takes from that root.
fn names_from_root(words: &[String], depth: usize) -> Vec<&str> {
    let (mut names, mut braces_are_modules) = (Vec::new(), Vec::new());
    for at in 0..words.len() {
        match words[at].as_str() {
            "{" => braces_are_modules.push(at >= 2 && words[at - 2] == "mod"),
            "}" => drop(braces_are_modules.pop()),
            _ => {}
        }
        assert!(!starts_with(&words[at..], "crate as"), "cannot follow it");
        let depth = depth + braces_are_modules.iter().filter(|it| **it).count();
        for root in [
            "crate : :".into(),
            "burn_ddp : :".into(),
            vec!["super : :"; depth].join(" "),
        ] {
            if starts_with(&words[at..], &root) {
                names.extend(first_names(&words[at + root.split(' ').count()..]));
            }
        }
    }
    names
}

/// The modules of the diagram, lowest first.
fn layers() -> Vec<&'static str> {
    let diagram = include_str!("../docs/architecture.md")
        .split("```")
        .nth(1)
        .unwrap();
    let rows = diagram
        .lines()
        .skip(1)
        .filter_map(|row| row.split(' ').next());
    Vec::from_iter(rows).into_iter().rev().collect()
}

fn top_module(path: &str) -> &str {
    path.split(['/', '.']).next().unwrap()
}

/// Each use of a higher module, as `path uses module`.
fn upward_uses(sources: &Sources) -> BTreeSet<String> {
    let mut files: BTreeMap<&str, Vec<String>> = sources
        .iter()
        .map(|(path, text)| (path.as_str(), words(text)))
        .collect();
    let lib = files.remove("lib.rs").unwrap();
    let declarations = lib.windows(2).filter(|pair| pair[0] == "mod");
    let declared: BTreeSet<&str> = declarations.map(|pair| pair[1].as_str()).collect();
    let order = layers();
    assert_eq!(declared, order.iter().copied().collect());
    let layer = |module: &str| order.iter().position(|it| *it == module);

    // The module behind each name in the root: its own, one that it re-exports, or another crate.
    let mut homes: BTreeMap<&str, &str> = order.iter().map(|it| (*it, *it)).collect();
    for statement in lib.split(|word| word == ";") {
        let path = statement
            .split(|word| word == "use")
            .nth(1)
            .unwrap_or_default();
        if let Some(home) = path.first() {
            let is_ours = layer(home).is_some() || home.starts_with("burn_ddp_");
            assert!(
                is_ours && !path.contains(&"*".into()),
                "cannot follow {path:?}"
            );
            let names = path.iter().filter(|it| it.starts_with(char::is_alphabetic));
            homes.extend(names.map(|name| (name.as_str(), home.as_str())));
        }
    }

    // A method that a module adds to another's type is called with no path. Only `ProcessGroup`
    // may have such methods, which are then known by their names.
    let mut added_methods = BTreeMap::new();
    for (path, words) in &files {
        let module = top_module(path);
        let own = files
            .iter()
            .filter(|(other, _)| top_module(other) == module);
        let own = own.flat_map(|(_, words)| words.windows(2));
        let own_types = BTreeSet::from_iter(
            own.filter(|it| it[0] == "struct" || it[0] == "enum")
                .map(|it| &it[1]),
        );
        for (name, block) in inherent_impls(words).filter(|(name, _)| !own_types.contains(name)) {
            assert_eq!(name, "ProcessGroup", "{path} adds to another module's type");
            let methods = inside_braces(block)
                .into_iter()
                .filter(|(_, it)| it[0] == "fn");
            added_methods.extend(methods.map(|(_, it)| (it[1].as_str(), module)));
        }
    }

    let mut found = BTreeSet::new();
    for (path, words) in &files {
        let depth = path.trim_end_matches("/mod.rs").split('/').count();
        let home = |name| {
            homes
                .get(name)
                .unwrap_or_else(|| panic!("{path}: cannot follow {name}"))
        };
        let named = names_from_root(words, depth).into_iter().map(home);
        // The host group, which is called `peers`, has a `barrier` too.
        let calls = words
            .windows(3)
            .filter(|it| it[2] != "barrier" || it[0] == "group" || it[0] == "self");
        let called = calls.filter_map(|it| added_methods.get(it[2].as_str()));
        for module in named
            .chain(called)
            .filter(|it| layer(it) > layer(top_module(path)))
        {
            found.insert(format!("{path} uses {module}"));
        }
    }
    found
}

/// Each `impl` of no trait: the name of its type, and the words from its opening brace on.
fn inherent_impls(words: &[String]) -> impl Iterator<Item = (&String, &[String])> {
    let is_item = |&at: &usize| words[at] == "impl" && "{};)".contains(&words[at - 1]);
    (1..words.len()).filter(is_item).filter_map(|at| {
        let (mut angles, mut name) = (0, None);
        for (offset, word) in words[at..].iter().enumerate() {
            match word.as_str() {
                "<" => angles += 1,
                ">" => angles -= 1,
                "for" => return None,
                "{" => return Some((name?, &words[at + offset..])),
                _ if angles == 0 => name = Some(word),
                _ => {}
            }
        }
        None
    })
}

/// All but the folders of unit tests, which may use the whole crate.
fn burn_ddp_sources() -> Sources {
    let (mut sources, mut pending) = (Sources::new(), vec![String::new()]);
    let root = Path::new(env!("CARGO_MANIFEST_DIR")).join("burn-ddp/src");
    while let Some(folder) = pending.pop() {
        for entry in fs::read_dir(root.join(&folder))
            .unwrap()
            .map(Result::unwrap)
        {
            let path = format!("{folder}{}", entry.file_name().display());
            if path.ends_with(".rs") {
                sources.insert(path, fs::read_to_string(entry.path()).unwrap());
            } else if entry.path().is_dir() && entry.file_name() != "tests" {
                pending.push(path + "/");
            }
        }
    }
    sources
}

#[test]
fn each_module_uses_only_those_below_it() {
    assert_eq!(upward_uses(&burn_ddp_sources()), BTreeSet::new());
}

#[test]
fn a_use_of_a_higher_module_is_found_however_it_is_written() {
    for (path, line, module) in [
        ("comm/group.rs", "use crate::step::Step;", "step"),
        (
            "comm/group.rs",
            "use crate::{Error, telemetry::{Meter}};",
            "telemetry",
        ),
        ("comm/group.rs", "use crate::{Error, Ddp};", "ddp"),
        ("comm/group.rs", "use super::super::Sampler;", "data"),
        (
            "comm/mod.rs",
            "fn f() { println!(\"{}\", super::digest(m)); }",
            "params",
        ),
        (
            "support.rs",
            "mod inner { use super::super::tape; }",
            "tape",
        ),
        (
            "comm/queue.rs",
            "fn f() { group.broadcast_module(m, 0); }",
            "params",
        ),
        ("data/batch.rs", "fn f() { group.barrier(); }", "step"),
    ] {
        let mut sources = burn_ddp_sources();
        sources.get_mut(path).unwrap().push_str(line);
        let expected = BTreeSet::from([format!("{path} uses {module}")]);
        assert_eq!(upward_uses(&sources), expected, "{line}");
    }
}

#[test]
fn only_tape_reaches_into_autodiff() {
    let reaches_in = |text: &str| {
        let words = words(text);
        let mut places = (0..words.len()).map(|at| &words[at..]);
        places.any(|it| it[0] == "Autodiff" || starts_with(it, "autodiff : :"))
    };
    let sources = burn_ddp_sources();
    let files = sources.iter().filter(|(_, text)| reaches_in(text));
    let modules: BTreeSet<&str> = files.map(|(path, _)| top_module(path)).collect();
    assert_eq!(modules, BTreeSet::from(["tape"]));
}

#[test]
#[should_panic(expected = "elastic/mod.rs adds to another module's type")]
fn no_other_type_is_spread_over_modules() {
    let mut sources = burn_ddp_sources();
    let line = "impl<T> crate::Batch<T> { fn f() {} }";
    sources.get_mut("elastic/mod.rs").unwrap().push_str(line);
    upward_uses(&sources);
}
