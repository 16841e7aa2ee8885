//! The `spinlane` command, as a user runs it. `SPINLANE_TEST_BIN` names another binary to test.

#![cfg(all(feature = "cli", not(spinlane_loom)))]

#[path = "cli/doctor.rs"]
mod doctor;
#[path = "cli/process.rs"]
mod process;

use std::fs;
use std::io::Write;
use std::os::unix::fs::{PermissionsExt, symlink};
use std::path::Path;
use std::process::{Command, Stdio};

use process::*;
use serde_json::{Value, json};

/// Each command that has two processes, with the figures that it must report.
const RUNS: [(&str, &[&str]); 9] = [
    ("demo --total-mib 1", &["bytes", "gb_per_s"]),
    ("bench latency --iters 20", &["p50_us", "p99_us", "p999_us"]),
    ("bench latency --iters 3 --size 70001", &["p50_us", "p99_us", "p999_us"]),
    ("bench rate --iters 300", &["msgs_per_s"]),
    ("bench rate --iters 20 --size 3000 --window 7", &["msgs_per_s"]),
    ("bench kv --total-mib 0.5 --runs 1", &["gb_per_s", "ms", "prebuilt_gb_per_s"]),
    ("bench kv --total-mib 0.25 --runs 2 --op read --page 100", &["gb_per_s", "ms"]),
    (
        "bench mixed --total-mib 0.5 --runs 3",
        &["p99_us", "gb_per_s", "floor_us", "unloaded_gb_per_s"],
    ),
    ("bench abort --total-mib 1 --iters 4", &["revoke_p99_us", "request_ms"]),
];

fn every_run(transport: &str, drive: &str, more: &str) {
    for (command, figures) in RUNS {
        let report = verified(&format!("{command} --transport {transport} --drive {drive} {more}"));
        assert_eq!([&report["transport"], &report["drive"]], [transport, drive], "{report}");
        assert!(report["path"].is_string(), "{report}");
        let posting = if more.contains("verbs.direct=true") { "direct" } else { "verbs" };
        assert_eq!(report["posting"].as_str(), (transport == "verbs").then_some(posting));
        for figure in figures {
            assert!(report[figure].as_f64().is_some_and(|it| it > 0.0), "{figure} in {report}");
        }
        match report["command"].as_str().unwrap() {
            "abort" => assert_eq!(report["late_bytes"], 0),
            "kv" => {
                assert_eq!(report["floor_gb_per_s"].is_null(), transport == "verbs", "{report}");
                let nics = report["bytes_per_nic"].as_object().unwrap();
                assert_eq!(nics.is_empty(), transport != "verbs", "{report}");
            }
            _ => {}
        }
    }
}

/// Sends a file of this length, and compares what the receiver wrote.
fn round_trip(len: usize, words: &str) -> Value {
    let folder = tempfile::tempdir().unwrap();
    let mut bytes = vec![0; len];
    fastrand::Rng::with_seed(len as u64).fill(&mut bytes);
    fs::write(folder.path().join("in"), &bytes).unwrap();
    let words = format!("demo --input in --output out --json {words}");
    let report = run(spinlane(&words).current_dir(&folder)).verified();
    assert_eq!(report["bytes"], len);
    assert!(fs::read(folder.path().join("out")).unwrap() == bytes, "{len} bytes, {words}");
    assert_eq!(names(folder.path()), ["in", "out"]);
    report
}

fn names(folder: &Path) -> Vec<std::ffi::OsString> {
    let mut names: Vec<_> =
        fs::read_dir(folder).unwrap().map(|one| one.unwrap().file_name()).collect();
    names.sort();
    names
}

/// The status of each of `doctor`'s checks whose name starts so.
fn statuses(report: &Value, start: &str) -> Vec<String> {
    let findings = report["findings"].as_array().unwrap().iter();
    let findings = findings.filter(|one| one["check"].as_str().unwrap().starts_with(start));
    findings.map(|one| one["status"].as_str().unwrap().to_owned()).collect()
}

#[test]
fn every_run_works_on_shm() {
    let _turn = turn();
    every_run("shm", "thread", "");
    every_run("shm", "inline", "");
}

#[test]
fn every_run_works_on_tcp() {
    let _turn = turn();
    every_run("tcp", "thread", "");
    every_run("tcp", "inline", "");
}

#[test]
fn every_run_works_in_the_callers_memory() {
    let _turn = turn();
    every_run("shm", "thread", "--memory caller");
}

