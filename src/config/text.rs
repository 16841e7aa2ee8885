//! Values as people type and read them: sizes, durations, core lists, names and tables.

use std::{fmt, time::Duration};

use crate::error::{Error, ErrorKind, Result, Size};

/// A value, or why the text is none. The caller adds the text and where it came from.
pub(super) type Parsed<T> = std::result::Result<T, String>;

/// The most cores that Linux can be built for.
pub(super) const MAX_CORES: usize = 8192;
/// How much of a bad value an error repeats.
const QUOTE_CHARS: usize = 64;
const NANOS_PER_SECOND: u128 = 1_000_000_000;

/// Reads a number of bytes, such as `4096`, `4MiB`, `4 MB` or `1.5g`, in any letter case.
///
/// `KB`, `MB`, `GB` and `TB` are powers of 1000. `KiB` to `TiB`, and the bare letters `K` to `T`,
/// are powers of 1024.
///
/// # Errors
/// [`ErrorKind::Config`] if the text is no size, or the size does not fit 64 bits.
pub fn parse_size(text: &str) -> Result<u64> {
    read_as("a size", text, size)
}

/// Reads a list of cores as Linux prints it, such as `2-5,8`. Order and repeats stay.
///
/// A range may have a stride, as in `taskset`: `0-6:2` is 0, 2, 4 and 6.
///
/// # Errors
/// [`ErrorKind::Config`] if the text is no such list, is empty, or names more than 8192 cores.
pub fn parse_cores(text: &str) -> Result<Vec<usize>> {
    read_as("a list of cores", text, cores)
}

pub(super) fn read_as<T>(what: &str, text: &str, parse: fn(&str) -> Parsed<T>) -> Result<T> {
    parse(text).map_err(|why| {
        Error::new(ErrorKind::Config, format!("read {} as {what}", quote(text)), why)
    })
}

/// Quotes text for an error, cut short and with control characters escaped.
pub(super) fn quote(text: &str) -> String {
    let start: String = text.chars().take(QUOTE_CHARS).collect();
    format!("{start:?}{}", if start.len() < text.len() { "..." } else { "" })
}

/// The name that is fewest edits away from `word`.
pub(crate) fn nearest<'a>(word: &str, names: impl IntoIterator<Item = &'a str>) -> Option<&'a str> {
    let word: String = word.chars().take(QUOTE_CHARS).flat_map(char::to_lowercase).collect();
    names.into_iter().min_by_key(|name| {
        let name = name.to_lowercase();
        // A key given without its table or its unit is as near as a single slip.
        let part = word.len() > 2 && name.contains(&word);
        strsim::osa_distance(&word, &name).min(if part { 1 } else { usize::MAX })
    })
}

pub(super) fn choice<T: Copy>(text: &str, choices: &[(&str, T)]) -> Parsed<T> {
    let text = text.trim();
    if let Some(&(_, value)) = choices.iter().find(|(name, _)| name.eq_ignore_ascii_case(text)) {
        return Ok(value);
    }
    let names: Vec<_> = choices.iter().map(|&(name, _)| name).collect();
    let guess = nearest(text, names.iter().copied()).unwrap_or_default();
    Err(format!("it is not one of {}; the nearest is `{guess}`", names.join(", ")))
}

pub(super) fn flag(text: &str) -> Parsed<bool> {
    let yes = ["true", "yes", "on", "1"].map(|name| (name, true));
    let no = ["false", "no", "off", "0"].map(|name| (name, false));
    choice(text, &[yes, no].concat())
}

/// The items of a list, which commas or spaces separate.
pub(super) fn items(text: &str) -> impl Iterator<Item = &str> {
    text.split(|c: char| c == ',' || c.is_whitespace()).filter(|item| !item.is_empty())
}

