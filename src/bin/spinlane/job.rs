//! The kinds of run. The leader describes one to the follower, who checks it like any other input.

use std::path::Path;

use serde::{Deserialize, Serialize};

use crate::bench::abort::Abort;
use crate::bench::kv::Kv;
use crate::bench::latency::Latency;
use crate::bench::mixed::Mixed;
use crate::bench::rate::Rate;
use crate::cache::Memory;
use crate::demo::Demo;
use crate::failure::{Failure, Outcome};
use crate::files::Input;
use crate::probe::Probe;
use crate::report::Report;
use crate::side::Side;

/// Both processes must deal pages and order their notes alike, which only one release promises.
const RELEASE: &str = env!("CARGO_PKG_VERSION");

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Job {
    Demo(Demo),
    Latency(Latency),
    Rate(Rate),
    Kv(Kv),
    Mixed(Mixed),
    Abort(Abort),
    Probe(Probe),
}

impl Job {
    /// Refuses numbers beyond the limits of the command.
    pub fn check(&self) -> Outcome<()> {
        match self {
            Self::Demo(job) => job.check(),
            Self::Latency(job) => job.check(),
            Self::Rate(job) => job.check(),
            Self::Kv(job) => job.check(),
            Self::Mixed(job) => job.check(),
            Self::Abort(job) => job.check(),
            Self::Probe(job) => job.load().check(),
        }
    }

    /// Runs the job, with the first kind of memory here, and asks for the second at the peer.
    pub fn lead(
        &self,
        side: &mut Side,
        [ours, theirs]: [Memory; 2],
        input: Option<Input>,
    ) -> Outcome<Report> {
        side.tell(RELEASE)?;
        side.tell((self, theirs))?;
        side.memories = [ours, side.hear()?];
        match self {
            Self::Demo(job) => job.lead(side, input),
            Self::Latency(job) => job.lead(side),
            Self::Rate(job) => job.lead(side),
            Self::Kv(job) => job.lead(side),
            Self::Mixed(job) => job.lead(side),
            Self::Abort(job) => job.lead(side),
            Self::Probe(job) => job.lead(side),
        }
    }
}

/// Follows the job that the peer brings, in `memory` if that is given, else in the kind it asks for.
pub fn follow(side: &mut Side, memory: Option<Memory>, output: Option<&Path>) -> Outcome<Report> {
    let release: String = side.hear()?;
    if release != RELEASE {
        return Err(Failure::new(format_args!(
            "the two sides run {release:?} and {RELEASE:?}; run the same release on both, and a \
             doctor only against a doctor"
        )));
    }
    let (job, wanted): (Job, Memory) = side.hear()?;
    job.check().map_err(|why| Failure::new(format_args!("the run is refused: {}", why.message)))?;
    if output.is_some() && !matches!(job, Job::Demo(_)) {
        return Err(Failure::new("the listener has an --output, so it serves only `demo`"));
    }
    side.memories[0] = memory.unwrap_or(wanted);
    side.tell(side.memories[0])?;
    side.wait_without_limit();
    match job {
        Job::Demo(job) => job.follow(side, output),
        Job::Latency(job) => job.follow(side),
        Job::Rate(job) => job.follow(side),
        Job::Kv(job) => job.follow(side),
        Job::Mixed(job) => job.follow(side),
        Job::Abort(job) => job.follow(side),
        Job::Probe(job) => job.follow(side),
    }
}
