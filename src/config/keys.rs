//! The one table of keys: how each is read, checked and shown.

use std::ops::RangeInclusive;
use std::time::Duration;

use super::address::{self, Address};
use super::choices::{Drive, Idle, Transport};
use super::filter::Filter;
use super::nic::Nic;
use super::settings::{MAX_READ_QPS, Partition, Settings};
use super::text::{self, CoreList, Parsed, show_duration, show_size};

pub(super) struct Key {
    pub name: &'static str,
    pub target: Target,
}

/// What a key's value does.
pub(super) enum Target {
    Field {
        read: fn(&mut Settings, &str) -> Parsed<()>,
        show: fn(&Settings) -> String,
    },
    /// Adds a NIC.
    Nic,
    /// Belongs to the NIC that was added last.
    NicField {
        read: fn(&mut Nic, &str) -> Parsed<()>,
        show: fn(&Nic) -> Option<String>,
    },
    Secret,
    SecretFile,
}

/// A key that reads text into one field of [`Settings`], and shows that field.
macro_rules! field {
    ($name:literal, $($field:ident).+, $read:expr, $show:expr) => {
        Key {
            name: $name,
            target: Target::Field {
                read: |settings, text| {
                    let read: fn(&str) -> Parsed<_> = $read;
                    read(text).map(|value| settings.$($field).+ = value)
                },
                show: |settings| apply($show, &settings.$($field).+),
            },
        }
    };
}

/// Lets a closure's argument take its type from the field.
fn apply<T>(show: fn(&T) -> String, value: &T) -> String {
    show(value)
}

macro_rules! count {
    ($name:literal, $($field:ident).+, $range:expr) => {
        field!($name, $($field).+, |text| count(text, $range), ToString::to_string)
    };
}

macro_rules! size {
    ($name:literal, $($field:ident).+, $range:expr) => {
        field!($name, $($field).+, |text| size(text, $range), |&bytes| show_size(bytes as u64))
    };
}

macro_rules! time {
    ($name:literal, $($field:ident).+, $range:expr) => {
        field!($name, $($field).+, |text| time(text, $range), |&time| show_duration(time))
    };
}

const MILLISECOND: Duration = Duration::from_millis(1);
const HOUR: Duration = Duration::from_secs(3600);
const YEAR: Duration = Duration::from_secs(365 * 24 * 3600);