/// A whole number, in decimal or with a prefix as in TOML.
pub(super) fn integer(text: &str) -> Parsed<u64> {
    let text = text.trim().replace('_', "").to_ascii_lowercase();
    let (digits, radix) = [("0x", 16), ("0o", 8), ("0b", 2)]
        .into_iter()
        .find_map(|(prefix, radix)| Some((text.strip_prefix(prefix)?, radix)))
        .unwrap_or((&text, 10));
    u64::from_str_radix(digits, radix).map_err(|error| match error.kind() {
        std::num::IntErrorKind::PosOverflow => too_large(),
        _ => "it is not a whole number of 0 or more".into(),
    })
}

fn too_large() -> String {
    "it is too large".into()
}

/// Splits a leading decimal number from the rest.
fn split_number(text: &str) -> Parsed<(&str, &str)> {
    let end = text.find(|c: char| !matches!(c, '0'..='9' | '.' | '_')).unwrap_or(text.len());
    let (number, rest) = text.split_at(end);
    if text.contains(',') {
        Err("a comma is ambiguous; write a point for a fraction, and nothing for thousands".into())
    } else if text.starts_with('-') {
        Err("it is negative".into())
    } else if !number.contains(|c: char| c.is_ascii_digit()) || number.matches('.').count() > 1 {
        Err("a number must come first, then its unit".into())
    } else {
        Ok((number, rest.trim_start()))
    }
}

/// Multiplies a decimal number by `unit` exactly. Also says whether nothing was rounded off.
fn scale(number: &str, unit: u128) -> Parsed<(u128, bool)> {
    let number = number.replace('_', "");
    let (whole, fraction) = number.split_once('.').unwrap_or((&number, ""));
    let digits: Option<u128> = format!("{whole}{fraction}").parse().ok();
    let divisor = u32::try_from(fraction.len()).ok().and_then(|places| 10u128.checked_pow(places));
    let (product, divisor) =
        digits.and_then(|digits| digits.checked_mul(unit)).zip(divisor).ok_or_else(too_large)?;
    Ok((product / divisor, product % divisor == 0))
}

pub(super) fn size(text: &str) -> Parsed<u64> {
    if let Ok(bytes) = integer(text) {
        return Ok(bytes);
    }
    let text = text.trim().to_lowercase();
    let (number, unit) = split_number(&text)?;
    let unit_bytes = match unit {
        "" | "b" | "byte" | "bytes" => Some(1),
        _ => ["k", "m", "g", "t"].into_iter().zip(1..).find_map(|(letter, power)| {
            match unit.strip_prefix(letter)? {
                "" | "i" | "ib" => Some(1024u128.pow(power)),
                "b" => Some(1000u128.pow(power)),
                _ => None,
            }
        }),
    };
    let unit_bytes = unit_bytes.ok_or("the units are B, KB, MB, GB, TB, KiB, MiB, GiB and TiB")?;
    if unit_bytes == 1 && number.split_once('.').is_some_and(|(_, places)| places.len() == 3) {
        return Err("a point before three digits is ambiguous; write the bytes without it".into());
    }
    match scale(number, unit_bytes)? {
        (bytes, false) if unit_bytes == 1 || bytes == 0 => {
            Err("it is no whole number of bytes".into())
        }
        (bytes, _) => u64::try_from(bytes).map_err(|_| too_large()),
    }
}

