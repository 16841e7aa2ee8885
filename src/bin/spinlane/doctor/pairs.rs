//! Which trials two hosts run, and what their results mean.

use spinlane::Path;

use super::findings::{
    BUG_REMEDY, EFA_REMEDY, Findings, GPUDIRECT_REMEDY, LOCKED_MEMORY_REMEDY, NIC_REMEDY,
    PCI_REMEDY, Status,
};
use super::host::{Gpu, Host, Port};
use super::trial::{End, Trials, Verdict};
use crate::bench::abort::Abort;
use crate::cache::{Load, Memory};
use crate::failure::Outcome;
use crate::job::Job;
use crate::probe::Probe;
use crate::report::Report;

/// Many packets of any MTU, so that the wire is the limit and not the rate of requests.
pub const PAGE_BYTES: u64 = 64 << 10;

/// What one transfer moves, where memory is ample and where the usual limit on locking it applies.
const AMPLE_BYTES: u64 = 16 << 20;
const SCARCE_BYTES: u64 = 512 << 10;

const REVOCATIONS: u64 = 10;

/// A path that is slower than this share of its line rate gets a warning.
const SLOW_SHARE: f64 = 0.5;

const FABRIC_REMEDY: &str = "check the cables, the subnet manager or the routes, and that \
    verbs.gid_index and verbs.pkey agree; fabrics that keep their rails apart join only some pairs";
const SLOW_REMEDY: &str = "check the PCI link's width and speed, that the pollers have cores of \
    their own, and on RoCE that verbs.traffic_class is the fabric's lossless one";
const DIRECT_REMEDY: &str = "leave verbs.direct off, and attach this report to a bug";

/// A port of this host, and one of the other.
type Pair<'a> = [&'a Port; 2];

/// The NICs and the kinds of memory of some trials.
struct Route<'a> {
    /// No port is in two of them.
    pairs: Vec<Pair<'a>>,
    memories: [Memory; 2],
}

struct Examiner<'a, 'b> {
    trials: &'a mut Trials<'b>,
    findings: &'a mut Findings,
    load: Load,
}

pub fn try_all(
    trials: &mut Trials<'_>,
    hosts: [&Host; 2],
    total_bytes: Option<u64>,
    findings: &mut Findings,
) -> Outcome<()> {
    if hosts.iter().any(|host| host.ports.is_empty()) {
        return findings.add(
            "verbs",
            Status::Missing,
            "a host has no usable NIC",
            Some(NIC_REMEDY),
        );
    }
    let is_ample = hosts.iter().all(|host| host.has_ample_memory);
    let total_bytes = total_bytes.unwrap_or(if is_ample { AMPLE_BYTES } else { SCARCE_BYTES });
    let load = Load { page_bytes: PAGE_BYTES, total_bytes };
    let mut examiner = Examiner { trials, findings, load };
    let working = examiner.every_pair(hosts)?;
    let Some(&first) = working.first() else { return Ok(()) };
    examiner.aborts(&Route { pairs: vec![first], memories: [Memory::Engine; 2] })?;
    // Each GPU of either host once, with the other host's memory if that has none.
    let mut has_aborted = false;
    for index in 0..hosts[0].gpus.len().max(hosts[1].gpus.len()) {
        let gpus = hosts.map(|host| host.gpus.get(index % host.gpus.len().max(1)));
        let route = nearest_route(&working, gpus);
        if examiner.transfers(&route)? && !std::mem::replace(&mut has_aborted, true) {
            examiner.aborts(&route)?;
        }
    }
    Ok(())
}

/// Of the pairs that work, those with most ends near to the GPUs.
fn nearest_route<'a>(working: &[Pair<'a>], gpus: [Option<&Gpu>; 2]) -> Route<'a> {
    let near_ends = |pair: &Pair<'_>| {
        (0..2)
            .filter(|&end| gpus[end].is_none_or(|gpu| gpu.nearest.contains(&pair[end].name)))
            .count()
    };
    let most = working.iter().map(near_ends).max();
    let mut pairs: Vec<Pair<'a>> = Vec::new();
    for pair in working.iter().filter(|pair| Some(near_ends(pair)) == most) {
        let is_free = |other: &Pair<'_>| (0..2).all(|end| other[end].name != pair[end].name);
        if pairs.iter().all(is_free) && (most == Some(2) || pairs.is_empty()) {
            pairs.push(*pair);
        }
    }
    Route {
        pairs,
        memories: gpus.map(|gpu| gpu.map_or(Memory::Engine, |gpu| Memory::Gpu(gpu.ordinal))),
    }
}

