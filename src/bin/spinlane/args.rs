//! The command line, and how its words are read.

use std::ffi::OsString;
use std::path::PathBuf;

use clap::{Args, Parser, Subcommand, ValueEnum};
use serde::{Deserialize, Serialize};
use spinlane::config::parse_size;

use crate::cache::{Load, Memory};

/// Moves KV caches, weights and small messages over RDMA, shared memory and TCP.
#[derive(Parser)]
#[command(name = "spinlane", version, propagate_version = true, args_override_self = true)]
#[command(after_help = "Exit status: 0 done and verified, 1 failed, 2 bad usage or configuration.")]
pub struct Arguments {
    #[command(subcommand)]
    pub command: Command,
    #[command(flatten)]
    pub options: Options,
}

#[derive(Subcommand)]
pub enum Command {
    /// Shows the devices, their distances, the allowed cores and the settings in force
    Info,
    /// Moves real bytes over every path of this machine, or between two, and says how to get a missing one
    Doctor(Doctor),
    /// Moves a cache in shuffled pages to a second process, and verifies it
    Demo(Demo),
    /// Measures one kind of work, and verifies its bytes
    #[command(subcommand)]
    Bench(Bench),
    #[command(hide = true)]
    PeerProcess,
}

#[derive(Args)]
pub struct Doctor {
    /// Writes the report to this file [default with --connect: spinlane-doctor.json]
    #[arg(long, value_name = "FILE")]
    pub output: Option<PathBuf>,
    /// The MiB of each transfer between two hosts [default: 16, or 0.5 if locked memory is scarce]
    #[arg(long = "total-mib", value_name = "N", value_parser = mebibytes)]
    pub total_bytes: Option<u64>,
}

#[derive(Args)]
pub struct Demo {
    /// The cache is this file
    #[arg(long, value_name = "FILE", conflicts_with = "total_bytes")]
    pub input: Option<PathBuf>,
    /// The receiving process writes what it got to this file
    #[arg(long, value_name = "FILE")]
    pub output: Option<PathBuf>,
    #[command(flatten)]
    pub load: Load,
}

#[derive(Clone, Copy, Subcommand)]
pub enum Bench {
    /// Half the round trip of a message
    Latency(Messages),
    /// Messages a second, one way
    Rate {
        #[command(flatten)]
        messages: Messages,
        /// Messages in flight [default: 128, or fewer to fit 2 MiB]
        #[arg(long, value_name = "N", value_parser = count)]
        window: Option<u64>,
    },
    /// A KV cache in randomly placed pages
    Kv {
        #[command(flatten)]
        load: Load,
        /// Whether the leading process writes or reads
        #[arg(long, value_enum, ignore_case = true, default_value = "write")]
        op: Op,
        /// Timed transfers, after one to warm up
        #[arg(long, value_name = "N", value_parser = count, default_value = "5")]
        runs: u64,
    },
    /// Small round trips under a saturating KV load
    Mixed {
        #[command(flatten)]
        load: Load,
        /// Transfers that make up the load
        #[arg(long, value_name = "N", value_parser = count, default_value = "20")]
        runs: u64,
    },
    /// A submission's way to a poller on another core, and back
    Handoff {
        /// Samples of each figure
        #[arg(long, value_name = "N", value_parser = count, default_value = "100000")]
        iters: u64,
    },
    /// Revocations in mid-transfer, each followed by a canary over the pages
    Abort {
        #[command(flatten)]
        load: Load,
        /// Revocations
        #[arg(long, visible_alias = "runs", value_name = "N", value_parser = count)]
        #[arg(default_value = "200")]
        iters: u64,
    },
}

#[derive(Clone, Copy, Args)]
pub struct Messages {
    /// The length of a message
    #[arg(long, value_name = "BYTES", value_parser = parse_size, default_value = "8")]
    pub size: u64,
    /// Timed messages [default: by size]
    #[arg(long, value_name = "N", value_parser = count)]
    pub iters: Option<u64>,
}

#[derive(Clone, Copy, PartialEq, ValueEnum, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Op {
    Write,
    Read,
}

