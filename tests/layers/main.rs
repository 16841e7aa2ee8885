//! The crate's structure: imports point downward and form no circle, only `sys` talks to the
//! system, and in the core a type's methods lie in the file that has its fields.

mod source;

use std::collections::{BTreeMap, BTreeSet, HashSet};
use std::fs;
use std::path::{Path, PathBuf};

use source::{File, Name};

/// From the bottom up. Any other top-level module belongs to the API, just below the bindings.
const LAYERS: [&[&str]; 10] = [
    &["sync", "sys", "config", "error"],
    &["memory", "wire", "topology"],
    &["gpu", "reduce"],
    &["transport"],
    &["shared"],
    &["op"],
    &["rail"],
    &["conn"],
    &["worker"],
    &["control"],
];
const CORE: [&str; 8] = ["port", "control", "worker", "conn", "rail", "op", "shared", "transport"];
/// Modules that still have an import circle, or a type whose methods lie in several files.
const TANGLED: &[&str] = &["gpu"];
const BINDINGS: [&str; 4] = ["bin", "capi", "nixl", "python"];
/// The bindings may use their public items, and no others.
const PUBLIC_MODULES: [&str; 4] = ["config", "gpu", "metrics", "topology"];
const SYSTEM_CRATES: [&str; 5] = ["libc", "rustix", "rdma_sys", "libloading", "cudarc"];
const ASYNC_RUNTIMES: [&str; 8] = [
    "tokio",
    "async-std",
    "smol",
    "async-executor",
    "async-io",
    "futures-executor",
    "glommio",
    "monoio",
];

fn layer(module: &str) -> usize {
    let above = LAYERS.len() + usize::from(BINDINGS.contains(&module));
    LAYERS.iter().position(|layer| layer.contains(&module)).unwrap_or(above)
}

fn is_tangled(module: &str) -> bool {
    TANGLED.iter().any(|tangled| module.starts_with(tangled))
}

fn in_project(path: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join(path)
}

fn files() -> Vec<File> {
    let mut files = Vec::new();
    source::files(&in_project("src"), &[], &mut files);
    assert!(files.iter().any(|file| file.module == ["sys"]), "the sources were not found");
    files
}

fn file(module: &str, source: &str) -> File {
    File::new(module.split("::").map(str::to_owned).collect(), source)
}

/// What one file does wrong. `public` has the names of the public API.
fn offences(file: &File, public: &HashSet<&str>) -> Vec<String> {
    let Some(top) = file.module.first().map(String::as_str) else { return Vec::new() };
    let mut found = Vec::new();
    for pair in file.code.windows(2) {
        match [&*pair[0], &*pair[1]] {
            [name, "::"] | ["use", name] if SYSTEM_CRATES.contains(&name) && top != "sys" => {
                found.push(format!("uses {name}, which only sys may"));
            }
            ["testkit", "::"] | ["::", "testkit"] | ["[", "path"] if BINDINGS.contains(&top) => {
                found.push("goes around the public API".to_owned());
            }
            _ => {}
        }
    }
    // The binary is a crate of its own, so the compiler holds it to the public API.
    for path in file.imports.iter().chain(&file.exports).filter(|_| top != "bin") {
        let (name, is_public) = match &path[..] {
            [name, item, ..] if PUBLIC_MODULES.contains(&&**name) => {
                (name, public.contains(&**item))
            }
            [name, ..] => (name, public.contains(&**name)),
            [] => continue,
        };
        if BINDINGS.contains(&top) && !BINDINGS.contains(&&**name) && !is_public {
            found.push(format!("uses something of crate::{name} that is not public"));
        } else if layer(name) > layer(top) {
            found.push(format!("uses crate::{name}, which lies above {top}"));
        }
    }
    let own: Vec<_> = file.named_after(&["struct", "enum"]).collect();
    for at in (0..file.code.len()).filter(|&at| file.code[at] == "impl" && CORE.contains(&top)) {
        let head = Vec::from_iter(file.code[at..].iter().take_while(|token| *token != "{"));
        let is_item = at == 0 || ["}", ";", "]"].contains(&&*file.code[at - 1]);
        let is_own = head.iter().any(|token| *token == "for" || own.contains(token));
        if is_item && !is_own && !is_tangled(&file.module.join("::")) {
            found.push(format!("has methods of another file's type: impl {}", head[1]));
        }
    }
    found.dedup();
    found
}

/// The module that defines what this names.
fn owner<'a>(files: &'a [File], name: &Name) -> &'a Name {
    let holders = files.iter().filter(|file| name.starts_with(&file.module));
    let file = holders.max_by_key(|file| file.module.len()).expect("the root holds everything");
    let item = name.get(file.module.len());
    match file.exports.iter().find(|export| export.last() == item && *export != name) {
        Some(export) => owner(files, export),
        None => &file.module,
    }
}