pub(super) static KEYS: &[Key] = &[
    field!("transport", transports, allowed_transports, |list: &Vec<_>| show_transports(list)),
    Key {
        name: "forbid",
        target: Target::Field { read: forbid, show: |all| show_transports(&all.forbidden) },
    },
    field!("drive", drive, Drive::parse, ToString::to_string),
    Key { name: "nic", target: Target::Nic },
    Key {
        name: "nic.core",
        target: Target::NicField {
            read: |nic, text| cores(text).map(|cores| nic.cores = cores),
            show: |nic| (!nic.cores.is_empty()).then(|| show_cores(&nic.cores)),
        },
    },
    Key {
        name: "nic.idle",
        target: Target::NicField {
            read: |nic, text| or_auto(text, Idle::parse).map(|idle| nic.idle = idle),
            show: |nic| nic.idle.map(|idle| idle.to_string()),
        },
    },
    Key {
        name: "nic.group",
        target: Target::NicField {
            read: |nic, text| group(text).map(|group| nic.group = Some(group)),
            show: |nic| nic.group.clone(),
        },
    },
    field!("core", cores, cores, |cores: &Vec<_>| show_cores(cores)),
    field!("idle", idle, |text| or_auto(text, Idle::parse), show_or_auto),
    time!("spin", spin, Duration::ZERO..=HOUR),
    field!("listen", listen, listen, show_or_none),
    field!("listen_ports", listen_ports, |text| or_auto(text, address::ports), |ports| {
        show_or_auto(&ports.as_ref().map(|ports| format!("{}-{}", ports.start(), ports.end())))
    }),
    field!("advertise", advertise, |text| or_auto(text, advertise), show_or_auto),
    Key { name: "secret", target: Target::Secret },
    Key { name: "secret_file", target: Target::SecretFile },
    field!("insecure", insecure, text::flag, ToString::to_string),
    time!("deadline", deadline, MILLISECOND..=YEAR),
    time!("grace", grace, Duration::ZERO..=HOUR),
    time!("heartbeat", heartbeat, MILLISECOND..=HOUR),
    time!("peer_timeout", peer_timeout, MILLISECOND..=YEAR),
    time!("handshake_timeout", handshake_timeout, MILLISECOND..=HOUR),
    field!(
        "connect_timeout",
        connect_timeout,
        |text| or_auto(text, |text| time(text, MILLISECOND..=YEAR)),
        |time: &Option<Duration>| show_or_auto(&time.map(show_duration))
    ),
    time!("linger", linger, Duration::ZERO..=HOUR),
    count!("max_peers", max_peers, 1..=65_535),
    count!("max_pending_handshakes", max_pending_handshakes, 1..=65_535),
    count!("max_grants", max_grants, 1..=1 << 20),
    count!("max_regions", max_regions, 1..=1 << 20),
    count!("signals", signals, 1..=1 << 20),
    size!("inbox_bytes", inbox_bytes, 64 << 10..=1 << 30),
    field!("require_gpudirect", require_gpudirect, text::flag, ToString::to_string),
    size!("gpu.staging_bytes", gpu.staging_bytes, 0..=4 << 30),
    size!("gpu.stage_from_bytes", gpu.stage_from_bytes, 1..=1 << 40),
    time!("gpu.spin", gpu.spin, Duration::ZERO..=HOUR),
    field!("verbs.filter", verbs.filter, Filter::parse, ToString::to_string),
    field!("verbs.nearest", verbs.nearest, text::flag, ToString::to_string),
    field!(
        "verbs.gid_index",
        verbs.gid_index,
        |text| or_auto(text, |text| count(text, 0..=255)),
        show_or_auto
    ),
    field!("verbs.pkey", verbs.pkey, |text| or_auto(text, partition), show_or_auto),
    count!("verbs.service_level", verbs.service_level, 0..=15),
    count!("verbs.traffic_class", verbs.traffic_class, 0..=255),
    field!("verbs.mtu_bytes", verbs.mtu_bytes, |text| or_auto(text, mtu), show_or_auto),
    count!("verbs.send_depth", verbs.send_depth, 4..=32_768),
    count!("verbs.receive_depth", verbs.receive_depth, 4..=4096),
    count!("verbs.read_depth", verbs.read_depth, 1..=255),
    field!(
        "verbs.read_qps",
        verbs.read_qps,
        |text| or_auto(text, |text| count(text, 1..=MAX_READ_QPS as u64)),
        show_or_auto
    ),
    size!("verbs.bulk_slot_bytes", verbs.bulk_slot_bytes, 4 << 10..=256 << 10),
    count!("verbs.bulk_slots", verbs.bulk_slots, 2..=1024),
    count!("verbs.retry_count", verbs.retry_count, 0..=7),
    count!("verbs.ack_timeout", verbs.ack_timeout, 1..=31),
    field!("verbs.indirect_keys", verbs.indirect_keys, text::flag, ToString::to_string),
    field!("verbs.relaxed_ordering", verbs.relaxed_ordering, text::flag, ToString::to_string),
    count!("verbs.qps", verbs.qps, 1..=8),
    size!("verbs.pack_below_bytes", verbs.pack_below_bytes, 0..=1 << 20),
    field!("verbs.direct", verbs.direct, text::flag, ToString::to_string),
];

/// Other spellings that people expect, and the keys that they mean.
const ALIASES: [(&str, &str); 5] = [
    ("transports", "transport"),
    ("nics", "nic"),
    ("nic.select", "nic"),
    ("nic.cores", "nic.core"),
    ("cores", "core"),
];

impl Key {
    /// Finds a key. Letter case does not count, and `.`, `-` and `_` are the same.
    pub fn find(name: &str) -> Option<&'static Self> {
        let fold = |c: u8| if b".-".contains(&c) { b'_' } else { c.to_ascii_lowercase() };
        let same = |a: &str, b: &str| a.bytes().map(fold).eq(b.bytes().map(fold));
        let name = name.trim();
        let name = ALIASES.iter().find(|(alias, _)| same(alias, name)).map_or(name, |pair| pair.1);
        KEYS.iter().find(|key| same(key.name, name))
    }

    /// Says that `name` is no key, and which key is nearest.
    pub fn unknown(name: &str) -> String {
        let names = KEYS.iter().map(|key| key.name).chain(["nic.select", "version"]);
        let guess = text::nearest(name, names).unwrap_or_default();
        format!("there is no key {}; the nearest is `{guess}`", text::quote(name))
    }

    pub fn is_secret(&self) -> bool {
        matches!(self.target, Target::Secret)
    }
}

fn within<T: PartialOrd + Copy>(
    value: T,
    range: RangeInclusive<T>,
    show: fn(T) -> String,
) -> Parsed<T> {
    if range.contains(&value) {
        return Ok(value);
    }
    Err(format!("it must be from {} to {}", show(*range.start()), show(*range.end())))
}