#[derive(Clone, Args)]
#[command(next_help_heading = "Common options")]
pub struct Options {
    /// auto, verbs, shm or tcp [default: verbs if a device is named, else auto]
    #[arg(long, global = true, value_name = "NAME")]
    pub transport: Option<String>,
    /// thread or inline [default: thread]
    #[arg(long, global = true, value_name = "NAME")]
    pub drive: Option<String>,
    /// engine, caller, gpu or gpu:N [default: engine]
    #[arg(long, global = true, value_name = "KIND")]
    pub memory: Option<Memory>,
    /// The peer's kind of memory [default: the same]
    #[arg(long, global = true, value_name = "KIND")]
    pub peer_memory: Option<Memory>,
    /// auto, gpu:N, cpu:NUMA or NAME[:PORT]
    #[arg(long, global = true, value_name = "SEL[,SEL]")]
    pub nic: Vec<String>,
    /// The pollers' cores, or with the inline drive the calling thread's
    #[arg(long, global = true, value_name = "N[,N]")]
    pub core: Vec<String>,
    /// The NICs of the process that this one starts [default: the same]
    #[arg(long, global = true, value_name = "SEL[,SEL]")]
    pub peer_nic: Vec<String>,
    /// The cores of the process that this one starts [default: others]
    #[arg(long, global = true, value_name = "N[,N]")]
    pub peer_core: Vec<String>,
    /// A TOML file of settings
    #[arg(long, global = true, value_name = "FILE")]
    pub config: Option<PathBuf>,
    /// Any key that `spinlane info` lists
    #[arg(long, global = true, value_name = "KEY=VALUE", value_parser = assignment)]
    pub set: Vec<(String, String)>,
    /// Serves one run at this host:port, and exits
    #[arg(long, global = true, value_name = "ADDR", conflicts_with = "connect")]
    pub listen: Option<String>,
    /// Runs against the process that listens there [default: start one on loopback]
    #[arg(long, global = true, value_name = "ADDR")]
    pub connect: Option<String>,
    /// Prints one JSON object, as the last line of standard output
    #[arg(long, global = true)]
    pub json: bool,
}

impl Arguments {
    /// This process's arguments. Help ends the process with status 0, and a mistake with 2.
    pub fn read() -> Self {
        Self::parse_from(tidy(std::env::args_os()))
    }
}

/// Moves the subcommands in front of the flags, and puts the names of both in lower case.
fn tidy(mut words: impl Iterator<Item = OsString>) -> Vec<OsString> {
    let (mut commands, mut flags) = (Vec::from_iter(words.next()), Vec::new());
    while let Some(word) = words.next() {
        match word.to_str() {
            Some(flag) if flag.starts_with("--") => {
                let (name, value) = flag.split_at(flag.find('=').unwrap_or(flag.len()));
                let name = name.to_ascii_lowercase().replace('_', "-");
                flags.push(format!("{name}{value}").into());
                if value.is_empty() && !["--json", "--help", "--version", "--"].contains(&&*name) {
                    flags.extend(words.next());
                }
            }
            _ if word.as_encoded_bytes().starts_with(b"-") => flags.push(word),
            _ => commands.push(word.to_ascii_lowercase()),
        }
    }
    [commands, flags].concat()
}

/// Reads `1000`, `1_000`, `1e3`, `1k` or `2.5M`.
fn count(text: &str) -> Result<u64, String> {
    let text = text.trim().replace('_', "").to_ascii_lowercase();
    let text = text.replace('k', "e3").replace('m', "e6");
    let is_whole = |number: &f64| number.fract() == 0.0 && (0.0..=1e15).contains(number);
    let number = text.parse().ok().filter(is_whole).map(|number| number as u64);
    number.ok_or_else(|| "write a whole number up to 1e15, such as 1000, 1_000, 1k or 1e6".into())
}

/// Reads a size whose unit is MiB unless it names one.
pub fn mebibytes(text: &str) -> spinlane::Result<u64> {
    match text.trim_end().ends_with(|last: char| last.is_ascii_digit()) {
        true => parse_size(&format!("{text} MiB")),
        false => parse_size(text),
    }
}

fn assignment(text: &str) -> Result<(String, String), &'static str> {
    let (key, value) = text.split_once('=').ok_or("write KEY=VALUE, such as idle=spin")?;
    Ok((key.trim().to_owned(), value.to_owned()))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_definition_is_consistent() {
        <Arguments as clap::CommandFactory>::command().debug_assert();
    }

    #[test]
    fn counts_read_as_people_type_them() {
        for text in ["1000", "1_000", "1e3", "1E3", "1k", " 1K", "0.001m"] {
            assert_eq!(count(text), Ok(1000), "{text}");
        }
        for text in ["", "-1", "1.5", "nan", "inf", "1e99", "1,000", "many"] {
            assert!(count(text).is_err(), "{text}");
        }
    }

    #[test]
    fn tidying_leaves_values_alone() {
        let words = ["x", "--INPUT", "Demo", "--Json", "DEMO", "--Output=A_b"];
        let tidied = tidy(words.into_iter().map(OsString::from));
        assert_eq!(tidied, ["x", "demo", "--input", "Demo", "--json", "--output=A_b"]);
    }
}
