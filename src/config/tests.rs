//! Tests of the three sources, their precedence, and values as people type them.

use std::time::Duration;

use proptest::prelude::*;

use super::keys::{KEYS, Target};
use super::*;
use crate::error::{ErrorKind, Result};

const VERSION_1: &str = include_str!("fixtures/version-1.toml");

fn merge(builder: &Builder, variables: &[(&str, &str)]) -> Result<(Settings, Configuration)> {
    builder.merge(variables.iter().map(|&(name, value)| (name.into(), value.into())))
}

fn parse_duration(text: &str) -> Result<Duration> {
    text::read_as("a duration", text, text::duration)
}

fn with_file(
    bytes: impl AsRef<[u8]>,
    builder: Builder,
    variables: &[(&str, &str)],
) -> Result<(Settings, Configuration)> {
    let folder = tempfile::tempdir().unwrap();
    std::fs::write(folder.path().join("a.toml"), bytes).unwrap();
    std::fs::write(folder.path().join("key"), "\u{feff}from a file\r\n").unwrap();
    merge(&builder.config_file(folder.path().join("a.toml")), variables)
}

fn load(bytes: impl AsRef<[u8]>) -> Result<(Settings, Configuration)> {
    with_file(bytes, Builder::default(), &[])
}

fn values(configuration: &Configuration) -> String {
    configuration.settings().iter().map(|one| format!("{}={} ", one.key, one.value)).collect()
}

#[track_caller]
fn refuses<T: std::fmt::Debug>(result: Result<T>, parts: &[&str]) -> String {
    let error = result.unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Config);
    assert!(parts.iter().all(|part| error.to_string().contains(part)), "{parts:?} in: {error}");
    error.to_string()
}

#[test]
fn sizes_read_as_people_type_them() {
    let good = [
        ("4096", 4096),
        ("0x1000", 4096),
        ("4MiB", 4 << 20),
        (" 4\u{a0}mib ", 4 << 20),
        ("4M", 4 << 20),
        ("4Mi", 4 << 20),
        ("4 MB", 4_000_000),
        ("1.5GiB", 3 << 29),
        (".5k", 512),
        ("1_024 bytes", 1024),
    ];
    for (text, bytes) in good {
        assert_eq!(parse_size(text).unwrap(), bytes, "{text}");
    }
    for text in ["", "MiB", "-1", "1,024", "4.096", "1.5", "1.2.3k", "4 MiBs", "16777216TiB"] {
        refuses(parse_size(text), &["as a size"]);
    }
}

#[test]
fn the_connection_to_itself_is_no_choice_of_transport() {
    for choose in [Builder::transport, Builder::forbid] {
        let builder = choose(Builder::default(), Transport::Local);
        refuses(merge(&builder, &[]), &["connection to itself", "shm, verbs or tcp"]);
    }
}

#[test]
fn durations_read_as_people_type_them() {
    let good = [("500ms", 500_000), ("1.5 S", 1_500_000), ("1m 30s", 90_000_000), ("7\u{b5}s", 7)];
    for (text, micros) in good.into_iter().chain([("0", 0)]) {
        assert_eq!(parse_duration(text).unwrap(), Duration::from_micros(micros), "{text}");
    }
    for text in ["", "500", "1m30", "-1s", "1,5s", "5 parsecs", "999999999999999999999999d"] {
        refuses(parse_duration(text), &["as a duration"]);
    }
}

#[test]
fn core_lists_read_as_linux_prints_them() {
    assert_eq!(parse_cores("2-5,8\n").unwrap(), [2, 3, 4, 5, 8]);
    assert_eq!(parse_cores("8, 2 - 3 8").unwrap(), [8, 2, 3, 8]);
    assert_eq!(parse_cores("0-6:2").unwrap(), [0, 2, 4, 6]);
    assert_eq!(CoreList(&[2, 3, 4, 8, 0]).to_string(), "2-4,8,0");
    for text in ["", "5-2", "-1", "2-", "a", "3:2", "0-4:0", "0-18446744073709551615"] {
        refuses(parse_cores(text), &["as a list of cores"]);
    }
}

