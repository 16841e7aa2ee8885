//! The ports that a selector may pick, written as for `NCCL_IB_HCA`.

use std::fmt;

use super::text::{Parsed, items, quote};

/// The default lets every port through.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(crate) struct Filter {
    is_excluding: bool,
    /// Whether a name must match whole, and not only at its start.
    is_exact: bool,
    /// Each name, with its port if only one is meant.
    names: Vec<(String, Option<u8>)>,
}

impl Filter {
    pub(super) fn parse(text: &str) -> Parsed<Self> {
        let text = text.trim();
        if text.eq_ignore_ascii_case("all") {
            return Ok(Self::default());
        }
        let list = text.trim_start_matches(['^', '=']);
        let marks = &text[..text.len() - list.len()];
        let names = items(list).map(name_and_port).collect::<Parsed<Vec<_>>>()?;
        if names.is_empty() {
            return Err(format!("it names no device; {FORMS}"));
        }
        Ok(Self { is_excluding: marks.contains('^'), is_exact: marks.contains('='), names })
    }

    pub fn admits(&self, device: &str, port: u8) -> bool {
        let matches = |(name, only): &(String, Option<u8>)| {
            device.strip_prefix(name).is_some_and(|rest| rest.is_empty() || !self.is_exact)
                && only.is_none_or(|only| only == port)
        };
        self.names.is_empty() || self.names.iter().any(matches) != self.is_excluding
    }
}

const FORMS: &str = "write all, or a list such as mlx5, =mlx5_0:1,mlx5_3 or ^=mlx5_1";

/// What follows the port, which NCCL takes for a rail and a plane, is of no use here.
fn name_and_port(item: &str) -> Parsed<(String, Option<u8>)> {
    let mut fields = item.split(':');
    let name = fields.next().unwrap_or_default();
    let port = fields.next().filter(|port| !port.is_empty()).map(str::parse).transpose();
    let is_plain = name.chars().all(|c| c.is_ascii_alphanumeric() || "_-.".contains(c));
    match port {
        Ok(port) if is_plain && !name.is_empty() => Ok((name.to_owned(), port)),
        _ => Err(format!("{} is no NAME or NAME:PORT; {FORMS}", quote(item))),
    }
}

impl fmt::Display for Filter {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.names.is_empty() {
            return f.write_str("all");
        }
        let item = |(name, port): &(String, Option<u8>)| match port {
            Some(port) => format!("{name}:{port}"),
            None => name.clone(),
        };
        let mark = |is_set, mark| if is_set { mark } else { "" };
        let list = Vec::from_iter(self.names.iter().map(item)).join(",");
        write!(f, "{}{}{list}", mark(self.is_excluding, "^"), mark(self.is_exact, "="))
    }
}