#[test]
fn the_path_follows_the_source_memory() {
    let _turn = turn();
    let kv = "bench kv --total-mib 0.25 --runs 1 --memory caller --peer-memory engine";
    let (write, read) = (verified(kv), verified(&format!("{kv} --op read")));
    assert_eq!(
        [&write["transport"], &write["memory"], &write["peer_memory"]],
        ["shm", "caller", "engine"]
    );
    assert_eq!([&write["path"], &read["path"]], ["packed", "mapped"]);
}

#[test]
fn messages_of_every_awkward_size_are_verified() {
    let _turn = turn();
    for size in [0, 1, 15, 1024, 1025] {
        assert_eq!(verified(&format!("bench latency --iters 1 --size {size}"))["iters"], 1);
        assert_eq!(verified(&format!("bench rate --iters 9 --size {size}"))["size"], size);
    }
}

#[test]
fn handoff_reports_its_figures_or_the_lack_of_a_core() {
    let _turn = turn();
    if run(&mut spinlane("info --json")).json()["allowed_cores"].as_array().unwrap().len() < 2 {
        return run(&mut spinlane("bench handoff")).fails(2, "two different cores");
    }
    let report = verified("bench handoff --iters 9");
    assert_ne!(report["poller_core"], report["caller_core"]);
    for key in ["submit", "round_trip", "floor", "channel_send", "submit_1_page", "submit_1m_pages"]
    {
        assert!(report[format!("{key}_ns")].is_number(), "{key} in {report}");
    }
}

#[test]
fn files_of_any_size_arrive() {
    let _turn = turn();
    for len in [0, 1, 4096, 4097, (2 << 20) + 12_345] {
        round_trip(len, "--transport shm");
        round_trip(len, "--transport tcp --memory caller --drive inline");
    }
    round_trip(10_000, "--page 7");
    round_trip((3 << 20) + 1, "--page 1.5MiB");
}

#[test]
fn the_output_may_be_the_input_or_a_link_to_it() {
    let (_turn, folder) = (turn(), tempfile::tempdir().unwrap());
    let (file, link) = (folder.path().join("file"), folder.path().join("link"));
    fs::write(&file, "abc").unwrap();
    fs::set_permissions(&file, fs::Permissions::from_mode(0o600)).unwrap();
    symlink("file", &link).unwrap();
    for output in ["file", "link"] {
        let words = format!("demo --json --input file --output {output}");
        let report = run(spinlane(&words).current_dir(&folder)).verified();
        let known = "ba7816bf8f01cfea414140de5dae2223b00361a396177a9cb410ff61f20015ad";
        assert_eq!(report["sha256"], known);
        assert_eq!(fs::read(&file).unwrap(), b"abc");
        assert_eq!(fs::metadata(&file).unwrap().permissions().mode() & 0o777, 0o600);
        assert!(link.is_symlink());
        assert_eq!(names(folder.path()), ["file", "link"]);
    }
}

#[test]
fn pipes_work_as_input_and_output() {
    let _turn = turn();
    let mut command = spinlane("demo --input /dev/stdin --output /dev/stdout --json");
    let mut running = Running::start(command.stdin(Stdio::piped()));
    running.0.stdin.take().unwrap().write_all(b"through a pipe\n").unwrap();
    let ended = running.end();
    assert_eq!(ended.verified()["bytes"], 15);
    assert!(ended.out.starts_with("through a pipe\n{"), "{ended:#?}");
}

#[test]
fn a_listener_serves_one_run_with_the_other_sides_parameters() {
    let _turn = turn();
    for (command, _) in [RUNS[1], RUNS[6]] {
        for transport in ["shm", "tcp"] {
            let name = command.split(" --").next().unwrap();
            let (listener, address) = Running::listen(spinlane(name).arg("--json"));
            let led = verified(&format!("{command} --transport {transport} --connect {address}"));
            let followed = listener.end().verified();
            for key in ["command", "transport", "page", "op", "gb_per_s", "iters", "p50_us"] {
                assert_eq!(led[key], followed[key], "{key}");
            }
        }
    }
}