#[test]
fn selectors_and_names_ignore_case() {
    let nic = Nic::select("AUTO, CUDA:1,cpu: 0,nic:shm,mlx5_0:2,Shm,tcp").unwrap();
    assert_eq!(nic.to_string(), "auto,gpu:1,cpu:0,nic:shm,nic:mlx5_0:2,shm,tcp");
    for text in ["", "gpu", "gpu:x", "gup:0", "nic:", "mlx5_0:256", "../x", "a:1:2"] {
        refuses(Nic::select(text), &["gpu:N"]);
    }
    assert_eq!("VERBS".parse::<Transport>().unwrap(), Transport::Verbs);
    refuses("inlin".parse::<Drive>(), &["nearest is `inline`"]);
}

#[test]
fn addresses_are_read_in_every_form() {
    use super::Address;
    let shown = |address: Option<Address>| address.map(|address| address.to_string());
    for (text, expected) in [
        (" decode-7 ", "decode-7"),
        ("192.0.2.7:7400", "192.0.2.7:7400"),
        ("2001:db8::7", "[2001:db8::7]"),
        ("2001:db8::7:7400", "[2001:db8::7:7400]"),
        ("2001:db8::7:17400", "[2001:db8::7]:17400"),
        ("[::ffff:192.0.2.7]", "[::ffff:192.0.2.7]"),
        ("fe80::7%eth0", "[fe80::7%eth0]"),
        ("fe80::7%eth0:7400", "[fe80::7%eth0]:7400"),
        ("[FE80::7%2]:7400", "[FE80::7%2]:7400"),
    ] {
        assert_eq!(shown(Address::parse(text)).as_deref(), Some(expected));
    }
    assert_eq!(shown(Address::with_port("::1:7400")).as_deref(), Some("[::1]:7400"));
    for text in ["", ":7400", "a:b", "a:70000", "[a]", "[::1", "fe80::7%", "a b", "http://a:1"] {
        assert_eq!(Address::parse(text), None, "{text}");
    }
    for text in ["0", "9-8", "1-65536", "a"] {
        refuses(Builder::default().set("listen_ports", text), &["21000-21050"]);
    }
}

#[test]
fn a_version_1_file_keeps_its_meaning() {
    let (settings, configuration) = load(VERSION_1).unwrap();
    let expected = "transport=shm,verbs forbid=tcp drive=inline nic=gpu:0,nic:mlx5_1:2 \
        nic.core=2-3 nic.idle=yield nic.group=rail-a nic=shm core=6,8-9 idle=sleep spin=50us \
        listen=[::1]:7400 secret=(set) insecure=true deadline=90s grace=250ms heartbeat=100ms \
        peer_timeout=3s handshake_timeout=4s linger=0s max_peers=1000 max_pending_handshakes=8 \
        max_grants=64 max_regions=32 signals=16 inbox_bytes=4000000 B require_gpudirect=true \
        verbs.gid_index=3 verbs.pkey=0x8001 verbs.service_level=5 verbs.traffic_class=106 \
        verbs.mtu_bytes=2048 verbs.send_depth=128 verbs.receive_depth=64 verbs.read_depth=8 \
        verbs.bulk_slot_bytes=128 KiB verbs.bulk_slots=8 verbs.retry_count=5 verbs.ack_timeout=14 \
        verbs.relaxed_ordering=false verbs.qps=2 verbs.pack_below_bytes=512 B ";
    let set = configuration.settings().iter().filter(|one| one.origin != Origin::Default);
    let read: String = set.map(|one| format!("{}={} ", one.key, one.value)).collect();
    assert_eq!(read, expected);
    assert_eq!(settings.secret, Some(super::settings::Secret(b"Correct Horse".into())));
}

#[test]
fn encoding_case_line_ends_and_quotes_make_no_difference() {
    let sample = include_str!("../../examples/spinlane.toml");
    let expected = values(&load(sample).unwrap().1).to_lowercase();
    let utf16 = |mark: &str, unit: fn(u16) -> [u8; 2]| {
        format!("{mark}{sample}").encode_utf16().flat_map(unit).collect::<Vec<_>>()
    };
    let variants = [
        format!("\u{feff}{}", sample.replace('\n', "\r\n")).into_bytes(),
        sample.replace('\n', "\r").into_bytes(),
        sample.to_uppercase().into_bytes(),
        sample.replace("[\"tcp\"]", "tcp").replace('"', "").into_bytes(),
        [b"# caf\xe9\n", sample.as_bytes()].concat(),
        utf16("\u{feff}", u16::to_le_bytes),
        utf16("\u{feff}", u16::to_be_bytes),
        utf16("", u16::to_le_bytes),
    ];
    for bytes in variants {
        assert_eq!(values(&load(bytes).unwrap().1).to_lowercase(), expected);
    }
}