pub(super) fn duration(text: &str) -> Parsed<Duration> {
    let text = text.trim().to_lowercase();
    let (mut rest, mut nanos) = (text.as_str(), 0u128);
    loop {
        let (number, after) = split_number(rest)?;
        let (unit, after) =
            after.split_at(after.find(|c: char| !c.is_alphabetic()).unwrap_or(after.len()));
        let unit_nanos = match unit {
            "ns" | "nsec" | "nanosecond" | "nanoseconds" => 1,
            "us" | "\u{b5}s" | "\u{3bc}s" | "usec" | "microsecond" | "microseconds" => 1_000,
            "ms" | "msec" | "millisecond" | "milliseconds" => 1_000_000,
            "s" | "sec" | "secs" | "second" | "seconds" => NANOS_PER_SECOND,
            "m" | "min" | "mins" | "minute" | "minutes" => 60 * NANOS_PER_SECOND,
            "h" | "hr" | "hour" | "hours" => 3600 * NANOS_PER_SECOND,
            "d" | "day" | "days" => 86_400 * NANOS_PER_SECOND,
            "" if scale(number, 1)? == (0, true) => 0,
            _ => return Err("it needs one of the units ns, us, ms, s, m, h and d".into()),
        };
        nanos = nanos.checked_add(scale(number, unit_nanos)?.0).ok_or_else(too_large)?;
        rest = after.trim_start();
        if rest.is_empty() {
            let seconds = u64::try_from(nanos / NANOS_PER_SECOND).map_err(|_| too_large())?;
            return Ok(Duration::new(seconds, (nanos % NANOS_PER_SECOND) as u32));
        }
    }
}

pub(super) fn cores(text: &str) -> Parsed<Vec<usize>> {
    let shape = || "write cores as Linux prints them, such as 2-5,8".to_string();
    let number = |text: &str| text.parse::<usize>().map_err(|_| shape());
    let text = text.split(['-', '\u{2013}']).map(str::trim).collect::<Vec<_>>().join("-");
    let mut cores = Vec::new();
    for item in items(&text) {
        let (range, stride) = item.split_once(':').unwrap_or((item, "1"));
        let (first, last) = range.split_once('-').unwrap_or((item, item));
        let (first, last, stride) = (number(first)?, number(last)?, number(stride)?);
        if first > last {
            return Err(format!("the range {first}-{last} runs backwards"));
        }
        if stride == 0 {
            return Err(shape());
        }
        cores.extend((first..=last).step_by(stride).take(MAX_CORES + 1));
        if cores.len() > MAX_CORES {
            return Err(format!("it names more than {MAX_CORES} cores"));
        }
    }
    if cores.is_empty() { Err(shape()) } else { Ok(cores) }
}

/// A size that reads back as the same number of bytes.
pub(super) fn show_size(bytes: u64) -> String {
    let text = Size(bytes).to_string();
    if size(&text) == Ok(bytes) { text } else { format!("{bytes} B") }
}

/// A duration that reads back as the same time.
pub(super) fn show_duration(time: Duration) -> String {
    let nanos = time.as_nanos();
    let units = [("d", 86_400), ("h", 3600), ("s", 1)]
        .map(|(name, seconds)| (name, seconds * NANOS_PER_SECOND))
        .into_iter()
        .chain([("ms", 1_000_000), ("us", 1_000)]);
    let whole = units.into_iter().find(|&(_, unit)| nanos >= unit && nanos.is_multiple_of(unit));
    let (name, unit) = whole.unwrap_or((if nanos == 0 { "s" } else { "ns" }, 1));
    format!("{}{name}", nanos / unit)
}

/// Prints cores as Linux does: `2-5,8`.
pub(crate) struct CoreList<'a>(pub &'a [usize]);

impl fmt::Display for CoreList<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for (index, run) in self.0.chunk_by(|a, b| a.checked_add(1) == Some(*b)).enumerate() {
            write!(f, "{}{}", if index == 0 { "" } else { "," }, run[0])?;
            if let [_, .., last] = run {
                write!(f, "-{last}")?;
            }
        }
        Ok(())
    }
}

/// Prints rows in aligned columns, each row on a line of its own.
pub(crate) fn write_table(f: &mut fmt::Formatter<'_>, rows: &[Vec<String>]) -> fmt::Result {
    let width = |column: usize| {
        let padded = rows.iter().filter(|row| column + 1 < row.len());
        padded.map(|row| row[column].chars().count()).max().unwrap_or(0)
    };
    for row in rows {
        let cells = row.iter().enumerate().map(|(at, cell)| format!("{cell:0$}  ", width(at)));
        writeln!(f, "{}", cells.collect::<String>().trim_end())?;
    }
    Ok(())
}
