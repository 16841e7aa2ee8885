//! The parsers of settings, for fuzzing. Nothing here opens a file.

use std::path::Path;

use super::assignment::Assignment;
use super::environment::Environment;
use super::merge::Merge;
use super::{file, text};

/// Reads a size and a duration, and then what they are shown as.
pub(crate) fn read_values(value: &str) {
    if let Ok(bytes) = text::size(value) {
        assert_eq!(text::size(&text::show_size(bytes)), Ok(bytes));
    }
    if let Ok(time) = text::duration(value) {
        assert_eq!(text::duration(&text::show_duration(time)), Ok(time));
    }
}

pub(crate) fn read_file(bytes: &[u8]) {
    if let Ok(Ok(assignments)) = file::decode(bytes).map(|text| file::parse(Path::new("f"), &text))
    {
        merge(&assignments);
    }
}

/// Each line is a variable without its prefix, `=`, and its value.
pub(crate) fn read_variables(lines: &str) {
    let variables = lines.lines().filter_map(|line| line.split_once('='));
    let variables =
        variables.map(|(name, value)| (format!("SPINLANE_{name}").into(), value.into()));
    if let Ok(environment) = Environment::read(variables) {
        merge(&environment.assignments);
    }
}

fn merge(assignments: &[Assignment]) {
    let mut merge = Merge::default();
    let mut harmless = assignments.iter().filter(|assignment| assignment.key.name != "secret_file");
    if harmless.all(|assignment| merge.apply(assignment).is_ok())
        && let Ok((_, configuration)) = merge.finish()
    {
        assert!(!configuration.to_string().is_empty());
    }
}