#[test]
fn a_mistake_gets_its_file_line_and_nearest_name() {
    let cases: [(&str, &[&str]); 13] = [
        ("\n\ndeadlin = \"1s\"", &["a.toml:3", "nearest is `deadline`"]),
        ("gid_index = 1", &["a.toml:1", "`verbs.gid_index`"]),
        ("[verbs]\nqps = 99", &["a.toml:2", "from 1 to 8"]),
        ("[[nic]]\nselect = 'a'\nidle = 'spn'", &["a.toml:3", "nearest is `spin`"]),
        ("[[nic]]\nselct = 'a'", &["a.toml:2", "`nic.select`"]),
        ("\n[[nic]]\ncore = 1", &["a.toml:2", "no `select`"]),
        ("[[nic]]\nselect = 'a'\ngrace = '1s'", &["a.toml:3", "above the first table"]),
        ("grace = '1s'\nGRACE = '2s'", &["a.toml:2", "set twice"]),
        ("new_key = 1\nversion = 2", &["a.toml:2", "upgrade"]),
        ("grace = 500", &["a.toml:1", "units"]),
        ("listen = 7400", &["a.toml:1", "host:port"]),
        ("\nheartbeat = '10s'", &["a.toml:2", "`peer_timeout` (10s, default)"]),
        ("grace = '1s'\n[verbs", &["a.toml:2", "not valid TOML"]),
    ];
    for (text, parts) in cases {
        refuses(load(text), parts);
    }
    let builder = Builder::default();
    refuses(merge(&builder, &[("SPINLANE_SECERT", "x")]), &["nearest is SPINLANE_SECRET"]);
    refuses(merge(&builder, &[("SPINLANE_DRIVE", "x")]), &["SPINLANE_DRIVE", "thread"]);
    refuses(merge(&builder, &[("SPINLANE_CONFIG", "/dev/zero")]), &["larger than 256 KiB"]);
    refuses(builder.clone().set("nic.core", "1"), &["`nic` first"]);
    refuses(merge(&builder.deadline(Duration::MAX), &[]), &["from 1ms to 365d"]);
}

#[test]
fn the_builder_beats_the_environment_which_beats_the_file() {
    let file = "grace = '1s'\ndeadline = '1s'\nlinger = '1s'\nforbid = 'tcp'";
    let variables =
        [("SPINLANE_GRACE", "2s"), ("SPINLANE_DEADLINE", "2s"), ("SPINLANE_LINGER", "")];
    let builder = Builder::default().grace(Duration::from_secs(3)).forbid(Transport::Shm);
    let (settings, configuration) = with_file(file, builder.clone(), &variables).unwrap();
    assert_eq!(
        [settings.linger, settings.deadline, settings.grace].map(|t| t.as_secs()),
        [1, 2, 3]
    );
    assert_eq!(settings.transports, [Transport::Verbs]);
    let origin = |key| &configuration.settings().iter().find(|one| one.key == key).unwrap().origin;
    assert!(matches!(origin("linger"), Origin::File { line: 3, .. }));
    assert_eq!(origin("deadline").to_string(), "SPINLANE_DEADLINE");
    assert_eq!([origin("grace"), origin("spin")], [&Origin::Builder, &Origin::Default]);

    let deaf = with_file(file, builder.clone().ignore_environment(), &variables).unwrap().0;
    assert_eq!(deaf.deadline.as_secs(), 1);
    refuses(with_file(file, builder.transport(Transport::Tcp), &[]), &["at least one transport"]);
}

