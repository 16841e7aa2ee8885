//! The crate's structure: imports point downward, and only `sys` talks to the system.

use std::collections::HashSet;
use std::fs;
use std::path::{Path, PathBuf};

/// From the bottom up. Any other top-level module belongs to the API, just below the bindings.
const LAYERS: [&[&str]; 6] = [
    &["sync", "sys", "config", "error"],
    &["memory", "wire", "topology"],
    &["gpu", "reduce"],
    &["transport"],
    &["driver"],
    &["poller", "control"],
];
const BINDINGS: [&str; 3] = ["bin", "capi", "python"];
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

/// Splits source into words, `::`, string literals and single marks, and drops its comments.
fn tokens(mut rest: &str) -> Vec<&str> {
    let is_word = |c: char| c.is_alphanumeric() || c == '_';
    let through = |text: &str, from: usize, end: &str| {
        text[from..].find(end).map_or(text.len(), |at| from + at + end.len())
    };
    let mut tokens = Vec::new();
    while let Some(first) = rest.chars().next() {
        let word = rest.find(|c| !is_word(c)).unwrap_or(rest.len());
        let hashes = rest[word..].len() - rest[word..].trim_start_matches('#').len();
        let len = match first {
            '/' if rest.starts_with("//") => through(rest, 2, "\n"),
            '/' if rest.starts_with("/*") => through(rest, 2, "*/"),
            ':' if rest.starts_with("::") => 2,
            '\'' if rest.starts_with("'\\") => through(rest, 3, "'"),
            '\'' if rest.chars().nth(2) == Some('\'') => through(rest, 1, "'"),
            '"' => {
                let mut escaped = false;
                let end = rest[1..].find(|c| {
                    let closes = c == '"' && !escaped;
                    escaped = c == '\\' && !escaped;
                    closes
                });
                end.expect("a string has an end") + 2
            }
            _ if ["r", "br", "cr"].contains(&&rest[..word])
                && rest[word + hashes..].starts_with('"') =>
            {
                through(rest, word + hashes + 1, &format!("\"{}", "#".repeat(hashes)))
            }
            _ => word.max(first.len_utf8()),
        };
        let (token, after) = rest.split_at(len);
        if !first.is_whitespace() && !token.starts_with("//") && !token.starts_with("/*") {
            tokens.push(token);
        }
        rest = after;
    }
    tokens
}

/// The length up to the first of `ends` that lies outside all brackets, that one included.
fn length_to(tokens: &[&str], ends: &[&str]) -> usize {
    let mut depth = 0;
    for (at, token) in tokens.iter().enumerate() {
        depth += i32::from(["(", "[", "{"].contains(token));
        depth -= i32::from([")", "]", "}"].contains(token));
        if depth < 0 || (depth == 0 && ends.contains(token)) {
            return at + usize::from(depth == 0);
        }
    }
    tokens.len()
}

/// Drops the items that only tests build. Also returns the names of such modules.
fn without_test_code<'a>(mut rest: &[&'a str]) -> (Vec<&'a str>, Vec<&'a str>) {
    let (mut code, mut test_modules) = (Vec::new(), Vec::new());
    while let [first, after @ ..] = rest {
        let attribute = match rest {
            ["#", "[", "cfg", ..] => &rest[..length_to(rest, &["]"])],
            _ => &[],
        };
        let text = attribute.concat().replace("not(test)", "").replace("not(any(test", "");
        if text.contains("(test") || text.contains(",test") || text.contains("(feature=\"testkit") {
            let item = &rest[..length_to(rest, &[";", "}"])];
            if let [.., "mod", name, ";"] = item {
                test_modules.push(*name);
            }
            rest = &rest[item.len()..];
        } else {
            code.push(*first);
            rest = after;
        }
    }
    (code, test_modules)
}

