//! One job between two new engines that have only the NICs under trial, from both ends.
//!
//! The doctors keep in step over their own connection, whatever becomes of those engines.

use std::net::SocketAddr;

use serde::{Deserialize, Serialize};

use crate::args::Options;
use crate::cache::Memory;
use crate::failure::{Failure, Outcome};
use crate::job::{self, Job};
use crate::report::Report;
use crate::setup::Setup;
use crate::side::Side;

/// What one end's engine is to be.
#[derive(Clone, Serialize, Deserialize)]
pub struct End {
    pub nics: Vec<String>,
    pub is_direct: bool,
    pub memory: Memory,
}

#[derive(Serialize, Deserialize)]
enum Order {
    Start(End),
    /// With the count of broken checks.
    Finish(usize),
}

/// How a trial went.
pub enum Verdict {
    Done(Report),
    /// The engines started, and found no link.
    NoLink(String),
    Failed(String),
}

/// The leader's end.
pub struct Trials<'a> {
    pub side: Side,
    pub options: &'a Options,
    /// Where the other doctor listens.
    pub address: &'a str,
}

impl End {
    fn setup(&self, options: &Options) -> Outcome<Setup> {
        // Half of it goes by on each pair that is silent, which is time enough for one probe.
        let mut set = vec![("handshake_timeout".into(), "5s".into())];
        set.extend_from_slice(&options.set);
        let nic = self.nics.iter().map(|name| format!("nic:{name}")).collect();
        let (transport, drive) = (Some("verbs".into()), Some("thread".into()));
        let setup = Setup::new(&Options { transport, drive, nic, set, ..options.clone() })?;
        let setup = setup.set("verbs.direct", self.is_direct).set("verbs.nearest", false);
        Ok(setup.set("require_gpudirect", false).set("listen", "none"))
    }
}

impl Trials<'_> {
    /// It fails only if the doctors can no longer talk.
    pub fn run(&mut self, [ours, theirs]: &[End; 2], job: &Job) -> Outcome<Verdict> {
        self.side.tell(Order::Start(theirs.clone()))?;
        let port = match self.side.hear::<Result<u16, String>>()? {
            Ok(port) => port,
            Err(why) => return Ok(Verdict::Failed(format!("on the other host: {why}"))),
        };
        let host = self.address.trim().rsplit_once(':').map_or(self.address, |(host, _)| host);
        let start = || ours.setup(self.options).and_then(|it| Ok((it.builder()?.start()?, it)));
        let connected =
            start().map_err(|why| Verdict::Failed(why.message)).and_then(|(engine, setup)| {
                Side::connect(engine, &setup, &format!("{host}:{port}")).map_err(|why| {
                    match why.message.contains("no transport works") {
                        true => Verdict::NoLink(why.message),
                        false => Verdict::Failed(why.message),
                    }
                })
            });
        self.side.tell(connected.is_ok())?;
        let mut side = match connected {
            Ok(side) => side,
            Err(verdict) => return Ok(verdict),
        };
        let report = job.lead(&mut side, [ours.memory, theirs.memory], None);
        let report = report.inspect_err(|why| side.give_up(why));
        Ok(report.map_or_else(|why| Verdict::Failed(why.message), Verdict::Done))
    }

    pub fn end(mut self, broken: usize) {
        // The other doctor may be gone, and then a finding says so.
        self.side.tell(Order::Finish(broken)).and_then(|()| self.side.hear::<()>()).ok();
    }
}

/// The follower's end of every trial. Returns the count of broken checks.
pub fn follow_all(doctor: &mut Side, options: &Options) -> Outcome<usize> {
    let listening = doctor.engine.local_address().ok_or(Failure::new("it does not listen"))?;
    loop {
        let end = match doctor.hear()? {
            Order::Start(end) => end,
            Order::Finish(broken) => {
                // The leader hangs up as soon as it has this.
                doctor.tell(()).ok();
                return Ok(broken);
            }
        };
        let started = end.setup(options).and_then(|setup| {
            let setup = setup.set("listen", SocketAddr::new(listening.ip(), 0));
            Ok((setup.builder()?.start()?, setup))
        });
        let port = |engine: &spinlane::Engine| engine.local_address().map_or(0, |it| it.port());
        doctor
            .tell(started.as_ref().map(|(engine, _)| port(engine)).map_err(|why| &why.message))?;
        if let Ok((engine, setup)) = started
            && doctor.hear()?
            && let Ok(mut side) = Side::connected(engine, &setup)
            && let Err(why) = job::follow(&mut side, None, None)
        {
            side.give_up(&why);
        }
    }
}