#[test]
fn nccl_and_mooncake_give_defaults_below_every_source_of_ours() {
    let fabric = |file: &str, variables: &[(&str, &str)]| {
        let (_, configuration) = with_file(file, Builder::default(), variables).unwrap();
        let set = configuration.settings().iter().filter(|one| one.origin != Origin::Default);
        let origin = |one: &Setting| one.origin.to_string().rsplit('/').next().unwrap().to_owned();
        Vec::from_iter(set.map(|one| format!("{} {} {}", one.key, one.value, origin(one))))
    };
    let nccl = [
        ("NCCL_IB_HCA", "^=mlx5_1:1,mlx5_2"),
        ("NCCL_IB_GID_INDEX", "3"),
        ("NCCL_IB_PKEY", "1"),
        ("NCCL_IB_SL", "5"),
        ("NCCL_IB_TC", "106"),
    ];
    let expected = [
        "verbs.filter ^=mlx5_1:1,mlx5_2 NCCL_IB_HCA",
        "verbs.gid_index 3 NCCL_IB_GID_INDEX",
        "verbs.pkey index:1 NCCL_IB_PKEY",
        "verbs.service_level 5 NCCL_IB_SL",
        "verbs.traffic_class 106 NCCL_IB_TC",
    ];
    assert_eq!(fabric("", &nccl), expected);
    let others = [
        ("MC_TE_FILTERS", "mlx5_0, mlx5_1"),
        ("MC_GID_INDEX", "1"),
        ("MC_PKEY_INDEX", "2"),
        ("MC_IB_SL", "4"),
        ("MC_IB_TC", "-1"),
        ("MC_MTU", "1024"),
        ("SPINLANE_VERBS_GID_INDEX", "auto"),
    ];
    let expected = [
        "verbs.filter =mlx5_0,mlx5_1 MC_TE_FILTERS",
        "verbs.gid_index auto SPINLANE_VERBS_GID_INDEX",
        "verbs.pkey index:2 MC_PKEY_INDEX",
        "verbs.service_level 0 a.toml:1",
        "verbs.traffic_class 106 NCCL_IB_TC",
        "verbs.mtu_bytes 1024 MC_MTU",
    ];
    assert_eq!(fabric("verbs.service_level = 0", &[&others[..], &nccl].concat()), expected);
    let (deaf, _) = merge(&Builder::default().ignore_environment(), &nccl).unwrap();
    assert_eq!(deaf.verbs.traffic_class, 0);
}

#[test]
fn a_bad_value_for_another_library_is_ignored_with_a_warning() {
    let variables = [("NCCL_IB_TC", "96"), ("MC_IB_TC", "300"), ("NCCL_IB_SL", "AUTO")];
    let (settings, _) = merge(&Builder::default(), &variables).unwrap();
    assert_eq!(settings.verbs.traffic_class, 96);
    assert!(matches!(&settings.warnings[..], [only] if only.contains("MC_IB_TC")), "{settings:?}");
}

#[test]
fn an_inherited_gid_index_counts_only_on_roce_ports_that_have_it() {
    use crate::sys::verbs::{LinkLayer, PortInfo};
    let roce = PortInfo::example(1);
    let infiniband = PortInfo { link_layer: LinkLayer::InfiniBand, ..roce.clone() };
    let gids = |variable, index| {
        let (settings, _) = merge(&Builder::default(), &[(variable, index)]).unwrap();
        [&roce, &infiniband].map(|port| settings.verbs.gid_of(port))
    };
    assert_eq!(gids("NCCL_IB_GID_INDEX", "0"), [Some(0), None]);
    assert_eq!(gids("NCCL_IB_GID_INDEX", "3"), [None, None]);
    assert_eq!(gids("SPINLANE_VERBS_GID_INDEX", "3"), [Some(3), Some(3)]);
}

#[test]
fn a_filter_means_what_it_does_to_nccl() {
    let ports = [("mlx5_1", 1), ("mlx5_1", 2), ("mlx5_10", 1), ("irdma0", 1)];
    for (text, admitted) in [
        ("all", [true; 4]),
        ("mlx5_1", [true, true, true, false]),
        ("=mlx5_1", [true, true, false, false]),
        ("=mlx5_1:2:0,irdma0,", [false, true, false, true]),
        ("^mlx5", [false, false, false, true]),
        ("^=mlx5_1", [false, false, true, true]),
    ] {
        let filter = Filter::parse(text).unwrap();
        assert_eq!(ports.map(|(name, port)| filter.admits(name, port)), admitted, "{text}");
    }
    for text in ["", "^", "mlx5_0:x", ":1", "mlx5_0;mlx5_1"] {
        refuses(Builder::default().set("verbs.filter", text), &["=mlx5_0:1"]);
    }
}

#[test]
fn the_strongest_source_that_names_nics_gives_them_all() {
    let file = "[[nic]]\nselect = 'a'\ncore = 1\n[[nic]]\nselect = 'b'";
    let nics = |builder, variables| with_file(file, builder, variables).unwrap().0.nics;
    let nic = |selector| Nic::select(selector).unwrap();
    assert_eq!(nics(Builder::default(), &[]), [nic("a").core(1), nic("b")]);
    assert_eq!(nics(Builder::default(), &[("SPINLANE_CORES", "5")]), [nic("a"), nic("b")]);
    let variables = [("SPINLANE_NIC_CORE", "2,3"), ("SPINLANE_NIC_SELECT", "c,d")];
    assert_eq!(nics(Builder::default(), &variables), [nic("c,d").cores([2, 3])]);
    let own = nic("e").cores([4, 4, 5]).idle(Idle::Yield).group("x");
    assert_eq!(nics(Builder::default().nic(own.clone()), &variables), [own]);
}

