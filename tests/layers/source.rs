//! Reads the crate's source far enough to tell what each file imports.

use std::fs;
use std::path::Path;

/// The names from the crate root down.
pub type Name = Vec<String>;

/// One file, less its comments and its tests.
pub struct File {
    pub module: Name,
    pub code: Vec<String>,
    /// What it names outside itself, but for what it only passes on.
    pub imports: Vec<Name>,
    /// What it passes on with `pub use`.
    pub exports: Vec<Name>,
}

impl File {
    pub fn new(module: Name, source: &str) -> Self {
        let code = without_test_code(&tokens(source)).0;
        let children = code.windows(3).filter(|w| w[0] == "mod" && w[2] == ";").map(|w| w[1]);
        let children: Vec<_> = children.collect();
        let (mut imports, mut exports, mut inner_ends) = (Vec::new(), Vec::new(), Vec::new());
        for at in 0..code.len() {
            let rest = &code[at..];
            inner_ends.retain(|&end| end > at);
            if let ["mod", _, "{", ..] = rest {
                inner_ends.push(at + length_to(rest, &["}"]));
            }
            let supers = rest.chunks(2).take_while(|pair| *pair == ["super", "::"]).count();
            let (from, path) = match rest {
                _ if matches!(code[..at], [.., "::"] | [.., "(", "in"]) => continue,
                ["crate", "::", path @ ..] => (&module[..0], path),
                [child, "::", ..] if children.contains(child) => (&module[..], rest),
                _ if supers > inner_ends.len() => {
                    (&module[..module.len() + inner_ends.len() - supers], &rest[2 * supers..])
                }
                _ => continue,
            };
            let is_export = matches!(code[..at], [.., "pub" | ")", "use"]);
            flatten(from.to_vec(), path, if is_export { &mut exports } else { &mut imports });
        }
        Self { module, code: code.into_iter().map(str::to_owned).collect(), imports, exports }
    }

    /// The names that follow any of these keywords.
    pub fn named_after<'a>(&'a self, keywords: &'a [&str]) -> impl Iterator<Item = &'a String> {
        self.code.windows(2).filter(|pair| keywords.contains(&&*pair[0])).map(|pair| &pair[1])
    }
}

/// Adds each name of the path or the list of paths that starts here.
fn flatten(mut name: Name, path: &[&str], found: &mut Vec<Name>) {
    match path {
        ["{", list @ ..] => {
            let mut list = &list[..length_to(list, &[])];
            while !list.is_empty() {
                flatten(name.clone(), list, found);
                list = &list[length_to(list, &[","])..];
            }
        }
        [word, rest @ ..] => {
            name.extend((*word != "self").then(|| word.to_string()));
            match rest {
                ["::", rest @ ..] => flatten(name, rest, found),
                _ => found.push(name),
            }
        }
        [] => {}
    }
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

/// Every source file outside test code.
pub fn files(folder: &Path, parent: &[String], found: &mut Vec<File>) {
    let owners = [folder.join("mod.rs"), folder.join("lib.rs"), folder.with_extension("rs")];
    let owner: String = owners.iter().filter_map(|file| fs::read_to_string(file).ok()).collect();
    let test_modules = without_test_code(&tokens(&owner)).1;
    for entry in fs::read_dir(folder).unwrap() {
        let path = entry.unwrap().path();
        let name = path.file_stem().unwrap().to_str().unwrap();
        if test_modules.contains(&name) || name == "testkit" {
            continue;
        }
        let mut module = parent.to_vec();
        module.extend((!["mod", "lib"].contains(&name)).then(|| name.to_owned()));
        if path.is_dir() {
            files(&path, &module, found);
        } else if path.extension().is_some_and(|extension| extension == "rs") {
            found.push(File::new(module, &fs::read_to_string(&path).unwrap()));
        }
    }
}
