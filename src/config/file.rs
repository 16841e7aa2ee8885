//! The TOML file. Files are stored data: whatever is accepted here must stay accepted.

use std::collections::HashSet;
use std::io::Read;
use std::path::Path;

use toml::Spanned;
use toml::de::{DeTable, DeValue};

use super::assignment::{Assignment, Origin};
use super::keys::{Key, Target};
use super::text::{self, Parsed, quote};
use crate::error::{Error, ErrorKind, Result};

const MAX_FILE_BYTES: usize = 256 << 10;
/// The format that this release reads, and that a file without `version` has.
const VERSION: u64 = 1;

pub(super) fn load(path: &Path) -> Result<Vec<Assignment>> {
    let text = read(path, MAX_FILE_BYTES).and_then(|bytes| decode(&bytes)).map_err(|why| {
        Error::new(ErrorKind::Config, format!("read the configuration {}", path.display()), why)
    })?;
    parse(path, &text)
}

/// Reads no further than the limit, so that an endless file is refused at once too.
pub(super) fn read(path: &Path, limit_bytes: usize) -> Parsed<Vec<u8>> {
    let mut bytes = Vec::new();
    std::fs::File::open(path)
        .and_then(|file| file.take(limit_bytes as u64 + 1).read_to_end(&mut bytes))
        .map_err(|error| error.to_string())?;
    if bytes.len() > limit_bytes {
        return Err(format!("the file is larger than {}", text::show_size(limit_bytes as u64)));
    }
    Ok(bytes)
}

/// Decodes UTF-8, or UTF-16 of either byte order, with or without a byte-order mark.
pub(super) fn decode(bytes: &[u8]) -> Parsed<String> {
    let unit: fn([u8; 2]) -> u16 = match bytes {
        [0xff, 0xfe, ..] | [1..=0x7f, 0, ..] => u16::from_le_bytes,
        [0xfe, 0xff, ..] | [0, 1..=0x7f, ..] => u16::from_be_bytes,
        // A comment in a legacy encoding does no harm. A value in one is refused later.
        _ => return Ok(String::from_utf8_lossy(bytes).trim_start_matches('\u{feff}').into()),
    };
    let (pairs, odd) = bytes.as_chunks();
    let units: Vec<_> = pairs.iter().map(|&pair| unit(pair)).collect();
    match String::from_utf16(&units) {
        Ok(text) if odd.is_empty() => Ok(text.trim_start_matches('\u{feff}').into()),
        _ => Err("it is neither UTF-8 nor UTF-16; save it as UTF-8".into()),
    }
}

pub(super) fn parse(path: &Path, text: &str) -> Result<Vec<Assignment>> {
    let mut text = text.replace("\r\n", "\n").replace('\r', "\n");
    if DeTable::parse(&text).is_err() {
        text = text.lines().map(|line| quote_bare_value(line) + "\n").collect();
    }
    let line_ends = text.match_indices('\n').map(|(at, _)| at).collect();
    let mut file = File { path, line_ends, seen: HashSet::new(), assignments: Vec::new() };
    // The parser's own display repeats the line, which may hold the secret.
    let root = DeTable::parse(&text).map_err(|error| {
        let origin = file.origin(error.span().map_or(0, |span| span.start));
        origin.error(format!("it is not valid TOML: {}", error.message()))
    })?;
    file.check_version(root.get_ref())?;
    file.table("", root.get_ref())?;
    Ok(file.assignments)
}

/// Puts in the quotes that people leave off `500ms`, `2-5,8` and `True`. A secret must have its
/// own, because a `#` in it would silently cut it short.
fn quote_bare_value(line: &str) -> String {
    let plain = |c: char| c.is_alphanumeric() || " \t_-.,:/+".contains(c);
    let code = line.split('#').next().unwrap_or(line);
    match code.split_once('=').map(|(key, value)| (key, value.trim())) {
        Some((key, value))
            if key.chars().chain(value.chars()).all(plain)
                && !value.is_empty()
                && !Key::find(key).is_some_and(Key::is_secret) =>
        {
            format!("{key}= '{value}'")
        }
        _ => line.to_owned(),
    }
}

type Value<'a> = Spanned<DeValue<'a>>;

struct File<'a> {
    path: &'a Path,
    line_ends: Vec<usize>,
    /// Keys that are already set. The parser misses repeats that differ in spelling.
    seen: HashSet<&'static str>,
    assignments: Vec<Assignment>,
}