#[test]
fn a_listener_writes_its_own_output() {
    let (_turn, folder) = (turn(), tempfile::tempdir().unwrap());
    fs::write(folder.path().join("in"), "some bytes").unwrap();
    let listen = || Running::listen(spinlane("demo --output out --json").current_dir(&folder));

    let (listener, address) = listen();
    run(spinlane(RUNS[5].0).args(["--connect", &address])).fails(1, "serves only `demo`");
    listener.end().fails(1, "serves only `demo`");
    assert_eq!(names(folder.path()), ["in"]);

    let (listener, address) = listen();
    run(spinlane("demo --input in --json --connect").arg(address).current_dir(&folder)).verified();
    listener.end().verified();
    assert_eq!(fs::read(folder.path().join("out")).unwrap(), b"some bytes");
}

#[test]
fn a_listener_refuses_a_run_that_it_cannot_accept() {
    let _turn = turn();
    let release = json!({"Ok": env!("CARGO_PKG_VERSION")}).to_string();
    let kv = |page: u64| {
        let load = json!({"page_bytes": page, "total_bytes": 4096});
        json!({"Ok": [{"kv": {"load": load, "op": "write", "runs": 1}}, "engine"]}).to_string()
    };
    for (notes, words) in [
        (vec!["hello".to_owned()], "no spinlane command"),
        (vec![json!({"Ok": "0.0.0"}).to_string()], "run the same release"),
        (vec![release, kv(0)], "--page"),
    ] {
        let (listener, address) = Running::listen(&mut spinlane("bench kv"));
        let engine = spinlane::Engine::builder().start().unwrap();
        let (peer, mut port) =
            (engine.connect(address, PATIENCE).unwrap(), engine.port(4).unwrap());
        for note in &notes {
            port.submit(spinlane::Message::bytes(&peer, note.as_bytes())).unwrap();
        }
        listener.end().fails(1, words);
    }
}

#[test]
fn different_secrets_fail_the_run() {
    let _turn = turn();
    let (_listener, address) = Running::listen(spinlane("demo").env("SPINLANE_SECRET", "one"));
    let mut command = spinlane("demo --total-mib 1 --json --connect");
    let ended = run(command.arg(address).env("SPINLANE_SECRET", "another"));
    ended.fails(1, "secret");
    assert_eq!(ended.json()["verified"], false);
}

#[test]
fn flags_work_as_people_type_them() {
    let _turn = turn();
    let report =
        verified("--Transport TCP --PAGE 4k Bench --op=READ KV --total-mib 64KiB --runs 1");
    assert_eq!([&report["transport"], &report["op"]], ["tcp", "read"]);
    assert_eq!([&report["page"], &report["bytes"]], [4096, 65536]);
    let report = verified("bench rate --size=4KiB --iters 1e1 --memory Caller --drive INLINE");
    assert_eq!([&report["size"], &report["iters"]], [4096, 10]);
    let text = run(&mut spinlane("demo --total-mib 1 --total-mib 0.5")).out;
    let has = |row: [&str; 2]| text.lines().any(|line| line.split_whitespace().eq(row));
    assert!(
        has(["path", "mapped"]) && has(["bytes", "524288"]) && has(["verified", "true"]),
        "{text}"
    );
}

#[test]
fn bad_usage_exits_with_2_and_names_its_cause() {
    let (_turn, folder) = (turn(), tempfile::tempdir().unwrap());
    fs::write(folder.path().join("bad.toml"), "deadlin = \"1s\"\n").unwrap();
    for (words, cause) in [
        ("", "Usage"),
        ("bench", "Usage"),
        ("bench kvv", "kv"),
        ("bench kv --size 8", "--size"),
        ("bench kv --page 0", "--page"),
        ("bench kv --page 2MiB --total-mib 1", "--page"),
        ("bench kv --page 1", "--page"),
        ("bench kv --page four", "size"),
        ("bench kv --total-mib 0", "--total-mib"),
        ("bench kv --total-mib 1e3", "--total-mib"),
        ("bench kv --total-mib 99999999", "--total-mib"),
        ("bench kv --runs 0", "--runs"),
        ("bench kv --op copy", "write"),
        ("bench latency --iters 0", "--iters"),
        ("bench latency --iters 1.5", "whole number"),
        ("bench latency --size 1TiB", "--size"),
        ("bench rate --window 0", "--window"),
        ("bench handoff --drive inline", "--drive thread"),
        ("demo --page 0", "--page"),
        ("demo --transport udp", "tcp"),
        ("demo --drive inlin", "inline"),
        ("demo --memory disk", "caller"),
        ("demo --total-mib 1 --memory gpu:99", "GPU"),
        ("demo --core 8000", "8000"),
        ("demo --peer-core 8000", "8000"),
        ("demo --nic no_such_nic", "no_such_nic"),
        ("demo --peer-nic no_such_nic", "no_such_nic"),
        ("demo --set idel=spin", "idle"),
        ("demo --config bad.toml", "bad.toml:1"),
        ("info --config absent.toml", "absent.toml"),
        ("demo --input absent", "absent"),
        ("demo --input .", "directory"),
        ("demo --output absent/out", "absent/out"),
        ("demo --output .", "directory"),
        ("demo --listen 127.0.0.1:0 --connect 127.0.0.1:0", "--connect"),
        ("demo --listen 127.0.0.1:0 --input bad.toml", "--input"),
        ("demo --listen 127.0.0.1:0 --peer-core 0", "--peer-core"),
        ("demo --connect 127.0.0.1:0 --output out", "--output"),
        ("demo --connect 127.0.0.1", "port"),
        ("info --listen 127.0.0.1:0", "--listen"),
        ("doctor --listen 127.0.0.1:0 --output out", "--output"),
        ("doctor --total-mib 0", "--total-mib"),
        ("peer-process", "--listen"),
    ] {
        run(spinlane(words).current_dir(&folder)).fails(2, cause);
    }
    run(spinlane("info").env("SPINLANE_DRIVV", "inline")).fails(2, "SPINLANE_DRIVE");
    assert_eq!(names(folder.path()), ["bad.toml"]);
}