/// The paths in a list in braces, or else the one path that starts here. Each runs on past its end.
fn branches<'a>(path: &'a [&'a str]) -> Vec<&'a [&'a str]> {
    let ["{", list @ ..] = path else { return vec![path] };
    let (mut list, mut found) = (&list[..length_to(list, &[])], Vec::new());
    while !list.is_empty() {
        found.push(list);
        list = &list[length_to(list, &[","])..];
    }
    found
}

/// The paths from the crate root that code uses, in a file `depth` modules below that root.
fn root_paths<'a>(code: &'a [&'a str], depth: usize) -> Vec<&'a [&'a str]> {
    let (mut paths, mut module_ends) = (Vec::new(), Vec::new());
    for at in 0..code.len() {
        let rest = &code[at..];
        module_ends.retain(|&end| end > at);
        if let ["mod", _, "{", ..] = rest {
            module_ends.push(at + length_to(rest, &["}"]));
        }
        let supers = rest.chunks(2).take_while(|pair| *pair == ["super", "::"]).count();
        let path = match rest {
            ["crate", "::", path @ ..] => path,
            _ if supers == depth + module_ends.len() => &rest[2 * supers..],
            _ => continue,
        };
        paths.extend(branches(path));
    }
    paths
}

/// What one file does wrong. `module` is its path below the crate root.
fn offences(module: &[String], source: &str, public: &HashSet<String>) -> Vec<String> {
    let top = module[0].as_str();
    let code = without_test_code(&tokens(source)).0;
    let mut found = Vec::new();
    for pair in code.windows(2) {
        match *pair {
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
    for path in root_paths(&code, module.len()).into_iter().filter(|_| top != "bin") {
        let name = path[0];
        let is_public = match path {
            [_, "::", within @ ..] if PUBLIC_MODULES.contains(&name) => {
                branches(within).iter().all(|item| public.contains(item[0]))
            }
            _ => public.contains(name),
        };
        if BINDINGS.contains(&top) && name != top && !is_public {
            found.push(format!("uses something of crate::{name} that is not public"));
        } else if layer(name) > layer(top) {
            found.push(format!("uses crate::{name}, which lies above {top}"));
        }
    }
    found.dedup();
    found
}

/// Every source file outside test code, with its module's path.
fn sources(folder: &Path, parent: &[String], found: &mut Vec<(Vec<String>, String)>) {
    let owners = [folder.join("mod.rs"), folder.join("lib.rs"), folder.with_extension("rs")];
    let owner: String = owners.iter().filter_map(|file| fs::read_to_string(file).ok()).collect();
    let test_modules = without_test_code(&tokens(&owner)).1;
    for entry in fs::read_dir(folder).unwrap() {
        let path = entry.unwrap().path();
        let name = path.file_stem().unwrap().to_str().unwrap();
        if test_modules.contains(&name) || ["lib", "testkit"].contains(&name) {
            continue;
        }
        let mut module = parent.to_vec();
        module.extend((name != "mod").then(|| name.to_owned()));
        if path.is_dir() {
            sources(&path, &module, found);
        } else if path.extension().is_some_and(|extension| extension == "rs") {
            found.push((module, fs::read_to_string(&path).unwrap()));
        }
    }
}

fn in_project(path: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join(path)
}

#[test]
fn every_module_keeps_to_its_layer() {
    let mut files = Vec::new();
    sources(&in_project("src"), &[], &mut files);
    assert!(files.iter().any(|(module, _)| module == &["sys"]), "the sources were not found");
    let mut public = HashSet::new();
    for (_, source) in &files {
        for window in tokens(source).windows(3) {
            if let ["pub", "struct" | "enum" | "fn" | "type" | "trait" | "const", name] = window {
                public.insert((*name).to_owned());
            }
        }
    }
    public.retain(|name| files.iter().all(|(module, _)| module[0] != *name));
    let mut all = Vec::new();
    for (module, source) in &files {
        let found = offences(module, source, &public);
        all.extend(found.iter().map(|offence| format!("{} {offence}", module.join("::"))));
    }
    assert!(all.is_empty(), "\n{}", all.join("\n"));
}

#[test]
fn the_check_sees_each_kind_of_offence() {
    let count = |module: &str, source: &str| {
        let module: Vec<_> = module.split("::").map(str::to_owned).collect();
        offences(&module, source, &HashSet::from(["Engine".to_owned()])).len()
    };
    assert_eq!(count("memory::pool", "use crate::driver::Driver;"), 1);
    assert_eq!(count("memory::pool", "use crate::{sys::{os, driver}, engine, gpu::Event};"), 2);
    assert_eq!(count("memory::pool", "fn f() { super::super::transport::open('\"') }"), 1);
    assert_eq!(count("memory::pool", "mod inner { use super::super::span; }"), 0);
    assert_eq!(count("driver", "fn f() { libc::getpid(); }"), 1);
    assert_eq!(count("sys::os", "use rustix::fs; // crate::driver"), 0);
    assert_eq!(count("wire", "#[cfg(test)] mod t { use crate::port; } use crate::peer;"), 1);
    assert_eq!(count("wire", "#[cfg(not(test))] use crate::port;"), 1);
    assert_eq!(count("capi", "use crate::{Engine, memory::Span, Settings};"), 2);
    assert_eq!(count("capi", "use crate::{gpu::Engine, config::{Engine, Settings}, gpu};"), 2);
    assert_eq!(count("bin::spinlane", "use spinlane::testkit;"), 1);
}

#[test]
fn no_async_runtime_is_in_the_dependency_tree() {
    let lock = fs::read_to_string(in_project("Cargo.lock")).unwrap();
    let has = |name: &str| lock.lines().any(|line| line == format!("name = \"{name}\""));
    assert!(has("spinlane"));
    assert_eq!(ASYNC_RUNTIMES.into_iter().find(|name| has(name)), None);
}