impl File<'_> {
    fn origin(&self, offset: usize) -> Origin {
        let line = self.line_ends.partition_point(|&end| end < offset) + 1;
        Origin::File { path: self.path.to_owned(), line }
    }

    /// Comes first, since a later format's keys would give misleading errors.
    fn check_version(&self, root: &DeTable<'_>) -> Result<()> {
        for (name, value) in root.iter().filter(|(name, _)| is_version(name.get_ref())) {
            if scalar(value).and_then(|text| text::integer(&text)) != Ok(VERSION) {
                let cause = format!("this release reads only `version = {VERSION}`");
                let error = self.origin(name.span().start).error(cause);
                return Err(error.remedy("correct the line, or upgrade spinlane"));
            }
        }
        Ok(())
    }

    fn table(&mut self, prefix: &str, table: &DeTable<'_>) -> Result<()> {
        let mut entries: Vec<_> = table.iter().collect();
        entries.sort_by_key(|(name, _)| name.span().start);
        for (name, value) in entries {
            let origin = self.origin(name.span().start);
            let name = format!("{prefix}{}", name.get_ref());
            let key = Key::find(&name);
            let is_nic = key.is_some_and(|key| matches!(key.target, Target::Nic));
            match value.get_ref() {
                _ if is_version(&name) => {}
                DeValue::Table(table) if is_table(&name) => {
                    self.table(&format!("{}.", name.to_ascii_lowercase()), table)?;
                }
                DeValue::Table(table) if is_nic => self.nic(table, origin)?,
                DeValue::Array(list)
                    if is_nic && list.iter().any(|one| one.get_ref().is_table()) =>
                {
                    for one in list.iter() {
                        let origin = self.origin(one.span().start);
                        match one.get_ref() {
                            DeValue::Table(table) => self.nic(table, origin)?,
                            _ => return Err(origin.error("`nic` mixes tables and selectors")),
                        }
                    }
                }
                _ => self.assign(prefix, &name, value, origin)?,
            }
        }
        Ok(())
    }

    fn nic(&mut self, table: &DeTable<'_>, origin: Origin) -> Result<()> {
        let (first, outer) = (self.assignments.len(), std::mem::take(&mut self.seen));
        self.table("nic.", table)?;
        if !std::mem::replace(&mut self.seen, outer).contains("nic") {
            let error = origin.error("this [[nic]] table has no `select`");
            return Err(error.remedy("add one, such as select = \"auto\""));
        }
        self.assignments[first..].sort_by_key(|one| one.key.name);
        Ok(())
    }

    fn assign(
        &mut self,
        prefix: &str,
        name: &str,
        value: &Value<'_>,
        origin: Origin,
    ) -> Result<()> {
        let Some(key) = Key::find(name) else {
            return Err(match Key::find(&name[prefix.len()..]) {
                Some(key) => {
                    let table = prefix.trim_end_matches('.');
                    let cause = format!("`{}` does not belong in the `{table}` table", key.name);
                    origin.error(cause).remedy("keys of the engine go above the first table")
                }
                None if is_table(name) => {
                    origin.error(format!("`{name}` is one table")).remedy(format!("write [{name}]"))
                }
                None => origin.error(Key::unknown(name)),
            });
        };
        if !self.seen.insert(key.name) {
            return Err(origin.error(format!("{} is set twice", quote(name))));
        }
        let text = match value.get_ref() {
            DeValue::String(_) => scalar(value),
            _ if key.is_secret() => Err("it must be in quotes".into()),
            DeValue::Array(list) => {
                list.iter().map(scalar).collect::<Parsed<Vec<_>>>().map(|items| items.join(","))
            }
            _ => scalar(value),
        };
        let text =
            text.map_err(|why| origin.error(format!("`{}` is not valid: {why}", key.name)))?;
        self.assignments.push(Assignment { key, value: text.into(), origin });
        Ok(())
    }
}

fn is_table(name: &str) -> bool {
    ["gpu", "verbs"].iter().any(|table| name.eq_ignore_ascii_case(table))
}

fn is_version(name: &str) -> bool {
    name.eq_ignore_ascii_case("version")
}

fn scalar(value: &Value<'_>) -> Parsed<String> {
    match value.get_ref() {
        DeValue::String(text) if text.contains(char::REPLACEMENT_CHARACTER) => {
            Err("it is not UTF-8; save the file as UTF-8".into())
        }
        DeValue::String(text) => Ok(text.to_string()),
        DeValue::Integer(number) => Ok(number.to_string()),
        DeValue::Float(number) => Ok(number.to_string()),
        DeValue::Boolean(flag) => Ok(flag.to_string()),
        _ => Err("it must be text, a number, true or false".into()),
    }
}
