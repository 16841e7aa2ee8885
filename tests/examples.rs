//! Every example runs, and verifies its bytes.

use std::path::Path;
use std::process::Command;

/// Cargo gives a test no path to an example, but builds them beside the folder of the tests.
fn run(name: &str, arguments: &[&str], transport: &str) -> String {
    let program = std::env::current_exe().unwrap().with_file_name("../examples").join(name);
    assert!(program.exists(), "build the examples first: cargo build --examples");
    let output = Command::new(program)
        .args(arguments)
        .env("SPINLANE_TRANSPORT", transport)
        .output()
        .unwrap();
    let [printed, complaints] =
        [&output.stdout, &output.stderr].map(|it| String::from_utf8_lossy(it));
    let is_verified = output.status.success() && printed.contains("verified");
    assert!(is_verified, "{name} over {transport}: {}\n{printed}{complaints}", output.status);
    printed.into_owned()
}

fn run_all(transport: &str) {
    let mut count = 0;
    for entry in Path::new(env!("CARGO_MANIFEST_DIR")).join("examples").read_dir().unwrap() {
        if let Some(name) = entry.unwrap().file_name().to_str().unwrap().strip_suffix(".rs") {
            run(name, &[], transport);
            count += 1;
        }
    }
    assert!(count >= 5, "the examples were not found");
}

#[test]
fn all_run_by_default() {
    run_all("auto");
}

#[test]
fn all_run_over_tcp() {
    run_all("tcp");
}

#[test]
fn the_ring_may_have_any_size() {
    for ranks in ["1", "2", "3"] {
        assert!(run("all_reduce", &[ranks], "auto").contains(&format!("{ranks} processes")));
    }
}

#[test]
fn the_server_takes_a_core_for_its_poller() {
    let status = std::fs::read_to_string("/proc/self/status").unwrap();
    let allowed = status.lines().find_map(|line| line.strip_prefix("Cpus_allowed_list:")).unwrap();
    let core = spinlane::config::parse_cores(allowed.trim()).unwrap()[0];
    let printed = run("server_loop", &[&format!("auto={core}")], "auto");
    let poller = ["spinlane-poll0", &core.to_string(), "spin"];
    assert!(printed.lines().any(|line| line.split_whitespace().take(3).eq(poller)), "{printed}");
}