#[test]
fn a_run_too_large_for_the_machine_fails() {
    let _turn = turn();
    for memory in ["engine", "caller"] {
        let mut shell = Command::new("sh");
        shell.args(["-c", r#"ulimit -v 8000000 && exec "$0" "$@""#]).arg(binary());
        let words = format!("bench kv --total-mib 16GiB --transport tcp --memory {memory}");
        run(&mut piped(shell, &words)).fails(1, "memory");
    }
}

const ENDLESS: &str = "bench latency --iters 1e12";

#[test]
fn a_killed_peer_fails_the_run() {
    let _turn = turn();
    for words in ["--transport shm", "--transport tcp --drive inline"] {
        let running = Running::start(&mut spinlane(&format!("{ENDLESS} {words} --json")));
        signal(running.peer(), "KILL");
        let ended = running.end();
        ended.fails(1, "SIGKILL");
        assert_eq!(ended.json()["verified"], false);
    }
}

#[test]
fn a_frozen_peer_fails_the_run_and_is_ended() {
    let _turn = turn();
    let words = format!("{ENDLESS} --transport shm --set peer_timeout=4s --set heartbeat=100ms");
    let running = Running::start(&mut spinlane(&words));
    let peer = running.peer();
    let maps = || fs::read_to_string(format!("/proc/{peer}/maps")).unwrap();
    until("the connection", || maps().contains("memfd:").then_some(()));
    signal(peer, "STOP");
    running.end().fails(1, "spinlane: ");
    assert_eq!(stat(peer), None);
}

#[test]
fn a_killed_command_leaves_no_peer_behind() {
    let _turn = turn();
    let running = Running::start(&mut spinlane(ENDLESS));
    let peer = running.peer();
    drop(running);
    until("the peer to exit", || stat(peer).is_none_or(|stat| stat[0] == "Z").then_some(()));
}

#[test]
fn a_closed_output_is_no_failure_and_a_full_one_is() {
    let _turn = turn();
    for words in ["info", "info --json", "demo --total-mib 1", "--help"] {
        let (_, writer) = std::io::pipe().unwrap();
        let ended = run(spinlane(words).stdout(writer));
        assert_eq!((ended.status, &*ended.err), (Some(0), ""), "{ended:#?}");
    }
    let full = || fs::OpenOptions::new().write(true).open("/dev/full").unwrap();
    run(spinlane("info").stdout(full())).fails(1, "standard output");
    let mut command = spinlane("demo --total-mib 1 --output /dev/stdout");
    run(command.stdout(full())).fails(1, "the peer process failed: cannot write /dev/stdout");
}

#[test]
fn info_shows_the_machine_and_where_each_setting_came_from() {
    let (_turn, folder) = (turn(), tempfile::tempdir().unwrap());
    fs::write(folder.path().join("my.toml"), "deadline = \"7s\"\ndrive = \"thread\"\n").unwrap();
    let info = |more: &str| {
        let mut command = spinlane(&format!("info --config my.toml --drive inline {more}"));
        let ended = run(command.current_dir(&folder).env("SPINLANE_SECRET", "hunter2"));
        assert!(ended.status == Some(0) && !ended.out.contains("hunter2"), "{ended:#?}");
        ended
    };
    let (text, report) = (info("").out, info("--json").json());
    for words in ["allowed cores", "auto picks", "spinlane-poll0", "my.toml:1"] {
        assert!(text.contains(words), "{words} is not in {text}");
    }
    for key in ["nics", "gpus", "distances", "allowed_cores"] {
        assert!(report[key].is_array(), "{key} in {report}");
    }
    let settings = report["configuration"].as_array().unwrap();
    for (key, value, source) in [("deadline", "7s", "file"), ("drive", "inline", "builder")] {
        let setting = settings.iter().find(|one| one["key"] == key).unwrap();
        assert_eq!([&setting["value"], &setting["origin"]["source"]], [value, source]);
    }
}

#[test]
fn doctor_tries_the_host_paths_and_gives_each_lack_a_remedy() {
    let _turn = turn();
    let report = verified("doctor --transport shm,tcp");
    assert_eq!(statuses(&report, "local, host"), ["ok"]);
    assert_eq!(statuses(&report, "shm, engine"), ["ok"]);
    assert_eq!(statuses(&report, "shm, caller"), ["ok"]);
    assert_eq!(statuses(&report, "tcp, host"), ["ok"]);
    for check in ["verbs", "GPUDirect", "locked memory", "cores", "CPU quota"] {
        assert!(!statuses(&report, check).is_empty(), "{check} in {report}");
    }
    for finding in report["findings"].as_array().unwrap() {
        assert!(finding["status"] != "missing" || finding["remedy"].is_string(), "{finding}");
    }
}

#[test]
fn doctor_fails_when_a_path_that_exists_is_broken() {
    let _turn = turn();
    // One region is too few for any transfer between two.
    let ended = run(&mut spinlane("doctor --transport tcp --set max_regions=1 --json"));
    ended.fails(1, "broken");
    assert_eq!(statuses(&ended.json(), "tcp, host"), ["broken"]);
    assert_eq!(statuses(&ended.json(), "shm, engine"), ["missing"]);
}

#[test]
#[cfg(feature = "verbs-dlopen")]
fn an_unusable_libibverbs_leaves_no_nics_and_a_reason() {
    let folder = tempfile::tempdir().unwrap();
    let library = folder.path().join("libibverbs.so.1");
    let reports = |reason: &str| {
        let info = run(spinlane("info").env("LD_LIBRARY_PATH", folder.path()));
        assert!(info.out.contains(reason), "{}", info.out);
    };
    fs::write(&library, "").unwrap();
    reports("libibverbs.so.1 is not installed, or cannot be loaded");
    reports(library.to_str().unwrap());

    // One that lacks the functions, as an old one lacks some.
    let mut compile = Command::new("cc");
    compile.args(["-shared", "-xc", "/dev/null", "-o"]).arg(&library);
    assert!(compile.status().unwrap().success());
    reports("not supported");
}

mod on_verbs {
    use super::*;

    /// An emulated guest can take longer to confirm a revocation than the default allows.
    const PATIENT: &str = "--set grace=60s";

    /// The four devices of the guest or the emulated NIC, where there are such.
    fn test_links() -> Option<Vec<String>> {
        let name = |device| Command::new("test-link").args([device, "name"]).output().ok();
        let text = |output: std::process::Output| String::from_utf8(output.stdout).unwrap();
        let names = ["0", "1", "2", "3"].into_iter();
        names.map(|device| Some(text(name(device)?).trim().to_owned())).collect()
    }

    /// The options for one rail: the first of the test links, or a real device to itself.
    fn rail() -> String {
        if let Some([first, second, ..]) = test_links().as_deref() {
            return format!("--nic {first} --peer-nic {second} {PATIENT}");
        }
        let info = run(&mut spinlane("info --json")).json();
        let name = info["selections"]["auto"][0]["name"].as_str().expect("an active RDMA port");
        format!("--nic {name} {PATIENT}")
    }

    #[test]
    #[ignore = "needs an RDMA device"]
    fn every_run_works() {
        let _turn = turn();
        let options = rail();
        every_run("verbs", "thread", &options);
        every_run("verbs", "inline", &options);
    }

    #[test]
    #[ignore = "needs an mlx5 device"]
    fn every_run_works_with_direct_posting_on_mlx5() {
        let _turn = turn();
        every_run("verbs", "inline", &format!("{} --set verbs.direct=true", rail()));
        for (setting, posting) in [("", "verbs"), ("--set verbs.direct=on", "direct")] {
            assert_eq!(
                run(&mut spinlane(&format!("info --json {setting}"))).json()["posting"],
                posting
            );
        }
    }

    #[test]
    #[ignore = "needs the emulated NIC"]
    fn an_emulated_nic_that_fails_its_self_test_is_an_error_on_mlx5() {
        let _turn = turn();
        let order = |words: &str| {
            assert!(Command::new("test-link").args(words.split(' ')).status().unwrap().success());
        };
        let demo = || spinlane("demo --set verbs.direct=true --set verbs.ack_timeout=10");
        order("3 mtu 256");
        let ended = run(&mut demo());
        order("3 heal");
        ended.fails(1, "cannot post directly on mlx5_3: its self-test failed");
        run(demo().env("MLX5_QP_SIGNATURE", "1")).fails(1, "MLX5_QP_SIGNATURE");
    }

    #[test]
    #[ignore = "needs the Soft-RoCE guest"]
    fn direct_posting_is_an_error_in_guest() {
        let _turn = turn();
        run(&mut spinlane("demo --set verbs.direct=true")).fails(1, "it is no mlx5 device");
    }

    #[test]
    #[ignore = "needs an RDMA device"]
    fn naming_a_device_sends_a_file_by_rdma() {
        let _turn = turn();
        let report = round_trip((1 << 20) + 5, &rail());
        assert_eq!([&report["transport"], &report["path"]], ["verbs", "rdma"]);
    }

    #[test]
    #[ignore = "needs an RDMA device"]
    fn the_nics_bytes_add_up() {
        let _turn = turn();
        let (nics, rails) = match test_links().as_deref() {
            Some([a0, a1, b0, b1]) => {
                (format!("--nic {a0},{b0} --peer-nic {a1},{b1} {PATIENT}"), 2)
            }
            _ => (rail(), 1),
        };
        let report = verified(&format!("bench kv --total-mib 4 --runs 1 {nics}"));
        let nics = report["bytes_per_nic"].as_object().unwrap();
        let bytes: Vec<_> = nics.values().map(|bytes| bytes.as_u64().unwrap()).collect();
        assert_eq!(bytes.len(), rails, "{report}");
        assert!(!bytes.contains(&0), "{report}");
        assert_eq!(bytes.iter().sum::<u64>(), 4 * (4 << 20), "{report}");
    }

    #[test]
    #[ignore = "needs an RDMA device"]
    fn info_lists_the_gids_and_doctor_uses_the_port() {
        let _turn = turn();
        assert!(run(&mut spinlane("info")).out.contains("(chosen)"));
        let statuses = statuses(&verified(&format!("doctor {}", rail())), "verbs");
        assert!(statuses.iter().filter(|status| *status == "ok").count() >= 2, "{statuses:?}");
    }
}

mod on_gpu {
    use super::*;

    #[test]
    #[ignore = "needs a GPU"]
    fn every_run_works() {
        let _turn = turn();
        every_run("shm", "thread", "--memory gpu");
        every_run("tcp", "inline", "--memory gpu");
    }

    #[test]
    #[ignore = "needs a GPU"]
    fn a_file_arrives_in_every_pairing() {
        let _turn = turn();
        for (memories, path) in [
            ("--memory gpu", "cuda-ipc"),
            ("--memory gpu --peer-memory engine", "packed"),
            ("--memory caller --peer-memory gpu", "packed"),
            ("--memory gpu --transport tcp", "packed"),
        ] {
            assert_eq!(round_trip((5 << 20) + 77, memories)["path"], path, "{memories}");
        }
        round_trip(0, "--memory gpu");
    }

    #[test]
    #[ignore = "needs a GPU"]
    fn info_lists_the_gpu_and_doctor_uses_it() {
        let _turn = turn();
        assert!(run(&mut spinlane("info")).out.contains("gpu:0 picks"));
        let report = verified("doctor");
        assert_eq!(statuses(&report, "local, gpu:0"), ["ok"]);
        assert_eq!(statuses(&report, "shm, gpu:0"), ["ok", "ok"]);
        assert_eq!(statuses(&report, "tcp, gpu:0"), ["ok"]);
    }
}
