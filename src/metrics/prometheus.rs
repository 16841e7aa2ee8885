//! Metrics in the text format of Prometheus.

use std::collections::BTreeMap;
use std::fmt::{Display, Write};

use super::{Metrics, NicMetrics, PeerMetrics, PollerMetrics};

/// Text that is being written, and the name of the metric that samples go to.
#[derive(Default)]
struct Page {
    text: String,
    name: &'static str,
}

impl Page {
    fn metric(&mut self, name: &'static str, help: &str) {
        let kind = match name {
            _ if name.ends_with("_total") => "counter",
            "transfer_seconds" => "histogram",
            _ => "gauge",
        };
        self.name = name;
        // Writing to a string cannot fail.
        writeln!(self.text, "# HELP spinlane_{name} {help}\n# TYPE spinlane_{name} {kind}").ok();
    }

    fn sample(&mut self, suffix: &str, labels: &str, value: impl Display) {
        let (open, close) = if labels.is_empty() { ("", "") } else { ("{", "}") };
        writeln!(self.text, "spinlane_{}{suffix}{open}{labels}{close} {value}", self.name).ok();
    }

    /// A metric with one sample for each of some labelled things.
    fn each<T, V: Display>(
        &mut self,
        things: &[(String, &T)],
        (name, help): (&'static str, &str),
        value: impl Fn(&T) -> V,
    ) {
        self.metric(name, help);
        things.iter().for_each(|(labels, thing)| self.sample("", labels, value(thing)));
    }

    /// A metric with one sample for each entry of a map of each peer.
    fn each_entry(
        &mut self,
        peers: &[(String, &PeerMetrics)],
        (name, key, help): (&'static str, &str, &str),
        map: impl Fn(&PeerMetrics) -> &BTreeMap<&'static str, u64>,
    ) {
        self.metric(name, help);
        for (labels, peer) in peers {
            for (entry, value) in map(peer) {
                self.sample("", &format!("{labels},{}", label(key, entry)), value);
            }
        }
    }

    fn pollers(&mut self, pollers: &[PollerMetrics]) {
        let pollers: Vec<_> =
            pollers.iter().enumerate().map(|(n, p)| (label("poller", n), p)).collect();
        let busy = ("poller_busy_seconds_total", "Time in passes that did work.");
        self.each(&pollers, busy, |poller| seconds(poller.busy_ns));
        let passes = ("poller_busy_passes_total", "Passes that did work.");
        self.each(&pollers, passes, |poller| poller.busy_passes);
        let longest = ("poller_longest_pass_seconds", "The longest pass.");
        self.each(&pollers, longest, |poller| seconds(poller.longest_pass_ns));
        self.each(&pollers, ("poller_sleeps_total", "Sleeps."), |poller| poller.sleeps);
    }

    fn nics(&mut self, nics: &[NicMetrics]) {
        let labels =
            |nic: &NicMetrics| [label("nic", &nic.name), label("port", nic.port)].join(",");
        let nics: Vec<_> = nics.iter().map(|nic| (labels(nic), nic)).collect();
        self.each(&nics, ("nic_bytes_total", "Bytes of our reads and writes."), |nic| nic.bytes);
        self.each(&nics, ("nic_batches_total", "Batches of those bytes."), |nic| nic.batches);
        self.each(&nics, ("nic_doorbells_total", "Doorbells."), |nic| nic.doorbells);
        self.each(&nics, ("nic_gpu_wqes_total", "WQEs that a GPU built."), |nic| nic.gpu_wqes);
        let failures = ("nic_link_failures_total", "Links that failed or were cut.");
        self.each(&nics, failures, |nic| nic.link_failures);
    }

    fn peers(&mut self, peers: &[PeerMetrics]) {
        let labels = |peer: &PeerMetrics| {
            [label("peer", &peer.name), label("id", peer.id), label("transport", peer.transport)]
                .join(",")
        };
        let peers: Vec<_> = peers.iter().map(|peer| (labels(peer), peer)).collect();
        self.each(&peers, ("links", "Links that are up."), |peer| peer.links);
        let operations = ("operations_total", "kind", "Operations that succeeded.");
        self.each_entry(&peers, operations, |peer| &peer.operations);
        self.each_entry(&peers, ("faults_total", "cause", "Operations that failed."), |peer| {
            &peer.faults
        });
        let bytes = ("transfer_bytes_total", "path", "Bytes of our reads and writes.");
        self.each_entry(&peers, bytes, |peer| &peer.bytes_by_path);
        self.each(&peers, ("sent_bytes_total", "Bytes of messages sent."), |peer| peer.sent_bytes);
        let received = ("received_bytes_total", "Bytes of messages received.");
        self.each(&peers, received, |peer| peer.received_bytes);
        self.each(&peers, ("doorbells_total", "Doorbells, or calls that send."), |peer| {
            peer.doorbells
        });
        let waits = ("back_pressure_total", "Times that messages began to wait for the peer.");
        self.each(&peers, waits, |peer| peer.back_pressure);
        let shut_outs = ("shut_outs_total", "Revocations that had to cut links.");
        self.each(&peers, shut_outs, |peer| peer.shut_outs);
        self.metric("transfer_seconds", "Latency of our reads and writes that succeeded.");
        for (labels, PeerMetrics { latency, .. }) in peers {
            let mut total = 0;
            for (bucket, count) in latency.counts.iter().enumerate() {
                total += count;
                let limit = match bucket + 1 == latency.counts.len() {
                    true => label("le", "+Inf"),
                    false => label("le", seconds(1000 << bucket)),
                };
                self.sample("_bucket", &format!("{labels},{limit}"), total);
            }
            self.sample("_sum", &labels, seconds(latency.sum_ns));
            self.sample("_count", &labels, total);
        }
    }
}

fn seconds(ns: u64) -> f64 {
    ns as f64 / 1e9
}

fn label(key: &str, value: impl Display) -> String {
    let value = value.to_string().replace('\\', r"\\").replace('"', r#"\""#).replace('\n', r"\n");
    format!("{key}=\"{value}\"")
}

impl Metrics {
    /// The snapshot in the text format of Prometheus. Every name starts with `spinlane_`.
    pub fn prometheus(&self) -> String {
        let mut page = Page::default();
        page.metric("uptime_seconds", "Time since the engine started.");
        page.sample("", "", seconds(self.uptime_ns));
        page.metric("ports_full_total", "Submissions rejected because their port was full.");
        page.sample("", "", self.ports_full);
        page.pollers(&self.pollers);
        page.nics(&self.nics);
        page.peers(&self.peers);
        page.text
    }
}

#[cfg(all(test, not(spinlane_loom)))]
mod tests {
    use std::time::Duration;

    use crate::{Engine, Fault, Message, Place, Receive, Rights, Write};

    #[test]
    fn a_snapshot_counts_what_happened_and_prints_it_with_labels_escaped() {
        let patience = Duration::from_secs(60);
        let engine = Engine::builder().ignore_environment().start().unwrap();
        let (peer, mut port) = (engine.myself().unwrap(), engine.port(1).unwrap());
        let region = engine.allocate(8192, Place::Host).unwrap();
        let grant = peer.grant(region.slice(4096..), Rights::WRITE).unwrap();
        let remote = peer.import(grant.descriptor()).unwrap();

        port.submit(Write::new(region.slice(..1000), &remote)).unwrap();
        port.submit(Message::bytes(&peer, b"no room")).unwrap_err();
        port.next(patience).unwrap().result.unwrap();
        port.submit(Message::bytes(&peer, b"hello")).unwrap();
        port.next(patience).unwrap().result.unwrap();
        port.submit(Receive::new(region.slice(..4)).from(&peer)).unwrap();
        assert_eq!(port.next(patience).unwrap().result, Err(Fault::TooShort { needed: 5 }));

        let mut metrics = engine.metrics();
        let counted = &metrics.peers[0];
        assert_eq!((metrics.ports_full, counted.sent_bytes), (1, 5));
        assert_eq!((counted.operations["write"], counted.operations["receive"]), (1, 0));
        assert_eq!((counted.bytes_by_path["local"], counted.faults["too_short"]), (1000, 1));
        assert_eq!(counted.latency.counts.iter().sum::<u64>(), 1);

        metrics.peers[0].name = "a\"b\\c\nd".into();
        let labels =
            format!(r#"peer="a\"b\\c\nd",id="{}",transport="local""#, u64::from(peer.id()));
        let text = metrics.prometheus();
        for line in [
            "# TYPE spinlane_ports_full_total counter".into(),
            "spinlane_ports_full_total 1".into(),
            format!("spinlane_transfer_bytes_total{{{labels},path=\"local\"}} 1000"),
            format!("spinlane_transfer_seconds_bucket{{{labels},le=\"+Inf\"}} 1"),
        ] {
            assert!(text.lines().any(|printed| printed == line), "no `{line}` in:\n{text}");
        }
    }
}