#[test]
fn variables_of_tests_and_of_kubernetes_are_left_alone() {
    let names = ["SPINLANE_TEST_ROLE", "SPINLANE_SERVICE_HOST", "SPINLANE_DECODE_PORT_7400_TCP"];
    let (_, configuration) = merge(&Builder::default(), &names.map(|name| (name, "x"))).unwrap();
    assert!(configuration.settings().iter().all(|one| one.origin == Origin::Default));
}

#[test]
fn every_source_gives_the_same_secret() {
    let secret = |result: Result<(Settings, Configuration)>| result.unwrap().0.secret.unwrap().0;
    let variables = [("SPINLANE_SECRET", "from a file\n")];
    assert_eq!(secret(load("secret_file = 'key'")), b"from a file");
    assert_eq!(
        secret(with_file("secret_file = 'no'", Builder::default(), &variables)),
        b"from a file"
    );
    assert_eq!(secret(merge(&Builder::default().secret([0xff, 0]), &variables)), [0xff, 0]);
    refuses(load("secret_file = 'no'"), &["a.toml:1", "No such file"]);
    refuses(load("secret = 'a'\nsecret_file = 'key'"), &["keep one"]);
    refuses(load("secret = ''"), &["empty"]);
}

#[test]
fn the_secret_is_never_shown() {
    let builder = Builder::default().secret("hunter2");
    let (settings, configuration) = merge(&builder, &[]).unwrap();
    let json = serde_json::to_string(&configuration).unwrap();
    let mut shown = format!("{builder:?} {settings:?} {configuration} {configuration:?} {json}");
    let long = format!("secret = '{}'", "hunter2".repeat(1000));
    for text in ["secret = hunter2#x", "secret = \"hunter2", "secret = ['hunter2']", &long] {
        shown += &refuses(load(text), &["a.toml:1"]);
    }
    for text in ["secrte = 'hunter2'", "hunter2", "hunter2==", "secret: hunter2"] {
        shown += &refuses(load(text), &["a.toml:1"]);
    }
    shown += &refuses(merge(&builder, &[("SPINLANE_SECRT", "hunter2")]), &[]);
    assert!(!shown.contains("hunter2"), "{shown}");
}

#[test]
fn what_is_shown_can_be_set_again() {
    for text in ["", VERSION_1] {
        let shown = load(text).unwrap().1;
        let again = shown.settings().iter().try_fold(Builder::default(), |builder, one| {
            if one.value == "(not set)" { Ok(builder) } else { builder.set(one.key, &one.value) }
        });
        assert_eq!(values(&merge(&again.unwrap(), &[]).unwrap().1), values(&shown));
    }
}

#[test]
fn the_manual_gives_every_key_and_its_default() {
    let manual = include_str!("../../docs/configuration.md");
    for key in KEYS {
        let row = match key.target {
            Target::Field { show, .. } if key.name != "transport" => {
                format!("| `{}` | `{}` |", key.name, show(&Settings::default()))
            }
            _ => format!("| `{}` |", key.name),
        };
        assert!(manual.contains(&row), "{row}");
    }
}

proptest! {
    #![proptest_config(crate::testkit::properties())]

    #[test]
    fn sizes_and_durations_read_back(number: u64, shift in 0..64u32) {
        let bytes = number >> shift << (shift / 2);
        prop_assert_eq!(parse_size(&text::show_size(bytes)).unwrap(), bytes);
        let time = Duration::from_nanos(bytes);
        prop_assert_eq!(parse_duration(&text::show_duration(time)).unwrap(), time);
    }

    #[test]
    fn a_damaged_file_is_read_or_refused(edits: [(u16, u8); 3]) {
        let mut bytes = VERSION_1.as_bytes().to_vec();
        for (at, byte) in edits {
            bytes[usize::from(at) % VERSION_1.len()] = byte;
        }
        prop_assert!(load(bytes).err().is_none_or(|error| error.kind() == ErrorKind::Config));
    }
}
