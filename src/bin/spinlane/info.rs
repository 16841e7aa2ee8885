//! `spinlane info`: what this machine has, and what an engine would make of it.

use std::fmt::{self, Write};

use spinlane::Nic;
use spinlane::config::Configuration;
use spinlane::topology::{NicDevice, NicPort, Placement, Topology};

use crate::args::Options;
use crate::failure::{Failure, Outcome};
use crate::report::{Report, print};
use crate::setup::{Setup, refuse_addresses};

/// Nothing on this host shows whether the rule is there, and it is the usual mistake.
pub const EFA_NOTE: &str = "EFA needs a security group with an inbound and an outbound rule for \
    all traffic that name the group itself (0.0.0.0/0 does not count), and one availability zone";

/// Each selector, with the ports that it picks.
type Selections = Vec<(String, Vec<NicPort>)>;

pub fn run(options: &Options) -> Outcome<()> {
    refuse_addresses("info", options)?;
    let setup = Setup::new(options)?;
    let topology = setup.builder()?.topology()?;
    if options.json {
        return report(&setup, &topology)?.print(true);
    }
    let (configuration, placement) = (setup.configuration()?, setup.builder()?.placement()?);
    let selections = selections(&setup, &topology)?;
    let text = describe(&topology, &selections, &placement, &configuration, setup.posting()?);
    print(text.map_err(Failure::new)?.trim_end())
}

pub fn report(setup: &Setup, topology: &Topology) -> Outcome<Report> {
    let distances = topology.gpus.iter().flat_map(|gpu| {
        topology.nics.iter().map(move |nic| {
            let distance = topology.distance(gpu, nic);
            serde_json::json!({"gpu": gpu.info.ordinal, "nic": nic.info.name, "distance": distance})
        })
    });
    let machine = serde_json::to_value(topology).map_err(Failure::new)?;
    let report =
        Report::default().with("command", "info").with("version", env!("CARGO_PKG_VERSION"));
    let machine = machine.as_object().into_iter().flatten();
    Ok(machine
        .fold(report, |report, (key, value)| report.with(key, value))
        .with("distances", Vec::from_iter(distances))
        .with("selections", std::collections::BTreeMap::from_iter(selections(setup, topology)?))
        .with("placement", setup.builder()?.placement()?)
        .with("posting", setup.posting()?)
        .with("configuration", setup.configuration()?))
}

/// The selectors in force, then those for each GPU and, if there are several, each NUMA node.
fn selections(setup: &Setup, topology: &Topology) -> Outcome<Selections> {
    let gpus = topology.gpus.iter().map(|gpu| format!("gpu:{}", gpu.info.ordinal));
    let nodes = topology.numa_nodes.iter().filter(|_| topology.numa_nodes.len() > 1);
    let nodes = nodes.map(|node| format!("cpu:{}", node.number));
    let mut selections = Selections::new();
    for selector in setup.values("nic")?.into_iter().chain(gpus).chain(nodes) {
        if selections.iter().all(|(known, _)| *known != selector) {
            let ports = topology.select(&Nic::select(&selector)?)?;
            selections.push((selector, ports));
        }
    }
    Ok(selections)
}

fn describe(
    topology: &Topology,
    selections: &Selections,
    placement: &Placement,
    configuration: &Configuration,
    posting: &str,
) -> Result<String, fmt::Error> {
    let mut text = format!("spinlane {}\n", env!("CARGO_PKG_VERSION"));
    if !topology.nics.is_empty() {
        writeln!(text, "\nNICs\n  posting: {posting}")?;
    }
    topology.nics.iter().try_for_each(|nic| describe_nic(&mut text, nic))?;
    if topology.nics.iter().any(|nic| nic.info.is_efa()) {
        writeln!(text, "  {EFA_NOTE}")?;
    }
    if !topology.gpus.is_empty() {
        writeln!(text, "\nGPUs")?;
    }
    for gpu in topology.gpus.iter().map(|gpu| &gpu.info) {
        let (mib, has) = (gpu.memory_bytes >> 20, |flag| if flag { "yes" } else { "no" });
        writeln!(text, "  gpu:{}  {}, {mib} MiB, PCI {}", gpu.ordinal, gpu.name, gpu.pci_address)?;
        let (direct, dma_buf) = (has(gpu.gpudirect), has(gpu.dma_buf));
        writeln!(text, "    {}; GPUDirect RDMA: {direct}; dma-buf: {dma_buf}", gpu.uuid)?;
    }
    let pick = |(selector, ports): &(String, Vec<NicPort>)| {
        let ports: Vec<_> = ports.iter().map(NicPort::to_string).collect();
        let ports = if ports.is_empty() { "no NIC".into() } else { ports.join(", ") };
        format!("{selector} picks {ports}\n")
    };
    let sections = [
        ("Topology", topology.to_string()),
        ("Selectors", selections.iter().map(pick).collect()),
        ("Pollers", placement.to_string()),
        ("Configuration", configuration.to_string()),
    ];
    for (title, body) in sections {
        writeln!(text, "\n{title}")?;
        body.lines().try_for_each(|line| writeln!(text, "  {line}"))?;
    }
    Ok(text)
}

fn describe_nic(text: &mut String, NicDevice { info, pci_address, .. }: &NicDevice) -> fmt::Result {
    let pci = pci_address.as_ref().map_or("no PCI address".into(), |at| format!("PCI {at}"));
    let (name, vendor, part) = (&info.name, info.vendor_id, info.part_id);
    writeln!(
        text,
        "  {name}  vendor {vendor:#06x}, part {part}, firmware {}, {pci}",
        info.firmware
    )?;
    match &info.unsupported {
        Some(why) => writeln!(text, "    not supported: {why}")?,
        None if info.is_efa() => {
            let pairs = &serde_json::json!(info)["limits"]["max_queue_pairs"];
            let read =
                if info.rdma_read { "RDMA READ" } else { "no RDMA READ, so transfers are packed" };
            writeln!(text, "    EFA (SRD), with {read}; {pairs} queue pairs for all processes")?;
        }
        None => {
            // They are for people to read, so only the serialised form has them.
            let limits = &serde_json::json!(info)["limits"];
            let (pairs, depth) = (&limits["max_queue_pairs"], &limits["max_queue_depth"]);
            let (regions, reads) = (&limits["max_registrations"], &limits["max_reads_out"]);
            writeln!(
                text,
                "    at most {pairs} queue pairs of depth {depth}, {regions} registrations, \
                 {reads} reads in flight"
            )?;
        }
    }
    for port in &info.ports {
        let (number, state, layer, rate) =
            (port.number, port.state, port.link_layer, port.rate_gbps);
        let lid = if port.lid == 0 { String::new() } else { format!(", LID {}", port.lid) };
        writeln!(
            text,
            "    port {number}: {state}, {layer}, {rate} Gb/s, MTU {}{lid}",
            port.mtu_bytes
        )?;
        for gid in &port.gids {
            let netdev = gid.netdev.as_ref().map_or(String::new(), |name| format!(" on {name}"));
            let chosen = if port.chosen_gid == Some(gid.index) { " (chosen)" } else { "" };
            writeln!(text, "      GID {}: {}, {}{netdev}{chosen}", gid.index, gid.value, gid.kind)?;
        }
    }
    Ok(())
}