impl Examiner<'_, '_> {
    /// Returns the pairs that work.
    fn every_pair<'a>(&mut self, hosts: [&'a Host; 2]) -> Outcome<Vec<Pair<'a>>> {
        let [ours, theirs] = hosts.map(|host| &host.ports);
        let is_efa = ours.iter().chain(theirs).all(|port| port.is_efa);
        let mut working = Vec::new();
        // Ports in the same position come first, since those are the likeliest to be joined.
        for shift in 0..theirs.len() {
            for (index, near) in ours.iter().enumerate() {
                let pair = [near, &theirs[(index + shift) % theirs.len()]];
                if self.transfers(&Route { pairs: vec![pair], memories: [Memory::Engine; 2] })? {
                    working.push(pair);
                }
            }
            // EFA has one fabric, so the other pairs would only take their time.
            if is_efa && working.is_empty() {
                break;
            }
        }
        let remedy = Some(if is_efa { EFA_REMEDY } else { FABRIC_REMEDY });
        if working.is_empty() {
            self.findings.add("verbs", Status::Broken, "no pair of NICs works", remedy)?;
            return Ok(working);
        }
        for (end, whose) in ["this host", "the other host"].into_iter().enumerate() {
            for Port { name, .. } in &hosts[end].ports {
                if working.iter().all(|pair| pair[end].name != *name) {
                    let check = format!("{name} of {whose}");
                    self.findings.add(&check, Status::Warning, "no pair with it works", remedy)?;
                }
            }
        }
        Ok(working)
    }

    /// Writes and reads by each way of posting. Says whether plain verbs worked.
    fn transfers(&mut self, route: &Route<'_>) -> Outcome<bool> {
        let job = Job::Probe(Probe { path: route.path().to_string(), timed: Some(self.load) });
        for is_direct in route.postings() {
            let verdict = self.trials.run(&route.ends(is_direct), &job)?;
            let check = route.name(route.path().name(), is_direct);
            let Some(report) = self.judge(&check, (route, is_direct), verdict)? else {
                return Ok(is_direct);
            };
            let [write, read] = ["write_gb_per_s", "read_gb_per_s"]
                .map(|key| report.get(key).as_f64().unwrap_or_default());
            let line =
                route.pairs.iter().map(|[a, b]| a.rate_gbps.min(b.rate_gbps) / 8.0).sum::<f64>();
            let mtu_bytes = route.ports().map(|port| port.mtu_bytes).min().unwrap_or_default();
            let share = |speed: f64| match line > 0.0 {
                true => {
                    format!("{speed:.2} GB/s ({:.0}% of {} Gb/s)", 100.0 * speed / line, 8.0 * line)
                }
                false => format!("{speed:.2} GB/s"),
            };
            let detail = format!("writes {}, reads {}, MTU {mtu_bytes}", share(write), share(read));
            let remedy = match write.min(read) < SLOW_SHARE * line {
                true if self.load.total_bytes < AMPLE_BYTES => Some(
                    "so short a transfer says little; raise --total-mib, and ulimit -l on both hosts",
                ),
                is_slow => is_slow.then_some(SLOW_REMEDY),
            };
            self.findings.add(
                &check,
                remedy.map_or(Status::Ok, |_| Status::Warning),
                &detail,
                remedy,
            )?;
            let report = report.figure("line_gb_per_s", (line > 0.0).then_some(line));
            self.keep(
                &report,
                &["posting", "path", "write_gb_per_s", "read_gb_per_s", "line_gb_per_s"],
            );
        }
        Ok(true)
    }

    fn aborts(&mut self, route: &Route<'_>) -> Outcome<()> {
        let job = Job::Abort(Abort { load: self.load, iters: REVOCATIONS });
        for is_direct in route.postings() {
            let verdict = self.trials.run(&route.ends(is_direct), &job)?;
            let check = route.name("abort", is_direct);
            let Some(report) = self.judge(&check, (route, is_direct), verdict)? else { continue };
            let (cut, micros) = (report.get("interrupted"), report.get("revoke_max_us"));
            let detail = format!(
                "no late byte after {REVOCATIONS} revocations, of which {cut} cut a transfer short; \
                 the longest took {micros} us"
            );
            let remedy = (*cut == 0)
                .then_some("raise --total-mib, so that a revocation finds bytes under way");
            self.findings.add(
                &check,
                remedy.map_or(Status::Ok, |_| Status::Warning),
                &detail,
                remedy,
            )?;
            self.keep(&report, &["posting", "path", "interrupted", "late_bytes", "revoke_max_us"]);
        }
        Ok(())
    }

    /// Makes a finding of a trial that went wrong, or else returns its report.
    fn judge(
        &mut self,
        check: &str,
        (route, is_direct): (&Route<'_>, bool),
        verdict: Verdict,
    ) -> Outcome<Option<Report>> {
        let is_on_gpu = route.memories.iter().any(|memory| memory.is_gpu());
        let (status, why, remedy) = match verdict {
            Verdict::Done(report) => match report.get("refusal").as_str() {
                Some(why) => {
                    let why = if why.is_empty() {
                        "the other host's NIC refused the memory"
                    } else {
                        why
                    };
                    let remedy = if is_on_gpu { GPUDIRECT_REMEDY } else { LOCKED_MEMORY_REMEDY };
                    (Status::Missing, why.to_owned(), remedy)
                }
                None if report.is_verified() => return Ok(Some(report)),
                None => (Status::Broken, "wrong bytes arrived".into(), BUG_REMEDY),
            },
            Verdict::NoLink(why) | Verdict::Failed(why) if is_direct => {
                (Status::Broken, why, DIRECT_REMEDY)
            }
            Verdict::NoLink(why) if why.contains("empty packets pass") => {
                (Status::Broken, why, "raise the MTU of the switches, or lower verbs.mtu_bytes")
            }
            Verdict::NoLink(why) if route.ports().all(|port| port.is_efa) => {
                (Status::Broken, why, EFA_REMEDY)
            }
            Verdict::NoLink(why) => (Status::Missing, why, FABRIC_REMEDY),
            Verdict::Failed(why) if is_on_gpu => (Status::Broken, why, PCI_REMEDY),
            Verdict::Failed(why) => {
                let remedy = "see what dmesg says on both hosts, and let a firewall pass every TCP \
                    port of the listener";
                (Status::Broken, why, remedy)
            }
        };
        self.findings.add(check, status, &why, Some(remedy)).map(|()| None)
    }

    /// Gives the last finding these figures.
    fn keep(&mut self, report: &Report, keys: &[&str]) {
        let figures = keys.iter().map(|&key| (key.to_owned(), report.get(key).clone()));
        self.findings.all.last_mut().into_iter().for_each(|it| it.figures.extend(figures.clone()));
    }
}

