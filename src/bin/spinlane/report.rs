//! What a command prints: its result, remarks and a progress bar.

use std::fmt::Display;
use std::io::{self, Write};
use std::time::Duration;

use hdrhistogram::Histogram;
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};
use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::failure::{Outcome, cannot};

/// The keys and values of a result, in the order in which they are printed.
#[derive(Default, Serialize, Deserialize)]
pub struct Report(Vec<(String, Value)>);

impl Report {
    /// Adds a key at the end, or changes it in its place.
    pub fn with(mut self, key: &str, value: impl Serialize) -> Self {
        let value = serde_json::to_value(value).unwrap_or_default();
        match self.0.iter_mut().find(|(known, _)| known == key) {
            Some((_, old)) => *old = value,
            None => self.0.push((key.to_owned(), value)),
        }
        self
    }

    /// Adds a measured number, cut to five significant digits.
    pub fn figure(self, key: &str, number: impl Into<Option<f64>>) -> Self {
        let round = |number: f64| format!("{number:.4e}").parse::<f64>().ok();
        self.with(key, number.into().and_then(round))
    }

    pub fn get(&self, key: &str) -> &Value {
        self.0.iter().find(|(known, _)| known == key).map_or(&Value::Null, |(_, value)| value)
    }

    pub fn is_verified(&self) -> bool {
        self.get("verified") == true
    }

    pub fn into_value(self) -> Value {
        self.0.into_iter().collect()
    }

    /// One line, with the keys in their order.
    pub fn json(&self) -> String {
        let member = |(key, value): &(String, Value)| format!("{}:{value}", Value::from(&**key));
        format!("{{{}}}", Vec::from_iter(self.0.iter().map(member)).join(","))
    }

    pub fn print(&self, json: bool) -> Outcome<()> {
        if json {
            return print(self.json());
        }
        let width = self.0.iter().map(|(key, _)| key.len()).max().unwrap_or(0).min(40);
        let row =
            |(key, value): &(String, Value)| printable(&format!("{key:width$}  {}", plain(value)));
        print(self.0.iter().map(row).collect::<Vec<_>>().join("\n"))
    }
}

fn plain(value: &Value) -> String {
    match value {
        Value::Null => "-".into(),
        Value::String(text) => text.clone(),
        Value::Object(map) if map.is_empty() => "-".into(),
        Value::Object(map) => {
            map.iter().map(|(key, value)| format!("{key} {value}")).collect::<Vec<_>>().join(", ")
        }
        other => other.to_string(),
    }
}

/// Takes the control characters out of text that may come from a peer.
pub fn printable(text: &str) -> String {
    text.replace(char::is_control, " ")
}

/// Writes lines to standard output. A reader that has gone is no failure.
pub fn print(text: impl Display) -> Outcome<()> {
    match writeln!(io::stdout().lock(), "{text}") {
        Err(error) if error.kind() == io::ErrorKind::BrokenPipe => Ok(()),
        result => result.map_err(cannot("write to standard output")),
    }
}

/// Writes a line to standard error, if that can be done.
pub fn remark(text: impl Display) {
    io::stderr().write_all(format!("{text}\n").as_bytes()).ok();
}

/// A bar on standard error, if that is a terminal. It has no thread and draws only when it is
/// advanced, so never inside a timed span.
pub fn progress(steps: u64) -> ProgressBar {
    let style = ProgressStyle::with_template("[{bar:40}] {pos}/{len}");
    let style = style.unwrap_or_else(|_| ProgressStyle::default_bar()).progress_chars("=> ");
    let bar = ProgressBar::new(steps).with_style(style).with_finish(ProgressFinish::AndClear);
    bar.tick();
    bar
}

/// Durations to three significant digits, up to an hour. Recording one allocates nothing.
pub struct Times(Histogram<u64>);

impl Times {
    pub fn new() -> Self {
        Self(Histogram::new_with_max(3_600_000_000_000, 3).expect("the bounds are constants"))
    }

    #[inline]
    pub fn record(&mut self, time: Duration) {
        self.0.saturating_record(time.as_nanos() as u64);
    }

    pub fn count(&self) -> u64 {
        self.0.len()
    }

    pub fn quantile_us(&self, quantile: f64) -> f64 {
        self.0.median_equivalent(self.0.value_at_quantile(quantile)) as f64 / 1e3
    }
}

/// The median of at least one number.
pub fn median(mut numbers: Vec<f64>) -> f64 {
    numbers.sort_by(f64::total_cmp);
    (numbers[(numbers.len() - 1) / 2] + numbers[numbers.len() / 2]) / 2.0
}

pub fn gb_per_s(bytes: u64, seconds: f64) -> f64 {
    bytes as f64 / seconds / 1e9
}
