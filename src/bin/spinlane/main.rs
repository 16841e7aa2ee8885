//! The `spinlane` command, built on the library's public API alone.
//!
//! A run has two processes. The one that connects *leads* it, and the one that listens *follows*.

#![deny(unsafe_code)]

mod args;
mod bench;
mod cache;
mod child;
mod demo;
mod doctor;
mod failure;
mod files;
mod info;
mod job;
mod probe;
mod report;
mod run;
mod setup;
mod side;

use std::process::ExitCode;

use args::{Arguments, Bench, Command};
use failure::{Failure, Outcome};
use job::Job;
use report::Report;

fn main() -> ExitCode {
    let arguments = Arguments::read();
    let Err(failure) = dispatch(&arguments) else { return ExitCode::SUCCESS };
    report::remark(format_args!("spinlane: {}", failure.message));
    if arguments.options.json && !failure.is_reported {
        Report::default().with("verified", false).with("error", &*failure.message).print(true).ok();
    }
    ExitCode::from(failure.status)
}

fn dispatch(Arguments { command, options }: &Arguments) -> Outcome<()> {
    let report = match command {
        Command::Info => return info::run(options),
        Command::Doctor(doctor) => return doctor::run(doctor, options),
        Command::PeerProcess => child::serve(),
        Command::Demo(demo) => demo::run(demo, options)?,
        Command::Bench(bench) => {
            let job = match *bench {
                Bench::Handoff { iters } => {
                    return finish(bench::handoff::run(iters, options)?, options.json);
                }
                Bench::Latency(messages) => Job::Latency(bench::latency::Latency::new(messages)),
                Bench::Rate { messages, window } => {
                    Job::Rate(bench::rate::Rate::new(messages, window))
                }
                Bench::Kv { load, op, runs } => Job::Kv(bench::kv::Kv { load, op, runs }),
                Bench::Mixed { load, runs } => Job::Mixed(bench::mixed::Mixed { load, runs }),
                Bench::Abort { load, iters } => Job::Abort(bench::abort::Abort { load, iters }),
            };
            run::run(options, &job, None, None)?
        }
    };
    finish(report, options.json)
}

fn finish(report: Report, json: bool) -> Outcome<()> {
    report.print(json)?;
    if report.is_verified() {
        return Ok(());
    }
    Err(Failure::new("the bytes that arrived are not the bytes that were sent").reported())
}