impl Route<'_> {
    fn ports(&self) -> impl Iterator<Item = &Port> {
        self.pairs.iter().flatten().copied()
    }

    fn path(&self) -> Path {
        match self.memories.iter().any(|memory| memory.is_gpu()) {
            _ if !self.ports().all(|port| port.rdma_read) => Path::Packed,
            true => Path::GpuDirect,
            false => Path::Rdma,
        }
    }

    /// The values of `verbs.direct` that its NICs allow.
    fn postings(&self) -> impl Iterator<Item = bool> + use<> {
        [false].into_iter().chain(self.ports().all(|port| port.is_mlx5).then_some(true))
    }

    fn ends(&self, is_direct: bool) -> [End; 2] {
        [0, 1].map(|end| End {
            nics: self.pairs.iter().map(|pair| pair[end].name.clone()).collect(),
            is_direct,
            memory: self.memories[end],
        })
    }

    fn name(&self, what: &str, is_direct: bool) -> String {
        let [ours, theirs] = self.ends(is_direct).map(|End { nics, memory, .. }| match memory {
            Memory::Gpu(ordinal) => format!("gpu:{ordinal} by {}", nics.join("+")),
            _ => nics.join("+"),
        });
        format!("{what}, {ours} to {theirs}, {}", if is_direct { "direct" } else { "verbs" })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_gpu_is_tried_on_its_nearest_pairs_or_else_on_one_that_is_near_at_one_end() {
        let port = |name: &str| Port {
            name: name.into(),
            rate_gbps: 100.0,
            mtu_bytes: 4096,
            is_mlx5: true,
            is_efa: false,
            rdma_read: true,
        };
        let gpu = |ordinal, ports: &str| Gpu {
            ordinal,
            nearest: ports.chars().map(Into::into).collect(),
        };
        let ports = ["a", "b", "c", "d"].map(port);
        let rails = Vec::from_iter(ports.iter().map(|port| [port, port]));
        let all = Vec::from_iter(ports.iter().flat_map(|a| ports.iter().map(move |b| [a, b])));
        let (first, second) = (gpu(0, "ab"), gpu(1, "cd"));
        let name = |working, gpus| nearest_route(working, gpus).name("x", false);
        assert_eq!(
            name(&all, [Some(&first), Some(&second)]),
            "x, gpu:0 by a+b to gpu:1 by c+d, verbs"
        );
        assert_eq!(
            name(&rails, [Some(&second), Some(&first)]),
            "x, gpu:1 by a to gpu:0 by a, verbs"
        );
        assert_eq!(name(&rails, [Some(&second), None]), "x, gpu:1 by c+d to c+d, verbs");
    }
}