/// The imports that lie on a circle among the parts of some folder, of which its `mod.rs` is one.
fn circles(files: &[File]) -> Vec<String> {
    // By folder and importing part, the imported parts, each with an example.
    let mut edges = BTreeMap::<_, BTreeMap<_, String>>::new();
    for file in files.iter().filter(|file| file.module.first().is_some_and(|top| top != "bin")) {
        for name in &file.imports {
            let (from, to) = (&file.module, owner(files, name));
            let depth = from.iter().zip(to).take_while(|(a, b)| a == b).count();
            if from != to {
                let example = format!("{} imports {}", from.join("::"), name.join("::"));
                let parts = edges.entry((&from[..depth], from.get(depth))).or_default();
                parts.insert(to.get(depth), example);
            }
        }
    }
    let mut found = Vec::new();
    for (&(folder, from), parts) in &edges {
        for (&to, example) in parts {
            let (mut reached, mut next) = (BTreeSet::new(), vec![to]);
            while let Some(part) = next.pop() {
                let further = edges.get(&(folder, part)).into_iter().flat_map(BTreeMap::keys);
                next.extend(further.filter(|&&part| reached.insert(part)));
            }
            found.extend(reached.contains(&from).then(|| example.clone()));
        }
    }
    found
}

#[test]
fn every_module_keeps_to_its_layer() {
    let files = files();
    let mut public = HashSet::new();
    for window in files.iter().flat_map(|file| file.code.windows(3)) {
        let kinds = ["struct", "enum", "fn", "type", "trait", "const"];
        public.extend((window[0] == "pub" && kinds.contains(&&*window[1])).then_some(&*window[2]));
    }
    public.retain(|name| files.iter().all(|file| file.module != [*name]));
    let mut all = Vec::new();
    for file in &files {
        let found = offences(file, &public);
        all.extend(found.iter().map(|offence| format!("{} {offence}", file.module.join("::"))));
    }
    assert!(all.is_empty(), "\n{}", all.join("\n"));
}

#[test]
fn imports_form_no_circle() {
    let mut found = circles(&files());
    found.retain(|import| !is_tangled(import));
    assert!(found.is_empty(), "\n{}", found.join("\n"));
}

#[test]
fn the_check_sees_each_kind_of_offence() {
    let count = |module, source| offences(&file(module, source), &HashSet::from(["Engine"])).len();
    assert_eq!(count("memory::pool", "use crate::worker::Worker;"), 1);
    assert_eq!(count("memory::pool", "use crate::{sys::{os, worker}, engine, gpu::Event};"), 2);
    assert_eq!(count("memory::pool", "fn f() { super::super::transport::open('\"') }"), 1);
    assert_eq!(count("memory::pool", "mod inner { use super::super::span; }"), 0);
    assert_eq!(count("worker", "fn f() { libc::getpid(); }"), 1);
    assert_eq!(count("sys::os", "use rustix::fs; // crate::worker"), 0);
    assert_eq!(count("wire", "#[cfg(test)] mod t { use crate::port; } use crate::conn;"), 1);
    assert_eq!(count("wire", "#[cfg(not(test))] use crate::port;"), 1);
    assert_eq!(count("capi", "use crate::{Engine, memory::Span, Settings};"), 2);
    assert_eq!(count("capi", "use crate::{gpu::Engine, config::{Engine, Settings}, gpu};"), 2);
    assert_eq!(count("bin::spinlane", "use spinlane::testkit;"), 1);
    assert_eq!(count("conn::a", "struct A; impl A {} impl Drop for B {} fn f(_: impl C) {}"), 0);
    assert_eq!(count("conn::a", "use super::Conn; impl Conn {}"), 1);
}

#[test]
fn the_check_sees_circles_inside_a_folder() {
    let count = |parent: &str, a, b| {
        let parent = file("conn", &format!("mod a; mod b; {parent}"));
        circles(&[File::new(Vec::new(), ""), parent, file("conn::a", a), file("conn::b", b)]).len()
    };
    assert_eq!(count("use a::A;", "use super::b::B;", ""), 0);
    assert_eq!(count("", "use super::b::B;", "fn f(_: crate::conn::a::A) {}"), 2);
    assert_eq!(count("use a::A;", "use super::{Conn, b};", ""), 2);
    assert_eq!(count("pub(crate) use a::A; pub use b::B;", "use super::B;", ""), 0);
    assert_eq!(count("pub(crate) use a::A; pub use b::B;", "use super::B;", "use super::A;"), 2);
}

#[test]
fn no_async_runtime_is_in_the_dependency_tree() {
    let lock = fs::read_to_string(in_project("Cargo.lock")).unwrap();
    let has = |name: &str| lock.lines().any(|line| line == format!("name = \"{name}\""));
    assert!(has("spinlane"));
    assert_eq!(ASYNC_RUNTIMES.into_iter().find(|name| has(name)), None);
}