fn narrow<T: TryFrom<u64>>(value: u64) -> Parsed<T> {
    T::try_from(value).map_err(|_| "it is too large".into())
}

fn count<T: TryFrom<u64>>(text: &str, range: RangeInclusive<u64>) -> Parsed<T> {
    narrow(within(text::integer(text)?, range, |count| count.to_string())?)
}

fn size(text: &str, range: RangeInclusive<u64>) -> Parsed<usize> {
    narrow(within(text::size(text)?, range, show_size)?)
}

fn time(text: &str, range: RangeInclusive<Duration>) -> Parsed<Duration> {
    within(text::duration(text)?, range, show_duration)
}

fn mtu(text: &str) -> Parsed<u32> {
    match text::size(text)? {
        bytes @ (256 | 512 | 1024 | 2048 | 4096) => narrow(bytes),
        _ => Err("it must be 256, 512, 1024, 2048 or 4096 bytes".into()),
    }
}

fn partition(text: &str) -> Parsed<Partition> {
    match text.split_once(':') {
        Some((word, index)) if is(word, "index") => count(index, 0..=0xffff).map(Partition::Index),
        _ => count(text, 1..=0xffff).map(Partition::Key),
    }
}

fn is(text: &str, word: &str) -> bool {
    text.trim().eq_ignore_ascii_case(word)
}

fn or_auto<T>(text: &str, parse: fn(&str) -> Parsed<T>) -> Parsed<Option<T>> {
    if is(text, "auto") { Ok(None) } else { parse(text).map(Some) }
}

fn show_or_auto<T: ToString>(value: &Option<T>) -> String {
    value.as_ref().map_or("auto".into(), T::to_string)
}

fn cores(text: &str) -> Parsed<Vec<usize>> {
    or_auto(text, text::cores).map(Option::unwrap_or_default)
}

fn show_cores(cores: &[usize]) -> String {
    if cores.is_empty() { "auto".into() } else { CoreList(cores).to_string() }
}

fn group(text: &str) -> Parsed<String> {
    let group = text.trim().to_lowercase();
    if !(1..=64).contains(&group.len()) || group.contains(char::is_control) {
        return Err("a group's name has 1 to 64 printable bytes".into());
    }
    Ok(group)
}

fn listen(text: &str) -> Parsed<Option<Address>> {
    if is(text, "none") {
        return Ok(None);
    }
    Address::parse(text).filter(|address| address.port.is_some()).map(Some).ok_or_else(|| {
        "write host:port, such as 127.0.0.1:7400, 0.0.0.0:7400 or [::]:7400; a range of ports is \
         `listen_ports`"
            .into()
    })
}

fn advertise(text: &str) -> Parsed<Address> {
    let forms = "write host or host:port, such as decode-7, 203.0.113.7:7400 or 2001:db8::7";
    Address::parse(text).ok_or_else(|| forms.into())
}

fn show_or_none(address: &Option<Address>) -> String {
    address.as_ref().map_or("none".into(), Address::to_string)
}

/// Reads a list of transports, in which `word` stands for those in `meaning`.
fn transports(text: &str, word: &str, meaning: &[Transport]) -> Parsed<Vec<Transport>> {
    use Transport::{Shm, Tcp, Verbs};
    if text::items(text).any(|item| is(item, "local")) {
        let cause = "`local` is an engine's connection to itself, which is always there";
        return Err(format!("{cause}; write shm, verbs or tcp"));
    }
    let choices = [(word, meaning), ("shm", &[Shm]), ("verbs", &[Verbs]), ("tcp", &[Tcp])];
    let named = text::items(text).map(|item| text::choice(item, &choices));
    let named = named.collect::<Parsed<Vec<_>>>()?.concat();
    Ok(Settings::default().transports.into_iter().filter(|one| named.contains(one)).collect())
}

fn allowed_transports(text: &str) -> Parsed<Vec<Transport>> {
    let allowed = transports(text, "auto", &Settings::default().transports)?;
    if allowed.is_empty() {
        return Err("it is empty; write auto, or some of shm, verbs and tcp".into());
    }
    Ok(allowed)
}

/// Adds to what earlier sources forbid: no source can lift another's ban.
fn forbid(settings: &mut Settings, text: &str) -> Parsed<()> {
    for transport in transports(text, "none", &[])? {
        if !settings.forbidden.contains(&transport) {
            settings.forbidden.push(transport);
        }
    }
    Ok(())
}

fn show_transports(transports: &[Transport]) -> String {
    let names: Vec<_> = transports.iter().map(Transport::to_string).collect();
    if names.is_empty() { "none".into() } else { names.join(",") }
}
